"""Each family's way to loop, on one config's blocks, at equal parameters or training FLOPs."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

import loopjax
from loopjax.config import Condition, override
from loopjax.config.run import RunConfig, parse_config
from loopjax.errors import require
from loopjax.layers.parameters import skeleton_of, trainable
from loopjax.studies.baselines import ONE_LOOP, TOLERANCE
from loopjax.training.depth import draw_depths
from loopjax.training.example_flops import example_flops
from loopjax_configs._recipes import SLOW_MODULATION
from loopjax_experiments.families.untied import Untied, UntiedLoom

Changes = dict[str, Any]
DRAWS = 512


def drawn(config: ConfigDict) -> Changes:
    """Huginn's depths, which tell what its recipe does from what its design does."""
    loops = config.model.loops
    return {"depth.kind": "poisson", "depth.max_loops": 3 * loops, "depth.gradient_loops": loops}


def huginn(config: ConfigDict) -> Changes:
    return {
        "model.injection": "adapter",
        "model.norm_placement": "sandwich_sum",
        "model.state_std": math.sqrt(2 / 5),
        **drawn(config),
    }


def parcae(config: ConfigDict) -> Changes:
    """Without its value tables, which are no part of the loop."""
    loops = config.model.loops
    return {
        "model.cell": "parcae",
        "model.state_std": math.sqrt(2 / 5 / config.model.width),
        "depth.kind": "plain_poisson",
        "depth.by_row": True,
        "depth.max_loops": 2 * loops,
        "depth.gradient_loops": loops // 2,
    }


OURO = {
    "model.norm_placement": "sandwich",
    "model.loop_norm": True,
    "model.gate": "linear",
    "objective.kind": "gate",
}
LOOM = {
    "model.cell": "loom",
    "model.block": "loom",
    "model.residual_scaling": 0.5,
    "model.experts": 4,
    "model.shared_experts": 1,
    "model.router": "sigmoid",
    "model.loop_routers": True,
    "model.balance_loss": 0.0,
    "model.balance_rate": 2e-3,
    "model.router_z_loss": 1e-3,
    "objective.kind": "segmented",
}
DESIGNS: dict[str, Condition] = {
    "transformer": ONE_LOOP,
    "loop": {},
    "drawn": drawn,
    "huginn": huginn,
    "ouro": OURO,
    "loopformer": {
        "model.modulation": "time_and_step",
        "model.residual_init": "blocks",
        "objective.kind": "shortcut",
        **SLOW_MODULATION,
    },
    "parcae": parcae,
    "mor_expert": {"model.cell": "mor_expert"},
    "mor_token": {"model.cell": "mor_token"},
    "loom": LOOM,
}


def parameters(run: RunConfig) -> float:
    """Without embeddings and the head, whose share vanishes as a model grows."""
    shapes = trainable(skeleton_of(run.make_network))
    own = (x for name, x in shapes.items() if "embedding" not in name and name[:5] != "head.")
    return sum(x.size for x in own)


def training_flops(run: RunConfig) -> float:
    """Expected over the depths that training draws. A shortcut takes half of them on average."""
    model = run.transformer
    assert model
    depths: Any = [model.loops]
    if run.depth.kind != "fixed":
        by_step = dataclasses.replace(run.depth, by_row=False)
        keys = jax.random.split(jax.random.key(0), DRAWS)
        depths = jax.jit(jax.vmap(lambda key: draw_depths(by_step, model.loops, key, 1).loops))(
            keys
        )
    length = run.task.options.get("length") or run.train.length or model.context
    values, counts = np.unique(depths, return_counts=True)
    halved = run.objective.kind == "shortcut"
    flops = [
        example_flops(run, model, length, n, n / 2 if halved else None) for n in values.tolist()
    ]
    return float(np.average(flops, weights=counts))


def matched(design: Condition, cost: Callable[[RunConfig], float], config: ConfigDict) -> Changes:
    """The design, with the feed-forward width at which it costs what the plain loop does."""
    changes: Mapping[str, Any] = design(config) if callable(design) else design
    if changes is ONE_LOOP and cost is training_flops:
        return loopjax.same_flops(config)

    def at(changes: Mapping[str, Any]) -> float:
        run = parse_config(override(config, changes))
        require(
            run.transformer and run.transformer.vocab_size, "This study needs model.vocab_size."
        )
        return cost(run)

    usual = parse_config(config).transformer.hidden_width  # type: ignore[union-attr]
    target, own, wider = at({}), at(changes), at({**changes, "model.ffn_width": 2 * usual})
    slope = (wider - own) / usual
    exact = usual + (target - own) / slope
    # An even width if that is close enough. With experts, each unit of it costs far more.
    widths = 2 * round(exact / 2), round(exact)
    close = [x for x in widths if x > 0 and abs((x - exact) * slope) <= TOLERANCE * target]
    require(
        close, "no feed-forward width gives it the cost of the plain loop. Raise model.ffn_width."
    )
    return {**changes, "model.ffn_width": close[0]}


def untied(design: Condition, config: ConfigDict) -> Changes:
    """The design as it is matched in parameters, and so with its FLOPs, but with no sharing.

    Its depth is fixed. Under a drawn one, it would learn the task in the layers that it repeats.
    """
    changes = matched(design, parameters, config)
    fixed = {key: value for key, value in changes.items() if not key.startswith("depth.")}
    return fixed | {"model.block": UntiedLoom if changes.get("model.block") == "loom" else Untied}
