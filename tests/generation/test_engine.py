"""Requests that come at any time, each with its own settings, against the pass without a cache."""

import itertools
import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import special

import loopjax
from loopjax import Engine, UserError
from loopjax.generation import decoding
from loopjax.generation import engine as engine_module

pytestmark = pytest.mark.interpreted

PROMPTS = [[5], [9, 200, 31, 7, 7, 64, 120, 3, 88], [17, 4, 250], [1, 2, 3, 4, 5, 6]]
PROGRAMS = decoding.prefill, decoding.decode_in_lockstep, decoding.decode_at_own_depths
DEPTHS = {
    "huginn": [
        {},
        {"loops": 2},
        {"readout": "entropy", "threshold": 4.85},
        {"readout": "entropy", "threshold": 4.9, "delay": 1},
        {"readout": "fixed", "threshold": 1},
    ],
    "loopformer": [{}, {"loops": 2}, {"schedule": [0.7, 0.2, 0.1]}],
    "memory": [{}, {"loops": 2}],
}
SAMPLINGS = [
    {"temperature": 0.8, "top_k": 5, "seed": 1},
    {},
    {"temperature": 1.5, "seed": 2, "stop_tokens": range(100)},
    {"top_p": 0.6, "seed": 3},
]


def finish(engine):
    while engine.unfinished:
        engine.step()


def chances(logits, temperature=None, top_k=None, top_p=None, seed=None, stop_tokens=None):
    if seed is None:
        return np.arange(len(logits)) == logits.argmax()
    order = np.argsort(-logits)[:top_k]
    p = special.softmax(logits[order] / (temperature or 1))
    p *= p.cumsum() - p < (top_p or 2)
    return np.bincount(order, p / p.sum(), len(logits))


def drawn(logits, request, settings):
    """Each token's chance, and the token that the request's keys give."""
    key = jax.random.wrap_key_data(request.key, impl="threefry2x32")
    for position, own in enumerate(logits, len(request.prompt) - 1):
        p, noise = (
            chances(own, **settings),
            jax.random.gumbel(jax.random.fold_in(key, position), 257),
        )
        token = np.argmax(p * np.exp(np.asarray(noise)))
        yield token, p[token]


@pytest.mark.parametrize("family", DEPTHS)
def test_requests_that_join_at_any_time_get_what_the_full_pass_gives_each(random_model, family):
    model, asked = random_model(family), []
    readouts = ["entropy", "fixed"] if family == "huginn" else []
    engine = Engine(model, batch_size=3, readouts=readouts)
    for index in range(10):
        depth, sampling = DEPTHS[family][index % len(DEPTHS[family])], SAMPLINGS[index % 4]
        request = engine.submit(PROMPTS[index % 4], 4 + index, **depth, **sampling)
        asked.append((request, depth, sampling))
        engine.step(0)
    assert engine.unfinished > 3
    finish(engine)

    for request, depth, sampling in asked:
        tokens = request.prompt + request.tokens
        full = model([tokens + [0] * (32 - len(tokens))], **depth)
        places = slice(len(request.prompt) - 1, len(tokens) - 1)
        logits = np.asarray(full.logits, float)[0, places]
        expected, p = zip(*drawn(logits, request, sampling), strict=True)
        assert request.output == list(expected)
        np.testing.assert_allclose(
            request.sampling_log_probs, np.log(np.array(p, float)), atol=1e-4
        )
        own = special.log_softmax(logits, -1)[range(len(logits)), request.tokens]
        np.testing.assert_allclose(request.log_probs, own, atol=1e-4)
        loops = full.exit_loops[0, 0, places] if "readout" in depth else depth.get("loops", 3)
        assert (np.array(request.depths) == loops).all()
        stops = request.tokens[-1] in sampling.get("stop_tokens", [256])
        assert request.finish_reason == ("stop" if stops else "length")
        assert stops or len(request.tokens) == request.max_new_tokens
    assert {request.finish_reason for request, *_ in asked} == {"stop", "length"}
    assert not readouts or len(set(asked[2][0].depths + asked[7][0].depths)) > 1


@pytest.mark.compiled
def test_other_settings_and_weights_compile_nothing(random_model):
    model = random_model("huginn")
    other = jax.tree.map(lambda x: 1.5 * x, model)
    engine = Engine(model, batch_size=3, readouts=["entropy", "fixed"])

    def run(**options):
        request = engine.submit(PROMPTS[2], 6, readout="entropy", **options)
        finish(engine)
        return request

    options = {"threshold": 4.9, "loops": 2, "top_k": 5, "seed": 1}
    first, compiled = run(**options), [program._cache_size() for program in PROGRAMS]
    run(threshold=1.0, delay=2, loops=1, top_k=40, top_p=0.5, temperature=3, seed=9, stop="a")
    engine.use_weights(other)
    swapped = run(**options)
    assert [program._cache_size() for program in PROGRAMS] == compiled

    engine = Engine(other, batch_size=3, readouts=["entropy", "fixed"])
    assert swapped.log_probs == run(**options).log_probs != first.log_probs
    with pytest.raises(UserError, match="another config"):
        engine.use_weights(random_model("ouro"))
    engine.submit([5], 20, readout="entropy", **options)
    engine.step(0)
    with pytest.raises(UserError, match="Requests are running"):
        engine.use_weights(model)


def test_a_request_that_fails_or_is_cancelled_leaves_nothing_in_its_row(random_model):
    model = random_model("ouro")
    [expected] = loopjax.generate(model, [[5]], 6, batch_size=1)
    damaged = jax.tree.map(lambda x: x, model)
    damaged.embedding[...] = model.embedding[...].at[200].set(np.nan)
    engine = Engine(damaged, batch_size=1)
    failing, running, waiting, last = (engine.submit(x, 6) for x in ([200] * 20, [1], [2], [5]))
    assert engine.step(0) == [failing] and engine.step(0) == [running]
    engine.cancel(running), engine.cancel(waiting)
    finish(engine)
    assert (failing.finish_reason, failing.tokens) == ("not_finite", [])
    assert (running.finish_reason, len(running.tokens), waiting.tokens) == ("cancelled", 1, [])
    assert last.output == expected and engine.step() == []


@pytest.mark.parametrize(
    ("made", "depths"), [({}, [{}, {"loops": 2}, {}]), ({"speculate": 1}, [{}, {}, {}])]
)
def test_alternatives_are_the_likeliest_tokens_of_the_full_pass(
    random_model, full_logits, made, depths
):
    model = random_model("ouro")
    engine = Engine(model, batch_size=2, alternatives=3, **made)
    requests = [
        engine.submit(PROMPTS[count], 5, alternatives=count, **depth)
        for count, depth in zip((0, 3, 2), depths, strict=True)
    ]
    finish(engine)
    assert requests[0].alternatives == []
    for request, depth, count in zip(requests[1:], depths[1:], (3, 2), strict=True):
        logits = full_logits(model, request.prompt + request.tokens, **depth).astype(float)
        rows = special.log_softmax(logits[len(request.prompt) - 1 : -1], -1)
        for row, found, own in zip(rows, request.alternatives, request.log_probs, strict=True):
            assert list(found) == np.argsort(-row)[:count].tolist()
            np.testing.assert_allclose(list(found.values()), row[list(found)], atol=1e-4)
            assert max(found.values()) == own


def test_a_short_request_does_not_lengthen_the_next_step(random_model, monkeypatch):
    """By this clock every call takes a step's whole time, so the next may do no more rounds."""
    clock = SimpleNamespace(perf_counter=itertools.count().__next__)
    monkeypatch.setattr(engine_module, "time", clock)
    engine = Engine(random_model("ouro"), batch_size=1)
    for count, seconds in [(1, 1), (2, 16)]:
        engine.submit([5], count, stop_tokens=[])
        engine.step(seconds)
    long = engine.submit([5], 30, stop_tokens=[])
    engine.step(1)
    assert len(long.tokens) == 2


def test_generate_gives_the_engines_text_and_log_probabilities(random_model):
    model, options = random_model("ouro"), {"temperature": 1.0, "seed": 3}
    [written] = loopjax.generate(model, ["abc"], 12, return_log_probs=True, **options)
    engine, seen = Engine(model, batch_size=1), []
    request = engine.submit("abc", 12, **options)
    while engine.unfinished:
        seen += [each.output for each in engine.step(0)]
    assert len(seen) == 12 and all(written.output.startswith(text) for text in seen)
    assert (request.output, request.log_probs) == (written.output, written.log_probs)
    np.testing.assert_allclose(written.sampling_log_probs, written.log_probs, atol=1e-5)


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("rows", "depths"), [(1, [{}]), (1, [{"loops": 2}]), (2, [{}, {"loops": 2}])]
)
def test_decoding_never_copies_its_cache(random_model, monkeypatch, rows, depths):
    def inspect(*arguments):
        raise StopIteration(getattr(decoding, name).lower(*arguments).compile().as_text())

    name = "decode_in_lockstep" if rows == 1 else "decode_at_own_depths"
    monkeypatch.setattr(engine_module, name, inspect)
    engine = Engine(random_model("ouro"), batch_size=rows)
    for depth in depths:
        engine.submit([5], 2, **depth)
    with pytest.raises(StopIteration) as caught:
        engine.step()
    cache = rf"f32\[{rows},(1,)?3,2,32,8\]\S* "
    assert re.search(cache, caught.value.value)
    assert not re.search(cache + r"(copy|transpose)\(", caught.value.value)


@pytest.mark.parametrize(
    ("made", "asked", "message"),
    [
        ({}, {"loops": 4}, "raise the engine's max_loops"),
        ({}, {"readout": "gate", "threshold": 0.5}, "Add it to the engine's readouts"),
        ({}, {"temperature": 1.0}, "needs a seed"),
        ({"max_length": 8}, {"max_new_tokens": 8}, "max_length of 8.*at most 7 new"),
        ({"speculate": 2}, {"loops": 2}, "less than the 2 loop"),
        ({"alternatives": 2}, {"alternatives": 3}, "raise the engine's alternatives"),
        ({"readouts": "gate"}, {}, "is a list"),
        ({"max_length": 33}, {}, "context limit"),
    ],
)
def test_mistakes_are_named(random_model, made, asked, message):
    with pytest.raises(UserError, match=message):
        Engine(random_model("ouro"), **made).submit([5], **asked)
