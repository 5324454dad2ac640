"""How much of its loop a training step runs, on average over many steps' draws of depth."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from loopjax.config.depth import DepthConfig
from loopjax.parallel.mesh import row_shards
from loopjax.planning.inputs import Shapes
from loopjax.recurrence.expected import Expected
from loopjax.recurrence.loop import branch_choices
from loopjax.recurrence.plan import Plan
from loopjax.training.depth import draw_depths
from loopjax.training.step import Learner

SAMPLED_PLANS = 4096


def expected_of(learner: Learner, batch: Shapes) -> Expected:
    """A task that sets each batch's depth is taken at its greatest, the model's."""
    config, loops = learner.config, learner.loops
    batch_loops = loops if "loops" in batch else None
    drawn = expected_depth(config.depth, loops, batch_loops, config.train.batch_size)
    # At a fixed depth, only a pass that the objective draws for itself is left to chance.
    is_fixed = len(drawn.shares) == 1 and config.depth.kind == "fixed"
    if is_fixed and hasattr(learner.objective, "own_pass"):
        return _expected_own_pass(learner, learner.objective.own_pass, round(drawn.loops))
    return drawn


@functools.cache
def expected_depth(
    depth: DepthConfig, loops: int, batch_loops: int | None, rows: int = 1
) -> Expected:
    names: list[str] = []

    def choices(key: jax.Array) -> jax.Array:
        names[:], choice = branch_choices(draw_depths(depth, loops, key, rows, batch_loops).plan)
        return choice

    taken = _sampled(choices, max(SAMPLED_PLANS // rows, 64) if depth.by_row else SAMPLED_PLANS)
    counts = {name: float((taken == index).sum(1).mean()) for index, name in enumerate(names)}
    shares = [count / taken.shape[1] for count in counts.values()]
    return Expected(shares, taken.shape[1] - counts.get("skip", 0), counts["run"])


def _expected_own_pass(learner: Learner, own_pass: Callable, loops: int) -> Expected:
    """Each device sorts its rows by depth, and a micro-batch runs as long as its deepest row."""
    train, longest = learner.config.train, 0

    def depths(key: jax.Array) -> jax.Array:
        nonlocal longest
        batch = {"plan": Plan.fixed(loops), "weights": np.zeros((train.batch_size, 1))}
        plan, by_row = own_pass(learner.skeleton, batch, key)
        longest = plan.max_loops
        return jnp.broadcast_to(by_row.ravel(), train.batch_size)

    shape = (SAMPLED_PLANS, row_shards(learner.mesh))
    rows = np.sort(_sampled(depths, SAMPLED_PLANS).reshape(*shape, -1))
    mean = float(rows.reshape(*shape, train.micro_batches, -1).max((1, 3)).mean())
    return Expected((mean / longest, 1 - mean / longest), mean, mean)


def _sampled(draw: Callable[[jax.Array], Any], steps: int) -> np.ndarray:
    # The mesh that is being planned for has no devices that could run this.
    with jax.set_mesh(None):
        return np.asarray(jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), steps)))
