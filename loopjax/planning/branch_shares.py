"""How often a training step takes each branch of its loop."""

import jax
import numpy as np

from loopjax.config.depth import DepthConfig
from loopjax.recurrence.loop import branch_choices
from loopjax.training.depth import draw_depths

SAMPLED_PLANS = 4096


def branch_shares(
    depth: DepthConfig, loops: int, batch_loops: int | None, rows: int = 1
) -> list[float]:
    """How often an iteration takes each branch of the loop, over many steps' draws of depth."""
    names: list[str] = []

    def choices(key: jax.Array) -> jax.Array:
        names[:], choice = branch_choices(draw_depths(depth, loops, key, rows, batch_loops).plan)
        return choice

    steps = max(SAMPLED_PLANS // rows, 64) if depth.by_row else SAMPLED_PLANS
    taken = np.ravel(jax.jit(jax.vmap(choices))(jax.random.split(jax.random.key(0), steps)))
    return (np.bincount(taken, minlength=len(names)) / taken.size).tolist()
