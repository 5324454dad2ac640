"""The FLOPs of training, which follow the objective and the truncation of gradients."""

from dataclasses import replace

from loopjax.config.run import RunConfig
from loopjax.model.config import ModelConfig
from loopjax.model.flops import training_flops


def example_flops(
    run: RunConfig, model: ModelConfig, length: int, loops: float, shortcut_loops: float | None
) -> float:
    """Of training on one row."""
    passes = [loops]
    if shortcut_loops is not None:  # a prefix of the full pass costs only its head
        passes.append(0 if model.shares_prefix else shortcut_loops)
    flops = sum(training_flops(model, length, each, run.depth.gradient_loops) for each in passes)
    if run.objective.kind in ("gate", "prior"):  # The coda and the head follow every loop.
        ends = replace(model, prelude=0, value_tables=False)
        flops += (loops - 1) * training_flops(ends, length, 0)
    return length * flops
