import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

from loopjax import UserError, generate
from loopjax.generation import decoding, engine, lockstep
from loopjax.generation import generate as generation
from loopjax.generation.draft_lengths import DraftLengths, Tally
from loopjax.generation.sampling import Sampler, Sampling, log_chance

pytestmark = pytest.mark.interpreted

PROMPTS = [[5], [9, 200, 31, 7, 7, 64, 120, 3, 88], [17, 4, 250], [1, 2, 3, 4, 5, 6]]


@pytest.fixture(autouse=True)
def drafts(monkeypatch):
    """Rounds take these lengths in turn, whatever the clock says."""
    lengths, turns = [4], itertools.count()
    monkeypatch.setattr(DraftLengths, "choose", lambda *_: (lengths[next(turns) % len(lengths)], 1))
    return lengths


def assert_greedy(full_logits, model, prompts, outputs, **depth):
    for prompt, new in zip(prompts, outputs, strict=True):
        logits = full_logits(model, prompt + new, **depth)
        assert logits[len(prompt) - 1 : -1].argmax(-1).tolist() == new


def test_unequal_prompts_decode_greedily_up_to_the_context_limit(random_model, full_logits, family):
    model = random_model(family)
    outputs = generate(model, PROMPTS, 23, stop_tokens=())
    assert [len(new) for new in outputs] == [23] * 4
    assert_greedy(full_logits, model, PROMPTS, outputs)


def test_depth_and_schedule_are_chosen_at_the_call(random_model, full_logits):
    model, trained = random_model("loopformer"), generate(random_model("loopformer"), PROMPTS, 12)
    for depth in ({"loops": 2}, {"schedule": [0.7, 0.2, 0.1]}):
        outputs = generate(model, PROMPTS, 12, **depth)
        assert outputs != trained
        assert_greedy(full_logits, model, PROMPTS, outputs, **depth)


def test_an_output_does_not_depend_on_its_batch(random_model):
    model = random_model("ouro")
    for options in ({}, {"temperature": 1.0, "seed": 3}):
        together = generate(model, PROMPTS, 12, **options)
        assert generate(model, PROMPTS[::-1], 12, batch_size=1, **options) == together[::-1]


def test_samples_differ_by_seed_and_between_copies_of_a_prompt(random_model):
    draws = [
        tuple(new)
        for seed in (0, 1)
        for new in generate(random_model("ouro"), [[5]] * 4, 12, temperature=1.0, seed=seed)
    ]
    assert len(set(draws)) == 8


@pytest.mark.compiled
def test_new_prompts_and_lengths_compile_nothing(random_model):
    model = random_model("ouro")
    generate(model, PROMPTS, 12)
    before = decoding.prefill._cache_size(), decoding.decode_in_lockstep._cache_size()
    generate(model, [[3] * 14, [8, 1], [2]], 7, stop_tokens=[4], on_output=lambda *_: None)
    assert (decoding.prefill._cache_size(), decoding.decode_in_lockstep._cache_size()) == before


@pytest.mark.parametrize("speculate", [None, 2])
def test_an_output_ends_with_its_first_stop_token(random_model, speculate):
    model = random_model("ouro")
    endless = generate(model, PROMPTS, 20, stop_tokens=())
    stops = {endless[0][5], endless[1][0]}
    expected = [
        new[: next((i + 1 for i, token in enumerate(new) if token in stops), None)]
        for new in endless
    ]
    assert generate(model, PROMPTS, 20, stop_tokens=list(stops), speculate=speculate) == expected


def test_end_of_text_stops_by_default(random_model):
    model, options = random_model("ouro"), {"temperature": 100.0, "batch_size": 4}
    outputs = generate(model, [[5]] * 40, 30, **options)
    ended = [new for new in outputs if len(new) < 30]
    assert ended and all(new.index(model.tokenizer.end_of_text) == len(new) - 1 for new in ended)


@pytest.fixture
def rounds(monkeypatch):
    """The rows' lengths before each round of a streamed call."""
    lengths, decode = [], engine.decode_in_lockstep

    def noted(*arguments):
        lengths.append(np.array(arguments[-2].lengths))
        return decode(*arguments)

    monkeypatch.setattr(generation, "STREAM_SECONDS", 0)
    monkeypatch.setattr(engine, "decode_in_lockstep", noted)
    return lengths


def ignore(index, so_far):
    pass


@pytest.mark.parametrize("family", ["ouro", "huginn", "loopformer", "memory"])
def test_speculation_gives_the_plain_greedy_output(random_model, family, rounds):
    model = random_model(family)
    drafted = generate(model, PROMPTS, 23, stop_tokens=(), speculate=2, on_output=ignore)
    assert 5 < len(rounds) < 23  # Some drafts were kept, and some refused.
    assert drafted == generate(model, PROMPTS, 23, stop_tokens=())


def test_a_perfect_draft_with_its_own_cache_is_kept_even_after_a_pause(
    random_model, monkeypatch, drafts
):
    tallies, drafts[:] = [], [4, 0, 0, 0, 0, 0, 4, 4]
    monkeypatch.setattr(engine, "_require_shallower", lambda speculate, loops: None)
    monkeypatch.setattr(lockstep, "REDRAFTED", 4)
    monkeypatch.setattr(DraftLengths, "note", lambda *given: tallies.append(given[-1]))
    generate(random_model("loopformer"), PROMPTS, 20, stop_tokens=(), speculate=3)
    assert tallies == [Tally(1, kept=len(PROMPTS) * length, refused=0) for length in drafts]


@pytest.mark.parametrize(
    ("family", "rule"), [("loopformer", {}), ("ouro", {"readout": "gate", "threshold": 0.6})]
)
def test_no_change_of_length_changes_a_sample(random_model, drafts, family, rule):
    model, drafts[:] = random_model(family), [4, 0, 0, 1, 0]
    options = {"temperature": 1.0, "batch_size": 2, "return_depths": True, **rule}
    drafted = generate(model, PROMPTS, 16, speculate=2, **options)
    assert drafted == generate(model, PROMPTS, 16, **options)


def test_refused_guesses_are_counted_once_for_each_row_and_round(random_model, monkeypatch, rounds):
    tallies = []
    monkeypatch.setattr(DraftLengths, "note", lambda *given: tallies.append(given[-1]))
    generate(random_model("ouro"), PROMPTS, 23, stop_tokens=(), speculate=2)
    expected = [Tally(1, sum(added - 1), sum(added < 5)) for added in np.diff(rounds[:4], axis=0)]
    assert tallies[:3] == expected and any(tally.refused for tally in expected)


def test_a_stream_is_given_every_token_however_many_the_decoder_made_at_once(random_model):
    model, seen = random_model("ouro"), []
    [new] = generate(model, [[5]], 20, stop_tokens=(), on_output=lambda _, x: seen.append(x))
    assert seen == [new[:count] for count in range(1, 21)]
    assert generate(model, [[5]], 20, stop_tokens=(), on_output=lambda _, x: len(x) == 11) == [
        new[:11]
    ]


@pytest.mark.compiled  # It decodes thousands of rows.
def test_speculative_samples_follow_the_full_models_distribution(random_model, full_logits, drafts):
    model, prompt, count, drafts[:] = random_model("ouro"), PROMPTS[2], 2048, [2]

    def chances(tokens, loops):
        logits = full_logits(model, tokens, loops=loops)[-1].astype(np.float64)
        best = np.argsort(logits)[-3:]
        return dict(zip(best.tolist(), special.softmax(logits[best] / 0.7), strict=True))

    def pairs(loops):
        first = chances(prompt, loops).items()
        return {(a, b): p * q for a, p in first for b, q in chances([*prompt, a], loops).items()}

    options = {"temperature": 0.7, "top_k": 3, "stop_tokens": (), "batch_size": 256}
    outputs = generate(model, [prompt] * count, 2, speculate=2, lookahead=2, **options)
    expected, draft = pairs(3), pairs(2)
    observed = [outputs.count(list(pair)) for pair in expected]
    assert sum(observed) == count
    assert stats.chisquare(observed, [count * p for p in expected.values()]).pvalue > 0.01
    assert sum(abs(p - draft.get(pair, 0)) for pair, p in expected.items()) > 0.2


def test_speculation_gives_the_plain_samples_for_a_seed(random_model):
    model, options = random_model("ouro"), {"temperature": 1.0, "seed": 5}
    drafted = generate(model, PROMPTS, 20, speculate=1, **options)
    assert drafted == generate(model, PROMPTS, 20, **options)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (0.5, None, None, [1, 16, 4, 9]),
        (None, 2, None, [0, 4, 0, 3]),
        (None, None, 0.75, [0, 4, 2, 3]),
        (None, 3, 0.75, [0, 4, 0, 3]),
        (None, 99, 0.01, [0, 1, 0, 0]),
        (0, None, None, [0, 1, 0, 0]),
    ],
)
def test_the_sampler_draws_from_the_trimmed_distribution(temperature, top_k, top_p, weights):
    row, logits = Sampling.checked(temperature, top_k, top_p), np.log([0.1, 0.4, 0.2, 0.3])
    # With every part, as when other rows need them.
    draw = jax.jit(
        jax.vmap(Sampler(draws=True, candidates=4, searches=True), in_axes=(None, None, 0))
    )
    tokens, log_probs = draw(logits, row, jax.random.split(jax.random.key(0), 8000))
    np.testing.assert_allclose(np.exp(log_probs), np.take(weights, tokens) / sum(weights), 1e-5)
    shares = np.bincount(tokens, minlength=4) / 8000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.02)
    assert ((shares == 0) == np.equal(weights, 0)).all()


def test_a_log_chance_over_a_large_and_odd_vocabulary():
    logits = 3 * np.random.default_rng(0).standard_normal(50257, np.float32)
    logits[::3] = -np.inf
    expected = special.log_softmax(logits.astype(float))[-2]
    assert jax.jit(log_chance)(logits, len(logits) - 2) == pytest.approx(expected, abs=1e-5)


def test_top_p_keeps_what_sorting_would_and_sorts_nothing():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(200, 500)) * rng.uniform(0.1, 8, (200, 1))
    logits[:50], logits[40:90, ::3] = logits[:50].round(), -np.inf  # Ties, and banned tokens.
    logits = (logits - logits.max(1, keepdims=True)).astype(np.float32)
    top_p = rng.choice([1e-9, 0.3, 0.9, 0.99], 200)
    ordered = -np.sort(-logits).astype(float)
    chances = special.softmax(ordered, 1)
    expected = np.where(chances.cumsum(1) - chances < top_p[:, None], ordered, 0).min(1)

    sampler = Sampler.serving([Sampling(1.0, top_p=0.9)], vocab=500)
    least = jax.jit(jax.vmap(lambda x, p: sampler._least_kept(x, Sampling(1.0, top_p=p))))
    np.testing.assert_array_equal(least(logits, top_p), expected)
    program = least.lower(logits, top_p).as_text()
    assert "top_k" not in program and "stablehlo.sort" not in program


def test_a_mesh_gives_the_same_output(random_model):
    sharded = generate(random_model("ouro", (2, 2, 2)), PROMPTS[:3], 12, speculate=2)
    assert sharded == generate(random_model("ouro"), PROMPTS[:3], 12)


def test_text_streams_without_splitting_a_character(random_model):
    model, seen = random_model("ouro"), {index: [] for index in range(4)}
    prompts, options = ["é", "", "abc", "日本"], {"temperature": 5.0}
    texts = generate(model, prompts, 24, on_output=lambda i, text: seen[i].append(text), **options)
    ids = [list(prompt.encode()) or [model.tokenizer.end_of_text] for prompt in prompts]
    assert texts == [model.tokenizer.decode(new) for new in generate(model, ids, 24, **options)]
    assert any(127 < ord(character) < 0xFFFD for character in "".join(texts))
    for index, text in enumerate(texts):
        assert seen[index][-1] == text and all(text.startswith(part) for part in seen[index])


def test_the_callback_can_end_one_output(random_model):
    model = random_model("ouro")
    whole = generate(model, PROMPTS, 9, stop_tokens=())
    cut = generate(
        model, PROMPTS, 9, stop_tokens=(), on_output=lambda i, new: (i, len(new)) == (1, 3)
    )
    assert cut == [whole[0], whole[1][:3], *whole[2:]]


def test_nothing_asked_gives_nothing(random_model):
    assert generate(random_model("ouro"), []) == []
    assert generate(random_model("ouro"), PROMPTS, 0) == [[]] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": [[1], [1] * 40]}, "Prompt 1 has 40 tokens.*context limit of 32. Shorten it."),
        ({"prompts": [[1] * 29]}, "at most 3 new tokens"),
        ({"prompts": [[]]}, "empty"),
        ({"prompts": [1, 2]}, r"such as \[ids\]"),
        ({"prompts": "text"}, r"write \[text\]"),
        ({"prompts": ["\udc80"]}, "not valid Unicode"),
        ({"prompts": [[257]]}, "vocabulary has ids 0 to 256"),
        ({"max_new_tokens": -1}, "max_new_tokens must be"),
        ({"loops": 0}, "loops must be"),
        ({"loops": 4}, "step scales for only 3 loops"),
        ({"loops": 3, "schedule": [0.5, 0.5]}, "disagrees"),
        ({"schedule": [0.5, 0.6]}, "must sum to 1"),
        ({"temperature": -1}, "temperature must be"),
        ({"top_k": 0}, "top_k must be"),
        ({"temperature": 0, "top_k": 3}, "top_k has no effect"),
        ({"temperature": 0, "top_p": 1.0}, "top_p has no effect"),
        ({"seed": 0}, "seed has no effect"),
        ({"lookahead": 4}, "lookahead has no effect"),
        ({"delay": 0}, "delay needs a readout"),
        ({"top_p": 1.5}, "top_p must be"),
        ({"speculate": 3}, "less than the 3 loop"),
        ({"speculate": True}, "speculate must be"),
        ({"stop_tokens": [300]}, "stop_tokens must be"),
        ({"model": "a/name"}, "loopjax.load"),
    ],
)
def test_mistakes_are_named(random_model, arguments, message):
    usual = {"model": random_model("memory"), "prompts": [[1]], "max_new_tokens": 4}
    with pytest.raises(UserError, match=message):
        generate(**usual | arguments)
