import jax
import numpy as np
import pytest

import loopjax
from loopjax.config.run import parse_config
from loopjax.model.token_flops import forward_flops
from loopjax.training.depth import draw_depths
from loopjax.training.example_flops import logged_flops

pytestmark = pytest.mark.interpreted


@pytest.mark.parametrize(
    "depth",
    [
        {"kind": "poisson", "gradient_loops": 3},
        {"kind": "plain_poisson", "gradient_loops": 3, "by_row": True},
        {"kind": "progressive"},
    ],
)
def test_a_logged_mean_costs_what_its_steps_did(depth):
    changes = {f"depth.{key}": value for key, value in depth.items()}
    run = parse_config(loopjax.load_config("lm:smoke", changes | {"model.vocab_size": 11}))
    model, length = run.transformer, 8

    def step(key):
        drawn = draw_depths(run.depth, model.loops, key, 4)
        return drawn, drawn.gradient_loops

    drawn, gradient_loops = jax.jit(jax.vmap(step))(jax.random.split(jax.random.key(0), 50))
    # Each row of each step, iteration by iteration.
    waits = np.zeros((50, 4)) if drawn.waits is None else np.asarray(drawn.waits)
    begun = np.arange(drawn.plan.time.shape[1]) >= waits[..., None]
    runs = begun & np.asarray(drawn.plan.active)[:, None]
    backward = runs & np.asarray(drawn.plan.keeps_gradient)[:, None]
    each = [
        forward_flops(model, length, there) + 2 * forward_flops(model, length, back)
        for there, back in zip(runs.sum(-1).ravel(), backward.sum(-1).ravel(), strict=True)
    ]
    row = {"loops": float(drawn.loops.mean()), "gradient_loops": float(gradient_loops.mean())}
    assert logged_flops(run, model, length, row) == pytest.approx(length * np.mean(each))
