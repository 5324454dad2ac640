"""How a token knows its place: the keys, and rotary positions."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from pydantic import Field

from loopjax.errors import require
from loopjax.settings import Settings, Unread

Rotary = tuple[Float[Array, "#batch length 1 half_head"], Float[Array, "#batch length 1 half_head"]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotaryKeys(Settings):
    """Positions.

    Args:
        positions: How a token knows its place.
        rotary_base, rotary_pairs: The base of the rotary frequencies, and which channels form a
            pair.
        rotary_bases: A base for each distinct layer, in place of `rotary_base`. It repeats as
            `windows` does.
        rotary_scaling: Stretches the context, as (factor, low, high, original context). A pair that
            turns fewer than `low` times in the original context is slowed by `factor`, one that
            turns more than `high` times is unchanged, and those between are blended.
    """

    section = "model"

    positions: Literal["rotary", "learned", "none"] = "rotary"
    rotary_base: Annotated[float, Field(ge=1)] = 10000.0
    rotary_bases: tuple[Annotated[float, Field(ge=1)], ...] = ()
    rotary_pairs: Literal["halves", "adjacent"] = "halves"
    rotary_scaling: tuple[float, ...] = ()

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        yield from super().unread(values)
        if values["model.positions"] != "rotary":
            keys = ["model.rotary_base", "model.rotary_pairs", "model.rotary_scaling"]
            yield [*keys, "model.rotary_bases"], "without rotary positions"
        elif values["model.rotary_bases"]:
            yield ["model.rotary_base"], "with model.rotary_bases"

    def check(self) -> None:
        super().check()
        if scaling := self.rotary_scaling:
            require(
                len(scaling) == 4 and min(scaling) > 0 and scaling[1] < scaling[2],
                "model.rotary_scaling is four positive numbers (factor, low, high, original "
                f"context) with low below high, such as (8, 1, 4, 8192), and not {scaling}.",
            )


def rotary_table(
    config: RotaryKeys, head: int, positions: Int[Array, "batch length"], base: float | None = None
) -> Rotary:
    rates = (base or config.rotary_base) ** -(jnp.arange(0, head, 2) / head)
    if config.rotary_scaling:
        # Pairs that turn few times in the original context are slowed, and others blended.
        factor, low, high, context = config.rotary_scaling
        turns = rates * context / (2 * jnp.pi)
        unscaled = jnp.clip((turns - low) / (high - low), 0, 1)
        rates *= unscaled + (1 - unscaled) / factor
    angles = positions[..., None, None] * rates
    return jnp.cos(angles), jnp.sin(angles)


def rotate(
    x: Float[Array, "batch length heads head"],
    table: Rotary,
    pairs: str,
) -> Float[Array, "batch length heads head"]:
    cos, sin = table
    a, b = jnp.split(x, 2, axis=-1) if pairs == "halves" else (x[..., ::2], x[..., 1::2])
    turned = [a * cos - b * sin, b * cos + a * sin]
    return jnp.stack(turned, axis=-2 if pairs == "halves" else -1).reshape(x.shape)
