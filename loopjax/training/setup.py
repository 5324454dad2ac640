"""Opens a run's folder and data: the first host prepares them, and then the others read them."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from jax.sharding import Mesh

from loopjax.config.run import RunConfig
from loopjax.data.generation_config import GenerationConfig, write_generation_config
from loopjax.data.tokenizer import Tokenizer
from loopjax.data.tokenizer_files import GENERATION_FILE
from loopjax.errors import require
from loopjax.parallel import hosts
from loopjax.runs import migrations
from loopjax.runs.continuation import adopt, allowed_changes, require_resumable
from loopjax.runs.folder import RunFolder, flat_settings
from loopjax.runs.inputs import READ_ONCE, Inputs
from loopjax.runs.remote_code import RemoteCode
from loopjax.runs.saved import saved_arc_tasks, saved_tokenizer
from loopjax.storage.paths import owning
from loopjax.tasks.answers import AnswerData
from loopjax.tasks.task import Task
from loopjax.training.inputs import digests_of, option_defaults
from loopjax.training.own_code import code_record
from loopjax.training.refusals import require_fitting_teacher, require_room_to_start
from loopjax.training.resuming import explain_schedule, learner_for
from loopjax.training.start import Start
from loopjax.training.step import Learner
from loopjax.training.tasks import give_tokenizer, make_task
from loopjax.training.tuning import on_cores

log = logging.getLogger("loopjax")

SHARED_FOLDER = "Every host must name the same run folder, in a bucket or on a shared disk."


@contextlib.contextmanager
def opened(
    config: RunConfig,
    folder: RunFolder,
    mesh: Mesh,
    tokenizer: Tokenizer | None,
    scored: str,
    start: Start | None = None,
) -> Iterator[tuple[Learner, Task]]:
    """No other run may use the folder until this is left. `scored` is a digest of `eval.tasks`."""
    generation = start.generation_config if start else None
    remote_code = start.saved.skeleton.remote_code if start else None
    settings = flat_settings(config)
    hosts.require_same(
        {key: value for key, value in settings.items() if key not in ("data.train", "data.valid")},
        "Run the same command on every host, or pass --num-processes 1 for separate runs.",
    )
    with contextlib.ExitStack() as held:
        with hosts.together():
            if hosts.is_first():
                held.enter_context(owning(folder.path))
                allowed_changes(folder, config, option_defaults(config))  # before the slow part
                config, task = make_task(_with_own_tasks(config, folder), folder, tokenizer)
                learner = on_cores(learner_for(config, mesh, folder.latest_checkpoint()))
                require_room_to_start(learner)
                require_fitting_teacher(learner, task, folder)
                _adopt(folder, config, task, scored, remote_code)
                if not folder.newest_step():
                    _keep_generation_config(folder, generation, task)
        with hosts.together():
            if not hosts.is_first():
                require(folder.record_file.exists(), f"{folder.path} is empty. {SHARED_FOLDER}")
                config, task = make_task(_with_own_tasks(config, folder), folder, tokenizer)
                learner = learner_for(config, mesh, folder.latest_checkpoint())
        latest = folder.latest_checkpoint()
        hosts.require_same({"The newest checkpoint": latest and latest.name}, SHARED_FOLDER)
        hosts.require_same({"The data's digest": task.fingerprint}, "Give all hosts the same data.")
        # A resumed run reads prompts as its folder does, even if the source's files have changed.
        if latest and task.tokenizer and task.tokenizer == (saved := saved_tokenizer(folder)):
            give_tokenizer(task, saved)
        if generation:
            learner.skeleton.generation_config = generation
        if remote_code:
            learner.skeleton.remote_code = remote_code
        yield learner, task


def _with_own_tasks(config: RunConfig, folder: RunFolder) -> RunConfig:
    """An ARC run goes on with the identifiers that its checkpoint has."""
    if config.task.kind != "arc_agi" or not folder.newest_step():
        return config
    known = saved_arc_tasks(folder, config)
    known.require_found(str(folder.path))
    config = dataclasses.replace(config, arc_tasks=known)
    if config.make_task().arc_tasks != known:
        require_resumable(folder, "its files now hold tasks that it was not trained on")
    return config


def _keep_generation_config(folder: RunFolder, config: GenerationConfig | None, task: Task) -> None:
    if config:
        write_generation_config(folder.path, config, task.tokenizer)
    else:  # An earlier attempt may have had another source.
        (folder.path / GENERATION_FILE).unlink(missing_ok=True)


def _adopt(
    folder: RunFolder, config: RunConfig, task: Task, scored: str, remote_code: RemoteCode | None
) -> None:
    # Again, since the data has now settled the model's sizes.
    changes = allowed_changes(folder, config, option_defaults(config))
    step = folder.newest_step()
    models = [key for key in READ_ONCE if not step or key in changes]
    digests = digests_of(config, task, scored, models)
    if step:
        digests["data.train"] = migrations.data_digest(folder.record(), task, config.train.steps)
    adopt(folder, config, changes, Inputs(digests, code_record(config, task)), remote_code)
    if task.arc_tasks:
        task.arc_tasks.save(folder.path)
    if step:
        explain_schedule(config, changes, step)
        if isinstance(task, AnswerData) and step < config.train.steps:
            _save_turn_ends(folder, task)
    elif task.tokenizer:
        task.tokenizer.save(folder.path)


def _save_turn_ends(folder: RunFolder, task: AnswerData) -> None:
    saved = saved_tokenizer(folder)
    if saved and (ending := task.with_turn_ends(saved)).end_tokens != saved.end_tokens:
        ending.save(folder.path)
