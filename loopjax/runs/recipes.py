"""A shipped recipe may improve, but a folder goes on with the one that began it."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from loopjax.runs.folder import LATER_OPTIONS, WHEN_ABSENT, as_json, flatten

log = logging.getLogger("loopjax")


def as_begun(
    config: ConfigDict, saved: Mapping[str, Any], source: Any, asked: Collection[str]
) -> dict[str, Any]:
    """The overrides that restore the `saved` settings, if those predate an option of the recipe.

    What was `asked` for stays, and so do the other values of a user's own `source`.
    """
    begun, now = WHEN_ABSENT | dict(saved), flatten(as_json(config))
    if any(begun.get(kind) != now[kind] for kind in ("task.kind", "objective.kind")):
        return {}
    changes = {
        key: begun[key]
        for key, value in now.items()
        if begun.get(key, value) != value and key not in ("seed", *asked)
    }
    later = {key: old for key, old in changes.items() if (key, old) in LATER_OPTIONS.items()}
    is_shipped = isinstance(source, str) and ".py" not in source
    predates = later or any(key in now and key not in saved for key in LATER_OPTIONS)
    return changes if predates and is_shipped else later


def tell(changes: Mapping[str, Any]) -> None:
    if changes:
        kept = ", ".join(f"{key}={value!r}" for key, value in changes.items())
        log.warning("This folder goes on with the settings that it was begun with: %s.", kept)
