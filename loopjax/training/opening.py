"""Opens a run's folder and data: the first host prepares them, and then the others read them."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

from jax.sharding import Mesh

from loopjax.data.formats import LEGACY
from loopjax.data.legacy import legacy_settings
from loopjax.data.sources import split_names
from loopjax.data.task import Task
from loopjax.data.text import DataConfig, TextData
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError, require
from loopjax.folders import owning
from loopjax.parallel import hosts
from loopjax.training.config import TASKS, RunConfig
from loopjax.training.run_folder import RunFolder, as_json, flatten
from loopjax.training.step import Learner

log = logging.getLogger("loopjax")

SHARED_FOLDER = "Every host must name the same run folder, in a bucket or on a shared disk."


@contextlib.contextmanager
def opened(
    config: RunConfig, folder: RunFolder, mesh: Mesh, tokenizer: Tokenizer | None
) -> Iterator[tuple[Learner, Task]]:
    """No other run may use the folder until this is left."""
    settings = flatten(as_json(config.to_dict()))
    hosts.require_same(
        {key: value for key, value in settings.items() if key not in ("data.train", "data.valid")},
        "Run the same command on every host, or pass --num-processes 1 for separate runs.",
    )
    with contextlib.ExitStack() as held:
        with hosts.together():
            if hosts.is_first():
                held.enter_context(owning(folder.path))
                folder.changes(config)
                config, task = _make_task(config, folder, tokenizer)
                learner = Learner(config, mesh)
                _adopt(folder, config, task)
        with hosts.together():
            if not hosts.is_first():
                require(folder.record_file.exists(), f"{folder.path} is empty. {SHARED_FOLDER}")
                config, task = _make_task(config, folder, tokenizer)
                learner = Learner(config, mesh)
        latest = folder.latest_checkpoint()
        hosts.require_same({"The newest checkpoint": latest and latest.name}, SHARED_FOLDER)
        hosts.require_same({"The data's digest": task.fingerprint}, "Give all hosts the same data.")
        yield learner, task


def _adopt(folder: RunFolder, config: RunConfig, task: Task) -> None:
    latest, steps = folder.latest_checkpoint(), config.train.steps
    require(
        not latest or int(latest.name) <= steps,
        f"{latest} is already past train.steps={steps}. Raise it, or name another folder.",
    )
    folder.adopt(config, task.fingerprint)
    if task.tokenizer and not latest:
        task.tokenizer.save(folder.path)


def _make_task(
    config: RunConfig, folder: RunFolder, tokenizer: Tokenizer | None
) -> tuple[RunConfig, Task]:
    """The task, and the config with its vocabulary settled."""
    common: dict[str, Any] = {"batch_size": config.train.batch_size, "seed": config.seed}
    if config.task.kind != "text":
        return config, config.task.make(TASKS, **common)
    model, length = config.text_model()
    place: dict[str, Any] = {"cache": folder.path / "data", "read_only": not hosts.is_first()}
    text = _open_text(
        lambda data: TextData(data, length=length, tokenizer=tokenizer, **place, **common),
        config.data,
        folder,
    )
    if text.config.format != config.data.format:
        log.warning(
            "Reading the data as when this run began (data.format=%s). A new run would read it "
            "differently, or refuse it.",
            LEGACY,
        )
    needed = text.tokenizer.vocab_size
    require(
        model.vocab_size == 0 or model.vocab_size >= needed,
        f"model.vocab_size={model.vocab_size} is smaller than the tokenizer's {needed} ids. "
        "Raise it, or set it to 0 to follow the tokenizer.",
    )
    model = dataclasses.replace(model, vocab_size=model.vocab_size or needed)
    return dataclasses.replace(config, model=model, data=text.config), text


def _open_text(
    read: Callable[[DataConfig], TextData], data: DataConfig, folder: RunFolder
) -> TextData:
    """Where an early run's files have moved, its digest tells by which rules to read them."""
    saved = legacy_settings(folder.record_file) if folder.latest_checkpoint() else None
    if data.format or not saved or split_names(saved.get("train", "")) == split_names(data.train):
        return read(data)
    for rules in (data, dataclasses.replace(data, format=LEGACY)):
        with contextlib.suppress(UserError):
            if (text := read(rules)).fingerprint == folder.record()["data_fingerprint"]:
                return text
    return read(data)  # Neither fits, and today's rules say why.
