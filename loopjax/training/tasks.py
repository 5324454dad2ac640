"""Makes a run's task, and settles the sizes that follow from its data."""

import dataclasses
from typing import Any

from loopjax.config.run import TEXT_TASKS, RunConfig
from loopjax.data.config import DataConfig
from loopjax.data.prepare import bpe_size
from loopjax.data.scored import read_scored
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import require
from loopjax.parallel import hosts
from loopjax.runs.folder import RunFolder
from loopjax.tasks.answers import AnswerData
from loopjax.tasks.kinds import EXAMPLE_KINDS, EXAMPLE_TASKS
from loopjax.tasks.task import Task
from loopjax.tasks.text import TextData
from loopjax.tasks.text_and_answers import TextAndAnswers


def make_task(
    config: RunConfig, folder: RunFolder, tokenizer: Tokenizer | None
) -> tuple[RunConfig, Task]:
    """The task, and the config with its vocabulary settled."""
    if config.task.kind not in TEXT_TASKS:
        task = config.make_task()
        if config.train.for_search:
            task.validate_apart()
        if config.has_puzzles:
            return config.sized_for(task), task
        if callable(config.task.kind):
            _settle_tokenizer(config, task, tokenizer)
        if (model := config.transformer) and not model.vocab_size and task.tokenizer:
            model = dataclasses.replace(model, vocab_size=task.tokenizer.vocab_size)
            config = dataclasses.replace(config, model=model)
        return config, task
    model, length = config.text_model()
    place: dict[str, Any] = {"cache": folder.path / "data", "read_only": not hosts.is_first()}
    common: dict[str, Any] = {"batch_size": config.train.batch_size, "seed": config.seed}
    common |= {"length": length, "tokenizer": tokenizer, "for_search": config.train.for_search}
    common |= {"scored": read_scored(config.eval.tasks, config.data)}
    text: TextData | AnswerData
    if config.task.kind in EXAMPLE_TASKS:
        config, text = _answers(config, folder, common)
    elif config.data.answers:
        drops_long = bool(config.train.length) and "train.length" in config.chosen
        text = TextAndAnswers(_dated(config, folder), drops_long=drops_long, **place, **common)
        config = dataclasses.replace(config, data=text.config)
    else:
        text = TextData(config.data, **place, **common)
    needed = text.tokenizer.vocab_size
    require(
        model.vocab_size == 0 or model.vocab_size >= needed,
        f"model.vocab_size={model.vocab_size} is smaller than the tokenizer's {needed} ids. "
        "Raise it, or set it to 0 to follow the tokenizer.",
    )
    model = dataclasses.replace(model, vocab_size=model.vocab_size or needed)
    return dataclasses.replace(config, model=model), text


def _answers(
    config: RunConfig, folder: RunFolder, options: dict[str, Any]
) -> tuple[RunConfig, AnswerData]:
    """Only a length that the user set, or that the run has begun with, leaves any example out."""
    model, length = config.text_model()
    saved = folder.record()["config"] if folder.record_file.exists() else {}
    if not (config.train.length and "train.length" in config.chosen):
        if folder.newest_step():
            options = options | {"length": saved["train"]["length"] or length}
        else:
            options = options | {"context": model.context}
    task = example_task(
        config,
        _dated(config, folder),
        **options,
        # A teacher may read prompts in both directions, whatever its student does.
        prefixes=model.visibility == "prefix" or bool(config.train.teacher),
        joins_turns=model.visibility != "prefix",
    )
    require(
        task.config.date or not (config.data.date and "data.date" in config.chosen),
        "data.date has no effect, as no chat template of the model writes the date. Leave it out.",
    )
    train = config.train
    if task.length != length:
        train = dataclasses.replace(train, length=task.length)
    return dataclasses.replace(config, data=task.config, train=train), task


def example_task(config: RunConfig, data: DataConfig, **options: Any) -> AnswerData:
    if keys := config.rollout_keys:
        options["keys"] = keys
    return EXAMPLE_KINDS[str(config.task.kind)](data, **options)


def _dated(config: RunConfig, folder: RunFolder) -> DataConfig:
    """A run keeps its date. Other hosts, too, take the one that the first has recorded."""
    if config.data.date or not folder.record_file.exists():
        return config.data
    return dataclasses.replace(config.data, date=folder.record()["config"]["data"].get("date", ""))


def give_tokenizer(task: Task, tokenizer: Tokenizer | None) -> None:
    if tokenizer is not None:
        object.__setattr__(task, "tokenizer", tokenizer)  # A user's task may be a frozen dataclass.


def _settle_tokenizer(config: RunConfig, task: Task, given: Tokenizer | None) -> None:
    """A user's task keeps its own, or else takes the one that is `given`, or `data.tokenizer`."""
    name = config.data.tokenizer
    if task.tokenizer is None:
        give_tokenizer(task, given or _named_tokenizer(config))
    elif name and "data.tokenizer" in config.chosen:
        require(
            bpe_size(name) is None and Tokenizer.load(name) == task.tokenizer,
            f"data.tokenizer={name} would be ignored: {type(task).__name__} has a tokenizer of its "
            "own. Leave it out.",
        )


def _named_tokenizer(config: RunConfig) -> Tokenizer | None:
    """One that cannot apply is refused, unless it is left over from a config made for text."""
    name, model = config.data.tokenizer, config.transformer
    if not name:
        return None
    if bpe_size(name) is not None:
        fault = "is learnt from text, and your own task has none. Make it with loopjax prepare"
    else:
        tokenizer = Tokenizer.load(name)
        if not (model and 0 < model.vocab_size < tokenizer.vocab_size):
            return tokenizer
        fault = (
            f"has {tokenizer.vocab_size:,} ids, more than model.vocab_size. Raise model.vocab_size"
        )
    require(
        "data.tokenizer" not in config.chosen,
        f"data.tokenizer={name} {fault}, or leave data.tokenizer out.",
    )
    return None
