"""The contrast between loops, against two full passes for each new token."""

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import special

import loopjax
from loopjax import UserError, generate
from loopjax.layers.parameters import named_parameters, with_parameters

pytestmark = pytest.mark.interpreted

PROMPTS = [[5], [9, 200, 31, 7, 7, 64, 120, 3, 88], [17, 4, 250]]
NEW = 5


@pytest.fixture
def reference(full_logits):
    def write(model, prompt, weight, loops=None):
        """Greedy tokens, and their log-probabilities without the contrast."""
        tokens, log_probs = list(prompt), []
        for _ in range(NEW):
            last, first = (full_logits(model, tokens, loops=n)[-1] for n in (loops, 1))
            tokens.append(int(((1 + weight) * last - weight * first).argmax()))
            log_probs.append(special.log_softmax(last)[tokens[-1]])
        return tokens[len(prompt) :], log_probs

    return write


@pytest.mark.parametrize(
    ("family", "options"),
    [("ouro", {}), ("huginn", {"speculate": 1, "observe": loopjax.Trace()})],
    ids=["no coda", "coda"],
)
def test_tokens_are_those_of_two_full_passes(random_model, reference, family, options):
    model, options = random_model(family), options | {"stop_tokens": (), "return_log_probs": True}
    outputs = generate(model, PROMPTS, NEW, contrast=4.0, **options)
    for prompt, written in zip(PROMPTS, outputs, strict=True):
        tokens, log_probs = reference(model, prompt, 4.0)
        assert written.output == tokens
        np.testing.assert_allclose(written.log_probs, log_probs, atol=1e-4)
    assert [x.output for x in outputs] != [reference(model, x, 0)[0] for x in PROMPTS]


def test_each_request_of_an_engine_has_its_own_contrast(random_model, reference, full_logits):
    model = random_model("huginn")
    assert model.config.coda
    engine = loopjax.Engine(model, batch_size=2, contrasts=True, readouts=["entropy"])
    cases = [(PROMPTS[1], 4.0, None), (PROMPTS[0], 0, None), (PROMPTS[2], 8.0, 2)]
    exit = {"readout": "entropy", "threshold": 4.85, "stop_tokens": ()}
    leaving = engine.submit(PROMPTS[2], NEW, **exit)
    greedy = [engine.submit(x, NEW, contrast=w, loops=n, stop_tokens=()) for x, w, n in cases]
    drawn = engine.submit(PROMPTS[1], NEW, contrast=0.5, temperature=1.0, seed=0, stop_tokens=())
    while engine.unfinished:
        engine.step(None)
    assert [x.tokens for x in greedy] == [reference(model, *case)[0] for case in cases]
    assert [leaving.tokens] == generate(model, PROMPTS[2:], NEW, **exit)
    text = PROMPTS[1] + drawn.tokens[:-1]
    last, first = (full_logits(model, text, loops=n)[-NEW:] for n in (None, 1))
    chances = special.log_softmax(1.5 * last - 0.5 * first, -1)[range(NEW), drawn.tokens]
    np.testing.assert_allclose(drawn.sampling_log_probs, chances, atol=1e-4)


def test_a_contrast_of_zero_changes_no_bit_even_where_another_is_refused(random_model):
    model, options = random_model("loopformer"), {"temperature": 1.0, "return_log_probs": True}
    [plain], [zero] = (generate(model, [[5]], NEW, contrast=w, **options) for w in (None, 0))
    assert (plain.output, plain.sampling_log_probs) == (zero.output, zero.sampling_log_probs)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("ouro", {"contrast": -1}, "from 0 to 100"),
        ("ouro", {"contrast": float("nan")}, "from 0 to 100"),
        ("ouro", {"loops": 1}, "the last loop is the first"),
        ("ouro", {"readout": "entropy", "threshold": 1}, "With a readout"),
        ("loopformer", {}, "its steps depend on the depth"),
        ("memory", {}, "a loop of its own"),
    ],
)
def test_what_has_no_first_loop_is_refused(random_model, family, options, message):
    with pytest.raises(UserError, match=message):
        generate(random_model(family), PROMPTS, NEW, **{"contrast": 0.3} | options)


def test_an_engine_must_be_made_for_it(random_model):
    with pytest.raises(UserError, match="contrasts=True"):
        loopjax.Engine(random_model("ouro")).submit([5], NEW, contrast=0.3)


def test_under_the_last_loops_cache_the_first_loop_is_that_of_the_same_pass(random_model):
    plain = random_model("ouro")
    config = plain.config.changed(cache_sharing="last")
    skeleton = jax.eval_shape(lambda: loopjax.LoopedTransformer(config, nnx.Rngs(0)))
    model = with_parameters(skeleton, named_parameters(plain))
    for written in generate(model, PROMPTS, NEW, contrast=4.0, observe=loopjax.Trace()):
        # With a norm in the loop and no coda, the head reads the states as they are.
        logits = written.observed @ np.asarray(model.head.kernel[...])
        assert written.output == (5 * logits[:, -1] - 4 * logits[:, 0]).argmax(-1).tolist()


@pytest.mark.slow
def test_the_study_scores_no_contrast_as_validation_does(tmp_path, small_run):
    results = loopjax.study("contrast:smoke", tmp_path, small_run)
    [run] = tmp_path.glob("runs/*/seed_0")
    loss = results.where(metric="loss", contrast=0).mean()
    assert loss == pytest.approx(loopjax.read_metrics(run)[-1]["valid/loss"], abs=1e-4)
