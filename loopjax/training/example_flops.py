"""The FLOPs of training, which follow the objective and the truncation of gradients."""

from collections.abc import Mapping
from dataclasses import replace

from loopjax.config.run import RunConfig
from loopjax.model.config import ModelConfig
from loopjax.model.token_flops import forward_flops, training_flops


def logged_flops(
    run: RunConfig, model: ModelConfig, length: int, row: Mapping[str, float]
) -> float:
    """Of training on one row, on average over the steps of a logged `row` of metrics."""
    if run.depth.kind == "fixed_point":
        # Two more iterations run at the solution, and only they have a gradient for the weights.
        backward = 2 * forward_flops(model, length, 2 + row["gradient_loops"] / 2)
        return length * (forward_flops(model, length, row["loops"] + 2) + backward)
    depths = row["loops"], row.get("shortcut_loops"), row.get("gradient_loops")
    return example_flops(run, model, length, *depths)


def example_flops(
    run: RunConfig,
    model: ModelConfig,
    length: int,
    loops: float,
    shortcut_loops: float | None,
    gradient_loops: float | None = None,
) -> float:
    """Of training on one row.

    If `loops` is a mean, give the mean `gradient_loops` too: truncating the mean depth would count
    gradients that the shallow draws never had.
    """
    flops = training_flops(model, length, loops, gradient_loops or run.depth.gradient_loops)
    if shortcut_loops is not None:  # a prefix of the full pass costs only its head
        shortcut = 0 if model.shares_prefix else shortcut_loops
        flops += training_flops(model, length, shortcut, run.depth.gradient_loops)
    kind, options = run.objective.kind, run.objective.options
    weighs_loops = kind == "grpo" and options.get("loop_weights", "last") != "last"
    if kind in ("gate", "prior") or weighs_loops:  # The coda and the head follow every loop.
        ends = replace(model, prelude=0, value_tables=False)
        flops += (loops - 1) * training_flops(ends, length, 0)
    if kind == "dpo" or (kind == "grpo" and options.get("beta") != 0):  # The reference's pass.
        flops += forward_flops(model, length, loops)
    return length * flops * (2 if kind == "dpo" else 1)
