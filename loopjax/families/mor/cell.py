"""Mixture-of-Recursions (Bae et al. 2025): a router chooses each token's depth."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from loopjax.errors import require
from loopjax.families.mor.capacity import Examples, Marked, capacity
from loopjax.families.mor.routing import DEPTH, run_on_selected
from loopjax.layers.linear import Hidden, Linear
from loopjax.layers.matmul import matmul
from loopjax.layers.scope import AUXILIARY_LOSS
from loopjax.model.cell import Cell
from loopjax.model.config import ModelConfig
from loopjax.model.iteration import Iteration

# A gate logit that leaves no doubt. A router's decision is read by the readout `gate`.
CERTAIN = 30.0


class Routed(Cell):
    routes = True

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        for name, value in config.options.items():
            require(
                name not in ("selection_weight", "balance_weight", "z_weight") or value >= 0,
                f"model.options.{name} must be at least 0, not {value}.",
            )
        super().__init__(config, rngs)

    @classmethod
    def capacities(cls, config: ModelConfig) -> tuple[float, ...]:
        """The share of the tokens that each iteration is meant to take."""
        return tuple(n / config.loops for n in range(config.loops, 0, -1))

    @classmethod
    def remembered(cls, config: ModelConfig) -> Mapping[str, Any]:
        """Unless they share the first iteration's keys, tokens see only those that went as deep."""
        return {DEPTH: jnp.int32} if config.cache_sharing == "none" else {}

    @classmethod
    def mean_depth(cls, config: ModelConfig, loops: float) -> float:
        shares = enumerate(cls.capacities(config))
        return sum(share * min(max(loops - done, 0), 1) for done, share in shares)

    def _counts(self, length: int) -> list[int]:
        return [capacity(share, length) for share in self.capacities(self.config)]

    def _scores(self, x: Hidden, kernel: Float[Array, "width n"]) -> Float[Array, "batch length n"]:
        return matmul("...d,dn->...n", x, kernel, self.config.dtype, exact=True)


class Surviving(NamedTuple):
    hidden: Hidden
    # Whether the token took the last iteration, and so is a candidate for the next.
    active: Marked


class ExpertChoice(Routed):
    """Each iteration has a router, which keeps a share of the tokens that took the one before."""

    default_options: ClassVar = {
        "capacities": (),
        "update_scale": 0.1,
        "selection_weight": 1e-3,
        "z_weight": 0.0,
    }

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.capacities(config)
        super().__init__(config, rngs)
        self.routers = nnx.List(
            [Linear(config, config.width, 1, rngs) for _ in range(config.loops)]
        )

    @classmethod
    def capacities(cls, config: ModelConfig) -> tuple[float, ...]:
        loops, shares = config.loops, tuple(config.options.capacities) or super().capacities(config)
        require(
            len(shares) == loops
            and all(isinstance(share, int | float) and share > 0 for share in shares)
            and shares[0] == 1
            and list(shares) == sorted(shares, reverse=True),
            f"model.options.capacities needs a share of the tokens for each of the {loops} loops, "
            "such as (1, 0.5, 0.25). The shares start at 1, never rise and stay above 0. These "
            f"are {shares}.",
        )
        return shares

    def start(self, source: Hidden, keys: PRNGKeyArray | None) -> Surviving:
        return Surviving(source, jnp.ones(source.shape[:2], bool))

    def __call__(self, state: Surviving, step: Iteration) -> Surviving:
        config, context, options = self.config, step.context, self.config.options
        x, examples = state.hidden, Examples.of(context, state.active.shape)
        logit, candidates = self._logit(x, step.number), state.active
        if not context.causal_routing:
            candidates &= examples.live
            active = examples.best(logit, candidates, self.capacities(config), step.number)
        else:
            active = candidates & ((logit > 0) | (step.number == 1))
        # Every example keeps at least one token, so a row of many can exceed the row's share.
        at_most = not context.causal_routing and context.examples is None
        update = run_on_selected(
            step, active, self.run_blocks, x, self._counts(x.shape[1]), at_most
        )
        x += jnp.where(active, options.update_scale * jax.nn.sigmoid(logit), 0)[..., None] * update

        # So that a mean over positions and iterations sums each iteration's mean over candidates.
        remaining = examples.tally(candidates) / jnp.maximum(examples.tally(examples.live), 1)
        share = config.loops * candidates / jnp.maximum(remaining, 1e-9)
        selection = share * jax.nn.softplus(jnp.where(active, -logit, logit))
        step.report("active", active)
        step.report("router_logit", candidates * logit)
        step.report("selection_loss", selection)
        z = share * logit**2
        step.report(AUXILIARY_LOSS, options.selection_weight * selection + options.z_weight * z)
        return Surviving(x, active)

    def read(self, state: Surviving) -> Hidden:
        return state.hidden

    def gate_logit(
        self, state: Surviving, iteration: Int[Array, ""], loops: Int[Array, ""]
    ) -> Float[Array, "batch length"]:
        return _leaves_unless(state.active & (self._logit(state.hidden, iteration + 1) > 0))

    def _logit(self, x: Hidden, number: Int[Array, ""]) -> Float[Array, "batch length"]:
        kernels = jnp.stack([router.kernel[...] for router in self.routers])
        return self._scores(x, kernels[jnp.minimum(number, len(kernels)) - 1])[..., 0]


class Assigned(NamedTuple):
    # The blocks' latest output, and the loop's input with the router's share of that added.
    inner: Hidden
    hidden: Hidden
    depth: Int[Array, "batch length"]


class TokenChoice(Routed):
    """One router reads the loop's input, and gives each token its depth."""

    default_options: ClassVar = {"balance_weight": 0.1, "z_weight": 1e-5}
    couples_rows = True

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.router = Linear(config, config.width, config.loops, rngs)

    def start(self, source: Hidden, keys: PRNGKeyArray | None) -> Assigned:
        return Assigned(
            source, source, 1 + self._scores(source, self.router.kernel[...]).argmax(-1)
        )

    def __call__(self, state: Assigned, step: Iteration) -> Assigned:
        config, logits = self.config, self._scores(step.source, self.router.kernel[...])
        chances, active = jax.nn.softmax(logits), step.number <= state.depth
        chosen = jax.nn.one_hot(state.depth - 1, config.loops)
        counts = self._counts(active.shape[1])
        inner = run_on_selected(step, active, self.run_blocks, state.inner, counts, at_most=False)

        live = Examples.of(step.context, active.shape).live[..., None]
        tokens = (chosen * live).sum((0, 1))
        tokens = jax.lax.psum(tokens, jax.sharding.get_abstract_mesh().manual_axes)
        shares = tokens / jnp.maximum(tokens.sum(), 1)
        balance, z = config.loops * (chances * shares).sum(-1), jax.nn.logsumexp(logits, -1) ** 2
        step.report("active", active)
        step.report("router_logit", logits[..., step.number - 1])
        step.report("balance_loss", balance)
        step.report("z_loss", z)
        options = config.options
        step.report(AUXILIARY_LOSS, options.balance_weight * balance + options.z_weight * z)
        weight = (chances * chosen).sum(-1, keepdims=True)
        return Assigned(inner, step.source + weight * inner, state.depth)

    def read(self, state: Assigned) -> Hidden:
        return state.hidden

    def gate_logit(
        self, state: Assigned, iteration: Int[Array, ""], loops: Int[Array, ""]
    ) -> Float[Array, "batch length"]:
        return _leaves_unless(iteration < state.depth)


def _leaves_unless(goes_on: Bool[Array, "batch length"]) -> Float[Array, "batch length"]:
    return jnp.where(goes_on, -CERTAIN, CERTAIN)


CELLS = {"mor_expert": ExpertChoice, "mor_token": TokenChoice}
