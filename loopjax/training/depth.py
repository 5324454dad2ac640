"""How many loops a training step runs, drawn inside the compiled step."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from loopjax.config.depth import DepthConfig
from loopjax.recurrence.plan import Count, Plan


def draw_plan(
    config: DepthConfig,
    loops: int,
    key: PRNGKeyArray,
    batch_loops: Count | None = None,
    step: Count | None = None,
) -> tuple[Plan, Bool[Array, ""]]:
    """A step's plan, and whether its depth had to be clipped. With no `step`, a ramp is over."""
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
    elif config.kind in ("progressive", "random_exit"):
        lead = jax.random.randint(first, (), 0, base)
        depth = lead + jax.random.randint(second, (), 1, base - lead + 1)
        if config.kind == "progressive":
            return Plan.fixed(depth, deepest, depth - lead), jnp.asarray(False)
    return Plan.fixed(jnp.minimum(depth, deepest), deepest, gradient_loops), jnp.asarray(
        depth > deepest
    )
