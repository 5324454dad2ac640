"""Decoding and scoring with rings and with the last loop's cache, against single calls."""

import functools

import jax
import numpy as np
import pytest
from scipy import special

import loopjax
from loopjax import Engine, UserError
from loopjax.data.tokenizer import Tokenizer
from loopjax.evaluation.benchmarks import Request
from loopjax.evaluation.scoring import Scorer
from loopjax.generation.draft_lengths import DraftLengths
from loopjax.layers.parameters import named_parameters, skeleton_of, with_parameters

pytestmark = pytest.mark.interpreted

CONTEXT = 64
SIZES = {"vocab_size": 257, "context": CONTEXT, "width": 16, "heads": 2, "tie_head": False}
LAYERS = {"prelude": 1, "blocks": 1, "coda": 1, "loops": 3, "windows": (5, 3)}
# Shorter than a window, and longer than a ring with room for drafts.
PROMPTS = [np.random.default_rng(n).integers(0, 256, n).tolist() for n in (30, 1, 4, 9)]
ENTROPY = {"readout": "entropy", "threshold": 4.75}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def model_with(**settings):
    shapes = skeleton_of(
        loopjax.LoopedTransformer, loopjax.ModelConfig(**SIZES | LAYERS | settings)
    )
    rng = np.random.default_rng(0)
    values = {
        name: np.float32(name.endswith("gain") + 0.3 * rng.standard_normal(x.shape))
        for name, x in named_parameters(shapes).items()
    }
    model = with_parameters(shapes, jax.device_put(values))
    model.tokenizer = Tokenizer.load("bytes")
    return model


def log_probs(model, prompt, new, loops=3, **exit):
    """By one call over the whole text."""
    tokens = np.zeros((1, CONTEXT), np.int32)
    tokens[0, : len(prompt) + len(new)] = [*prompt, *new]
    told = {"prefix": len(prompt)} if model.config.cache_sharing == "last" else {}
    logits = model(tokens, plan=loopjax.Plan.fixed(loops, 3), **exit, **told).logits
    logits = np.asarray(logits)[0, len(prompt) - 1 :][: len(new)]
    return special.log_softmax(logits, -1)[range(len(new)), new]


def assert_as_in_one_call(model, engine, depths, new=12):
    """There are more requests than rows, so rows are refilled."""
    asked = list(zip(PROMPTS, depths * len(PROMPTS), strict=False))
    sampled = {"temperature": 1.0, "seed": 0, "stop_tokens": ()}
    requests = [engine.submit(prompt, new, **sampled, **depth) for prompt, depth in asked]
    while engine.unfinished:
        engine.step(None)
    for request, (prompt, depth) in zip(requests, asked, strict=True):
        expected = log_probs(model, prompt, list(request.tokens), **depth)
        assert len(expected) == new
        np.testing.assert_allclose(request.log_probs, expected, atol=1e-4)
    return requests


@pytest.mark.parametrize("sharing", ["none", "last", slow("first"), slow(2)])
def test_refilled_rows_of_several_depths_and_exits_decode_as_one_call(sharing):
    model = model_with(cache_sharing=sharing)
    engine = Engine(model, batch_size=2, readouts=["entropy"])
    requests = assert_as_in_one_call(model, engine, [ENTROPY, {}, {"loops": 2}])
    assert len(set(requests[0].depths)) > 1
    cache, slots = engine._state.cache, {"none": 3, 2: 2}.get(sharing, 1)
    assert cache.prelude[0].keys.shape[3] == 5
    assert cache.groups[0].layers[0].keys.shape[1::2] == (slots, 3)


@pytest.mark.parametrize("settings", [{}, slow({"modulation": "time_and_step"})])
def test_refused_drafts_leave_a_ring_as_it_was(settings, monkeypatch):
    """The second model's draft has a cache of its own, which falls behind and catches up."""
    turns = iter([(3, 2), (0, 4)] * 100)
    monkeypatch.setattr(DraftLengths, "choose", lambda *_: next(turns))
    monkeypatch.setattr(DraftLengths, "note", lambda *_: None)
    model = model_with(**settings)
    assert_as_in_one_call(model, Engine(model, batch_size=2, speculate=1, lookahead=3), [{}], 24)


@pytest.mark.slow
def test_depths_that_take_turns_keep_their_prompts_keys():
    model = model_with(cache_sharing="last", groups=2, windows=(4, 0))
    assert_as_in_one_call(model, Engine(model, batch_size=4), [{}, {"loops": 2}])


@pytest.mark.slow
def test_observers_and_a_contrast_see_the_prompts_last_token_as_it_was_read():
    options = {"contrast": 2.0, "observe": loopjax.Trace(), "stop_tokens": ()}
    models = model_with(), model_with(cache_sharing="last")
    own, last = (loopjax.generate(model, PROMPTS, 2, **options) for model in models)
    for a, b in zip(own, last, strict=True):
        assert a.output[0] == b.output[0]
        np.testing.assert_allclose(a.observed[0], b.observed[0], atol=1e-4)
        assert abs(a.observed[1] - b.observed[1]).max() > 1e-3


def test_the_last_cache_is_one_slot_after_a_prompt_that_reads_its_own_keys():
    tokens, last = np.array([PROMPTS[0][:10]] * 3), model_with(cache_sharing="last")
    found = np.asarray(last(tokens, prefix=np.array([0, 6, 10])).logits)
    own, one_slot = (model_with(cache_sharing=each)(tokens).logits[0] for each in ("none", 1))
    np.testing.assert_allclose(found[0], one_slot, atol=1e-4)
    np.testing.assert_allclose(found[1, :6], own[:6], atol=1e-4)
    np.testing.assert_allclose(found[2], own, atol=1e-4)
    assert abs(found[1, 6] - own[6]).max() > 0.01


@pytest.mark.parametrize("sharing", ["none", "last"])
def test_requests_that_share_a_context_are_each_scored_as_if_alone(sharing):
    """With own keys they share a row, where one answer lies between another and its context."""
    model = model_with(cache_sharing=sharing)
    pairs = [("Q: sky?", " blue"), ("Q: sky?", " black"), ("Q: sky?", " grey and wet"), ("A", ":")]
    requests = [Request(*pair) for pair in pairs]
    expected = [
        [log_probs(model, *(list(x.encode()) for x in pair), loops).sum() for pair in pairs]
        for loops in (2, 3)
    ]
    found = Scorer(model, [2, 3]).requests(requests, "test").log_probability
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_what_has_no_last_cache_is_refused():
    with pytest.raises(UserError, match="no draft can be checked in one pass"):
        Engine(model_with(cache_sharing="last"), speculate=1)
    with pytest.raises(UserError, match="one run cannot predict the results of every exit"):
        Scorer(model_with(cache_sharing="last"), 3).record([], "test", [])
    with pytest.raises(UserError, match="routes its tokens needs"):
        loopjax.ModelConfig(cell="mor_token", cache_sharing="last")
    with pytest.raises(UserError, match="'bidirectional' generates none"):
        loopjax.ModelConfig(visibility="bidirectional", cache_sharing="last")
