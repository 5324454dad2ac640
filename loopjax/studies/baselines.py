"""Plain transformers that match a looped config in parameters or in FLOPs."""

import dataclasses
from collections.abc import Callable
from typing import Any

from loopjax.config.names import load_config
from loopjax.config.run import RunConfig, parse_config
from loopjax.errors import UserError, require
from loopjax.layers.parameters import count_parameters, skeleton_of
from loopjax.model.config import ModelConfig
from loopjax.model.cost import iteration_cost
from loopjax.model.token_flops import forward_flops
from loopjax.model.transformer import LoopedTransformer

ONE_LOOP: dict[str, Any] = {
    "model.loops": 1,
    "depth.kind": "fixed",
    "depth.extra": 0,
    "depth.gradient_loops": None,
    "depth.ramp_steps": 0,
}

TOLERANCE = 0.02
# A feed-forward width is the roundest that comes this close, as odd ones multiply slowly.
ROUNDING, MULTIPLES = 0.005, (256, 128, 64, 32, 16, 8, 4, 2, 1)


def same_parameters(config: Any) -> dict[str, Any]:
    """Overrides that run each block once, with a feed-forward width that matches the parameters.

    Args:
        config: Anything that `load_config` takes, so this function is itself a study's condition.
    """
    run, model = _parsed(config)
    return _matched(run, model, model.groups * model.blocks, _parameters, "parameters")


def same_flops(config: Any) -> dict[str, Any]:
    """Overrides that give each block pass its own weights, and match a forward pass's FLOPs.

    Args:
        config: Anything that `load_config` takes, so this function is itself a study's condition.
    """
    run, model = _parsed(config)
    model = dataclasses.replace(model, loops=model.loops + run.depth.extra)

    def flops(config: ModelConfig) -> float:
        return forward_flops(config, run.train.length or config.context, config.loops)

    return _matched(
        run, model, model.groups * iteration_cost(model).block_passes * model.loops, flops, "FLOPs"
    )


def _parsed(config: Any) -> tuple[RunConfig, ModelConfig]:
    run = parse_config(load_config(config))
    if run.transformer is None or run.init.source:
        raise UserError(
            "A baseline is derived from a transformer's model.* keys, so it cannot be used with "
            "model.kind or init.source."
        )
    require(
        run.task.kind != "mealy",
        "No baseline without loops can be made for task.kind='mealy'. That task sets the depth "
        "from the length of each trace, and a model without loops has a fixed depth. Leave out "
        "the baseline, or choose another task.",
    )
    # The vocabulary costs both models the same, so one that is not yet known can be left out.
    return run, dataclasses.replace(run.transformer, vocab_size=run.transformer.vocab_size or 1)


def _parameters(config: ModelConfig) -> float:
    shapes = skeleton_of(LoopedTransformer, config)
    return count_parameters(shapes)


def _matched(
    run: RunConfig, model: ModelConfig, blocks: int, cost: Callable[[ModelConfig], float], unit: str
) -> dict[str, Any]:
    plain: dict[str, Any] = model.plain_settings | {"blocks": blocks}
    own, target = model.hidden_width, cost(model)
    at_own, wider = (cost(model.changed(**plain, ffn_width=n)) for n in (own, own + 1))

    def error(width: int) -> float:
        return abs(at_own + (width - own) * (wider - at_own) - target) / target

    exact = own + (target - at_own) / max(1, wider - at_own)
    widths = [own, *(max(1, round(exact / multiple)) * multiple for multiple in MULTIPLES)]
    width = next((n for n in widths if error(n) <= ROUNDING), widths[-1])
    require(
        error(width) <= TOLERANCE,
        f"The baseline without loops must match this model's {unit} to within {TOLERANCE:.0%}, "
        f"but the best feed-forward width misses by {error(width):.1%}. Change the model's size, "
        "or write the baseline's keys yourself.",
    )
    overrides = ONE_LOOP | {f"model.{k}": v for k, v in (plain | {"ffn_width": width}).items()}
    if isinstance(run.objective.kind, str):  # the others that we ship need loops
        overrides["objective"] = {"kind": "last_loop"}
    return overrides
