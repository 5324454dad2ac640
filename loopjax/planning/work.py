"""How often a training step takes each branch of its loop."""

import jax
import numpy as np

from loopjax.config.depth import DepthConfig
from loopjax.recurrence.loop import branch_choices
from loopjax.training.depth import draw_plan

SAMPLED_PLANS = 4096


def branch_shares(depth: DepthConfig, loops: int, batch_loops: int | None) -> list[float]:
    """How often an iteration takes each branch of the loop, over many steps' draws of depth."""
    names: list[str] = []

    def choices(key: jax.Array) -> jax.Array:
        names[:], choice = branch_choices(draw_plan(depth, loops, key, batch_loops)[0])
        return choice

    taken = np.ravel(jax.jit(jax.vmap(choices))(jax.random.split(jax.random.key(0), SAMPLED_PLANS)))
    return (np.bincount(taken, minlength=len(names)) / taken.size).tolist()
