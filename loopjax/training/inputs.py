"""Takes the digests of what a run reads."""

from collections.abc import Collection
from typing import Any

from loopjax.config.run import Component, RunConfig
from loopjax.data.tokenizer import Tokenizer
from loopjax.pretrained.digests import model_digest, settings_digest
from loopjax.registry import shipped_objectives
from loopjax.runs.inputs import FILES, READ_ONCE, TEACHER_SETTINGS
from loopjax.tasks.kinds import TASKS, TEXT_KEYS
from loopjax.tasks.task import Task


def digests_of(
    config: RunConfig, task: Task, scored: str, models: Collection[str] = READ_ONCE
) -> dict[str, str]:
    """`scored` is that of `eval.tasks`, and `models` the keys whose weights are to be known."""
    teacher = config.train.teacher
    sources = {"init.source": config.init.source, "train.teacher": teacher}
    found = {
        "data.valid": task.valid_fingerprint,
        FILES: task.files_fingerprint,
        "data.tokenizer": isinstance(task.tokenizer, Tokenizer) and task.tokenizer.fingerprint,
        "eval.tasks": scored,
        TEACHER_SETTINGS: teacher and settings_digest(teacher),
        **{key: sources[key] and model_digest(sources[key]) for key in models},
    }
    # A generated task's is empty until its examples change, so that one is recorded too.
    return {"data.train": task.fingerprint} | {name: x for name, x in found.items() if x}


def option_defaults(config: RunConfig) -> dict[str, Any]:
    """So that an option which is spelt out at its default counts as no change."""
    of_network = config.model.defaults({}) if isinstance(config.model, Component) else {}
    of_task = config.task.defaults(TASKS | TEXT_KEYS)
    return of_network | of_task | config.objective.defaults(shipped_objectives())
