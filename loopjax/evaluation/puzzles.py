"""The share of puzzles and of cells that a model gets right, at each depth."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int, PyTree
from tqdm import tqdm

from loopjax.config.run import parse_config
from loopjax.data.sources import scored_sources
from loopjax.device_memory import is_cpu
from loopjax.errors import UserError, require, unknown
from loopjax.evaluation.benchmarks.metrics import Estimate, mean
from loopjax.evaluation.scoring import TOKENS_PER_SHARD
from loopjax.limits import require_counts
from loopjax.model.by_depth import read_by_depth
from loopjax.model.contexts import PRELUDE, within
from loopjax.model.network import Batch, Network
from loopjax.model.predictions import predict
from loopjax.model.spec import RunSpec
from loopjax.model.transformer import LoopedTransformer
from loopjax.parallel.batches import place_batch
from loopjax.parallel.mesh import row_shards
from loopjax.parallel.placement import bucket, mesh_of, whole_shards
from loopjax.recurrence.plan import Plan
from loopjax.runs.saved import for_model, saved_task_config
from loopjax.tasks.puzzles import PUZZLES, ArcTask, PairsTask
from loopjax.tasks.puzzles.origins import InMemory, Origin, names_or_puzzles
from loopjax.tasks.puzzles.task import PADDING, Puzzles, PuzzleTask, in_batches

ACCELERATOR_TOKENS = 2**15
# The tasks of released models, by their vocabulary and length.
KNOWN_SIZES = {(11, 81): "sudoku", (6, 16): "sudoku", (12, 900): "arc_agi", (6, 900): "maze"}


class Answers(NamedTuple):
    tokens: Int[np.ndarray, "depths puzzles length"]
    # Above 0 where the model would halt. A model with no such head never does.
    halt_logits: Float[np.ndarray, "depths puzzles"]


def puzzle_model(model: Network) -> LoopedTransformer:
    if isinstance(model, LoopedTransformer) and model.config.visibility == "bidirectional":
        return model
    raise UserError(
        "Puzzles need a model with model.visibility='bidirectional', such as one trained by "
        "trm:demo."
    )


def puzzle_task(model: LoopedTransformer, kind: str | None, source: Any, config: Any) -> PuzzleTask:
    """That of the run folder `source` or of `config`, unless another `kind` is asked for."""
    folder = source if isinstance(source, str | os.PathLike) else None
    run, sizes = parse_config(saved_task_config(folder, config)), model.config
    trained_on = "arc_agi" if model.arc_tasks else run.task.kind if run.has_puzzles else None
    name = kind or trained_on or KNOWN_SIZES.get((sizes.vocab_size, sizes.context))
    require(name, f"Say which kind of puzzle this model solves: {', '.join(PUZZLES)} (--kind).")
    if name not in PUZZLES:
        raise unknown("kind of puzzle", name, PUZZLES)
    require(trained_on in (None, name), f"This model was trained on {trained_on}, not on {name}.")
    if model.arc_tasks:
        task: PuzzleTask = ArcTask(size=math.isqrt(sizes.context))
    else:
        task = run.make_task() if trained_on else PUZZLES[str(name)]()
    return for_model(task, model)


def puzzle_sources(task: PuzzleTask, given: Any) -> Sequence[Origin]:
    """`given` names files, or holds puzzles."""
    found = names_or_puzzles(given, task.spelling)
    if isinstance(found, InMemory):
        return [found]
    names = given if isinstance(given, str) else found
    try:
        return scored_sources(task.narrowed(names, held_out=True))
    except UserError as error:
        if isinstance(task, PairsTask) and "does not exist" in str(error):
            raise UserError(f"{error} In Python, give a text as {{'input': TEXT}}.") from None
        raise


def puzzles_in(
    model: LoopedTransformer,
    task: PuzzleTask,
    sources: Sequence[Origin],
    limit: int | None,
    loops: int | None,
) -> Puzzles:
    require_counts(1, limit=1 if limit is None else limit)
    puzzles = task.read(sources, model.config).take(slice(limit))
    model.check({"inputs": puzzles.inputs, "identifiers": puzzles.identifiers}, loops)
    return puzzles


def rows_at_once(
    model: LoopedTransformer, puzzles: Puzzles, asked: int | None, copies: int = 1
) -> int:
    mesh = mesh_of(model)
    shards = row_shards(mesh)
    if asked is not None:
        require_counts(1, batch_size=asked)
        return whole_shards(mesh, asked)
    most = (TOKENS_PER_SHARD if is_cpu(mesh) else ACCELERATOR_TOKENS) / puzzles.inputs.shape[1]
    return shards * min(bucket(math.ceil(most)), bucket(math.ceil(puzzles.size * copies / shards)))


def require_resumes(model: LoopedTransformer) -> None:
    require(
        model.config.resumes,
        "This model cannot be run one loop at a time, as its loops differ from each other. Use "
        "loopjax eval, without samples.",
    )


def has_halting_head(model: LoopedTransformer) -> bool:
    return model.config.has_gate and model.config.halts_by_row


def first_state(model: LoopedTransformer, batch: Batch) -> PyTree:
    spec = RunSpec(Plan.fixed(1))
    context = within(model.context(batch, spec), PRELUDE)
    source, _ = model.begin(batch["inputs"], context, None, batch.get("identifiers"))
    return model.first_state(source, spec)


def segment(
    model: LoopedTransformer,
    batch: Batch,
    state: PyTree,
    numbers: Int[Array, " batch"],
    noise: float | None,
) -> PyTree:
    """A row's noise follows from its entry of `noise_keys`, and from the number of its segment."""
    if noise is not None:
        keys = jax.random.wrap_key_data(batch["noise_keys"], impl="threefry2x32")
        state = model.groups[0].with_noise(
            state, jax.vmap(jax.random.fold_in)(keys, numbers), noise
        )
    return model.forward(batch, RunSpec(Plan.fixed(1), state=state)).state


def read_state(model: LoopedTransformer, batch: Batch, state: PyTree) -> tuple[Array, Array]:
    """The likeliest tokens and each row's halting logit, whole on every device."""
    prediction = predict(model, state, batch)
    logits = model.groups[-1].gate_logit(state, jnp.int32(1), jnp.int32(model.loops))
    halts = logits[:, 0] if logits is not None and model.config.halts_by_row else -jnp.inf
    halts = jnp.where(jnp.isnan(prediction.loss).any(1), jnp.nan, halts)
    return jax.lax.with_sharding_constraint((prediction.answer[..., 0], halts), PartitionSpec())


def require_finite(halt_logits: np.ndarray) -> None:
    require(
        not np.isnan(halt_logits).any(),
        "The model's answers are not finite. Try fewer loops, or other weights.",
    )


@functools.partial(jax.jit, static_argnames="depths")
def _at_depths(model: LoopedTransformer, batch: Batch, depths: tuple[int, ...]) -> PyTree:
    wanted = np.isin(np.arange(1, depths[-1] + 1), depths)
    read = functools.partial(read_state, model, batch)
    every = read_by_depth(model, batch, depths[-1], read, wanted)[0]
    chosen = jax.tree.map(lambda x: x[np.flatnonzero(wanted)], every)
    return jax.lax.with_sharding_constraint(chosen, PartitionSpec())


def answers_at(
    model: LoopedTransformer, depths: Sequence[int], batch_size: int | None, puzzles: Puzzles
) -> Answers:
    """After each of `depths`, which rise. No row halts."""
    mesh, rows = mesh_of(model), rows_at_once(model, puzzles, batch_size)
    batches = in_batches(puzzles, rows)
    count = math.ceil(puzzles.size / rows)
    with jax.set_mesh(mesh):
        parts = [
            jax.device_get(_at_depths(model, place_batch(batch, mesh), tuple(depths)))
            for batch in tqdm(batches, "Solving", count, leave=False, disable=None, unit="batch")
        ]
    answers = Answers(*(np.concatenate(x, 1)[:, : puzzles.size] for x in zip(*parts, strict=True)))
    require_finite(answers.halt_logits)
    return answers


def attempts(
    task: PuzzleTask, puzzles: Puzzles, answer: Callable[[Puzzles], Answers]
) -> Int[np.ndarray, "depths puzzles attempts length"]:
    """ARC has two, by a vote over each puzzle's views. Other puzzles have one."""
    if not isinstance(task, ArcTask):
        return answer(puzzles).tokens[:, :, None]
    voted = []
    for index in tqdm(range(puzzles.size), "Voting", leave=False, disable=None, unit="puzzle"):
        views = task.in_views(puzzles.take([index] * task.views), np.arange(task.views))
        assert views.identifiers is not None
        tokens, logits = answer(views)
        sureness = zip(tokens, (1 + np.tanh(logits / 2)) / 2, strict=True)
        voted.append([task.vote(own, views.identifiers, sure) for own, sure in sureness])
    return np.stack(voted, 1)


def cells_right(
    tokens: Int[np.ndarray, "*depths puzzles attempts length"], puzzles: Puzzles
) -> Bool[np.ndarray, "*depths puzzles attempts length"]:
    """A cell that is not scored counts as right."""
    return (tokens == puzzles.targets[:, None]) | (puzzles.targets[:, None] == PADDING)


def verdicts_of(
    task: PuzzleTask, puzzles: Puzzles, tokens: Int[np.ndarray, "puzzles attempts length"]
) -> list[dict[str, np.ndarray]]:
    """On each attempt."""
    each = (task.verdicts(puzzles.inputs, puzzles.targets, x) for x in tokens.swapaxes(0, 1))
    return [{name: np.asarray(value) for name, value in own.items()} for own in each]


def values_of(
    task: PuzzleTask, puzzles: Puzzles, tokens: Int[np.ndarray, "puzzles attempts length"]
) -> dict[str, np.ndarray]:
    """Each metric, for each puzzle."""
    first, *later = verdicts_of(task, puzzles, tokens)
    values = first | {"cell_accuracy": task.cell_accuracy(puzzles.targets, tokens[:, 0])}
    if later:
        values["solved_in_two"] = first["solved"] | later[0]["solved"]
    return values


def measure_puzzles(
    model: LoopedTransformer,
    task: PuzzleTask,
    puzzles: Puzzles,
    depths: Sequence[int],
    batch_size: int | None = None,
) -> Iterator[dict[str, Estimate]]:
    answer = functools.partial(answers_at, model, depths, batch_size)
    groups = task.groups(puzzles.require_answers())
    for tokens in attempts(task, puzzles, answer):
        yield {
            name: mean((np.bincount(groups, value) / np.bincount(groups)).tolist())
            for name, value in values_of(task, puzzles, tokens).items()
        }
