"""Edits, observers, first states and warm starts, against the full pass for each new token."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import loopjax
from loopjax import UserError, generate

pytestmark = pytest.mark.interpreted

PROMPTS = [[5], [9, 200, 31, 7, 7, 64, 120, 3, 88], [17, 4, 250]]
NEW, CONTEXT, WIDTH = 6, 32, 16
VECTORS = np.random.default_rng(0).standard_normal((3, 1, WIDTH), np.float32)


def reference(model, prompt, first=None, warm_start=False, **options):
    """New tokens, their log-probabilities, and the last pass."""
    tokens, log_probs = list(prompt), []
    starts = np.zeros((1, CONTEXT, WIDTH), np.float32) + (0 if first is None else first)
    for last in range(len(prompt) - 1, len(prompt) + NEW - 1):
        output = model([tokens + [0] * (CONTEXT - len(tokens))], state=starts.copy(), **options)
        scores = special.log_softmax(np.asarray(output.logits)[0, last])
        tokens.append(int(scores.argmax()))
        log_probs.append(scores.max())
        if warm_start:
            starts[0, last + 1] = output.state[0, last]
    return tokens[len(prompt) :], log_probs, output


def assert_same(written, tokens, log_probs):
    assert written.output == tokens
    np.testing.assert_allclose(written.log_probs, log_probs, atol=1e-4)


def patch(carry, at, old, new):
    """The prompt's first token and the second new one."""
    chosen = (at.position == 0) | (at.position == at.prompt_length + 1)
    return carry, jnp.where(chosen & (at.iteration == 2), VECTORS[0, 0], new)


@pytest.mark.parametrize("options", [{"warm_start": True}, {"speculate": 1}], ids=str)
def test_an_edit_and_an_observer_meet_each_token_as_in_the_full_pass(random_model, options):
    model, hooks = random_model("huginn"), {"edit": patch, "observe": loopjax.Trace()}
    outputs = generate(model, PROMPTS, NEW, stop_tokens=(), **hooks, **options)
    for prompt, written in zip(PROMPTS, outputs, strict=True):
        where = np.isin(np.arange(CONTEXT), [0, len(prompt) + 1])[None]
        hooks["edit"] = loopjax.Swap(VECTORS[:1], where, 2)
        *expected, last = reference(model, prompt, None, "warm_start" in options, **hooks)
        assert_same(written, *expected)
        traces = np.asarray(last.observed)[:, 0, len(prompt) - 1 :][:, :NEW]
        np.testing.assert_allclose(written.observed, traces.swapaxes(0, 1), atol=1e-4)


@pytest.mark.parametrize("exit", [{}, {"readout": "entropy", "threshold": 4.85}], ids=str)
def test_a_first_state_and_a_warm_start_are_those_of_the_full_pass(random_model, exit):
    model, seen = random_model("huginn"), set()
    for states, warm_start in ((VECTORS, False), (None, True), (VECTORS, True)):
        options = {"state": states, "warm_start": warm_start, "return_log_probs": True}
        outputs = generate(model, PROMPTS, NEW, stop_tokens=(), **options, **exit)
        for index, written in enumerate(outputs):
            first = None if states is None else states[index]
            assert_same(written, *reference(model, PROMPTS[index], first, warm_start, **exit)[:2])
            seen.add(round(sum(written.log_probs), 3))
    assert len(seen) == 9


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("ouro", {"warm_start": True}, "warm_start would erase each token"),
        ("ouro", {"state": VECTORS}, "state would erase each token"),
        ("huginn", {"warm_start": True, "speculate": 1}, "Leave out speculate or warm_start"),
        ("huginn", {"state": VECTORS[:2]}, r"have the shapes \(3, 1, 16\)"),
        ("huginn", {"state": VECTORS[:, 0]}, "one position's state"),
        ("huginn", {"edit": patch, "readout": "fixed", "threshold": 1}, "takes no edit"),
        ("huginn", {"edit": loopjax.Freeze(np.ones((1, 9), int))}, "at.position"),
        ("huginn", {"observe": loopjax.Capture(np.ones((1, 16), int))}, "at.position"),
        ("huginn", {"observe": loopjax.Trace(lambda x: x[:, -1])}, "one token's state"),
    ],
)
def test_what_has_no_meaning_is_refused(random_model, family, options, message):
    with pytest.raises(UserError, match=message):
        generate(random_model(family), PROMPTS, NEW, **options)
