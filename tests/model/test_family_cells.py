"""Parcae's and HRM-Text's mechanisms, against plain loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import loopjax
from loopjax.config.depth import DepthConfig
from loopjax.data.turns import Marked
from loopjax.model.spec import RunSpec, Span, Training, objective_batch
from loopjax.tasks.answers import as_batch
from loopjax.training.depth import draw_depths

pytestmark = pytest.mark.interpreted


def assert_close(a, b):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), a, b)


def test_any_model_can_have_the_decaying_injection(make_model, tokens):
    model = make_model(injection="decay")
    [cell], context = model.groups, model.context({"inputs": tokens})
    source, size = model.embedding[...][tokens], np.log1p(np.exp(cell.step_bias[...]))
    state, block = 0, jax.jit(lambda x: cell.blocks[0](x, context, None)[0])
    for _ in range(3):
        kept = np.exp(-size * np.exp(cell.log_rate[...]))
        state = block(kept * state + size * (source @ cell.source_map.kernel[...]))
    assert_close(model(tokens).state, state)


def test_value_tables_follow_each_token_when_rows_decode_at_different_depths(
    make_model, full_logits
):
    model = make_model(cell="parcae", prelude=1, coda=1, value_tables=(0, 1, 2))
    prompts, rule = [[1, 5, 2], [7, 3, 3, 9]], {"readout": "fixed", "threshold": 2}
    for prompt, new in zip(prompts, loopjax.generate(model, prompts, 6, **rule), strict=True):
        assert (
            new
            == full_logits(model, prompt + new, loops=2)[len(prompt) - 1 : -1].argmax(-1).tolist()
        )


def test_rows_of_different_depths_get_the_gradients_that_they_would_get_alone(make_model, tokens):
    model, depths = make_model(injection="decay"), np.array([5, 1])

    @jax.jit
    @jax.grad
    def gradient(model, rows, plan, waits=None):
        span = None if waits is None else Span(first=waits[:, None] + 1)
        return model.forward({"inputs": rows}, RunSpec(plan, span)).state.mean((1, 2)).sum()

    alone = [gradient(model, tokens[[n]], loopjax.Plan.fixed(depths[n], 6, 2)) for n in range(2)]
    together = gradient(model, tokens, loopjax.Plan.fixed(5, 6, 2), 5 - depths)
    assert_close(together, jax.tree.map(jnp.add, *alone))


def test_each_row_draws_a_poisson_depth_of_at_least_one():
    config = DepthConfig("plain_poisson", by_row=True, gradient_loops=2)
    drawn = jax.jit(lambda key: draw_depths(config, 2, key, 4000))(jax.random.key(0))
    depths = drawn.plan.loops - drawn.waits
    assert drawn.loops == pytest.approx(depths.mean()) and depths.min() == 1
    poisson = np.exp(-2) * np.array([1 + 2, 2, 4 / 3])
    np.testing.assert_allclose(np.bincount(depths)[1:4] / 4000, poisson, atol=0.02)
    with pytest.raises(loopjax.UserError, match="iterations are all alike"):
        loopjax.check("loopformer:smoke", {"depth.kind": "uniform", "depth.by_row": True})


def test_hrm_texts_gradient_reaches_more_of_its_last_passes_as_training_goes(make_model, tokens):
    model = make_model(cell="hrm_text", loops=2, options={"latent_steps": 2, "gradient_passes": 5})
    context = model.context({"inputs": tokens})

    @jax.jit
    @jax.grad
    def ours(model, progress):
        batch = objective_batch(
            {"inputs": tokens},
            RunSpec(None, training=None if progress is None else Training(progress)),
        )
        return model.run(batch, loopjax.Plan.fixed(2)).state.answer.mean()

    @jax.jit
    @jax.grad
    def plain(model, keeps):
        [cell], y = model.groups, model.embedding[...][tokens]
        z = cell.first_latent[...]
        for keep, name in zip(keeps, "LLHLLH", strict=True):
            x = (cell.blocks if name == "L" else cell.answer_blocks)[0](y + z, context, None)[0]
            x = keep * x + jax.lax.stop_gradient((1 - keep) * x)
            y, z = (y, x) if name == "L" else (x, z)
        return y.mean()

    for progress, keeps in ((0.0, "000011"), (0.07, "001011"), (0.9, "011111")):
        assert_close(ours(model, progress), plain(model, np.array(list(keeps), float)))


def test_each_packed_example_reads_its_own_prompt_in_both_directions(make_model):
    model = make_model(cell="hrm_text", loops=1, visibility="prefix", options={"latent_steps": 1})
    examples = [Marked(np.arange(1, 6) * n % 11, np.arange(5) >= n) for n in (2, 3)]
    batch = as_batch([examples], 1, 10, prefixes=True)
    packed = jax.jit(lambda: model.output(batch, loopjax.Plan.fixed(1), None, None).logits)()
    alone = model(np.stack([each.ids[:-1] for each in examples]), prefix=[2, 3]).logits
    assert_close(packed[0, :8], alone.reshape(8, -1))
