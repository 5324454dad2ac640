"""Setting a config's dotted keys, from Python or from a command line's text."""

import ast
import contextlib
import os
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from loopjax.config.origins import Origin, as_config, dotted, origins_of
from loopjax.config.unread import unread_keys
from loopjax.errors import unknown

_SOURCE_KEYS = ("data.train", "data.valid")
# Text that may be empty, which `None` also says.
_OPTIONAL_KEYS = (
    *(*_SOURCE_KEYS, "data.tokenizer", "data.separator", "data.format", "init.source"),
    *("train.teacher", "train.keep_best"),
)
TEXT_KEYS = (*_OPTIONAL_KEYS, "data.field")


def override(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Sets keys in a copy of a config.

    Args:
        config: The config, which is left as it is.
        overrides: Values by dotted key. Text is read as a Python literal unless the key holds text.

    Returns:
        The changed copy.
    """
    config = as_config(config)
    unread_before = unread_keys(dotted(config))
    for key, value in overrides.items():
        *parents, last = key.split(".")
        section = config
        for parent in parents:
            section = section.get(parent) if isinstance(section, ConfigDict) else None
        # The options of a task, objective or cell depend on its kind, and are checked later.
        open_ended = parents[-1:] in (["task"], ["objective"], ["options"])
        if not isinstance(section, ConfigDict) or not (last in section or open_ended):
            raise unknown("config key", key, dotted(config))
        if key.endswith("optimizer.rates") and isinstance(value, Mapping):
            value = tuple(f"{k}={v}" for k, v in value.items())  # A ConfigDict's keys have no dots.
        holds_text = isinstance(section.get(last), str) or key.endswith(TEXT_KEYS)
        holds_text &= not key.endswith(("model.cell", "model.block"))  # A name, or None.
        if isinstance(value, str):
            value = _text(key, value) if holds_text else _literal(value)
        section[last] = "" if value is None and key.endswith(_OPTIONAL_KEYS) else value
    # A key that suited the config, until these overrides, is now left over and no mistake.
    origins = origins_of(config)
    left_over = {
        key: Origin.INHERITED
        for key in unread_keys(dotted(config)).keys() - unread_before.keys()
        if origins[key] == Origin.USER and not sets(overrides, key)
    }
    return as_config(config, left_over)


def sets(overrides: Collection[str], key: str) -> bool:
    """Whether they name the key, or a section that holds it."""
    return any(key == name or key.startswith(f"{name}.") for name in overrides)


def _text(key: str, text: str) -> Any:
    """Text as it stands, but for Python's spelling of no value and of several sources."""
    if not key.endswith(_OPTIONAL_KEYS) or os.path.exists(text):
        return text
    if text == "None":
        return None
    if key.endswith(_SOURCE_KEYS) and text.startswith(("(", "[", "'", '"')):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            value = ast.literal_eval(text)
            names = value if isinstance(value, list | tuple) else [value]
            if all(isinstance(name, str) for name in names):  # [12] is a glob.
                return value if isinstance(value, str) else tuple(names)
        if text[0] + text[-1] == "()" and not {"'", '"'} & set(text):  # A shell took the quotes.
            return tuple(name.strip() for name in text[1:-1].split(",") if name.strip())
    return text


def _literal(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    if "," in text:
        return tuple(_literal(part.strip()) for part in text.split(","))
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)
