"""Everything besides the hidden state that a block may read."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Rotary = tuple[Float[Array, "#batch length 1 half_head"], Float[Array, "#batch length 1 half_head"]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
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
    # What a block's modulation reads. Where rows take steps of their own, it is [batch, 1, width].
    condition: Float[Array, "*#rows width"] | None = None
    # The scale of this iteration's residual updates.
    step_scale: Float[Array, ""] | None = None
    # The tokens' ids, in a model with value tables.
    tokens: Int[Array, "batch length"] | None = None
    # In training, the share of the run's steps that are done.
    progress: Float[Array, ""] | None = None
    # Whether a router may compare each token with later ones, which no decoder can.
    hindsight: bool = dataclasses.field(default=False, metadata={"static": True})
    # Whether keys and values are read from the cache, rather than from this call.
    continues: bool = dataclasses.field(default=False, metadata={"static": True})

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
        own = dataclasses.replace(own, examples=None, progress=None, hindsight=False)
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, *x.shape[1:])), own)
