"""How many loops a training step runs, drawn inside the compiled step."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from loopjax.config.depth import DepthConfig
from loopjax.errors import require
from loopjax.recurrence.plan import Count, Plan, Tally


class Drawn(NamedTuple):
    plan: Plan
    # The mean depth of the rows, and the share of them whose depth had to be clipped.
    loops: Float[Array, ""]
    clipped: Float[Array, ""]
    # If each row has a depth of its own: how many of the plan's first iterations it sits out.
    waits: Int[Array, " rows"] | None = None

    @property
    def gradient_loops(self) -> Float[Array, ""]:
        """The mean number of loops that a row's gradient goes through."""
        plan = self.plan
        if plan.keeps_gradient is None:
            return self.loops
        depths = plan.loops if self.waits is None else plan.loops - self.waits
        kept = plan.keeps_gradient if plan.active is None else plan.keeps_gradient & plan.active
        return jnp.minimum(depths, kept.sum()).mean()


def draw_depths(
    config: DepthConfig,
    loops: int,
    key: PRNGKeyArray,
    rows: int,
    batch_loops: Count | None = None,
    step: Count | None = None,
) -> Drawn:
    """Rows of different depths end together, so the last iterations have the gradient for all."""

    def draw(key: PRNGKeyArray) -> tuple[Plan, Bool[Array, ""]]:
        return draw_plan(config, loops, key, batch_loops, step)

    if not config.by_row:
        plan, clipped = draw(key)
        return Drawn(plan, jnp.float32(plan.loops), jnp.float32(clipped))
    plans, clipped = jax.vmap(draw)(jax.random.split(key, rows))
    depths = jnp.asarray(plans.active).sum(1)
    plan = Plan.fixed(depths.max(), config.deepest(loops), config.gradient_loops)
    return Drawn(plan, depths.mean(), clipped.mean(), depths.max() - depths)


def draw_plan(
    config: DepthConfig,
    loops: int,
    key: PRNGKeyArray,
    batch_loops: Count | None = None,
    step: Count | None = None,
) -> tuple[Plan, Bool[Array, ""]]:
    """A step's plan, and whether its depth had to be clipped. With no `step`, a ramp is over."""
    if config.kind == "fixed_point":
        require(
            batch_loops is None,
            "This task sets each batch's depth, which depth.kind='fixed_point' would ignore. "
            "Choose another kind.",
        )
        plan, zeros = Plan.until_converged(loops, config.tolerance), jnp.zeros(len(Tally._fields))
        return dataclasses.replace(plan, tally=Tally(*zeros)), jnp.asarray(False)
    base = (loops if batch_loops is None else batch_loops) + config.extra
    if config.ramp_steps and step is not None:  # McLeish et al. 2025
        share = 1 - jnp.sqrt(1 - jnp.minimum(step / config.ramp_steps, 1))
        base = jnp.maximum(1, jnp.ceil(base * share)).astype(jnp.int32)
    deepest, gradient_loops = config.deepest(loops), config.gradient_loops
    first, second = jax.random.split(key)
    depth: Count = base
    if config.kind == "fixed" and batch_loops is None and not config.ramp_steps:
        return Plan.fixed(base, None, gradient_loops), jnp.asarray(False)
    if config.kind == "uniform":
        depth = jax.random.randint(first, (), jnp.minimum(config.min_loops, base), base + 1)
    elif config.kind == "jitter":
        depth = base + jax.random.randint(first, (), 0, config.jitter + 1)
    elif config.kind == "poisson":
        rate = base * jnp.exp(config.sigma * jax.random.normal(first) - config.sigma**2 / 2)
        depth = 1 + jax.random.poisson(second, rate)
    elif config.kind == "plain_poisson":
        depth = jnp.maximum(1, jax.random.poisson(second, base))
    elif config.kind in ("progressive", "random_exit"):
        lead = jax.random.randint(first, (), 0, base)
        depth = lead + jax.random.randint(second, (), 1, base - lead + 1)
        if config.kind == "progressive":
            return Plan.fixed(depth, deepest, depth - lead), jnp.asarray(False)
    return Plan.fixed(jnp.minimum(depth, deepest), deepest, gradient_loops), jnp.asarray(
        depth > deepest
    )
