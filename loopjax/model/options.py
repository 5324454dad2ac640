"""The cell and the block that a config names, and the options that they declare."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from ml_collections import FrozenConfigDict

from loopjax.errors import require, unknown
from loopjax.registry import registered


def code_named(key: str, code: Any) -> Any:
    """The class that `model.cell` or `model.block` stands for."""
    if not isinstance(code, str):
        return code
    return shipped(key, f"{key.upper()}S", code)


def shipped(key: str, table: str, name: str) -> Any:
    known = registered("cell", table)
    if name not in known:
        raise unknown(f"model.{key}", name, known)
    return known[name]


def declared_options(cell: Any, block: Any) -> dict[str, Any]:
    layers = getattr(block, "attention_type", None), getattr(block, "ffn_type", None)
    declared: dict[str, Any] = {}
    for code in (*layers, block, cell):
        declared |= getattr(code, "default_options", {})
    return declared


def with_defaults(given: Any, declared: dict[str, Any]) -> FrozenConfigDict:
    given = {} if given is None else given
    require(hasattr(given, "items"), f"model.options must be a section, not {given!r}.")
    for name, value in (declared | dict(given.items())).items():
        key = f"model.options.{name}"
        if name not in declared:
            require(
                declared,
                f"{key} cannot be set, because this model's cell and block declare no options. "
                "Leave it out, or add it to default_options in your cell or block.",
            )
            raise unknown("config key", key, [f"model.options.{known}" for known in declared])
        kinds = {_kind(each) for each in (value, declared[name]) if each is not None}
        require(
            len(kinds) < 2 and None not in kinds,
            f"{key} must be {_kind(declared[name]) or 'a number, text or a list'}, not {value!r}.",
        )
    values = (declared | dict(given.items())).items()  # JSON gives a tuple back as a list.
    return FrozenConfigDict({k: tuple(v) if isinstance(v, list) else v for k, v in values})


def _kind(value: Any) -> str | None:
    """Options are saved as JSON."""
    words = {bool: "True or False", Real: "a number", str: "text", Sequence: "a list"}
    return next((word for kind, word in words.items() if isinstance(value, kind)), None)
