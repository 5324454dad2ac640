"""The rule of one iteration."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from loopjax.errors import require
from loopjax.layers.block import Block, make_blocks
from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden
from loopjax.model.config import ModelConfig
from loopjax.model.iteration import GATE_LOGIT, Iteration
from loopjax.recurrence.loop import Tick
from loopjax.recurrence.plan import Plan


class Cell(nnx.Module):
    """One loop's weights, and how its state starts, advances and is read.

    Subclass it, and name the class in `model.cell`. As it stands, the state starts as the loop's
    input and goes through the blocks. A state is any pytree of arrays that begin [batch, length].

    Args:
        config: The model's settings. The cell's own keys are in `config.options`.
        rngs: Draws the first weights.
    """

    # The cell's own config keys, which are set as `model.options.NAME`.
    default_options: ClassVar[Mapping[str, Any]] = {}
    # Whether it reads `step.tick`, so that a short run is not the start of a long one.
    reads_schedule: ClassVar[bool] = False
    # Whether the loop ends in the sum of its states, weighted by the gate, and not in the last.
    mixes_states: ClassVar[bool] = False
    # Whether its gate speaks for a whole row, so that no token can leave alone.
    halts_by_row: ClassVar[bool] = False
    # Whether it runs its blocks on tokens of its own choice, and its gate says when each leaves.
    routes: ClassVar[bool] = False
    # Whether its loss depends on the batch as a whole, so that the trainer must not split that.
    couples_rows: ClassVar[bool] = False

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.blocks = make_blocks(config, config.blocks, rngs, looped=True)

    def start(self, source: Hidden, keys: PRNGKeyArray | None) -> PyTree:
        """The first state, from the loop's input and, if the call has them, a key for each row."""
        return source

    def __call__(self, state: PyTree, step: Iteration) -> PyTree:
        """The state after one more iteration."""
        return self.run_blocks(state, step)

    def read(self, state: PyTree) -> Hidden:
        """What the next loop, the coda and the readouts see of a state."""
        return state

    def gate_logit(
        self, state: PyTree, iteration: Int[Array, ""], loops: Int[Array, ""]
    ) -> Float[Array, "batch length"] | None:
        """The logit of stopping after `iteration` of `loops`, in a cell that has an exit gate."""
        return None

    def run_blocks(self, x: Hidden, step: Iteration, blocks: Iterable | None = None) -> Hidden:
        """`x` through the cell's blocks, or through others. Call it as often as you like."""
        for block in self.blocks if blocks is None else blocks:
            x = step.apply(block, x)
        return x

    def prepare(self, plan: Plan) -> None:
        """Called on a copy that will run `plan` alone, to compute ahead what it can."""

    @classmethod
    def shared(cls, config: ModelConfig, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        """Weights that all of a model's loops share. They become attributes of `step.model`."""
        return {}

    @classmethod
    def gradient_share(cls, config: ModelConfig) -> float:
        """The share of an iteration's FLOPs that the backward pass goes through."""
        return 1.0

    @classmethod
    def mean_depth(cls, config: ModelConfig, loops: float) -> float:
        """How many of `loops` iterations a token is expected to take."""
        return loops

    @classmethod
    def has_gate(cls) -> bool:
        return cls.gate_logit is not Cell.gate_logit

    def _attach(self, **parts: Any) -> None:
        """For a shipped mechanism, which may be joining a user's cell."""
        for name, part in parts.items():
            require(
                not hasattr(self, name),
                f"The config gives the cell a part named '{name}', and it has one. Rename yours.",
            )
            setattr(self, name, part)


def advance(cell: Cell, state: PyTree, step: Iteration) -> PyTree:
    """One iteration, with a clear refusal of a state that no loop could carry."""
    new, rows = cell(state, step), step.source.shape[:2]
    before, after = (jax.tree.map(jnp.shape, each) for each in (state, new))
    require(
        before == after and all(x.shape[:2] == rows for x in jax.tree.leaves(state)),
        f"{type(cell).__name__} turned a state of shapes {before} into {after}. A cell returns "
        f"the shapes that `start` made, and each begins with the batch and the length, {rows}.",
    )
    return jax.tree.map(lambda x, like: x.astype(like.dtype), new, state)


def prepared(cell: Cell, plan: Plan) -> Cell:
    copy = jax.tree.map(lambda x: x, cell)
    copy.prepare(plan)
    return copy


class Rehearsal(NamedTuple):
    """What an iteration does, found by tracing it."""

    block_passes: int
    # Those of `loopjax.Block`, which are left out of `jaxpr`.
    shipped_passes: int
    side: tuple[str, ...]
    jaxpr: Any


class _Skipping(Iteration):
    """Tracing blocks is slow, and what the shipped one does is known."""

    rehearses, skipped = True, 0

    def apply(self, block: Any, x: Hidden) -> Hidden:
        if type(block) is not Block:
            return super().apply(block, x)
        self.layers.append(None)
        self.skipped += 1
        return x


def rehearse(model: Any, cell: Cell, state: PyTree, source: Hidden, context: Context) -> Rehearsal:
    first = Tick(jnp.int32(1), jnp.zeros(()), jnp.ones(()), None)
    step = _Skipping(model, source, first, context, None)
    jaxpr = jax.make_jaxpr(lambda state: (advance(cell, state, step), step.side))(state)
    side = (*step.side, GATE_LOGIT) if cell.has_gate() else tuple(step.side)
    return Rehearsal(len(step.layers), step.skipped, side, jaxpr)
