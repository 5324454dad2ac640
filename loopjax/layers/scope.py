"""What one call of a block or a cell may record and draw."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from loopjax.errors import UserError, require

# Two side values have a meaning to the library.
GATE_LOGIT, AUXILIARY_LOSS = "gate_logit", "loss"
# What several layers report is summed. It is logged as a mean if each adds 1 under this suffix.
COUNT = "/layers_summed"


class Scales(NamedTuple):
    """What multiplies a layer's normed input, and what multiplies its update of the stream."""

    input: Float[Array, "*#width"] | float = 1.0
    update: Float[Array, "*#width"] | float = 1.0


class Change(NamedTuple):
    """The changes that were made to a variable, summed, and how many there were."""

    total: Float[Array, "*shape"]
    times: Float[Array, ""]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Records:
    """What blocks and cells leave behind, by name. A loop puts further axes in front."""

    # Side values that are one number, or one for each row or position.
    by_position: dict[str, Float[Array, "... batch length"]] = dataclasses.field(
        default_factory=dict
    )
    # Side values of any other shape.
    whole: dict[str, Array] = dataclasses.field(default_factory=dict)
    # Each has an axis over the layers that offered it.
    captured: dict[str, Array] = dataclasses.field(default_factory=dict)
    # By the name of the variable.
    changes: dict[str, Change] = dataclasses.field(default_factory=dict)

    def __add__(self, later: "Records") -> "Records":
        clashes = (self.whole | later.whole).keys() & (self.by_position | later.by_position).keys()
        if clashes:
            raise _clash(min(clashes))
        return Records(
            _joined(self.by_position, later.by_position, jnp.add),
            _joined(self.whole, later.whole, jnp.add),
            _joined(self.captured, later.captured, lambda *pair: jnp.concatenate(pair)),
            _joined(self.changes, later.changes, jnp.add),
        )


def _joined(first: dict, second: dict, join: Callable[[Array, Array], Array]) -> dict:
    joined = first | second
    for name in sorted(first.keys() & second.keys()):
        try:
            joined[name] = jax.tree.map(join, first[name], second[name])
        except (TypeError, ValueError):
            raise _clash(name) from None
    return joined


def _clash(name: str) -> UserError:
    return UserError(
        f"Values of different shapes are named '{name}'. Give each its own name. `report` and "
        "`capture` share one set of names, because a reported value can be captured too."
    )


@dataclasses.dataclass(eq=False)
class Scope:
    """It is changed in place, so it lives only while one call is traced."""

    # The batch and the length. Without them, side values and changes are dropped.
    rows: tuple[int, ...] | None = None
    # From a side value's name: whether its axes are those of the batch and the length.
    follows_rows: Callable[[str], bool] = lambda name: True
    # The names to capture, and all those that have been offered.
    wanted: Collection[str] = ()
    offered: set[str] = dataclasses.field(default_factory=set)
    key: PRNGKeyArray | None = None
    scales: tuple[Scales, Scales] | None = None
    scales_taken: bool = False
    has_attended: bool = False
    mask_taken: bool = False
    records: Records = dataclasses.field(default_factory=Records)
    calls: int = 0

    def inner(self, number: ArrayLike | None = None) -> "Scope":
        """For a call within this one, whose random numbers follow from its `number` or its turn."""
        self.calls += 1
        key = self.key
        if key is not None:
            key = jax.random.fold_in(key, self.calls if number is None else number)
        return Scope(self.rows, self.follows_rows, self.wanted, self.offered, key)

    @functools.cached_property
    def rngs(self) -> nnx.Rngs | None:
        return None if self.key is None else nnx.Rngs(jax.random.fold_in(self.key, 0))

    def take_scales(self) -> tuple[Scales, Scales]:
        self.scales_taken = True
        return self.scales or (Scales(), Scales())

    def wants(self, name: str) -> bool:
        self.offered.add(name)
        return name in self.wanted

    def capture(self, name: str, value: ArrayLike) -> None:
        if self.wants(name):
            self.records += Records(captured={name: jnp.asarray(value)[None]})

    def report(self, name: str, value: ArrayLike) -> None:
        require(
            name != GATE_LOGIT,
            f"The name '{GATE_LOGIT}' is reserved for Cell.gate_logit. Report your value under "
            "another name.",
        )
        self.capture(name, value)
        if self.rows is None:
            return
        value = jnp.asarray(value, jnp.float32)
        has_their_sizes = value.shape == self.rows[: value.ndim]
        if has_their_sizes and (not value.ndim or self.follows_rows(name)):
            padded = value.reshape(value.shape + (1,) * (2 - value.ndim))
            self.records += Records(by_position={name: jnp.broadcast_to(padded, self.rows)})
            return
        require(
            name != AUXILIARY_LOSS,
            f"The side value '{name}' has the shape {value.shape}, but it must be one number, "
            "or one for each row or position. Report its sum or its mean instead.",
        )
        self.records += Records(whole={name: value})
