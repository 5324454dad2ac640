"""Benchmarks that a study scores after training, if the user names their files."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from loopjax.config.run import EvalConfig
from loopjax.data.config import DataConfig
from loopjax.errors import require
from loopjax.evaluation.benchmarks import Benchmark
from loopjax.evaluation.benchmarks.items import Item
from loopjax.evaluation.evaluate import CUTS, WRITING_KEYS, lenient_results, tasks_of
from loopjax.evaluation.tasks import require_used
from loopjax.model.network import Network
from loopjax.report.results import Row
from loopjax.settings import build
from loopjax.studies.definition import Run

# These `measure.*` keys default to those under `eval.`, but can be set after the runs have ended.
OPTIONS = dict.fromkeys(("tasks", "format", "shots", "limit"))
# The accuracy that OLMES's task library reports for each task in its cloze form.
OLMES_METRICS = {
    **dict.fromkeys(("arc_challenge", "csqa", "openbookqa"), "acc_uncond"),
    **dict.fromkeys(("arc_easy", "hellaswag", "piqa", "socialiqa"), "acc_per_char"),
    **dict.fromkeys(("boolq", "copa", "winogrande"), "acc"),
}
# After less training than this, a benchmark measures spelling and the lengths of its choices.
LEAST_TOKENS = 100_000_000


def why_too_brief(config: ConfigDict) -> str | None:
    """Why models that were trained from scratch by this config can test no claim on a benchmark."""
    length = config.train.length or config.model.context
    tokens = config.train.steps * config.train.batch_size * length
    if tokens >= LEAST_TOKENS or config.init.source:
        return None
    return f"it needs over {LEAST_TOKENS:,} tokens of training"


def _chosen(config: ConfigDict, options: ConfigDict) -> EvalConfig:
    values = {key: config.eval[key] if options[key] is None else options[key] for key in OPTIONS}
    return build(EvalConfig, "measure", values | {key: config.eval[key] for key in WRITING_KEYS})


def _data(config: ConfigDict) -> DataConfig:
    return DataConfig(**config.data)


def check_benchmarks(
    config: ConfigDict, options: ConfigDict, recipe: Mapping[str, Any] = OPTIONS
) -> None:
    """Reads the files, so that a fault in one shows before any training.

    Options that the study's own `recipe` set are not refused if the user's tasks ignore them.
    """
    chosen = _chosen(config, options)
    given = {key: options[key] for key in OPTIONS if options[key] not in (None, recipe.get(key))}
    given.pop("tasks", None)
    if not chosen.tasks:
        keys = " and ".join(f"measure.{key}" for key in given)
        require(not given, f"Without measure.tasks, {keys} would have no effect.")
        return
    given.pop("limit", None)  # Every task has one.
    require_used(chosen.tasks, given, "measure.")
    tasks_of(chosen, _data(config))


def benchmark_rows(model: Network, run: Run, loops: Sequence[int] | None = None) -> Iterator[Row]:
    """A row for each task, metric and depth, with the metric named `benchmark/METRIC`.

    An accuracy has its floor in `benchmark/guess`, and OLMES's choice of one in `benchmark/olmes`.
    Where anything was cut, the rows have the count in `cut_prompts` or `cut_answers`.
    """
    chosen = _chosen(run.config, run.options)
    if not chosen.tasks:
        return
    tasks = tasks_of(chosen, _data(run.config))
    guesses = {each.task + task.suffix: _guess(each) for task in tasks for each in task.benchmarks}
    rows = lenient_results(model, loops, tasks, chosen)
    values = {(row["task"], row["loops"], row["metric"]): row["value"] for row in rows}
    for row in rows:
        at = {"task": row["task"], "loop": row["loops"], "items": row["items"]}
        at |= {name: row[name] for name in CUTS if row[name]}
        yield {"metric": f"benchmark/{row['metric']}", "value": row["value"], **at}
        if row["metric"] != "acc":
            continue
        yield {"metric": "benchmark/guess", "value": guesses[row["task"]], **at}
        if row["format"] == "olmes" and (own := OLMES_METRICS.get(task_name(row["task"]))):
            # A file without unconditional requests gives None, and is not dropped from a mean.
            value = values.get((row["task"], row["loops"], own))
            yield {"metric": "benchmark/olmes", "value": value, **at}


def task_name(task: str) -> str:
    """`piqa`, from `piqa/PATH` or `olmes/piqa/PATH`."""
    return task.removeprefix("olmes/").partition("/")[0]


def _guess(benchmark: Benchmark) -> float:
    """The accuracy of the commonest last word, or of the best rule that reads no choice's meaning.

    Choices are scored one by one, so a model can favour their length but not their position.
    """
    items = benchmark.items
    if items[0].is_last_word:
        return max(Counter(item.requests[0].continuation for item in items).values()) / len(items)

    def chance(item: Item, pick: Callable[[list[int]], int]) -> float:
        lengths = [len(request.continuation) for request in item.requests]
        return (lengths[item.gold] == pick(lengths)) / lengths.count(pick(lengths))

    by_length = (sum(chance(item, pick) for item in items) for pick in (min, max))
    return max(sum(1 / len(item.requests) for item in items), *by_length) / len(items)
