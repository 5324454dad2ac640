"""Everything besides the hidden state that a block may read."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from loopjax.layers.rotary import Rotary
from loopjax.layers.scope import Scales, Scope


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What a block, and each of its layers, is given beside the stream. The model makes it.

    `positions` holds each token's position. `iteration` counts from 1, and is None in the prelude
    and the coda. `progress` is the share of training that is done, or None outside training. `live`
    marks the tokens that are not padding, and is None if there is no padding.
    """

    positions: Int[Array, "#batch length"]
    # Cosines and sines of the rotary angles, computed once outside the loop.
    rotary: Rotary | None = None
    # Tokens attend only within their own segment.
    segments: Int[Array, "batch length"] | None = None
    # Further narrows what each query may see; fused kernels are not used with it.
    mask: Bool[Array, "batch length keys"] | None = None
    # The last column that each token sees, if not its own.
    reach: Int[Array, "#batch length"] | None = None
    # Where in the cache each token lies, if not at its position.
    columns: Int[Array, "batch length"] | None = None
    # The tokens that are not padding. Others hold no loop up.
    live: Bool[Array, "batch length"] | None = None
    # Each token's example, where a row packs several. A router gives each a capacity of its own.
    examples: Int[Array, "batch length"] | None = None
    # The tokens whose keys and values are stored, if not all. Others serve those that they left.
    writes: Bool[Array, "batch length"] | None = None
    # From 1. The prelude and the coda have none.
    iteration: Int[Array, ""] | None = None
    # The tokens' ids, in a model with value tables.
    tokens: Int[Array, "batch length"] | None = None
    # In training, the share of the run's steps that are done.
    progress: Float[Array, ""] | None = None
    # If not, a router may compare each token with later ones, which no decoder can.
    causal_routing: bool = dataclasses.field(default=True, metadata={"static": True})
    # Whether keys and values are read from the cache, rather than from this call.
    continues: bool = dataclasses.field(default=False, metadata={"static": True})
    scope: Scope = dataclasses.field(default_factory=Scope, metadata={"static": True})

    def report(self, name: str, value: ArrayLike) -> None:
        """Adds to a side value. Training logs its mean, and adds the one named `loss` to the loss.

        Args:
            name: Its key in a call's `side`. It is logged as `cell/NAME`.
            value: An array of any shape.
        """
        self.scope.report(name, value)

    def capture(self, name: str, value: ArrayLike) -> None:
        """Offers a value to a call's `capture`. It costs nothing unless the call asks for it.

        Args:
            name: The name by which a call asks for it.
            value: An array of any shape.
        """
        self.scope.capture(name, value)

    @property
    def rngs(self) -> nnx.Rngs | None:
        """Random keys for this pass alone. None outside training, unless a call has `key`."""
        return self.scope.rngs

    @property
    def scales(self) -> tuple[Scales, Scales]:
        """The step scale and the modulation of attention, and those of the feed-forward layer.

        Each has an `input`, which multiplies the layer's normed input, and an `update`, which
        multiplies what the layer adds to the stream.
        """
        return self.scope.take_scales()

    @property
    def slot(self) -> Int[Array, ""] | int:
        return 0 if self.iteration is None else self.iteration - 1

    @property
    def places(self) -> Int[Array, "#batch length"]:
        return self.positions if self.columns is None else self.columns

    def visible(self, capacity: int) -> Bool[Array, "#batch length capacity"]:
        """The columns of a cache that each token sees."""
        reach = self.places if self.reach is None else self.reach
        visible = jnp.arange(capacity) <= reach[..., None]
        return visible if self.mask is None else visible & self.mask

    def with_columns(self, decodes: bool = False) -> "Context":
        """A form in which some of the tokens can attend to the keys of all.

        Unless it `decodes`, those keys are as many as the call's tokens.
        """
        mask, length = self.mask, self.positions.shape[1]
        if self.segments is not None:
            same = self.segments[:, :, None] == self.segments[:, None]
            mask = same if mask is None else same & mask
        columns = self.places if decodes else jnp.arange(length)[None]
        return dataclasses.replace(self, segments=None, mask=mask, columns=columns, continues=True)

    def by_token(self, rows: int, decodes: bool) -> "Context":
        """With a row for each token in every array, so that any tokens can be run on their own."""
        own = self.with_columns(decodes)
        own = dataclasses.replace(own, examples=None, progress=None, causal_routing=True)
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, *x.shape[1:])), own)
