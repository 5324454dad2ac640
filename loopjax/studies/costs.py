"""A trained run's parameters and FLOPs."""

import dataclasses

from loopjax.config.run import TEXT_TASKS, RunConfig, parse_config
from loopjax.layers.parameters import count_parameters
from loopjax.model.network import Network
from loopjax.model.token_flops import forward_flops
from loopjax.model.transformer import LoopedTransformer
from loopjax.report.results import Cost, Row
from loopjax.runs.folder import RunFolder
from loopjax.runs.metrics import read_metrics
from loopjax.studies.definition import Run
from loopjax.training.example_flops import logged_flops


def cost_of(model: Network, run: Run) -> Cost:
    """Training is counted from the depths that the run logged, so a drawn depth counts as drawn."""
    parameters = count_parameters(model)
    if not isinstance(model, LoopedTransformer):
        return Cost(parameters)
    config, rows = parse_config(run.config), read_metrics(run.folder)
    # A source, or the examples, may have settled the length.
    length = RunFolder(run.folder).record()["config"]["train"]["length"]
    config = dataclasses.replace(config, train=dataclasses.replace(config.train, length=length))
    lengths = _lengths(model, config, rows)
    training, done = 0.0, 0
    for row, length in zip(rows, lengths, strict=True):
        training += (row["step"] - done) * logged_flops(config, model.config, length, row)
        done = row["step"]
    trained = forward_flops(model.config, max(lengths), model.loops)
    deeper = forward_flops(model.config, max(lengths), model.loops + 1)
    training *= config.train.batch_size
    return Cost(parameters, float(trained), training, model.loops, deeper - trained)


def _lengths(model: LoopedTransformer, config: RunConfig, rows: list[dict]) -> list[int]:
    """Of the sequences at each logged step. A curriculum's grow."""
    if config.task.kind in TEXT_TASKS or config.has_puzzles:
        return [config.train.length or model.config.context] * len(rows)
    task = config.make_task()

    def length(row: Row) -> int:
        task.stage = row.get("stage", 0)
        return task.batch(row["step"] - 1)["inputs"].shape[1]

    return list(map(length, rows))
