"""Going on from a checkpoint: its training state, and what more steps do to the schedule."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from loopjax.config.run import RunConfig
from loopjax.errors import listing
from loopjax.layers.parameters import buffers
from loopjax.runs import migrations
from loopjax.runs.checkpoints import holds, restore
from loopjax.runs.continuation import Changes
from loopjax.training.optimizer import hidden_matrices, learning_rate
from loopjax.training.step import Learner, TrainState

log = logging.getLogger("loopjax")


def learner_for(config: RunConfig, mesh: Mesh, checkpoint: Path | None) -> Learner:
    """Each matrix goes on under the optimizer that holds its state."""
    learner, settings = Learner(config, mesh), config.optimizer
    if checkpoint is not None:
        migrations.require_not_trained(checkpoint, buffers(learner.skeleton))
    if checkpoint is None or settings.kind not in ("muon", "normuon"):
        return learner
    kept = migrations.kept_by_adam(checkpoint, hidden_matrices(settings, learner.skeleton))
    if not kept:
        return learner
    log.info("Adam goes on training %s, which a new run would give to Muon.", listing(kept))
    settings = dataclasses.replace(settings, muon_except=(*settings.muon_except, *kept))
    return Learner(dataclasses.replace(config, optimizer=settings), mesh)


def restore_state(path: Path, learner: Learner) -> tuple[TrainState, dict[str, Any]]:
    """All but the carry, whose shapes wait for a batch; and the run's progress."""
    wanted = learner.abstract_state._asdict()
    layout, optimizer = wanted.pop("step").sharding, wanted.pop("optimizer")
    guard = None if holds(path, "guard") else wanted.pop("guard")
    parts, progress = restore(path, wanted)
    if guard is not None:
        parts["guard"] = jax.tree.map(lambda x: jnp.zeros_like(x, device=x.sharding), guard)
    step = jax.device_put(np.int32(progress["step"]), layout)

    def fresh() -> PyTree:
        shapes = {name: wanted["parameters"][name] for name in learner.trained}
        return learner.optimizer.init(jax.tree.map(jnp.zeros_like, shapes))

    parts["optimizer"] = migrations.optimizer_state(path, optimizer, fresh, step)
    return TrainState(step, **parts), progress


def explain_schedule(config: RunConfig, changes: Changes, step: int) -> None:
    """The schedule is a function of `train.steps`, so a change to that moves the rate at once."""
    now, steps = config.optimizer, config.train.steps
    if "train.steps" not in changes or step == steps:
        return
    old = {key: change.old for key in vars(now) if (change := changes.get(f"optimizer.{key}"))}
    old_steps = changes["train.steps"].old
    last = learning_rate(dataclasses.replace(now, **old), step - 1, old_steps)
    log.info(
        f"The {now.schedule} schedule now spans {steps} steps, not {old_steps}: the learning rate "
        f"goes from {last:.3g} at step {step} to {learning_rate(now, step, steps):.3g} at the "
        f"next, and ends at {learning_rate(now, steps - 1, steps):.3g}. Steps already taken keep "
        "the rates that they had."
    )
