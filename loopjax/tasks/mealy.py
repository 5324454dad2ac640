"""Running random Mealy machines, made on the device, with a curriculum over the trace's length.

A sequence is one token for each row of the table, shuffled; a start token; a token for each
action. A token is four ids whose embeddings are summed.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, UInt32
from pydantic import Field, NonNegativeInt

from loopjax.errors import require
from loopjax.limits import MOST_LOOPS
from loopjax.model.network import Network
from loopjax.settings import AtLeastOne, Loops, Share, Unread
from loopjax.tasks.task import Batch, Rows, ShippedTask, batches_of

MAX_STATES, MAX_INPUTS, OUTPUTS = 8, 4, 2
# Every condition and seed is scored on the same examples.
EVALUATION_SEED, HELD_OUT_MACHINES, HELD_OUT_TRACES = 2610, 16, 32
VALIDATION_TRACES = 8

# Where each kind of id begins.
BLANK = 0
ROW_STATE = 1
ROW_INPUT = ROW_STATE + MAX_STATES
ROW_NEXT = ROW_INPUT + MAX_INPUTS
ROW_OUTPUT = ROW_NEXT + MAX_STATES
START = ROW_OUTPUT + OUTPUTS
ACTION = START + MAX_STATES
VOCAB_SIZE = ACTION + MAX_INPUTS

Transitions = Literal["random", "permutation"]

TRAIN_STREAM, PROBE_STREAM = 101, 102
SMALLEST_BUCKET = 4


class Machine(NamedTuple):
    """Tables have the largest size in use; entries beyond `states` and `inputs` are never read."""

    next_state: Int[Array, "max_states max_inputs"]
    output: Int[Array, "max_states max_inputs"]
    states: Int[Array, ""]
    inputs: Int[Array, ""]
    row_order: Int[Array, " rows"]


class MachineTrace(NamedTuple):
    start: Int[Array, ""]
    actions: Int[Array, " length"]


def draw_machine(key: PRNGKeyArray, states: tuple[int, ...], inputs: tuple[int, ...]) -> Machine:
    keys, shape = jax.random.split(key, 5), (max(states), max(inputs))
    state_count = jax.random.choice(keys[0], jnp.array(states))
    return Machine(
        next_state=jax.random.randint(keys[1], shape, 0, state_count),
        output=jax.random.randint(keys[2], shape, 0, OUTPUTS),
        states=state_count,
        inputs=jax.random.choice(keys[3], jnp.array(inputs)),
        row_order=jax.random.permutation(keys[4], shape[0] * shape[1]),
    )


def draw_trace(key: PRNGKeyArray, machine: Machine, length: int) -> MachineTrace:
    first, second = jax.random.split(key)
    return MachineTrace(
        jax.random.randint(first, (), 0, machine.states),
        jax.random.randint(second, (length,), 0, machine.inputs),
    )


def is_held_out(machine: Machine) -> Bool[Array, ""]:
    """One machine in eight, by a hash of its table: small ones would recur under a separate key."""
    state, symbol = jnp.indices(machine.output.shape)
    row = state * MAX_INPUTS + symbol
    codes = ((row * MAX_STATES + machine.next_state) * OUTPUTS + machine.output).astype(jnp.uint32)
    return jnp.where(_in_use(machine), _mixed(codes), 0).sum() >> 29 == 0


def is_held_out_however_named(machine: Machine) -> Bool[Array, ""]:
    """About one machine in eight, by a hash that no renaming of states, inputs or outputs changes.

    Each row is coloured, again and again, by the rows that share a state, input or output with it.
    """
    state, symbol = (index.ravel() for index in jnp.indices(machine.output.shape))
    after, output = machine.next_state.ravel(), machine.output.ravel()
    links = [(state, state), (state, after), (after, state), (symbol, symbol), (output, output)]
    weights = sum(
        (own[:, None] == other) * jnp.uint32(37**n) for n, (own, other) in enumerate(links)
    )
    used = _in_use(machine).ravel()

    def refine(_: Array, colours: UInt32[Array, " rows"]) -> UInt32[Array, " rows"]:
        return used * _mixed((used * _mixed(weights + colours)).sum(1))

    return jax.lax.fori_loop(0, 3, refine, used.astype(jnp.uint32)).sum() >> 29 == 0


def is_ergodic(machine: Machine) -> Bool[Array, ""]:
    """Whether every state leads to every other with no period: then so do walks of 64 actions."""
    size = len(machine.output)
    leads = machine.next_state[..., None] == jnp.arange(size)
    walks = (leads & _in_use(machine)[..., None]).any(1)
    walks = jax.lax.fori_loop(0, 6, lambda _, w: (w[..., None] & w).any(1), walks)
    return walks.sum() == machine.states**2


def draw_permuting(
    key: PRNGKeyArray, states: tuple[int, ...], inputs: tuple[int, ...], held_out: bool
) -> Machine:
    """An ergodic machine of the wanted split, each of whose inputs permutes the states."""
    shape = max(states), max(inputs)
    # Sizes are drawn once, or the larger ones, which are more often ergodic, would be favoured.
    fixed = jax.random.bits(key, (2 + math.prod(shape),))
    count = jnp.array(states)[fixed[0] % len(states)]
    symbols = jnp.array(inputs)[fixed[1] % len(inputs)]
    row_order = jnp.argsort(fixed[2:])

    def draw(attempt: Array) -> Machine:
        order, output = jax.random.bits(jax.random.fold_in(key, attempt + 1), (2, *shape))
        order = jnp.where(jnp.arange(shape[0])[:, None] < count, order >> 1, jnp.uint32(2**31))
        output = (output % OUTPUTS).astype(jnp.int32)
        return Machine(jnp.argsort(order, axis=0), output, count, symbols, row_order)

    return _first_wanted(draw, lambda x: is_ergodic(x) & (is_held_out_however_named(x) == held_out))


def draw_from_split(
    key: PRNGKeyArray,
    states: tuple[int, ...],
    inputs: tuple[int, ...],
    held_out: bool,
    transitions: Transitions = "permutation",
) -> Machine:
    """Draws until the machine belongs to the wanted split."""
    if transitions == "permutation":
        return draw_permuting(key, states, inputs, held_out)

    return _first_wanted(
        lambda attempt: draw_machine(jax.random.fold_in(key, attempt), states, inputs),
        lambda machine: is_held_out(machine) == held_out,
    )


def _first_wanted(
    draw: Callable[[Array], Machine], is_wanted: Callable[[Machine], Bool[Array, ""]]
) -> Machine:
    def redraw(carry: tuple[Array, Array, Machine]) -> tuple[Array, Array, Machine]:
        _, attempt, _ = carry
        machine = draw(attempt)
        return ~is_wanted(machine), attempt + 1, machine

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(draw, 0))
    first = jnp.bool(True), jnp.int32(0), blank
    *_, machine = jax.lax.while_loop(lambda carry: carry[0], redraw, first)
    return machine


def held_out_examples(
    states: tuple[int, ...],
    inputs: tuple[int, ...],
    machines: int,
    traces: int,
    length: int,
    transitions: Transitions = "permutation",
) -> tuple[Machine, MachineTrace, PRNGKeyArray]:
    """For each example: its machine, a trace of twice `length`, and the key that drew the trace."""

    def example(machine_key: PRNGKeyArray, key: PRNGKeyArray) -> tuple:
        machine = draw_from_split(machine_key, states, inputs, True, transitions)
        return machine, draw_trace(jax.random.split(key)[0], machine, 2 * length), key

    machine_key, trace_key = jax.random.split(jax.random.key(EVALUATION_SEED))
    machine_keys = jax.random.split(machine_key, machines)[jnp.arange(machines * traces) // traces]
    return jax.vmap(example)(machine_keys, jax.random.split(trace_key, machines * traces))


def execute(machine: Machine, trace: MachineTrace) -> Int[Array, "length 2"]:
    """The state after each action, and the output that the action emits."""

    def act(state: Array, action: Array) -> tuple[Array, Array]:
        after = machine.next_state[state, action]
        return after, jnp.stack([after, machine.output[state, action]])

    return jax.lax.scan(act, trace.start, trace.actions)[1]


def encode(machine: Machine, trace: MachineTrace) -> Int[Array, "rows+1+length 4"]:
    """Rows that a smaller machine lacks are blank."""
    state, symbol = jnp.indices(machine.output.shape)
    parts = [ROW_STATE + state, ROW_INPUT + symbol, ROW_NEXT + machine.next_state]
    table = jnp.stack([*parts, ROW_OUTPUT + machine.output], axis=-1)
    table = jnp.where(_in_use(machine)[..., None], table, BLANK).reshape(-1, 4)
    rest = jnp.concatenate([START + trace.start[None], ACTION + trace.actions])
    return jnp.concatenate([table[machine.row_order], jnp.pad(rest[:, None], ((0, 0), (0, 3)))])


def _mixed(codes: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    mixed = (codes + 1) * jnp.uint32(0x9E3779B1)
    mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B)
    return mixed ^ (mixed >> 13)


def _in_use(machine: Machine) -> Bool[Array, "max_states max_inputs"]:
    state, symbol = jnp.indices(machine.output.shape)
    return (state < machine.states) & (symbol < machine.inputs)


@dataclasses.dataclass
class MealyTask(ShippedTask):
    """The model reads a Mealy machine's table, a start state and H actions, and runs H loops.

    Args:
        states, inputs: The sizes that a machine draws from: 2 to 8 states, and 2 to 4 inputs.
        length: H, the number of actions in a trace.
        transitions: With `permutation`, a machine never forgets its past, and every state leads to
            every other, with no period. With `random`, its last few actions often tell the answer.
        supervise: Which positions have a loss.
        stages: The curriculum's lengths, by default 1 to H. They are padded to powers of two, so
            that stages share a few compiled programs.
        stage_steps, pass_accuracy: Every so many steps, the stage advances if 256 fresh training
            traces reach this accuracy. With an accuracy of 0 it always advances.
        probe, probe_early: Which answers that accuracy counts, and how many loops before the
            trained exit it is read.
        shorter_share: The share of steps that draw a length below the stage's.
        read_extra: The trained exit is loop H plus this.
    """

    # Its batches are drawn by JAX, on the device.
    works_ahead = False

    batch_size: int
    seed: int
    states: tuple[Annotated[int, Field(ge=2, le=MAX_STATES)], ...] = (4,)
    inputs: tuple[Annotated[int, Field(ge=2, le=MAX_INPUTS)], ...] = (2,)
    length: Loops = 8
    supervise: Literal["final", "all", "sampled"] = "final"
    shorter_share: Share = 0.4
    stages: tuple[AtLeastOne, ...] = ()
    stage_steps: AtLeastOne = 25
    pass_accuracy: float = 0.95
    read_extra: Annotated[int, Field(ge=0, le=MOST_LOOPS)] = 0
    transitions: Transitions = "permutation"
    probe: Literal["last", "supervised"] = "last"
    probe_early: NonNegativeInt = 0

    def check(self) -> None:
        require(
            self.states and self.inputs,
            "task.states and task.inputs must not be empty. Give each of them at least one size.",
        )
        require(
            self.probe_early <= self.read_extra,
            f"task.probe_early cannot be greater than task.read_extra, which is {self.read_extra}. "
            "Lower task.probe_early, or raise task.read_extra.",
        )
        self.stages = self.stages or tuple(range(1, self.length + 1))
        require(
            max(self.stages) == self.stages[-1] == self.length,
            "The last of task.stages must be the longest, and must equal "
            f"task.length={self.length}. Change one of the two keys.",
        )

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        yield from super().unread(values)
        length, probe = values["task.length"], ["task.probe", "task.probe_early"]
        if values["task.stages"] in (length, (length,), [length]):
            keys = ["task.stage_steps", "task.pass_accuracy", *probe]
            yield keys, "with one length in task.stages, which is no curriculum"
        elif values["task.pass_accuracy"] == 0:
            yield probe, "with task.pass_accuracy=0, as every stage then passes"

    def batch(self, step: int) -> Batch:
        longest = self.stages[self.stage]
        draws = np.random.default_rng([self.seed, TRAIN_STREAM, step])
        shorter = longest > 1 and draws.random() < self.shorter_share
        length = int(draws.integers(1, longest)) if shorter else longest
        return self._draw(TRAIN_STREAM, step, length, self.supervise)

    def validation_batches(self, batch_size: int) -> Iterator[Batch]:
        """A few traces of each held-out machine."""
        rows = self._held_out_rows(every=HELD_OUT_TRACES // VALIDATION_TRACES)
        return batches_of(rows, batch_size)

    def diagnosis_batches(self, batch_size: int) -> Iterator[Batch]:
        """The Mealy study's examples, read at the trained exit."""
        whole = self._held_out_rows(every=1)
        for start in range(0, len(whole["inputs"]), batch_size):
            rows = {name: value[start : start + batch_size] for name, value in whole.items()}
            yield rows | {"loops": np.int32(self.length + self.read_extra)}

    def _held_out_rows(self, every: int) -> Rows:
        """Scored on their last answer."""
        sizes = self.states, self.inputs, self.length
        tokens, answers = jax.device_get(_held_out(*sizes, self.transitions))
        header = tokens.shape[1] - self.length
        action = np.broadcast_to(np.arange(tokens.shape[1]) - header + 1, tokens.shape[:2])
        whole = {
            "inputs": tokens,
            "targets": np.pad(answers, ((0, 0), (header, 0), (0, 0))),
            "weights": (action == self.length).astype(np.float32),
            "has_answer": action > 0,
        }
        return {name: value[::every] for name, value in whole.items()}

    def advance(self, step: int, model: Callable[[], Network]) -> None:
        """Moves on when fresh training machines are run well enough at the current length."""
        if step % self.stage_steps or self.stage == len(self.stages) - 1:
            return
        if not self.pass_accuracy or self._accuracy(step, model()) >= self.pass_accuracy:
            self.stage += 1

    def _accuracy(self, step: int, model: Network) -> float:
        length, right = self.stages[self.stage], []
        asked = self.supervise if self.probe == "supervised" else "final"
        for index in range(math.ceil(256 / self.batch_size)):
            batch = jax.device_get(self._draw(PROBE_STREAM, step * 256 + index, length, asked))
            loops = length + self.read_extra - self.probe_early
            logits = model(batch["inputs"], loops=loops).logits
            exact = (np.asarray(logits).argmax(-1) == batch["targets"]).all(-1)
            right.append(exact[batch["weights"] > 0])
        return float(np.concatenate(right).mean())

    def _draw(self, stream: int, index: int, length: int, supervise: str) -> Batch:
        # Powers of two, so that the stages share a few compiled programs.
        bucket = min(self.length, max(SMALLEST_BUCKET, 2 ** (length - 1).bit_length()))
        numbers = np.array([self.seed, stream, index, length], np.int32)
        mode = np.int32(("final", "all", "sampled").index(supervise))
        sizes = self.states, self.inputs, self.batch_size, self.length
        batch = _draw_batch(numbers, mode, *sizes, self.transitions)
        kept = batch["inputs"].shape[1] - self.length + bucket
        return {name: value[:, :kept] if value.ndim else value for name, value in batch.items()}


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _draw_batch(
    numbers: Int[Array, "4"],
    mode: Int[Array, ""],
    states: tuple[int, ...],
    inputs: tuple[int, ...],
    size: int,
    longest: int,
    transitions: Transitions,
) -> Batch:
    seed, stream, index, length = numbers

    def example(key: PRNGKeyArray) -> Batch:
        machine_key, trace_key, position_key = jax.random.split(key, 3)
        machine = draw_from_split(machine_key, states, inputs, False, transitions)
        trace = draw_trace(trace_key, machine, longest)
        tokens, position = encode(machine, trace), jnp.arange(1, longest + 1)
        sampled = jax.random.randint(position_key, (), 1, length + 1)
        weights = jnp.stack([position == length, position <= length, position == sampled])[mode]
        header = len(tokens) - longest
        return {
            "inputs": tokens,
            "targets": jnp.pad(execute(machine, trace), ((header, 0), (0, 0))),
            "weights": jnp.pad(weights.astype(jnp.float32), (header, 0)),
            "has_answer": jnp.pad(position <= length, (header, 0)),
        }

    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), index)
    return {**jax.vmap(example)(jax.random.split(key, size)), "loops": length}


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _held_out(
    states: tuple[int, ...], inputs: tuple[int, ...], length: int, transitions: Transitions
) -> tuple[Array, Array]:
    counts = HELD_OUT_MACHINES, HELD_OUT_TRACES
    machines, traces, _ = held_out_examples(states, inputs, *counts, length, transitions)
    traces = traces._replace(actions=traces.actions[:, :length])
    return jax.vmap(encode)(machines, traces), jax.vmap(execute)(machines, traces)
