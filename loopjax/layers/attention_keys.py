"""The config keys that attention reads."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from loopjax.errors import require
from loopjax.layers.norms import NormKeys
from loopjax.layers.rotary import RotaryKeys
from loopjax.limits import MOST_POSITIONS
from loopjax.settings import Unread

Heads = Annotated[int, Field(ge=1, le=2**12)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionKeys(RotaryKeys, NormKeys):
    """A block's attention.

    Args:
        heads: The number of query heads.
        kv_heads: By default there are as many as `heads`. Fewer give grouped queries.
        head_size: By default it is `width / heads`.
        visibility: Which other tokens a token attends to.
        windows: How many tokens each distinct layer sees, a token's own included, or 0 for all.
            The list repeats from the prelude's first layer to the coda's last, so `(1024, 0)`
            gives every other layer a sliding window.
        qk_bias: Whether the queries and keys have biases.
        attention_bias: Biases in attention alone: on queries, keys and values, or on its output
            too.
        attention_gate: Whether a sigmoid gate multiplies attention's output.
        qk_norm, qk_norm_gains, qk_norm_eps: An RMS norm on each head's queries and keys. Its eps is
            `norm_eps` by default.
        qk_norm_order: Whether that norm follows the rotation or comes before it.
        attention: The kernel. `auto` takes `splash` on a TPU and `cudnn` on a GPU where it can.
    """

    heads: Heads = 4
    kv_heads: Heads | None = None
    head_size: Heads | None = None
    visibility: Literal["causal", "bidirectional", "prefix"] = "causal"
    windows: tuple[Annotated[int, Field(ge=0, le=MOST_POSITIONS)], ...] = ()
    qk_bias: bool = False
    attention_bias: Literal["none", "qkv", "all"] = "none"
    attention_gate: bool = False
    qk_norm: bool = False
    qk_norm_gains: bool = True
    qk_norm_eps: Annotated[float | None, Field(ge=0)] = None
    qk_norm_order: Literal["after_rotary", "before_rotary"] = "after_rotary"
    attention: Literal["auto", "xla", "splash", "cudnn"] = "auto"

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        yield from super().unread(values)
        if values["model.positions"] != "rotary":
            yield ["model.qk_norm_order"], "without rotary positions"
        if not values["model.qk_norm"]:
            keys = ["model.qk_norm_order", "model.qk_norm_gains", "model.qk_norm_eps"]
            yield keys, "without model.qk_norm"

    def check(self) -> None:
        super().check()
        require(
            self.head_size or self.width % self.heads == 0 or not self.attends,
            f"model.heads ({self.heads}) must divide model.width ({self.width}), "
            "unless model.head_size is set.",
        )
        require(
            self.heads % self.key_heads == 0,
            f"model.kv_heads ({self.kv_heads}) must divide model.heads ({self.heads}).",
        )
        require(
            self.positions != "rotary" or self.head_width % 2 == 0,
            f"Rotary positions need an even head size, not {self.head_width}: "
            "change model.width, model.heads or model.head_size.",
        )
        require(
            not any(self.windows) or self.visibility == "causal",
            "model.windows are sliding windows over earlier tokens, so they need "
            "model.visibility='causal'.",
        )

    @property
    def attends(self) -> bool:
        """Whether the blocks have attention."""
        return True

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_size or self.width // self.heads
