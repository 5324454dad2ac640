"""Lays out a step's work: the fastest cores, remat, micro-batches and exchange that fit."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from loopjax.backend import TENSOR_AXIS, compute_dtype
from loopjax.config.run import RunConfig
from loopjax.device_memory import (
    OutOfMemory,
    allocated_bytes,
    device_bytes,
    explaining_memory,
    held_bytes,
    is_cpu,
    is_out_of_memory,
    require_memory,
)
from loopjax.model.network import Batch
from loopjax.parallel import cores, hosts
from loopjax.parallel.mesh import MeshShape, make_mesh, row_shards
from loopjax.training.exchange import allowed_exchanges, fastest_exchange, leanest_exchange
from loopjax.training.refusals import smaller_step
from loopjax.training.step import Exchange, Learner, TrainState

# Of a device's memory, unless `train.memory_budget` is set. A CPU's has other users.
CPU_SHARE, ACCELERATOR_SHARE = 0.5, 0.9
# A CPU is fastest on a micro-batch whose residual stream has at most this many numbers.
CPU_STREAM = 100_000
# It maps a step's working memory afresh each time. So a micro-batch that keeps more than this many
# bytes is split further, while its parts have this many tokens.
CPU_KEPT, CPU_TOKENS = 2**26, 256
# With fewer tokens than this on each accelerator, repeating matmuls costs less than idling.
FEWEST_TOKENS = 2048
# A large step takes minutes to compile.
MOST_COMPILATIONS = 4
# Of the room for activations, since not all of them shrink with a micro-batch.
CAUTIOUS_SHARE = 0.7
WORDS = {
    "none": "keeps every activation",
    "products": "keeps the results of matmuls",
    "loop": "repeats the forward pass",
    "block": "repeats the forward pass block by block",
}
EXCHANGES = {
    "step": "",
    "micro_batch": " Devices sum their gradients after each micro-batch.",
    "iteration": " Weights are gathered in every iteration.",
}

log = logging.getLogger("loopjax")


class StepSplit(NamedTuple):
    """One way to do a step's work in parts."""

    # None for a network of one's own.
    remat: str | None
    micro_batches: int
    exchange: Exchange = "step"


def budget_of(config: RunConfig, allocatable: float, on_cpu: bool) -> float:
    """In bytes, for each device. An accelerator gives no more than JAX allocates of it."""
    if (asked := config.train.memory_budget) is None:
        return allocatable * (CPU_SHARE if on_cpu else ACCELERATOR_SHARE)
    return asked * 1e9 if on_cpu else min(asked * 1e9, allocatable)


def device_budget(learner: Learner) -> float:
    """On the devices that are here. All hosts call it, and get one answer."""
    mesh, sharing = learner.mesh, _sharing(learner)
    budget = budget_of(learner.config, device_bytes(mesh) * sharing, is_cpu(mesh))
    return min(hosts.exchange(budget)) / sharing


def _sharing(learner: Learner) -> int:
    """To the user, cores are one device, with one budget."""
    return learner.mesh.size if cores.are_cores(learner.mesh) else 1


def _splits_freely(learner: Learner) -> bool:
    """A user's code may treat a batch as a whole, and then its parts would give another result."""
    cell = getattr(learner.config.transformer, "cell_type", None)
    return learner.runs_own_rows and not getattr(cell, "couples_rows", False)


def on_cores(learner: Learner) -> Learner:
    """The same run with its rows shared between a CPU's cores, as many as have room for a copy."""
    config, state, mesh = learner.config, learner.abstract_state, learner.config.mesh
    if not _splits_freely(learner) or mesh.data or mesh.fsdp or mesh.tensor or not mesh.gather_once:
        return learner
    # Several devices' kernels keep far more working space than the compiler reports.
    if config.train.memory_budget is not None:
        return learner
    # The gradient is held twice, while it is summed. Half the room is left for activations.
    copy = held_bytes(state) + 2 * held_bytes(state.parameters)
    room = CPU_SHARE * device_bytes(learner.mesh) / 2
    rows, most = config.train.batch_size // config.train.micro_batches, cores.spare_devices() + 1
    counts = [count for count in range(2, most + 1) if rows % count == 0 and count * copy <= room]
    return Learner(config, make_mesh(MeshShape(data=counts[-1]))) if counts else learner


def candidates(learner: Learner, batch: Batch, on_cpu: bool, budget: float) -> list[StepSplit]:
    """From the fastest to the leanest, within what the config leaves open."""
    splits = _splits(learner, batch, on_cpu)
    counts = {split.micro_batches for split in splits}
    fastest = {count: fastest_exchange(learner, count, budget) for count in counts}
    choices = [split._replace(exchange=fastest[split.micro_batches]) for split in splits]
    last = choices[-1]
    leanest = last._replace(exchange=leanest_exchange(learner, last.micro_batches, budget))
    return choices if leanest == last else [*choices, leanest]


def _splits(learner: Learner, batch: Batch, on_cpu: bool) -> list[StepSplit]:
    config, model = learner.config, learner.config.transformer
    given = StepSplit(model.remat if model else None, config.train.micro_batches)
    if model is None:
        return [given]
    rows, length = _rows_and_length(learner, batch)
    counts = [given.micro_batches]
    if "train.micro_batches" not in config.chosen and counts == [1] and _splits_freely(learner):
        counts = [count for count in range(1, rows + 1) if rows % count == 0]
    if on_cpu:
        numbers = rows * length * model.width
        counts = [n for n in counts if numbers <= n * CPU_STREAM] or counts[-1:]
        kept = 4 * rows * length * model.block_passes(learner.loops) * sum(model.matrix_sides)
        large = [n for n in counts if rows * length >= n * CPU_TOKENS] or counts[:1]
        fewest = next((n for n in large if kept <= n * CPU_KEPT), large[-1])
        counts = counts[counts.index(fewest) :]
    if "model.remat" in config.chosen or given.remat != "loop":
        return [StepSplit(given.remat, count) for count in counts]
    efficient = [n for n in counts if on_cpu or rows * length >= n * FEWEST_TOKENS] or counts[:1]
    repeating = (StepSplit(remat, count) for count in counts for remat in ("loop", "block"))
    return [*(StepSplit("products", count) for count in efficient), *repeating]


def _rows_and_length(learner: Learner, batch: Batch) -> tuple[int, int]:
    """Of one device."""
    rows, length = batch["inputs"].shape[:2]
    return rows // row_shards(learner.mesh), length


def _least_bytes(learner: Learner, batch: Batch, choice: StepSplit) -> float:
    """What a step must hold, which spares compiling many that cannot fit."""
    held, model = held_bytes(learner.abstract_state), learner.config.transformer
    if model is None or callable(model.block) or not model.attends:
        return held
    if not (loops := _kept_loops(learner)):
        return held
    rows, length = _rows_and_length(learner, batch)
    # What enters the last matrix is computed again.
    last = model.ffn_layers * model.hidden_width
    numbers = (sum(model.matrix_sides) - last) / learner.mesh.shape[TENSOR_AXIS]
    tokens, passes = rows // choice.micro_batches * length, model.block_passes(loops)
    if learner.config.optimizer.only:
        passes -= model.prelude
    kept = {
        "products": passes * numbers,
        "loop": model.blocks * numbers,
        "block": passes * model.width / learner.mesh.shape[TENSOR_AXIS],
    }
    return held + tokens * kept.get(choice.remat or "", 0) * compute_dtype(model.dtype).itemsize


def _kept_loops(learner: Learner) -> int:
    """A step has room for the activations of at least so many iterations."""
    depth = learner.config.depth
    loops = min(learner.loops, depth.gradient_loops or learner.loops)
    if depth.kind == "fixed_point":
        loops = 1
    if not learner.config.optimizer.only:
        return loops
    # From one trained weight of a looped block, a gradient passes through every later iteration.
    is_looped = any(name.startswith("groups.0.blocks.") for name in learner.trained)
    return loops - 1 if is_looped else 0


def search(
    learner: Learner,
    batch: Batch,
    choices: list[StepSplit],
    budget: float,
    measure: Callable[[Learner], float],
) -> tuple[StepSplit, float]:
    """The fastest choice that was seen to fit, or else the last, and the bytes measured for it.

    `measure` gives infinity for a step that the compiler refuses without a size.
    """
    held, sizes = held_bytes(learner.abstract_state), dict[StepSplit, float]()
    left = [choice for choice in choices if _least_bytes(learner, batch, choice) <= budget]
    best, leanest = None, choices[-1]
    while left and len(sizes) < MOST_COMPILATIONS:
        if best is None and leanest not in sizes and len(sizes) == MOST_COMPILATIONS - 1:
            break  # The last compilation is kept for the leanest.
        # The fastest usually fits, or its size points to one that does. Otherwise, bisect.
        is_guided = best is None and math.inf not in sizes.values()
        likely = _likely(left, sizes, held, budget) if is_guided else []
        choice = likely[0] if likely else left[len(left) // 2]
        needed = sizes[choice] = measure(learner.running(*choice))
        if needed <= budget:
            best, left = choice, left[: left.index(choice)]
        else:
            left = [x for x in left if not _rules_out(choice, needed - held, x, budget - held)]
    if best is None and leanest not in sizes:
        sizes[leanest] = measure(learner.running(*leanest))
    return best or leanest, sizes[best or leanest]


def _likely(
    left: list[StepSplit], too_large: Mapping[StepSplit, float], held: float, budget: float
) -> list[StepSplit]:
    """After two misses, only further micro-batches are trusted, and with room to spare."""
    if len(too_large) < 2:
        return left
    tried, needed = list(too_large.items())[-1]
    alike = [x for x in left if (x.remat, x.exchange) == (tried.remat, tried.exchange)]
    room = CAUTIOUS_SHARE * (budget - held)
    return [x for x in alike if not _rules_out(tried, needed - held, x, room)]


def _rules_out(tried: StepSplit, activations: float, other: StepSplit, room: float) -> bool:
    """Whether `other` cannot fit, given that the `activations` of `tried` did not."""
    if tried.remat not in (other.remat, "block"):
        return False
    if list(EXCHANGES).index(other.exchange) > list(EXCHANGES).index(tried.exchange):
        return False
    if other.micro_batches == 1 < tried.micro_batches and tried.exchange == "step":
        return False  # It holds no sum of gradients.
    if other.micro_batches <= tried.micro_batches:
        return True
    # Activations fall with the size of a micro-batch, at best in proportion.
    least = activations * tried.micro_batches / other.micro_batches
    return math.isfinite(least) and least > room


def describe(choice: StepSplit, needed: float, budget: float) -> str:
    parts = f"train.micro_batches={choice.micro_batches}"
    remat = f" and model.remat={choice.remat}, which {WORDS[choice.remat]}" if choice.remat else ""
    size = f"{needed / 1e9:,.2f} of the {budget / 1e9:,.2f}"
    moved = EXCHANGES[choice.exchange]
    return f"A step takes {size} GB allowed on a device, with {parts}{remat}.{moved}"


class TunedStep:
    """The training step, tuned once for each shape of batch. `chosen` is for a checkpoint."""

    def __init__(self, learner: Learner, chosen: Mapping[str, Any]) -> None:
        self.learner, self._budget = learner, device_budget(learner)
        # An older checkpoint names no exchange: it had the config's.
        stored = {key: [*choice, learner.exchange][:3] for key, choice in chosen.items()}
        self.chosen = {key: StepSplit._make(choice) for key, choice in stored.items()}
        self._running: dict[str, Learner] = {}
        self._told: StepSplit | None = None

    def __call__(self, state: TrainState, batch: Batch, seed: np.int32) -> tuple[TrainState, Any]:
        budget, shape = self.learner.config.train.memory_budget, batch["inputs"].shape
        key = f"{shape} on {tuple(self.learner.mesh.shape.values())} within {budget}"
        if key in self._running:
            return self._running[key].step(state, batch, seed)
        running = self._running[key] = self.learner.running(*self._tune(key, state, batch, seed))
        with explaining_memory(smaller_step(running)):
            return running.step(state, batch, seed)

    def _tune(self, key: str, state: TrainState, batch: Batch, seed: np.int32) -> StepSplit:
        refusals: list[Exception] = []

        def measure(learner: Learner) -> float:
            """The step then reuses the program that this compiles."""
            try:
                compiled = learner.step.lower(state, batch, seed).compile()
            except jax.errors.JaxRuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                refusals.append(error)
                return math.inf
            return allocated_bytes(compiled.memory_analysis())

        learner, asked = self.learner, self.learner.config.train.memory_budget
        choices = candidates(learner, batch, is_cpu(learner.mesh), self._budget)
        choices = _from_earlier(learner, choices, self.chosen.get(key))
        choice, needed = search(learner, batch, choices, self._budget, measure)
        remedy, sharing = smaller_step(learner.running(*choice)), _sharing(learner)
        if math.isinf(needed):  # Taking the step would only compile it again.
            with explaining_memory(remedy):
                raise refusals[-1]
        require_memory(needed, learner.mesh, "a step", remedy)
        needed *= sharing
        if asked is not None and needed > asked * 1e9:
            raise OutOfMemory(
                f"No step fits train.memory_budget={asked}: the smallest takes "
                f"{needed / 1000000000.0:.3g} GB. Raise the budget, or make the step smaller. "
                f"{remedy}"
            )
        if choice != self._told:
            log.info(describe(choice, needed, self._budget * sharing))
        self.chosen[key] = self._told = choice
        return choice


def _from_earlier(
    learner: Learner, choices: list[StepSplit], earlier: StepSplit | None
) -> list[StepSplit]:
    """A run that resumes begins with its `earlier` choice, if the config still allows that."""
    splits = [choice[:2] for choice in choices]
    if not earlier or earlier[:2] not in splits:
        return choices
    if earlier in choices:
        return choices[choices.index(earlier) :]
    # Its remat and micro-batches are now offered with another exchange.
    leaner = choices[splits.index(earlier[:2]) :]
    return [earlier, *leaner] if earlier.exchange in allowed_exchanges(learner) else leaner
