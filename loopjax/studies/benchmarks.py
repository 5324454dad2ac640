"""Benchmarks that a study scores after training, if the user names their files."""

from collections.abc import Iterator, Sequence

from ml_collections import ConfigDict

from loopjax.config.run import EvalConfig
from loopjax.evaluation.evaluate import lenient_results, read_tasks
from loopjax.model.network import Network
from loopjax.report.results import Row
from loopjax.settings import build
from loopjax.studies.definition import Run

# These `measure.*` keys default to those under `eval.`, but can be set after the runs have ended.
OPTIONS = dict.fromkeys(("tasks", "format", "shots", "limit"))
NOT_RUN = "not run"


def _chosen(config: ConfigDict, options: ConfigDict) -> EvalConfig:
    values = {key: config.eval[key] if options[key] is None else options[key] for key in OPTIONS}
    return build(EvalConfig, "measure", values)


def check_benchmarks(config: ConfigDict, options: ConfigDict) -> None:
    """Reads the files, so that a fault in one shows before any training."""
    chosen = _chosen(config, options)
    if chosen.tasks:
        read_tasks(chosen.tasks, chosen.format, chosen.shots, (), chosen.limit, 0)


def benchmark_rows(model: Network, run: Run, loops: Sequence[int] | None = None) -> Iterator[Row]:
    """A row for each task, metric and depth, with the metric named `benchmark/METRIC`."""
    chosen = _chosen(run.config, run.options)
    if not chosen.tasks:
        return
    tasks = read_tasks(chosen.tasks, chosen.format, chosen.shots, (), chosen.limit, 0)
    for row in lenient_results(model, loops, tasks, chosen):
        at = {"task": row["task"], "loop": row["loops"], "items": row["items"]}
        yield {"metric": f"benchmark/{row['metric']}", "value": row["value"], **at}
