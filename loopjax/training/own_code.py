"""The record of what a run's own code computes: its model, task, objective and optimizer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from loopjax.config.run import TEXT_TASKS, Component, RunConfig
from loopjax.data.tokenizer import Tokenizer
from loopjax.layers.parameters import (
    Parameters,
    named_parameters,
    skeleton_of,
    trainable,
    with_parameters,
)
from loopjax.model.network import Batch
from loopjax.model.spec import RunSpec, Training, objective_batch
from loopjax.recurrence.plan import Plan
from loopjax.runs import behaviour
from loopjax.runs.behaviour import Summary, Unmeasurable, draws, summary
from loopjax.runs.code import PROGRESS, CodeRecord, code_names, entries, model_record
from loopjax.runs.specimens import ROWS, BatchForm, Specimen, inputs_like, specimens
from loopjax.tasks.rollouts import PromptData
from loopjax.tasks.task import Task
from loopjax.training.objectives import make_objective
from loopjax.training.objectives.terms import Carries, Term, call_objective, depth_of_step
from loopjax.training.rewards import tried_rewards
from loopjax.training.tasks import give_tokenizer

TASK_SEED = 7919
# The size of the gradient at each step, wide enough to reach an epsilon and a clipping norm.
GRADIENT_SIZES = (1e-6, 1e-4, 1e-2, 1.0, 30.0, 0.3, 3.0, 1e-2, 0.1, 1.0, 1e-3, 0.1)


def code_record(config: RunConfig, data: Task | None = None) -> dict[str, Any]:
    """An entry for each dotted key that holds own code, for `changed_code` to compare.

    It does not depend on the seed, the steps, the rate, the mesh or the files of text. Only a
    reward is tried on the run's `data`, since it reads their fields.
    """
    model, task = code_names("model", config.model), code_names("task", config.task)
    objective = code_names("objective", config.objective)
    optimizer = code_names("optimizer.kind", config.optimizer.kind)
    first_batch = functools.cache(lambda: _first_batch(config))
    if isinstance(data, PromptData):
        record = entries(task, [data], _probe_reward)
    else:
        record = entries(task, [config], lambda config: _probe_task(first_batch(), config))

    reads_tokens, inputs = config.task.kind in TEXT_TASKS or config.has_puzzles, None
    if config.transformer is None or (objective and not reads_tokens):
        inputs = _inputs(first_batch)
    record |= model_record(config.model, inputs)

    probe = functools.partial(_probe_objective, config.objective, bool(config.train.teacher))
    for key, entry in entries(objective, specimens(config.model, inputs), probe, model).items():
        record[key] = entry | {"inputs": inputs}
    probe = functools.partial(_probe_optimizer, config.optimizer.kind)
    return record | entries(optimizer, specimens(config.model, inputs), probe, model)


def _first_batch(config: RunConfig) -> dict[str, np.ndarray]:
    """From a task of its own. Later steps are left alone: a task may act when it gets to one."""
    with behaviour.isolated():
        task = dataclasses.replace(config, seed=TASK_SEED).make_task()
        if task.tokenizer is None:
            give_tokenizer(task, Tokenizer.load("bytes"))
        return {name: np.array(value) for name, value in next(iter(task.batches(0))).items()}


def _inputs(first_batch: Callable[[], Batch]) -> BatchForm | None:
    try:
        return inputs_like(first_batch())
    except Exception:  # Training will say what is wrong with the task, if anything is.
        return None


def _probe_task(batch: Batch, config: RunConfig) -> CodeRecord:
    first, again = _batch_measures(batch), _batch_measures(_first_batch(config))
    if behaviour.differ(first, again):
        raise Unmeasurable("the same seed and step give different batches")
    return {"measures": first}


def _probe_reward(task: PromptData) -> CodeRecord:
    first, again = ({"rewards": [*tried_rewards(task), 1e-9]} for _ in range(2))
    if behaviour.differ(first, again):
        raise Unmeasurable("the same answer gets different rewards")
    # Other data is refused as that, and says nothing of the code.
    return {"measures": first, "inputs": task.fingerprint}


def _batch_measures(batch: Batch) -> behaviour.Measures:
    """Whole numbers are held apart, as no rounding excuses a change in one of them."""
    whole, real = np.zeros(3), np.zeros(3)
    for name, value in batch.items():
        x = np.nan_to_num(np.ravel(value).astype(np.float32), posinf=0, neginf=0).astype(float)
        total = whole if (x == x.round()).all() else real
        total += [np.linalg.norm(x), *draws(name).uniform(-1, 1, (2, x.size)) @ x]
    return {
        "whole numbers": [*whole.tolist(), float(1e-9 * whole[0])],
        "real numbers": [*real.tolist(), float(behaviour.TOLERANCE * real[0])],
    }


def _probe_objective(section: Component, has_teacher: bool, specimen: Specimen) -> CodeRecord:
    """Its loss and that loss's gradient. Terms that are only logged do not count."""
    skeleton, objective = specimen.skeleton(), make_objective(section)
    shapes, loops = named_parameters(skeleton), depth_of_step(objective, skeleton)
    teacher = None
    if has_teacher:  # The real one may be of any size, so a twin stands for it.
        other = jax.tree.map(jnp.asarray, behaviour.made_up_weights(shapes, "teacher"))
        teacher = with_parameters(skeleton, other)

    def loss(weights: Parameters, rows: Batch, depth: Array, progress: Array) -> dict[str, Summary]:
        model, key = with_parameters(skeleton, weights), behaviour.fixed_key("objective")
        keys = jax.random.split(behaviour.fixed_key("rows"), ROWS)
        training = Training(progress, jnp.arange(ROWS), ROWS)
        batch = objective_batch(
            rows, RunSpec(Plan.fixed(depth, loops), keys=keys, training=training)
        )

        def step(carry: Any, key: Array) -> tuple[Any, Term]:
            terms, carry = call_objective(objective, model, batch, key, carry, teacher)
            return jax.lax.stop_gradient(carry), terms["loss"]

        if isinstance(objective, Carries):
            carry = jax.lax.stop_gradient(objective.initial_carry(model, batch))
            _, term = jax.lax.scan(step, carry, jax.random.split(key, 3))
        else:
            _, term = step(None, key)
        return {"loss": summary(term.total / term.divisor)}

    batch, depths = specimen.batch(), (loops, max(1, loops // 2), loops)
    cases = {
        f"at progress {share}": (batch, np.int32(depth), np.float32(share))
        for depth, share in zip(depths, PROGRESS, strict=True)
    }
    measures = behaviour.measure(loss, shapes, cases, gradient=True)
    return {"size": specimen.size, "measures": measures}


def _probe_optimizer(make: Any, specimen: Specimen) -> CodeRecord:
    """Its updates over some steps, for small arrays with the names of the model's parameters."""
    shapes: Any = {
        name: jax.ShapeDtypeStruct(tuple(min(size, 8) for size in x.shape), jnp.float32)
        for name, x in trainable(skeleton_of(specimen.make)).items()
    }
    gradients = {name: _gradients(name, x.shape) for name, x in shapes.items()}

    def updates(weights: Parameters, gradients: Parameters) -> dict[str, Summary]:
        optimizer = make(lambda step: 0.1 / (1 + 0.1 * step))

        def step(carry: tuple, gradient: Parameters) -> tuple[tuple, Summary]:
            weights, state = carry
            update, state = optimizer.update(gradient, state, weights)
            return (optax.apply_updates(weights, update), state), summary(update)

        each = jax.lax.scan(step, (weights, optimizer.init(weights)), gradients)[1]
        return {f"update {number}": each[number - 1] for number in (1, 2, 5, len(each))}

    measures = behaviour.measure(updates, shapes, {"of the weights": (gradients,)})
    return {"size": specimen.size, "measures": measures}


def _gradients(name: str, shape: tuple[int, ...]) -> np.ndarray:
    source = draws(f"gradient {name}")
    return np.array([size * source.normal(size=shape) for size in GRADIENT_SIZES], np.float32)
