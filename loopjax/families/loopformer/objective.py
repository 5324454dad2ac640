"""LoopFormer's objective: a full pass, a shorter one, and the distance between where they end."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree
from pydantic import NonNegativeFloat, NonNegativeInt

from loopjax.errors import UserError, require
from loopjax.layers.linear import Hidden
from loopjax.model.chunks import in_chunks
from loopjax.model.network import Batch, Network
from loopjax.model.options import code_named
from loopjax.model.spec import Span, spec_of
from loopjax.model.transformer import LoopedTransformer
from loopjax.recurrence.observers import Capture
from loopjax.recurrence.plan import Count, Plan
from loopjax.settings import Settings, Unread
from loopjax.training.objectives.terms import Terms, run

Sampler = Literal["sequential", "uniform"]


def draw_shortcut(key: PRNGKeyArray, loops: Count, max_loops: int, sampler: Sampler) -> Plan:
    """U{1..loops-1} steps that are whole multiples of 1/loops and sum to 1."""
    count_key, sizes_key = jax.random.split(key)
    count = jax.random.randint(count_key, (), 1, jnp.maximum(2, loops))
    room = max(1, max_loops - 1)
    draw = _sequential_ends if sampler == "sequential" else _uniform_ends
    index = jnp.arange(room)
    ends = jnp.where(index < count - 1, draw(sizes_key, count, loops, room), loops)
    sizes = jnp.diff(ends, prepend=0)
    return Plan((ends - sizes) / loops, sizes / loops, index < count)


def _sequential_ends(
    key: PRNGKeyArray, count: Count, loops: Count, room: int
) -> Int[Array, " room"]:
    """Each step is uniform over what leaves one unit for each later step: early ones are larger."""

    def step(start: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        key, later = inputs
        end = jax.random.randint(key, (), start + 1, loops - later + 1)
        return end, end

    later = count - 1 - jnp.arange(room)
    return jax.lax.scan(step, jnp.int32(0), (jax.random.split(key, room), later))[1]


def _uniform_ends(key: PRNGKeyArray, count: Count, loops: Count, room: int) -> Int[Array, " room"]:
    """Every set of `count - 1` inner boundaries, and so every schedule, is equally likely."""
    index = jnp.arange(room)
    shuffled = 1 + jnp.argsort(jnp.where(index + 1 < loops, jax.random.uniform(key, (room,)), 2))
    return jnp.sort(jnp.where(index < count - 1, shuffled, loops))


def _takes_plans_by_row(model: Network) -> bool:
    """A router, or a user's cell that reads `step.tick`, takes one plan for all rows."""
    if not isinstance(model, LoopedTransformer):
        return False
    reads_tick = getattr(model.config.cell_type, "reads_schedule", False)
    return not (model.config.mixes_states or reads_tick)


def _short_pass(
    model: LoopedTransformer, batch: Batch, shortcut: Plan, loops: Int[Array, "*#rows"]
) -> PyTree:
    """A row whose own shortcut has ended keeps its state, while longer ones go on."""
    spec = spec_of(batch, shortcut)
    if loops.ndim:
        span = spec.depth if isinstance(spec.depth, Span) else Span()
        last = loops if span.last is None else jnp.minimum(span.last, loops)
        last = jnp.broadcast_to(last, batch["weights"].shape)
        spec = spec.but(depth=dataclasses.replace(span, last=last))
    return model.forward(batch, spec).state


@dataclasses.dataclass(frozen=True)
class Shortcut(Settings):
    """The cross-entropy after the full run and after a drawn shortcut, and their distance.

    For a model that does not read step sizes, the shortcut is an early exit. It logs `loss_full`,
    `loss_shortcut`, `loss_consistency` and `shortcut_loops`. The defaults follow the code of
    LoopFormer's authors.

    Args:
        shortcut_weight: The weight of the shortcut's cross-entropy.
        consistency_weight: The weight of the mean squared distance from the full run, which gets no
            gradient from it.
        consistency: Whether that distance is between states after the final norm, or between
            logits.
        sampler: `sequential` draws each step uniformly from what the later ones leave room for,
            which favours large early steps. `uniform` makes all schedules of a length equally
            likely.
        group_rows: How many rows share a shortcut, with the same result on any mesh. With 0, the
            whole batch does.
    """

    section = "objective"

    shortcut_weight: NonNegativeFloat = 0.1
    consistency_weight: NonNegativeFloat = 0.1
    consistency: Literal["hidden", "logits"] = "hidden"
    sampler: Sampler = "sequential"
    group_rows: NonNegativeInt = 1

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        cell = code_named("cell", values.get("model.cell"))
        by_cell = getattr(cell, "mixes_states", False) or getattr(cell, "reads_schedule", False)
        if values.get("model.gate") == "router" or by_cell:
            yield ["objective.group_rows"], "with a router, or a cell that reads step.tick"

    def __call__(self, model: Network, batch: Batch, key: PRNGKeyArray) -> Terms:
        if not isinstance(model, LoopedTransformer):
            raise UserError(
                "objective.kind='shortcut' needs loopjax's own transformer, and not a network of "
                "your own."
            )
        plan, weights = batch["plan"], batch["weights"]
        require(
            plan.max_loops > 1,
            "objective.kind='shortcut' needs at least 2 loops, so that a shorter pass exists. "
            "Raise model.loops, or use objective.kind='last_loop'.",
        )
        shortcut, loops = self._draw(model, key, batch)
        if model.shares_prefix and plan.keeps_gradient is None:  # the full pass goes through it
            output = run(model, batch, plan, Capture(loops))
            states = output.state, output.observed
        else:
            output = run(model, batch, plan)
            states = output.state, _short_pass(model, batch, shortcut.trained_as(plan), loops)
        full, short = (model.features(state, batch) for state in states)
        values = {
            "loss_full": model.feature_losses(full, batch["targets"]),
            "loss_shortcut": model.feature_losses(short, batch["targets"]),
            "loss_consistency": self._distance(model, full, short),
            "shortcut_loops": loops,
        }
        sums = {name: (value * weights).sum() for name, value in values.items()}
        sums["loss"] = (
            sums["loss_full"]
            + self.shortcut_weight * sums["loss_shortcut"]
            + self.consistency_weight * sums["loss_consistency"]
        )
        return {name: (x, weights.sum()) for name, x in sums.items()} | output.side_terms(weights)

    def loops_by_row(
        self, model: Network, batch: Batch, key: PRNGKeyArray
    ) -> Int[Array, " batch"] | None:
        """So that the trainer can put rows with short shortcuts in the same micro-batch."""
        loops = self._draw(model, key, batch)[1]
        return loops[:, 0] if loops.ndim else None

    def own_pass(
        self, model: Network, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Plan, Int[Array, "*#rows"]]:
        """So that `loopjax.plan` can count the short pass at the depths that it runs."""
        return self._draw(model, key, batch)

    def _draw(
        self, model: Network, key: PRNGKeyArray, batch: Batch
    ) -> tuple[Plan, Int[Array, "*#rows"]]:
        """The short pass's plan and its loops. With groups, both have axes [batch, 1] as well."""
        plan, training = batch["plan"], spec_of(batch).training
        size = (training and training.batch_size) or len(batch["weights"])

        def draw(key: PRNGKeyArray) -> Plan:
            return draw_shortcut(key, plan.loops, plan.max_loops, self.sampler)

        if not (0 < self.group_rows < size and _takes_plans_by_row(model)):
            return (shared := draw(key)), shared.loops
        groups = -(-size // self.group_rows)
        every = jax.vmap(draw)(jax.random.split(key, groups))
        numbers = training.row_numbers if training else None
        numbers = jnp.arange(size) if numbers is None else numbers
        # Rows take the groups in turn, so each device has its share of long shortcuts.
        group = numbers[:, None] % groups
        loops = jnp.asarray(every.active).sum(1)[group]
        # Devices must agree on when the pass ends.
        longest = jax.lax.pmax(loops.max(), jax.sharding.get_abstract_mesh().manual_axes)
        time, step_size = (x.T[:, group] for x in (every.time, every.step_size))
        return Plan(time, step_size, jnp.arange(len(time)) < longest), loops

    def _distance(
        self, model: LoopedTransformer, full: Hidden, short: Hidden
    ) -> Float[Array, "batch length"]:
        def mean_square(target: Array, value: Array) -> Float[Array, "batch chunk"]:
            squares = jnp.square(value - jax.lax.stop_gradient(target))
            return squares.reshape(*squares.shape[:2], -1).mean(-1)

        if self.consistency == "hidden":
            return mean_square(full, short)
        logits, classes = model.for_chunks().logits, model.config.classes
        return in_chunks(lambda *pair: mean_square(*map(logits, pair)), classes, full, short)


OBJECTIVES = {"shortcut": Shortcut}
