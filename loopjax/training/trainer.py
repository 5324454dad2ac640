"""The training loop: set up, resume, step, log, validate, save."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np
from tqdm.contrib.logging import logging_redirect_tqdm

from loopjax.compilation import keep_compiled_programs
from loopjax.config.run import RunConfig
from loopjax.data.generation_config import GenerationConfig
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError, unknown
from loopjax.layers.parameters import Parameters, count_parameters
from loopjax.model.network import Batch, Network
from loopjax.parallel import cores, hosts
from loopjax.parallel.batches import own_rows, place_batch
from loopjax.parallel.mesh import count_slices, make_mesh
from loopjax.runs.best import contests_of, ranking
from loopjax.runs.checkpoints import CheckpointWriter, restore
from loopjax.runs.folder import RunFolder
from loopjax.runs.metrics import MetricsWriter, Window
from loopjax.runs.remote_code import RemoteCode
from loopjax.tasks.task import Task, require_rows
from loopjax.tasks.text import TextData
from loopjax.training.objectives import make_objective
from loopjax.training.objectives.terms import Terms
from loopjax.training.profiling import Profiler
from loopjax.training.progress import Progress
from loopjax.training.resuming import restore_state
from loopjax.training.setup import opened
from loopjax.training.signals import StopRequest
from loopjax.training.step import Learner, TrainState
from loopjax.training.tuning import TunedStep
from loopjax.training.validation import Validator
from loopjax.training.visibility import require_fitting_visibility

log = logging.getLogger("loopjax")


class Diverged(UserError):
    """Training produced a value that is not finite."""


class Start(Protocol):
    """Weights to start from. They are read only when there is no checkpoint to resume."""

    @property
    def generation_config(self) -> GenerationConfig | None: ...

    @property
    def remote_code(self) -> RemoteCode | None: ...

    def parameters(self, learner: Learner) -> Parameters: ...


class Evaluator(Protocol):
    def check(self, model: Network) -> None:
        """Raises, before any step, what would be raised after them."""

    def __call__(self, model: Network, outputs: Path) -> dict[str, float]:
        """`outputs` is the file for any answers that the model writes."""


Callback = Callable[[dict[str, Any]], object]


def train(
    config: RunConfig,
    workdir: str | os.PathLike,
    start: Start | None = None,
    evaluate: Evaluator | None = None,
    callbacks: Sequence[Callback] = (),
    tokenizer: Tokenizer | None = None,
    scored: str = "",
) -> Network:
    """Trains to `train.steps`, going on from the folder's last checkpoint if it has one.

    `tokenizer` takes the place of the config's, and `scored` is a digest of `eval.tasks`.
    """
    keep_compiled_programs()
    settings, folder = config.train, RunFolder(workdir)
    shape = config.mesh_shape(cores.device_count(), count_slices())
    hosts.require_every_device(shape)
    make_objective(config.objective)  # mistakes in the config come before the wait for data
    inherited = (start.generation_config, start.remote_code) if start else (None, None)
    with opened(config, folder, make_mesh(shape), tokenizer, scored, *inherited) as (learner, task):
        size = count_parameters(learner.skeleton)
        kind = jax.devices()[0].device_kind
        if cores.are_cores(learner.mesh):
            log.info(f"{size:,} parameters on {kind}; {learner.mesh.size} cores share each batch.")
        else:
            log.info(
                f"{size:,} parameters on {kind}; mesh data x fsdp x tensor = %d x %d x %d.", *shape
            )
        with jax.set_mesh(learner.mesh):
            if latest := folder.latest_checkpoint():
                state, saved = restore_state(latest, learner)
                log.info("Resuming from step %d of %d.", saved["step"], settings.steps)
            else:
                state = learner.first_state(start.parameters(learner) if start else None)
                saved = {"step": 0, "stage": task.stage, "window": {}}
            if saved["step"] < settings.steps:
                if evaluate:
                    with _scoring(learner, task, state) as model:
                        evaluate.check(model)
                state = _run(learner, task, folder, state, saved, evaluate, callbacks)
            else:
                log.info("The run has finished. To train it further, raise train.steps.")
    return _model(learner, task, state)


def _model(learner: Learner, task: Task, state: TrainState) -> Network:
    model = learner.network(state.parameters)
    model.tokenizer = task.tokenizer
    if task.arc_tasks:
        model.arc_tasks = task.arc_tasks
    return hosts.own_copy(model) if cores.are_cores(learner.mesh) else model


@contextmanager
def _scoring(learner: Learner, task: Task, state: TrainState) -> Iterator[Network]:
    """The model under its own mesh, which on a CPU's cores is not that of training."""
    model, mesh = _model(learner, task, state), learner.mesh
    with jax.set_mesh(hosts.own_mesh(mesh) if cores.are_cores(mesh) else mesh):
        yield model


def _run(
    learner: Learner,
    task: Task,
    folder: RunFolder,
    state: TrainState,
    saved: dict[str, Any],
    evaluate: Evaluator | None,
    callbacks: Sequence[Callback],
) -> TrainState:
    settings, first = learner.config.train, saved["step"]
    task.stage, window = saved["stage"], Window(saved["window"])
    validate, seed = Validator(learner, task), np.int32(learner.config.seed)
    take_step = TunedStep(learner, saved.get("tuned", {}))
    mesh, progress = learner.mesh, Progress(learner.config, learner.mesh, first)
    if isinstance(task, TextData):
        rows = own_rows(mesh, settings.batch_size)
        batches: Iterator[Batch] = task.batches(first, rows)
        given = len(rows)
    else:  # made whole on every host, which then takes its rows
        batches, given = task.batches(first), settings.batch_size
    unread: list[tuple[int, Terms]] = []
    record = folder.record()

    with (
        StopRequest(mesh) as stop,
        progress.bar,
        logging_redirect_tqdm([log]),
        MetricsWriter(folder.path, first) if hosts.is_first() else nullcontext() as metrics,
        CheckpointWriter(folder.checkpoints, settings.keep_checkpoints) as checkpoints,
        Profiler(settings.profile_steps if hosts.is_first() else (), folder.path) as profiler,
    ):
        for step in range(first + 1, settings.steps + 1):
            profiler.before(step, state)
            batch = next(batches)
            if step == first + 1:
                require_rows(batch, given)
                learner.skeleton.check(batch, max(settings.validate_loops, default=None))
                require_fitting_visibility(learner, batch)
            with jax.profiler.StepTraceAnnotation("step", step_num=step):
                placed = place_batch(batch, mesh, settings.batch_size)
                if step == first + 1 and learner.has_carry:
                    state = _with_carry(learner, folder, first, state, placed, seed)
                state, terms = take_step(state, placed, seed)
            unread.append((step, terms))
            progress.count(batch)
            _advance(task, step, learner, state)
            checkpoints.check()

            last, stopping = step == settings.steps, stop.agreed()
            validating = last or step % (settings.validate_every or settings.steps) == 0
            logging_row = validating or step % settings.log_every == 0
            saving = last or stopping or step % settings.checkpoint_every == 0
            saving |= validating and bool(settings.keep_best)
            # Reading a step late keeps the device busy; a row or a save waits for its own step.
            while len(unread) > (0 if logging_row or saving else 1):
                window.add(_finite(*unread.pop(0), folder))
            if logging_row:
                row = window.take_means()
                row |= progress.speeds(row) | ({"stage": task.stage} if task.stage else {})
                if validating:
                    row |= _validated(step, state, validate, learner, task, folder)
                    outputs = folder.path / "outputs" / f"step_{step}.jsonl"
                    if evaluate:
                        with _scoring(learner, task, state) as model:
                            row |= evaluate(model, outputs)
                if metrics:
                    metrics.write(step, row)
                progress.restart_clock()
            if saving:
                if metrics:  # a resumed run takes the rows up to its checkpoint as written
                    metrics.flush()
                best = (
                    [ranking(folder.path, contest) for contest in contests_of(record)]
                    if metrics
                    else []
                )
                best += [[earlier] for earlier in record["kept"]]
                parts = {name: part for name, part in state._asdict().items() if name != "step"}
                position = {"stage": task.stage, "window": dict(window.totals)}
                checkpoints.save(step, parts, position | {"tuned": dict(take_step.chosen)}, best)
            # These follow the save, so that an error in them loses no training.
            if validating and settings.keep_best and settings.keep_best not in row:
                raise unknown("metric in train.keep_best,", settings.keep_best, row)
            for callback in callbacks if logging_row and metrics else ():
                callback({"step": step, **row})
            if stopping:
                log.info("Stopping at step %d. Run the same command to go on.", step)
                break
    return state


def _with_carry(
    learner: Learner, folder: RunFolder, step: int, state: TrainState, batch: Batch, seed: Any
) -> TrainState:
    if not step:
        return state._replace(carry=learner.first_carry(state, batch, seed))
    shapes = jax.eval_shape(learner.first_carry, state, batch, seed)
    wanted = jax.tree.map(lambda x: x.update(sharding=learner.by_row), shapes)
    return state._replace(**restore(folder.checkpoint(step), {"carry": wanted})[0])


def _validated(
    step: int,
    state: TrainState,
    validate: Validator,
    learner: Learner,
    task: Task,
    folder: RunFolder,
) -> dict[str, float]:
    size = learner.config.train.batch_size // learner.config.train.micro_batches
    scores = validate(state.parameters, task.validation_batches(size))
    _report(step, scores, folder)
    averaged = validate(state.average, task.validation_batches(size)) if state.average else {}
    return scores | {k.replace("valid/", "valid/averaged/", 1): v for k, v in averaged.items()}


def _advance(task: Task, step: int, learner: Learner, state: TrainState) -> None:
    """A curriculum probes each host's own copy of the model, and the first host's stage holds."""
    probed = False

    def model() -> Network:
        nonlocal probed
        probed = True
        return hosts.own_copy(_model(learner, task, state))

    with jax.set_mesh(hosts.own_mesh(learner.mesh)):
        task.advance(step, model)
    if probed:
        task.stage = hosts.exchange(int(task.stage))[0]


def _finite(step: int, terms: Terms, folder: RunFolder) -> Terms:
    terms = jax.device_get(terms)
    for name in ("loss", "gradient_norm", "parameter_norm"):
        _require_finite(step, name, float(terms[name][0]), folder)
    return terms


def _require_finite(step: int, name: str, value: float, folder: RunFolder) -> None:
    if not math.isfinite(value):
        raise Diverged(
            f"{name} is not finite ({value}) at step {step}. Any checkpoint in "
            f"{folder.checkpoints} is from before that. Lower optimizer.learning_rate and run "
            "again to go on from it."
        )


def _report(step: int, scores: dict[str, float], folder: RunFolder) -> None:
    if scores:
        _require_finite(step, "valid/loss", scores["valid/loss"], folder)
        name = "bits_per_byte" if "valid/bits_per_byte" in scores else "loss"
        by_depth = [f"{v:.3f}" for key, v in scores.items() if key.startswith(f"valid/{name}_at_")]
        log.info("Step %d: validation %s by depth: %s", step, name, " ".join(by_depth))
