"""Runs a model on tasks, and reports each metric at each depth."""

import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from loopjax.config.names import load_config
from loopjax.config.run import EvalConfig
from loopjax.data.config import DataConfig
from loopjax.data.formats import DEFAULT_FIELD
from loopjax.errors import require
from loopjax.evaluation.benchmarks import FORMATS, measure
from loopjax.evaluation.exact_match import (
    ANSWERS,
    Writing,
    fitted_prompts,
    measure_answers,
    require_free,
    write_outputs,
)
from loopjax.evaluation.noisy_copies import Copies, measure_copies
from loopjax.evaluation.perplexity import measure_text
from loopjax.evaluation.puzzles import (
    measure_puzzles,
    puzzle_model,
    puzzle_sources,
    puzzle_task,
    puzzles_in,
)
from loopjax.evaluation.samples import Measured
from loopjax.evaluation.scoring import Scorer, depths_of
from loopjax.evaluation.tasks import (
    TEXT,
    EvalTask,
    NamedPaths,
    named_paths,
    read_tasks,
    require_used,
)
from loopjax.generation.language_model import language_model
from loopjax.generation.policy import with_policy
from loopjax.generation.settings import SettingsLike
from loopjax.halting.readouts import ReadoutLike, make_exit
from loopjax.model.dtypes import dtypes_of, param_dtypes, with_dtypes
from loopjax.model.network import Network
from loopjax.model.readout_scores import own_exit
from loopjax.model.transformer import LoopedTransformer
from loopjax.model.weights_mesh import without_mesh
from loopjax.parallel.hosts import is_first
from loopjax.pretrained.loading import require_config_read
from loopjax.runs.folder import RunFolder
from loopjax.storage.paths import as_path
from loopjax.tasks.puzzles import PUZZLES, PuzzleTask

Result = dict[str, Any]
# How many of a row's items lost the start of their prompt, and how many answers ran out of room.
CUTS = ("cut_prompts", "cut_answers")
# The keys under `eval.` that say how answers are written.
WRITING_KEYS = ("max_new_tokens", "enable_thinking", "think_end_token", "generation_config")


@without_mesh()
def evaluate(
    model: Network | str | os.PathLike,
    tasks: NamedPaths,
    *,
    loops: int | Sequence[int] | None = None,
    schedule: Sequence[float] | None = None,
    format: str | None = None,
    shots: int | None = None,
    examples: NamedPaths = (),
    limit: int | None = None,
    seed: int | None = None,
    max_length: int | None = None,
    config: Any = None,
    mesh: Mesh | None = None,
    readout: ReadoutLike | None = None,
    threshold: float | None = None,
    delay: int | None = None,
    policy: str | os.PathLike | None = None,
    dtype: Any = None,
    param_dtype: Any = None,
    batch_size: int | None = None,
    max_new_tokens: int | None = None,
    outputs: str | os.PathLike | None = None,
    enable_thinking: bool | None = None,
    think_end_token: str | int | None = None,
    chat_template_args: Mapping[str, Any] | None = None,
    generation_config: SettingsLike = True,
    samples: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    noise: float | None = None,
    contrast: float | None = None,
) -> list[Result]:
    """Scores a model on text, on benchmarks or on puzzles, at each of several depths.

    Args:
        model: A model, or anything that `loopjax.load` reads.
        tasks: `{name: path}`, or a list of `NAME=PATH`. A folder with splits gives its validation
            split, or else its test split.
        loops: One depth or several, by default the trained one.
        schedule: Step sizes that sum to 1, in place of `loops`.
        format: The form of the prompts: "harness", the default, or "olmes".
        shots, examples, seed: How many solved examples open a prompt, the files that they come
            from, and the seed that draws them otherwise, by default 0.
        limit: The most items, or windows of text, that are read from each task.
        max_length: The most tokens in a window.
        config, mesh, dtype: As for `load`.
        param_dtype: As for `load`, or a list of types to score in turn. The rows of each type after
            the first then have a `change`, which is their value less the first type's.
        readout, threshold, delay: Each token leaves the loop `delay` loops after the readout, such
            as "entropy", reaches the threshold, and after `loops` at the most.
        policy: A file from `diagnose`, which gives those three and `loops`.
        batch_size: Packed rows at a time. By default it follows the devices' memory.
        max_new_tokens: For `answers` and `gsm8k_answers`, the most that an answer may have.
        outputs: A JSON Lines file, to which those answers are written.
        enable_thinking, chat_template_args: For `answers`, variables for the chat template.
        think_end_token: The text or id that ends a model's thinking, if it is not "</think>".
        generation_config, contrast: As for `generate`.
        samples: How many answers to draw for each question or puzzle, by `seed`. It adds the
            metrics `pass@k` and `majority@k`, and for a model with a halting head `halting@k`.
        temperature, top_k, top_p: How written answers are drawn: by default as the model's
            generation_config.json says, or else at a temperature of 1.
        noise: How the samples of a puzzle differ, as for `solve`.

    Returns:
        Rows of `task`, `format`, `shots`, `loops`, `metric`, `value`, `stderr` and `items`, with
        the dtypes and `max_length`, where those apply. A number too large for a float is None.
        `cut_prompts` counts the items whose prompt or shots did not fit, and `cut_answers` the
        written answers that ran out of room. With samples, a row says how many `samples` of an
        item its metric takes, and their `flops`.
    """
    given = (loops, readout, threshold, delay)
    loops, readout, threshold, delay = with_policy(policy, given, schedule)
    exit = make_exit(readout, threshold, delay)
    options: Result = {"format": format, "shots": shots, "seed": seed, "max_length": max_length}
    writing = Writing(
        max_new_tokens, enable_thinking, think_end_token, chat_template_args, generation_config
    )
    sampling: Result = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    writing = writing._replace(contrast=contrast, samples=samples, **sampling)
    options |= writing.given | {"outputs": outputs, "noise": noise}
    require_used(tasks, {**options, "schedule": schedule, "readout": exit})
    paths, types = named_paths(tasks), param_dtypes(param_dtype)
    require(
        outputs is None or len(types) == 1,
        "outputs can save the answers of only one param_dtype. Name one type, or leave out "
        "outputs.",
    )
    if all(name in PUZZLES for name, _ in paths):
        require(not examples, "examples has no effect on puzzles. Leave it out.")
        is_sampled = any(value is not None for value in (samples, noise, seed))
        copies = Copies.checked(samples, noise, seed) if is_sampled else None
        config = None if config is None else load_config(config)

        def solved(held: Any) -> list[Result]:
            network = puzzle_model(loaded(model, mesh, config, dtype, held, for_task=True))
            kinds = {
                (name, path): puzzle_task(network, name, model, config) for name, path in paths
            }
            depths = depths_of(network, loops)
            return list(_puzzle_results(network, kinds, depths, limit, batch_size, copies))

        return _compared(map(solved, types))
    field = run_field(model, config, tasks)
    data = DataConfig(field=field) if field else None
    writing.check()
    read = read_tasks(tasks, format, shots, examples, limit, seed, data, samples is not None)
    if path := None if outputs is None else as_path(outputs):
        require_free(path)
    names_field = bool(field) and not isinstance(model, str | os.PathLike)
    rule: Result = {"readout": exit.readout.name, "threshold": _finite(threshold)} if exit else {}
    rule |= {"delay": int(delay)} if delay else {}
    rule |= {} if schedule is None else {"schedule": [float(size) for size in schedule]}

    def scored(held: Any) -> list[Result]:
        network = loaded(model, mesh, config, dtype, held, for_task=names_field)
        leaving = exit or own_exit(language_model(network).config)
        scorer = Scorer(network, loops, max_length, leaving, schedule, batch_size)
        rows = _results(scorer, read, format or FORMATS[0], limit, writing, path)
        return [row | rule | scorer.settings for row in rows]

    return _compared(map(scored, types))


def _compared(by_type: Iterator[list[Result]]) -> list[Result]:
    first = next(by_type)
    rows = list(first)
    for later in by_type:
        for before, row in zip(first, later, strict=True):
            is_finite = None not in (before["value"], row["value"])
            rows.append(row | {"change": row["value"] - before["value"] if is_finite else None})
    return rows


def loaded(
    model: Network | str | os.PathLike,
    mesh: Mesh | None,
    config: Any,
    dtype: Any,
    param_dtype: Any,
    *,
    for_task: bool = False,
) -> Network:
    """`for_task` says that the caller also reads a task from `config`."""
    if isinstance(model, str | os.PathLike):
        from loopjax.pretrained.loading import load

        network = load(model, config=config, mesh=mesh, dtype=dtype, param_dtype=param_dtype)
        if not for_task:
            require_config_read(network, config)
        return network
    require(
        mesh is None,
        "A loaded model stays on the devices that it was loaded on. Give the mesh to loopjax.load "
        "instead.",
    )
    require(
        config is None or for_task,
        "config has no effect on a model that is already loaded. Leave it out.",
    )
    return with_dtypes(model, dtype, param_dtype)


class TrainingEvaluator:
    """Reads the files now. Keys are `eval/TASK/METRIC` at the trained depth, and `..._at_N`.

    A count of cuts is logged as a metric, unless it is 0. `chosen` has the keys that the user set.
    """

    def __init__(
        self, config: EvalConfig, data: DataConfig | None = None, chosen: Collection[str] = ()
    ) -> None:
        options = ("format", "shots", *WRITING_KEYS)
        given = {key: getattr(config, key) for key in options if f"eval.{key}" in chosen}
        require_used(config.tasks, given, "eval.")
        self.config, self.tasks = config, tasks_of(config, data)

    def check(self, model: Network) -> None:
        scorer = Scorer(model, (*self.config.loops, model.loops))
        for questions in filter(None, (task.questions for task in self.tasks)):
            fitted_prompts(scorer, questions, _writing(self.config))

    def __call__(self, model: Network, outputs: Path | None = None) -> dict[str, float]:
        config, values = self.config, {}
        depths = *config.loops, model.loops
        for row in lenient_results(model, depths, self.tasks, config, outputs):
            cuts = {name: row[name] for name in CUTS if row[name]}
            for name, value in {row["metric"]: row["value"], **cuts}.items():
                key = f"eval/{row['task']}/{name}"
                if row["loops"] == model.loops:
                    values[key] = value
                if row["loops"] in config.loops:
                    values[f"{key}_at_{row['loops']}"] = value
        return {key: value for key, value in values.items() if value is not None}


def lenient_results(
    model: Network,
    loops: Sequence[int] | None,
    tasks: Sequence[EvalTask],
    config: EvalConfig,
    outputs: Path | None = None,
) -> list[Result]:
    """For a run that must go on: a depth whose scores are not finite has None for its values."""
    scorer = Scorer(model, loops, lenient=True)
    rows = list(_results(scorer, tasks, config.format, config.limit, _writing(config), outputs))
    return [row | {"value": None} if row["loops"] in scorer.not_finite else row for row in rows]


def _writing(config: EvalConfig) -> Writing:
    return Writing(**{key: getattr(config, key) for key in WRITING_KEYS})


def tasks_of(config: EvalConfig, data: DataConfig | None) -> list[EvalTask]:
    return read_tasks(config.tasks, config.format, config.shots, limit=config.limit, data=data)


def _results(
    scorer: Scorer,
    tasks: Sequence[EvalTask],
    format: str,
    limit: int | None,
    writing: Writing,
    outputs: Path | None,
) -> Iterator[Result]:
    written: list[Result] = []
    for task in tasks:
        about = {"task": task.name + task.suffix, "format": format, "shots": 0}
        if task.text:
            documents = task.text.documents(scorer.tokenizer, scorer.length)
            by_depth, windows = measure_text(scorer, documents, limit)
            for loops, metrics in zip(scorer.depths, by_depth, strict=True):
                yield from _rows(about, loops, Measured(metrics), windows, _cuts())
        elif questions := task.questions:
            about["shots"] = questions.shot_count
            for loops, measured, answers in measure_answers(scorer, questions, writing):
                firsts = answers[:: writing.samples or 1]
                more = _cuts(
                    sum(x["cut_prompt"] for x in firsts), sum(x["cut_answer"] for x in answers)
                )
                more |= writing.choosing(scorer.model)
                yield from _rows(about, loops, measured, len(questions.items), more)
                written += ({"task": about["task"]} | answer for answer in answers)
        else:
            yield from _benchmark_results(scorer, task)
    if outputs and written and is_first():
        write_outputs(outputs, written)


def _benchmark_results(scorer: Scorer, task: EvalTask) -> Iterator[Result]:
    requests = list(dict.fromkeys(r for benchmark in task.benchmarks for r in benchmark.requests()))
    scores = scorer.requests(requests, task.name)
    places = {request: place for place, request in enumerate(requests)}
    by_depth = [scores.by_request(at, requests) for at in range(len(scorer.depths))]
    cut = set(compress(requests, scores.are_cut))
    for benchmark in task.benchmarks:
        name, format, shots = benchmark.task + task.suffix, benchmark.format, benchmark.shots
        about = {"task": name, "format": format, "shots": shots}
        items = [[places[request] for request in item.requests] for item in benchmark.items]
        cuts = _cuts(benchmark.items_among(cut))
        for at, loops in enumerate(scorer.depths):
            metrics = measure(benchmark, by_depth[at]) | scores.mean_depths(at, items)
            yield from _rows(about, loops, Measured(metrics), len(items), cuts)


def _puzzle_results(
    model: LoopedTransformer,
    tasks: Mapping[tuple[str, str], PuzzleTask],
    depths: Sequence[int],
    limit: int | None,
    batch_size: int | None,
    copies: Copies | None,
) -> Iterator[Result]:
    """`tasks` are by name and path. All their files are read before any is scored."""
    read = [
        puzzles_in(model, task, puzzle_sources(task, path), limit, depths[-1])
        for (_, path), task in tasks.items()
    ]
    for ((name, path), task), puzzles in zip(tasks.items(), read, strict=True):
        about = {"task": f"{name}/{path}" if len(tasks) > 1 else name}
        more: Result = dtypes_of(model)
        if copies is None:
            by_depth = list(
                map(Measured, measure_puzzles(model, task, puzzles, depths, batch_size))
            )
        else:
            by_depth = list(measure_copies(model, task, puzzles, copies, depths, batch_size))
            more = more | ({"noise": copies.noise, "seed": copies.seed} if copies.noise else {})
        for loops, measured in zip(depths, by_depth, strict=True):
            yield from _rows(about, loops, measured, puzzles.size, more)


def _cuts(prompts: int = 0, answers: int = 0) -> Result:
    return dict(zip(CUTS, (prompts, answers), strict=True))


def _rows(
    about: Result, loops: int, measured: Measured, items: int, more: Result
) -> Iterator[Result]:
    for metric, (value, error) in measured.metrics.items():
        estimate = {"value": _finite(value), "stderr": _finite(error), "items": items}
        yield about | {"loops": loops, "metric": metric} | estimate | measured.cost(metric) | more


def _finite(value: float | None) -> float | None:
    """JSON has no NaN and no infinity."""
    return value if value is not None and math.isfinite(value) else None


def run_field(model: Any, config: Any, tasks: NamedPaths) -> str | None:
    """That of a run folder, or of a loaded model's `config`, if it is set and a task reads it."""
    if all(name not in (TEXT, ANSWERS) for name, _ in named_paths(tasks)):
        return None
    run: Any = {}
    if isinstance(model, str | os.PathLike):
        folder = RunFolder(model)
        if folder.is_run():
            run = folder.record()["config"]
    elif config is not None:
        run = load_config(config)
    field = run.get("data", {}).get("field")
    return None if field == DEFAULT_FIELD else field
