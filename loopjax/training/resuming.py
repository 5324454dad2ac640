"""Going on from a checkpoint: its training state, and what more steps do to the schedule."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from loopjax.config.run import RunConfig
from loopjax.runs.checkpoints import holds, read, restore
from loopjax.training.optimizer import learning_rate
from loopjax.training.step import Learner, TrainState

log = logging.getLogger("loopjax")

# Format version 1 had only AdamW and Muon, and kept their averages under these names.
OLD_PART, OLD_NAMES = "moments", {"mu": "first", "nu": "second"}


def restore_state(path: Path, learner: Learner) -> tuple[TrainState, dict[str, Any]]:
    """All but the carry, whose shapes wait for a batch; and the run's progress."""
    wanted = learner.abstract_state._asdict()
    layout = wanted.pop("step").sharding
    if is_old := holds(path, OLD_PART):
        del wanted["optimizer"]
    parts, progress = restore(path, wanted)
    step = jax.device_put(np.int32(progress["step"]), layout)
    if is_old:
        parts["optimizer"] = _old_optimizer_state(path, learner, parts["parameters"], step)
    return TrainState(step, **parts), progress


def _old_place(path: tuple) -> tuple[str, str] | None:
    name = OLD_NAMES.get(getattr(path[-2], "name", ""))
    return (name, path[-1].key) if name else None


def _old_optimizer_state(path: Path, learner: Learner, parameters: PyTree, step: Array) -> PyTree:
    wanted: dict[str, dict[str, Any]] = {name: {} for name in OLD_NAMES.values()}
    for inner, leaf in jax.tree.leaves_with_path(learner.abstract_state.optimizer):
        if place := _old_place(inner):
            wanted[place[0]][place[1]] = leaf

    def migrate(parameters: PyTree, old: PyTree, step: Array) -> PyTree:
        def filled(path: tuple, fresh: Array) -> Array:
            if place := _old_place(path):
                return old[place[0]][place[1]]
            return step if path[-1].name == "count" else fresh

        trained = {name: parameters[name] for name in learner.trained}
        return jax.tree.map_with_path(filled, learner.optimizer.init(trained))

    old = read(path, {OLD_PART: wanted})[0][OLD_PART]
    layouts = learner.shardings.optimizer
    return jax.jit(migrate, donate_argnums=1, out_shardings=layouts)(parameters, old, step)


def explain_schedule(config: RunConfig, changes: Mapping[str, tuple[Any, Any]], step: int) -> None:
    """The schedule is a function of `train.steps`, so a change to that moves the rate at once."""
    now, steps = config.optimizer, config.train.steps
    if "train.steps" not in changes or step == steps:
        return
    old = {key: changes.get(f"optimizer.{key}", [value])[0] for key, value in vars(now).items()}
    old_steps = changes["train.steps"][0]
    last = learning_rate(dataclasses.replace(now, **old), step - 1, old_steps)
    log.warning(
        f"The {now.schedule} schedule now spans {steps} steps, not {old_steps}: the learning rate "
        f"goes from {last:.3g} at step {step} to {learning_rate(now, step, steps):.3g} at the "
        f"next, and ends at {learning_rate(now, steps - 1, steps):.3g}. Steps already taken keep "
        "the rates that they had."
    )
