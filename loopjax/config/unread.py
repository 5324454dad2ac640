"""The keys that nothing would read, given a config's other values, and why."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from loopjax.config.sections import DEFAULTS, SECTIONS
from loopjax.errors import UserError
from loopjax.registry import shipped_objectives
from loopjax.settings import Settings
from loopjax.tasks.kinds import TASKS, TEXT_KINDS
from loopjax.tasks.task import Task

Dotted = Mapping[str, Any]


def unread_keys(values: Dotted, source_is_read: bool = False) -> dict[str, str]:
    """Those of `values`, which need not be valid, each with the reason that its reader gives.

    Until `init.source` is read, the model's keys are judged alone, and say nothing of the others.
    """
    whole = DEFAULTS | dict(values)
    kinds = {
        "task": _class_of(whole["task.kind"], TASKS | TEXT_KINDS, Task),
        "objective": _class_of(whole["objective.kind"], shipped_objectives(), Settings),
    }
    for section, kind in kinds.items():
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            whole.setdefault(f"{section}.{field.name}", field.default)
    readers = SECTIONS | kinds
    model = readers.pop("model")
    findings = [] if "model.kind" in whole else list(model.unread(whole))
    if "model.kind" in whole or (whole["init.source"] and not source_is_read):
        whole = {key: value for key, value in whole.items() if not key.startswith("model.")}
    findings += [finding for reader in readers.values() for finding in reader.unread(whole)]
    return {key: reason for keys, reason in findings for key in keys if key in values}


def refuse_unread(unread: Mapping[str, str], asked: Dotted) -> None:
    """Refuses any of the keys `asked` that is `unread`, unless its value asks for nothing."""
    for key, value in asked.items():
        if key in unread and not _is_off(key, value):
            raise UserError(f"{key} has no effect {unread[key]}. Leave it out.")


def _is_off(key: str, value: Any) -> bool:
    if value in ("none", "auto"):
        return value == DEFAULTS.get(key)
    if value is False or value in (None, "", (), []):
        return not DEFAULTS.get(key)
    # Where the default is None, 0 is a choice.
    return value == 0 and (DEFAULTS.get(key, 0) == 0 or key == "optimizer.weight_decay")


def _class_of(kind: Any, shipped: Mapping[str, type], base: type) -> Any:
    """`base` speaks for a function, and for an unknown name, which is refused later."""
    found = shipped.get(kind) if isinstance(kind, str) else kind
    return found if isinstance(found, type) and issubclass(found, base) else base
