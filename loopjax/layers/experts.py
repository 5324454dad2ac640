"""A feed-forward layer of routed and shared experts."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from loopjax.backend import compute_dtype
from loopjax.layers.context import Context
from loopjax.layers.dispatch import Owners, Routes, Tiled, through_experts
from loopjax.layers.expert_keys import ExpertKeys
from loopjax.layers.feed_forward import ACTIVATIONS, FeedForward
from loopjax.layers.linear import ExpertLinear, Hidden, Linear
from loopjax.layers.parameters import Buffer
from loopjax.layers.remat import kept
from loopjax.layers.scope import AUXILIARY_LOSS, COUNT, Change, Records
from loopjax.layers.variables import NAME

Scores = Float[Array, "batch length experts"]
# The names under which a call can capture each token's experts, and training logs their balance.
CHOSEN, IMBALANCE = "experts", "expert_imbalance"
# Matches the names of the balancing biases.
BIASES = "*.router_bias"


class _Routed(nnx.Module):
    """The routed experts, with each kind of matrix stacked."""

    def __init__(self, config: ExpertKeys, rngs: nnx.Rngs) -> None:
        count, width, hidden = config.experts, config.width, config.hidden_width
        widens, narrows = ("embed", "ffn"), ("ffn", "embed")
        self.up = ExpertLinear(config, count, width, hidden, rngs, widens)
        gated = config.ffn == "swiglu"
        self.gate = ExpertLinear(config, count, width, hidden, rngs, widens) if gated else None
        self.down = ExpertLinear(config, count, hidden, width, rngs, narrows, config.residual_scale)
        self.kind = config.ffn

    def __call__(self, x: Tiled, owner: Owners) -> Tiled:
        activation, up = ACTIVATIONS[self.kind], kept(self.up.of_tiles(x, owner))
        if self.gate is None:
            hidden = activation(up)
        else:
            hidden = activation(kept(self.gate.of_tiles(x, owner))) * up
        return kept(self.down.of_tiles(hidden, owner))


class Experts(nnx.Module):
    """What `model.experts` makes of a feed-forward layer. Call it as `ffn(x, context)`.

    Args:
        config: The model's settings.
        rngs: Draws the first weights.
    """

    # If each iteration has a router of its own, these stand in the place of `router`, as a stack.
    routers: Linear | None = None

    def __init__(self, config: ExpertKeys, rngs: nnx.Rngs) -> None:
        count, rate = config.experts, config.balance_rate
        self.router: Linear | None = Linear(config, config.width, count, rngs, role="readout")
        self.router_bias = Buffer(jnp.zeros(count), step_size=rate) if rate else None
        self.experts = _Routed(config, rngs)
        # Experts that every token takes, side by side, are one wider layer.
        hidden = config.shared_experts * config.hidden_width
        self.shared = FeedForward(config, rngs, hidden=hidden) if hidden else None
        self.config = config

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        config, logits = self.config, self._logits(x, context)
        scores = jax.nn.softmax(logits) if config.router == "softmax" else jax.nn.sigmoid(logits)
        biased = scores if self.router_bias is None else scores + self.router_bias[...]
        chosen = kept(jax.lax.top_k(jax.lax.stop_gradient(biased), config.experts_per_token)[1])
        weights = jnp.take_along_axis(scores, chosen, -1)
        routes = Routes(chosen, _shares(weights) if config.router_normalises else weights)
        context.capture(CHOSEN, chosen)
        self._balance(logits, scores, chosen, context)

        x = x.astype(compute_dtype(config.dtype))
        y = through_experts(self.experts, x, routes, config.experts)
        return y if self.shared is None else y + self.shared(x)

    def _logits(self, x: Hidden, context: Context) -> Scores:
        """In float32, since rounding would change which experts are chosen."""
        if self.routers is None:
            router = jax.tree.map(lambda x: x, self.router)
        else:
            router = jax.tree.map(lambda x: x[context.slot], self.routers)
        router.dtype = "float32"
        return router(x)

    def _balance(
        self, logits: Scores, scores: Scores, chosen: Int[Array, "batch length _"], context: Context
    ) -> None:
        """A loss is for each row, so that neither the mesh nor micro-batches change it."""
        config, count = self.config, self.config.experts
        if context.scope.rows is None:
            return
        live = jnp.ones(chosen.shape[:2]) if context.live is None else jnp.float32(context.live)
        tokens = jnp.maximum(live.sum(1, keepdims=True), 1)
        loads = (jax.nn.one_hot(chosen, count).sum(2) * live[..., None]).sum(1)
        chances = (_shares(scores) * live[..., None]).sum(1) / tokens
        spread = count * (loads / tokens * chances).sum(1, keepdims=True)  # Fedus et al. 2021
        size = jnp.square(jax.nn.logsumexp(logits, -1))  # Zoph et al. 2022
        loss = config.balance_loss * spread + config.router_z_loss * size
        context.report(AUXILIARY_LOSS, loss * config.layer_share(context.iteration is not None))
        context.report(IMBALANCE, loads.max(1) / jnp.maximum(loads.mean(1), 1e-9))
        context.report(IMBALANCE + COUNT, 1)
        if self.router_bias is not None:  # Wang et al. 2024
            shortfall = loads.sum() - count * loads.sum(0)
            name = self.router_bias.get_metadata(NAME)
            context.scope.records += Records(changes={name: Change(shortfall, jnp.ones(()))})


def _shares(scores: Float[Array, "*rows parts"]) -> Float[Array, "*rows parts"]:
    return scores / jnp.maximum(scores.sum(-1, keepdims=True), 1e-20)


def feed_forward(config: ExpertKeys, rngs: nnx.Rngs) -> Experts | FeedForward:
    return Experts(config, rngs) if config.experts else FeedForward(config, rngs)
