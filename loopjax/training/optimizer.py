"""The optimizer as one Optax chain: clipping, the chosen kind, and rates by parameter pattern."""

import fnmatch
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from loopjax.config.optimizer import HYPERPARAMETERS, OptimizerConfig
from loopjax.errors import UserError, require, unknown
from loopjax.layers.declarations import declarations
from loopjax.layers.parameters import Parameters, Role, trainable
from loopjax.model.network import Network
from loopjax.recurrence.plan import Count
from loopjax.training.normuon import scale_by_normuon
from loopjax.training.width import scaled_for_width, width_multipliers

# Brings an orthogonalised update to about the size of Adam's, so that one rate serves both.
MUON_UPDATE_RMS = 0.2
# An array of no declared role with fewer rows than this is taken for a few vectors.
FEWEST_ROWS = 8

# The shape of each parameter that is orthogonalised, as [*stack, inputs, outputs].
Matrices = Mapping[str, tuple[int, ...]]


def _matching(key: str, pattern: str, names: Collection[str]) -> list[str]:
    if found := fnmatch.filter(names, pattern):
        return found
    raise unknown(f"parameter in optimizer.{key},", pattern, names)


def trained_names(config: OptimizerConfig, names: Collection[str]) -> list[str]:
    """The names that a pattern in `only` matches, if it has any, and none in `frozen` does."""
    only, frozen = (
        {name for pattern in getattr(config, key) for name in _matching(key, pattern, names)}
        for key in ("only", "frozen")
    )
    trained = (only or set(names)) - frozen
    require(trained, "optimizer.frozen leaves nothing to train.")
    return [name for name in names if name in trained]


def require_exceptions_found(config: OptimizerConfig, names: Collection[str]) -> None:
    for pattern in config.muon_except:
        _matching("muon_except", pattern, names)


def hidden_matrices(config: OptimizerConfig, network: Network) -> Matrices:
    """Those that `muon` and `normuon` do not leave to Adam."""
    found = {}
    for name, declared in declarations(network).items():
        if (shape := declared.matrices) is None or min(shape[-2:]) == 1:
            continue
        # A bare array may be an embedding of the network's own, or have a row for each loop.
        are_vectors = "." not in name or shape[-2] < FEWEST_ROWS or shape[:-1] == (network.loops,)
        is_hidden = declared.role == "matrix" or (declared.role is None and not are_vectors)
        if is_hidden and not any(fnmatch.fnmatch(name, each) for each in config.muon_except):
            found[name] = shape
    return found


def learning_rate(config: OptimizerConfig, step: Count, steps: int) -> Float[Array, ""]:
    """The rate of the update that follows `step` finished steps."""
    peak, warmup = config.learning_rate, config.warmup_steps
    if config.schedule == "cosine":
        decay = optax.cosine_decay_schedule(peak, max(1, steps - warmup), config.final_share)
    else:
        length = config.decay_steps or max(1, round(config.decay_share * steps))
        begin = max(0, steps - length - warmup)
        decay = optax.linear_schedule(peak, config.final_share * peak, length, begin)
    return jnp.where(step < warmup, peak * (step + 1) / max(1, warmup), decay(step - warmup))


def make_optimizer(
    config: OptimizerConfig, steps: int, network: Network
) -> optax.GradientTransformation:
    """For the trained parameters of `network`, by name. It may hold mere shapes."""
    shapes, declared = trainable(network), declarations(network)
    moving = trained_names(config, declared)  # A pattern may be for buffers alone.
    trained = {name: shapes[name] for name in moving if name in shapes}

    def with_role(role: Role) -> list[str]:
        return [name for name in trained if declared[name].role == role]

    def scaled(names: Collection[str], multiplier: float) -> optax.GradientTransformation:
        return optax.masked(optax.scale(multiplier), {name: name in names for name in trained})

    matrices = hidden_matrices(config, network)
    told = {"matrices": matrices, "sparse_rows": with_role("rows")}
    by_width = width_multipliers(config, network, trained, matrices)
    # Links that a resumed run may change hold no arrays, and never move the kind from its place.
    optimizer = optax.chain(
        optax.clip_by_global_norm(config.clip) if config.clip else optax.identity(),
        scaled_for_width(_of_kind(config, steps, told), by_width),
        *(scaled(_matching("rates", pattern, trained), by) for pattern, by in config.multipliers),
        scaled(with_role("step_scale"), config.step_scale_boost),
    )
    try:
        jax.eval_shape(lambda p: optimizer.update(p, optimizer.init(p), p), trained)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"optimizer.kind={config.name} cannot make an update from gradients and parameters "
            f"alone ({error}). Choose another, or give a function that sets it up."
        ) from error
    return optimizer


def _of_kind(
    config: OptimizerConfig, steps: int, told: dict[str, Any]
) -> optax.GradientTransformation:
    def schedule(step: Count) -> Float[Array, ""]:
        return learning_rate(config, step, steps)

    offered = {name: getattr(config, name) for name in HYPERPARAMETERS} | {"run_steps": steps}
    offered |= dict.fromkeys(("mask", "weight_decay_mask"), _decayed) | told
    make = config.kind if callable(config.kind) else _named(config.kind)
    read = () if callable(config.kind) else inspect.signature(make).parameters
    optimizer = make(schedule, **{name: offered[name] for name in offered if name in read})
    require(
        isinstance(optimizer, optax.GradientTransformation),
        f"optimizer.kind={config.name} must return an optax.GradientTransformation, not a "
        f"{type(optimizer).__name__}.",
    )
    return optimizer


def _named(kind: str) -> Callable[..., Any]:
    known: dict[str, Any] = {
        name: value
        for name, value in (vars(optax.contrib) | vars(optax)).items()
        if inspect.isfunction(value)
        and not name.startswith("scale_by")
        and list(inspect.signature(value).parameters)[:1] == ["learning_rate"]
    } | {"muon": _muon, "normuon": _normuon, "adam_atan2": _adam_atan2}
    if kind not in known:
        raise unknown("optimizer.kind", kind, known)
    return known[kind]


def _decayed(parameters: Parameters) -> dict[str, bool]:
    return jax.tree.map(lambda value: value.ndim >= 2, parameters)


def _adam_atan2(
    schedule: optax.Schedule,
    b1: float,
    b2: float,
    weight_decay: float,
    sparse_rows: Collection[str],
) -> optax.GradientTransformation:
    """Adam with no epsilon (Everett et al. 2024). Identifiers' vectors descend by their sign."""
    adam = optax.scale_by_adam(b1, b2)

    def by_angle(gradients: Any, state: Any, parameters: Any = None) -> tuple[Any, Any]:
        _, state = adam.update(gradients, state)
        mean = optax.tree.bias_correction(state.mu, b1, state.count)
        square = optax.tree.bias_correction(state.nu, b2, state.count)
        return jax.tree.map(lambda m, v: jnp.arctan2(m, jnp.sqrt(v)), mean, square), state

    def by_sign(gradient: Array, vectors: Any) -> Array:
        """It keeps no state, and leaves alone the rows that the batch did not use."""
        return jnp.sign(gradient) + weight_decay * vectors * gradient.any(-1, keepdims=True)

    dense = optax.chain(
        optax.GradientTransformation(adam.init, by_angle),
        optax.add_decayed_weights(weight_decay, _decayed),
    )
    return optax.chain(
        optax.partition(
            {"dense": dense, "rows": optax.stateless_with_tree_map(by_sign)},
            lambda names: {name: "rows" if name in sparse_rows else "dense" for name in names},
        ),
        optax.scale_by_learning_rate(schedule),
    )


def _muon(
    schedule: optax.Schedule,
    b1: float,
    b2: float,
    eps: float,
    muon_momentum: float,
    matrices: Matrices,
    weight_decay: float,
) -> optax.GradientTransformation:
    """Muon for hidden matrices and AdamW for the rest. Optax's own gives both Nesterov momentum."""

    def axes(updates: Any) -> Any:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(-2, -1), updates)

    muon = optax.chain(
        optax.contrib.scale_by_muon(beta=muon_momentum, weight_dimension_numbers=axes),
        optax.stateless_with_tree_map(lambda u, _: MUON_UPDATE_RMS * max(u.shape[-2:]) ** 0.5 * u),
    )
    return optax.chain(
        _on_matrices(matrices, muon, optax.scale_by_adam(b1, b2, eps)),
        optax.add_decayed_weights(weight_decay, _decayed),
        optax.scale_by_learning_rate(schedule),
    )


def _normuon(
    schedule: optax.Schedule,
    b1: float,
    b2: float,
    eps: float,
    muon_momentum: float,
    matrices: Matrices,
    weight_decay: float,
    run_steps: int,
) -> optax.GradientTransformation:
    """NorMuon for hidden matrices, and Adam with no decay for the rest."""
    normuon = scale_by_normuon(muon_momentum, b2, weight_decay, run_steps)
    return optax.chain(
        _on_matrices(matrices, normuon, optax.scale_by_adam(b1, b2, eps)),
        optax.scale_by_learning_rate(schedule),
    )


def _on_matrices(
    matrices: Matrices, muon: optax.GradientTransformation, adam: optax.GradientTransformation
) -> optax.GradientTransformation:
    """`muon` is given the `matrices`, in those shapes, and `adam` the other parameters."""
    both = optax.partition(
        {"muon": muon, "adam": adam},
        lambda names: {name: "muon" if name in matrices else "adam" for name in names},
    )

    def reshaped(arrays: Parameters) -> Parameters:
        return {name: x.reshape(matrices.get(name, x.shape)) for name, x in arrays.items()}

    def update(gradients: Any, state: Any, parameters: Any = None) -> tuple[Any, Any]:
        updates, state = both.update(reshaped(gradients), state, reshaped(parameters))
        return jax.tree.map(lambda u, like: u.reshape(like.shape), updates, gradients), state

    return optax.GradientTransformation(lambda x: both.init(reshaped(x)), update)
