"""The training loop: set up, resume, step, log, validate, save."""

import dataclasses
import itertools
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
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError, unknown
from loopjax.layers.parameters import Parameters, count_parameters, named_parameters
from loopjax.model.network import Batch, Network
from loopjax.parallel import cores, hosts
from loopjax.parallel.batches import own_rows, place_batch
from loopjax.parallel.mesh import MeshShape, count_slices, make_mesh
from loopjax.runs.best import contests_of, ranking
from loopjax.runs.checkpoints import CheckpointWriter, restore
from loopjax.runs.folder import RunFolder
from loopjax.runs.metrics import MetricSums, MetricsWriter
from loopjax.tasks.rollouts import PromptData
from loopjax.tasks.task import Task, require_rows
from loopjax.tasks.text import TextData
from loopjax.training.convergence import RecentSteps
from loopjax.training.health import Health, Sums
from loopjax.training.objectives import make_objective
from loopjax.training.objectives.dpo import Dpo
from loopjax.training.objectives.terms import Term
from loopjax.training.profiling import Profiler
from loopjax.training.progress import ProgressBar
from loopjax.training.refusals import require_fitting_objective, require_fitting_visibility
from loopjax.training.resuming import restore_state
from loopjax.training.rewards import Judge
from loopjax.training.rollouts import Rollouts
from loopjax.training.setup import opened
from loopjax.training.signals import StopRequest
from loopjax.training.start import Start
from loopjax.training.step import Learner, TrainState
from loopjax.training.tuning import TunedStep
from loopjax.training.validation import PairValidator, Validator

log = logging.getLogger("loopjax")


class Diverged(UserError):
    """Training produced a value that is not finite, or a loop that does not converge."""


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
    judge: Judge | None = None,
) -> Network:
    """Trains to `train.steps`, going on from the folder's last checkpoint if it has one.

    `tokenizer` takes the place of the config's, and `scored` is a digest of `eval.tasks`.
    `judge` tells whether a sampled answer is an exact match.
    """
    keep_compiled_programs()
    steps, folder = config.train.steps, RunFolder(workdir)
    shape = config.mesh_shape(cores.device_count(), count_slices())
    hosts.require_every_device(shape)
    make_objective(config.objective)  # mistakes in the config come before the wait for data
    require_fitting_objective(config)
    with opened(config, folder, make_mesh(shape), tokenizer, scored, start) as (learner, task):
        trainer = Trainer(learner, task, folder, evaluate, callbacks, judge)
        trainer.announce()
        with jax.set_mesh(learner.mesh):
            if latest := folder.latest_checkpoint():
                state, saved = restore_state(latest, learner)
                log.info("Resuming from step %d of %d.", saved["step"], steps)
            else:
                state = learner.first_state(start.parameters(learner) if start else None)
                saved = {"step": 0, "stage": task.stage, "window": {}}
            if saved["step"] < steps:
                state = trainer.run(state, saved)
            else:
                log.info("The run has finished. To train it further, raise train.steps.")
    return trainer.model(state)


@dataclasses.dataclass
class Trainer:
    """What the host does around the compiled step."""

    learner: Learner
    task: Task
    folder: RunFolder
    evaluate: Evaluator | None
    callbacks: Sequence[Callback]
    judge: Judge | None = None

    def __post_init__(self) -> None:
        self.settings, self.mesh = self.learner.config.train, self.learner.mesh
        self.seed = np.int32(self.learner.config.seed)
        self.recent = RecentSteps(self.settings.steps)
        shapes = named_parameters(self.learner.skeleton)
        most_skips = self.learner.config.optimizer.max_skips
        if "optimizer.max_skips" not in self.learner.config.chosen:
            most_skips = min(most_skips, self.settings.steps // 4)
        self.health = Health({name: shapes[name].size for name in self.learner.trained}, most_skips)
        self.validate = Validator(self.learner, self.task)
        self.validate_pairs = self.rollouts = None
        if isinstance(objective := self.learner.objective, Dpo):
            self.validate_pairs = PairValidator(self.learner, objective)
        if isinstance(self.task, PromptData):
            self.rollouts = Rollouts(self.task, self.learner.skeleton, self.judge)

    def announce(self) -> None:
        size, kind = count_parameters(self.learner.skeleton), jax.devices()[0].device_kind
        layout = f"mesh {MeshShape(**self.mesh.shape).described}"
        if cores.are_cores(self.mesh):
            layout = f"{self.mesh.size} cores share each batch"
        log.info(f"{size:,} parameters on {kind}; {layout}.")

    def model(self, state: TrainState) -> Network:
        model = self.learner.network(state.parameters)
        model.tokenizer = self.task.tokenizer
        if self.task.arc_tasks:
            model.arc_tasks = self.task.arc_tasks
        return hosts.own_copy(model) if cores.are_cores(self.mesh) else model

    def run(self, state: TrainState, saved: dict[str, Any]) -> TrainState:
        """From the step after the `saved` progress to the last, or to a request to stop."""
        learner, task, folder, settings = self.learner, self.task, self.folder, self.settings
        if self.evaluate:
            with self._scoring(state) as model:
                self.evaluate.check(model)
        first, task.stage = saved["step"], saved["stage"]
        sums, take_step = MetricSums(saved["window"]), TunedStep(learner, saved.get("tuned", {}))
        progress = ProgressBar(learner.config, self.mesh, first)
        batches = self._batches(first, lambda: state)
        unread: list[tuple[int, dict[str, Term]]] = []

        with (
            StopRequest(self.mesh) as stop,
            progress.bar,
            logging_redirect_tqdm([log]),
            MetricsWriter(folder.path, first) if hosts.is_first() else nullcontext() as metrics,
            CheckpointWriter(folder.checkpoints, settings.keep_checkpoints) as checkpoints,
            Profiler(settings.profile_steps if hosts.is_first() else (), folder.path) as profiler,
            self._keeping_last_rows(metrics),
        ):
            for step in range(first + 1, settings.steps + 1):
                profiler.before(step, state)
                batch = next(batches)
                with jax.profiler.StepTraceAnnotation("step", step_num=step):
                    placed = place_batch(batch, self.mesh, settings.batch_size)
                    if step == first + 1 and learner.has_carry:
                        state = self._with_carry(first, state, placed)
                    state, terms = take_step(state, placed, self.seed)
                unread.append((step, terms))
                progress.count(batch)
                self._advance_task(step, state)
                checkpoints.check()

                last, stopping = step == settings.steps, stop.agreed()
                validating = last or step % (settings.validate_every or settings.steps) == 0
                logging_row = validating or step % settings.log_every == 0
                saving = last or stopping or step % settings.checkpoint_every == 0
                saving |= validating and bool(settings.keep_best)
                # Reading a step late keeps the device busy; a row or a save waits for its own step.
                while len(unread) > (0 if logging_row or saving else 1):
                    sums.add(self._checked(*unread.pop(0)))
                if logging_row:
                    row = sums.take_means()
                    row |= progress.speeds(row) | ({"stage": task.stage} if task.stage else {})
                    if self.health.skipped_steps:
                        row["skipped_steps"] = self.health.skipped_steps
                    if validating:
                        row |= self._scores(step, state)
                    if metrics:
                        metrics.write(step, row)
                    progress.restart_clock()
                if saving:
                    if metrics:  # a resumed run takes the rows up to its checkpoint as written
                        metrics.flush()
                    parts = {name: x for name, x in state._asdict().items() if name != "step"}
                    position = {"stage": task.stage, "window": dict(sums.totals)}
                    position["tuned"] = dict(take_step.chosen)
                    rankings = self._rankings() if metrics else []
                    # After a skipped step, this checkpoint may be no good one.
                    prunes = not self.health.readings[-1].is_skipped
                    checkpoints.save(step, parts, position, rankings, prunes)
                # These follow the save, so that an error in them loses no training.
                if validating and settings.keep_best and settings.keep_best not in row:
                    raise unknown("metric in train.keep_best,", settings.keep_best, row)
                if logging_row and metrics:
                    for callback in self.callbacks:
                        callback({"step": step, **row})
                if stopping:
                    log.info("Stopping at step %d. Run the same command to resume.", step)
                    break
        return state

    @contextmanager
    def _keeping_last_rows(self, metrics: MetricsWriter | None) -> Iterator[None]:
        """A run that diverges logs each step since its last row, or its log might show nothing."""
        try:
            yield
        except Diverged:
            for step, row in self.health.rows_since(metrics.last_step) if metrics else ():
                metrics.write(step, row)  # type: ignore[union-attr]
            raise

    def _batches(self, done: int, state: Callable[[], TrainState]) -> Iterator[Batch]:
        """Those after `done` steps. The first is checked. `state` gives the current one."""
        size = self.settings.batch_size
        batches: Iterator[Batch]
        if self.rollouts:
            batches = (self._sampled(step, state()) for step in itertools.count(done))
        elif isinstance(self.task, TextData):
            rows = own_rows(self.mesh, size)
            batches, size = self.task.batches(done, rows), len(rows)
        else:  # made whole on every host, which then takes its rows
            batches = self.task.batches(done)
        first = next(batches)
        require_rows(first, size)
        self.learner.skeleton.check(first, max(self.settings.validate_loops, default=None))
        require_fitting_visibility(self.learner, first)
        yield first
        yield from batches

    def _sampled(self, step: int, state: TrainState) -> Batch:
        assert self.rollouts
        with self._scoring(state) as model:
            return self.rollouts.batch(step, model)

    def _with_carry(self, done: int, state: TrainState, batch: Batch) -> TrainState:
        if not done:
            return state._replace(carry=self.learner.first_carry(state, batch, self.seed))
        shapes = jax.eval_shape(self.learner.first_carry, state, batch, self.seed)
        wanted = jax.tree.map(lambda x: x.update(sharding=self.learner.by_row), shapes)
        parts, _ = restore(self.folder.checkpoint(done), {"carry": wanted})
        return state._replace(**parts)

    def _advance_task(self, step: int, state: TrainState) -> None:
        """A curriculum probes each host's own copy of the model. The first host's stage holds."""
        probed = False

        def model() -> Network:
            nonlocal probed
            probed = True
            return hosts.own_copy(self.model(state))

        with jax.set_mesh(hosts.own_mesh(self.mesh)):
            self.task.advance(step, model)
        if probed:
            self.task.stage = hosts.exchange(int(self.task.stage))[0]

    @contextmanager
    def _scoring(self, state: TrainState) -> Iterator[Network]:
        """The model under its own mesh, which on a CPU's cores is not that of training."""
        model = self.model(state)
        with jax.set_mesh(hosts.own_mesh(self.mesh) if cores.are_cores(self.mesh) else self.mesh):
            yield model

    def _scores(self, step: int, state: TrainState) -> dict[str, float]:
        """Those under `valid/` and `eval/`."""
        scores = self._validated(state, state.parameters)
        for name in ("reward", "preference_accuracy"):
            if f"valid/{name}" in scores:
                log.info("Step %d: validation %s: %.3f", step, name, scores[f"valid/{name}"])
        if "valid/loss" in scores:
            if not math.isfinite(loss := scores["valid/loss"]):
                causes = self.health.causes(self.health.readings[-1])
                raise self._diverged(f"valid/loss is not finite ({loss}) at step {step}{causes}")
            name = "bits_per_byte" if "valid/bits_per_byte" in scores else "loss"
            by_depth = (f"{scores[f'valid/{name}_at_{n}']:.3f}" for n in self.validate.depths)
            log.info("Step %d: validation %s by depth: %s", step, name, " ".join(by_depth))
        if state.average:
            averaged = self._validated(state, state.average)
            scores |= {k.replace("valid/", "valid/averaged/", 1): v for k, v in averaged.items()}
        if self.evaluate:
            with self._scoring(state) as model:
                scores |= self.evaluate(model, self.folder.path / "outputs" / f"step_{step}.jsonl")
        return scores

    def _validated(self, state: TrainState, parameters: Parameters) -> dict[str, float]:
        if self.rollouts:
            with self._scoring(state._replace(parameters=parameters)) as model:
                return self.rollouts.scores(model, self.settings.validate_loops)
        size = self.settings.batch_size // self.settings.micro_batches
        scores = self.validate(parameters, self.task.validation_batches(size))
        if self.validate_pairs:
            batches = self.task.validation_batches(size)
            scores |= self.validate_pairs(parameters, state.teacher, batches)
        return scores

    def _rankings(self) -> list[list[int]]:
        """The first step in each keeps its checkpoint."""
        record = self.folder.record()
        contests = [ranking(self.folder.path, contest) for contest in contests_of(record)]
        return contests + [[step] for step in record["kept"]]

    def _checked(self, step: int, terms: dict[str, Term]) -> Sums:
        terms = jax.device_get(terms)
        sums = self.health.read(step, terms)
        if fault := self.health.fault():
            raise self._diverged(fault)
        if self.learner.config.depth.kind == "fixed_point":
            self.recent.add(terms["converged"])
            if fault := self.recent.fault():
                raise Diverged(
                    f"At step {step}, {fault} within {self.learner.loops} loops. The gradient of "
                    "such a step is wrong. Raise depth.tolerance or lower optimizer.learning_rate, "
                    "and run again. Or begin a run with more model.loops, with "
                    "model.dtype=float32, or with a cell that contracts its state more."
                )
        return sums

    def _diverged(self, fault: str) -> Diverged:
        remedy = "run again to resume from the newest checkpoint, or use `loopjax branch` for an "
        remedy += "earlier one"
        if self.folder.newest_step() >= max(1, self.health.last_change):
            remedy = (
                "use `loopjax branch` for an earlier checkpoint, or start in a new folder. The "
            )
            remedy += "newest checkpoint has the weights that failed"
        return Diverged(
            f"{fault}. `loopjax report` draws the last steps of {self.folder.path}. Lower "
            f"optimizer.learning_rate and {remedy}."
        )
