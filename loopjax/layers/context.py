"""Everything besides the hidden state that a block may read."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from loopjax.layers.rotary import Rotary
from loopjax.layers.scope import Scales, Scope


class WholeRow(NamedTuple):
    """The reach of tokens that all see their row's last column. Fused kernels then need no mask."""

    last: Int[Array, "#batch length"]


Reach = Int[Array, "#batch length"] | WholeRow | None


def last_columns(reach: Reach) -> Int[Array, "#batch length"] | None:
    return reach.last if isinstance(reach, WholeRow) else reach


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What a block, and each of its layers, is given beside the stream. The model makes it.

    Args:
        positions: Each token's position.
        iteration: Which iteration this is, from 1, as a traced array. It is None in the prelude
            and the coda.
        progress: The share of training that is done, or None outside training.
        live: The tokens that are not padding, or None if all are.
        segments: Tokens attend only within their own segment.
        examples: Each token's example, where a row of training packs several.
        tokens: The tokens' ids, in a model with value tables.
        causal_routing: If not, as in training, a router may compare each token with later ones.
        rotary: The cosines and sines of the rotary angles.
        mask: Further narrows what each query may see. Fused kernels are not used with it.
        reach: The last column that each token sees, if not its own. In a bidirectional model that
            array is `reach.last`.
        window: How many tokens this layer sees, a token's own included, if not all.
        window_starts: By the size of a window, the first column within it for each token, where
            a `mask` hides columns that do not count.
        columns: Where in the cache each token lies, if not at its position.
        rows: Where a row's cache lies among those of its device, if not at the row's own place.
        writes: The tokens whose keys and values are stored, if not all. Others serve their last.
        continues: Whether keys and values are read from the cache, and not from this call.
        scope: Holds what this call records.
    """

    positions: Int[Array, "#batch length"]
    rotary: Rotary | None = None
    segments: Int[Array, "batch length"] | None = None
    mask: Bool[Array, "batch length keys"] | None = None
    reach: Reach = None
    columns: Int[Array, "batch length"] | None = None
    rows: Int[Array, " batch"] | None = None
    live: Bool[Array, "batch length"] | None = None
    examples: Int[Array, "batch length"] | None = None
    writes: Bool[Array, "batch length"] | None = None
    iteration: Int[Array, ""] | None = None
    tokens: Int[Array, "batch length"] | None = None
    progress: Float[Array, ""] | None = None
    window_starts: dict[int, Int[Array, "batch length"]] | None = None
    window: int | None = dataclasses.field(default=None, metadata={"static": True})
    causal_routing: bool = dataclasses.field(default=True, metadata={"static": True})
    continues: bool = dataclasses.field(default=False, metadata={"static": True})
    scope: Scope = dataclasses.field(default_factory=Scope, metadata={"static": True})

    def report(self, name: str, value: ArrayLike) -> None:
        """Records a value for the training log. One named `loss` is added to the training loss.

        Values of one name are summed over the blocks of an iteration. Training logs the mean of
        that sum over iterations and positions.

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

    def attention_mask(self) -> Bool[Array, "#batch length length"]:
        """For attention of your own: the keys in a query's visibility, segment and window."""
        self.scope.mask_taken = True
        return self.with_columns().visible(self.positions.shape[1])

    @property
    def slot(self) -> Int[Array, ""] | int:
        return 0 if self.iteration is None else self.iteration - 1

    @property
    def places(self) -> Int[Array, "#batch length"]:
        return self.positions if self.columns is None else self.columns

    def visible(self, capacity: int) -> Bool[Array, "#batch length capacity"]:
        """The columns of a cache that each token sees."""
        columns, last = jnp.arange(capacity), last_columns(self.reach)
        visible = columns <= (self.places if last is None else last)[..., None]
        if self.window:
            starts = self.window_starts
            first = starts[self.window] if starts else self.places - self.window + 1
            visible &= columns >= first[..., None]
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
