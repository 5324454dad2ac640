"""AdamW or Muon, with a schedule, clipping and frozen parameters.

Moments are held under our own names and handed to Optax at each update, so that checkpoints do
not depend on how a release of Optax nests its state.
"""

import fnmatch
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from loopjax.config.optimizer import OptimizerConfig
from loopjax.errors import require, unknown
from loopjax.model.parameters import Parameters

Moments = dict[str, Parameters]

# Brings an orthogonalised update to about the size of Adam's, so that one rate serves both.
MUON_UPDATE_RMS = 0.2


def trained_names(config: OptimizerConfig, names: Iterable[str]) -> list[str]:
    """The names that a pattern in `only` matches, if it has any, and none in `frozen` does."""
    names = list(names)

    def matching(key: str) -> set[str]:
        for pattern in getattr(config, key):
            if not fnmatch.filter(names, pattern):
                raise unknown(f"parameter in optimizer.{key},", pattern, names)
        return {name for pattern in getattr(config, key) for name in fnmatch.filter(names, pattern)}

    trained = (matching("only") or set(names)) - matching("frozen")
    require(trained, "optimizer.frozen leaves nothing to train.")
    return [name for name in names if name in trained]


def learning_rate(config: OptimizerConfig, step: Int[Array, ""], steps: int) -> Float[Array, ""]:
    """The rate of the update that follows `step` finished steps."""
    import optax

    peak, warmup = config.learning_rate, config.warmup_steps
    if config.schedule == "cosine":
        decay = optax.cosine_decay_schedule(peak, max(1, steps - warmup), config.final_share)
    else:
        length = max(1, round(config.decay_share * steps))
        begin = max(0, steps - length - warmup)
        decay = optax.linear_schedule(peak, config.final_share * peak, length, begin)
    return jnp.where(step < warmup, peak * (step + 1) / max(1, warmup), decay(step - warmup))


def _uses_muon(config: OptimizerConfig, name: str, value: Array) -> bool:
    is_matrix = name.endswith(".kernel") and value.ndim == 2 and min(value.shape) > 1
    return config.kind == "muon" and is_matrix and not name.startswith("head.")


def zero_moments(config: OptimizerConfig, trained: Parameters) -> Moments:
    first = {name: jnp.zeros_like(value) for name, value in trained.items()}
    second = {n: jnp.zeros_like(v) for n, v in trained.items() if not _uses_muon(config, n, v)}
    return {"first": first, "second": second}


def update(
    config: OptimizerConfig,
    trained: Parameters,
    gradients: Parameters,
    moments: Moments,
    step: Int[Array, ""],
    rate: Float[Array, ""],
) -> tuple[Parameters, Moments]:
    import optax

    if config.clip is not None:
        gradients, _ = optax.clip_by_global_norm(config.clip).update(gradients, optax.EmptyState())

    def part(tree: Parameters, *, muon: bool) -> Parameters:
        return {name: value for name, value in tree.items() if (name in moments["second"]) != muon}

    directions, adam = optax.scale_by_adam(config.b1, config.b2, config.eps).update(
        part(gradients, muon=False),
        optax.ScaleByAdamState(step, part(moments["first"], muon=False), moments["second"]),
    )
    first = adam.mu
    if matrices := part(gradients, muon=True):
        axes = dict.fromkeys(matrices, optax.contrib.MuonDimensionNumbers())
        muon = optax.contrib.scale_by_muon(beta=config.muon_momentum, weight_dimension_numbers=axes)
        state = muon.init(matrices)._replace(count=step, mu=part(moments["first"], muon=True))
        with jax.default_matmul_precision("highest"):  # Accelerators would round its products.
            orthogonal, state = muon.update(matrices, state)
        directions |= {n: MUON_UPDATE_RMS * max(u.shape) ** 0.5 * u for n, u in orthogonal.items()}
        first |= state.mu

    def moved(name: str, value: Array) -> Array:
        decay = config.weight_decay * value if value.ndim >= 2 else 0.0
        boost = config.step_scale_boost if name.endswith(".step_scales") else 1.0
        return value - boost * rate * (directions[name] + decay)

    new = {name: moved(name, value) for name, value in trained.items()}
    return new, {"first": first, "second": adam.nu}
