"""What the trainer and the analyses need of any looped network."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from loopjax.errors import UserError, require
from loopjax.halting.readouts import Readout, ReadoutLike, make_exit
from loopjax.model.weights_mesh import moved_to, on_mesh_of
from loopjax.recurrence.loop import Edit, Observer, Outcome
from loopjax.recurrence.observers import as_pytree
from loopjax.recurrence.plan import Plan

Batch = Mapping[str, Any]
# Arrays that begin with [batch, positions].
PerPosition = TypeVar("PerPosition")

# Logits are made for this many (position, class) pairs of each sequence at a time.
LOGITS_PER_CHUNK = 2**21


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Output:
    logits: Float[Array, "batch *positions classes"]
    state: PyTree
    observed: PyTree = None
    edited: PyTree = None
    gate_logits: Float[Array, "groups batch length loops"] | None = None
    exit_loops: Int[Array, "groups batch length"] | None = None
    # For the `local` and `global` banks: how open each gate was, as the mean over iterations.
    memory_gates: dict[str, Float[Array, "groups batch length"]] | None = None


def cross_entropy(
    logits: Float[Array, "*targets classes"], targets: Int[Array, "*targets"]
) -> Float[Array, "*targets"]:
    # A masked sum rather than a gather, which would not stay sharded over the vocabulary.
    chosen = jnp.arange(logits.shape[-1]) == targets[..., None]
    return jax.nn.logsumexp(logits, axis=-1) - jnp.where(chosen, logits, 0).sum(-1)


def in_chunks(function: Callable[..., PerPosition], classes: int, *arrays: Array) -> PerPosition:
    """`function` of a chunk of each array's positions at a time, so whole logits never exist."""
    rows, length = arrays[0].shape[:2]
    chunks = min(length, -(-length * classes // LOGITS_PER_CHUNK))
    if chunks == 1:
        return function(*arrays)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % chunks)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(rows, chunks, -1, *x.shape[2:]).swapaxes(0, 1)

    def join(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(rows, -1, *x.shape[3:])[:, :length]

    values = jax.lax.map(jax.checkpoint(lambda chunk: function(*chunk)), tuple(map(split, arrays)))
    return jax.tree.map(join, values)


class Network(nnx.Module):
    """Subclass this, set `loops` to the trained depth, and write `run` and `read`.

    A batch is a dict with `inputs`, and for a loss `targets` and `weights`.
    """

    loops: int
    # Set on a trained or loaded language model.
    tokenizer: Any = None

    def run(
        self, batch: Batch, plan: Plan, edit: Edit | None = None, observe: Observer | None = None
    ) -> Outcome:
        """Makes the first state and hands it to `loopjax.loop`."""
        raise NotImplementedError

    def read(self, state: PyTree, batch: Batch) -> Float[Array, "batch *positions classes"]:
        """Float32 logits from the state after any iteration."""
        raise NotImplementedError

    @property
    def shares_prefix(self) -> bool:
        """Whether a short run is the start of a long one, so that one pass gives every depth."""
        return True

    def losses(self, state: PyTree, batch: Batch) -> Float[Array, "batch *positions"]:
        """Cross-entropy in nats at each position, summed over its targets if it has several."""
        losses = cross_entropy(self.read(state, batch), batch["targets"])
        return losses.reshape(*batch["weights"].shape, -1).sum(-1)

    def check(self, batch: Batch, loops: int | None) -> None:
        """Raises UserError for a call that has no meaning. Traced values go unchecked."""

    def check_readout(self, readout: Readout) -> None:
        """Raises UserError if the network cannot stop by `readout`."""
        raise UserError(
            "Readouts need the transformer. A network of your own can stop early with "
            "loopjax.loop(..., until=...)."
        )

    def output(
        self, batch: Batch, plan: Plan, edit: Edit | None, observe: Observer | None
    ) -> Output:
        state, observed, edited = self.run(batch, plan, edit, observe)
        return Output(self.read(state, batch), state, observed, edited)

    def __call__(
        self,
        inputs: ArrayLike | Sequence,
        *,
        loops: int | None = None,
        schedule: Sequence[float] | None = None,
        plan: Plan | None = None,
        edit: Edit | None = None,
        observe: Observer | None = None,
        key: PRNGKeyArray | None = None,
        state: PyTree = None,
        segments: Int[ArrayLike, "batch length"] | None = None,
        positions: Int[ArrayLike, "batch length"] | None = None,
        readout: ReadoutLike | None = None,
        threshold: float | None = None,
        delay: int = 0,
        decide_at: Int[ArrayLike, "#batch"] | None = None,
    ) -> Output:
        """The compiled forward pass, at the trained depth unless told another.

        `key` draws the first state and `state` gives it; with neither it is zero. With a `readout`
        each token exits `delay` loops after it reaches `threshold`, or each row after its position
        `decide_at` does.
        """
        with on_mesh_of(self) as mesh:
            inputs = inputs if isinstance(inputs, jax.Array) else np.asarray(inputs)
            given = {"inputs": inputs, "state": state, "segments": segments, "positions": positions}
            batch = {name: value for name, value in given.items() if value is not None}
            hooks = as_pytree(edit), as_pytree(observe)
            batch, plan, key, hooks = moved_to(mesh, (batch, plan, key, hooks))
            plan, loops = self._planned(plan, loops, schedule, observed=observe is not None)
            self.check(batch, loops)
            if exit := make_exit(readout, threshold, delay):
                self.check_readout(exit.readout)
                require(
                    edit is None and observe is None, "A run that halts takes no edit or observer."
                )
                batch["exit"] = exit
            if decide_at is not None:
                require(exit, "decide_at has no effect without a readout.")
                batch["decide_at"] = deciding_positions(decide_at, *inputs.shape[:2])
            if key is not None:
                batch["keys"] = jax.random.split(key, len(inputs))
            output = _compiled_output(self, batch, plan, *hooks)
            if output.gate_logits is None:
                return output
            return dataclasses.replace(output, gate_logits=output.gate_logits[..., :loops])

    def _planned(
        self, plan: Plan | None, loops: int | None, schedule: Sequence[float] | None, observed: bool
    ) -> tuple[Plan, int | None]:
        """A call's plan, and its depth unless that is traced."""
        if plan is not None:
            require(
                loops is None and schedule is None,
                "Give a plan, or loops or a schedule, but not both.",
            )
            return plan, None if isinstance(plan.loops, jax.core.Tracer) else int(plan.loops)
        require(
            schedule is None or loops in (None, len(schedule)),
            f"loops={loops} disagrees with the length of the schedule. Give one of them.",
        )
        loops = len(schedule) if schedule is not None else self.loops if loops is None else loops
        plan = Plan.fixed(loops)
        # Spare iterations let depths share a program, but would show in what is observed.
        room = None if observed else max(self.loops, 2 ** int(loops - 1).bit_length())
        plan = Plan.fixed(loops, room) if schedule is None else Plan.from_schedule(schedule, room)
        return plan, loops


def deciding_positions(given: ArrayLike, rows: int, length: int) -> Int[np.ndarray, " rows"]:
    """One for each row, counted from the start."""
    at = np.asarray(given)
    require(
        at.shape in ((), (rows,))
        and np.issubdtype(at.dtype, np.integer)
        and -length <= at.min() <= at.max() < length,
        f"decide_at must be one position, or one for each of the {rows} rows, within the "
        f"length of {length}.",
    )
    return np.broadcast_to(at % length, rows).astype(np.int32)


@jax.jit
def _compiled_output(network: Network, *arguments: Any) -> Output:
    return network.output(*arguments)
