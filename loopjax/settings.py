"""Frozen, validated settings, and the way into them from a config's plain values."""

import dataclasses
import functools
import os
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar, Union

import numpy as np
import pydantic

from loopjax.errors import UserError, unknown
from loopjax.limits import MOST_LOOPS

T = TypeVar("T")
# Dotted keys, and the words that follow "has no effect".
Unread: TypeAlias = Iterator[tuple[Iterable[str], str]]

AtLeastOne: TypeAlias = Annotated[int, pydantic.Field(ge=1)]
Loops: TypeAlias = Annotated[int, pydantic.Field(ge=1, le=MOST_LOOPS)]
Share: TypeAlias = Annotated[float, pydantic.Field(ge=0, le=1)]

# Pydantic's lax mode would take True or "4" for a number. `convert` allows what is harmless.
_RULES = pydantic.ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)
_PAST_BOUND = {
    "greater_than_equal": "{key} must be at least {ge:g}, not {value}.",
    "greater_than": "{key} must be above {gt:g}, not {value}.",
    "less_than": "{key} must be below {lt:g}, not {value}.",
    "less_than_equal": "{key}={value} is past the limit of {le:,}. Lower it.",
}


class Settings:
    """Base of a frozen dataclass that holds one section of a config, or a group of its keys.

    A field declares its own bounds, as in `width: Annotated[int, Field(ge=1)] = 128`.
    """

    section: ClassVar[str]

    def __post_init__(self) -> None:
        for name, value in _convert_fields(type(self), self.section, vars(self)).items():
            object.__setattr__(self, name, value)
        self.check()

    def check(self) -> None:
        """Raises UserError for values that are each valid, and make no sense together."""

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        """Says which keys have no effect, and why.

        `values` is the whole config by dotted key, with its defaults. It is not yet validated. It
        has no `model.` keys if the network is the user's own, or until `init.source` is read.
        """
        yield from ()


def keys_in(values: Mapping[str, Any], section: str, but: Iterable[str] = ()) -> list[str]:
    """The dotted keys of one section, other than those that `but` names."""
    spared = {f"{section}.{name}" for name in but}
    return [key for key in values if key.startswith(f"{section}.") and key not in spared]


def build(cls: type[T], section: str, values: Mapping[str, Any]) -> T:
    """The dataclass `cls` from one section of a config. Unknown keys and wrong types are named."""
    return cls(**_convert_fields(cls, section, values))


def _convert_fields(cls: Any, section: str, values: Mapping[str, Any]) -> dict[str, Any]:
    hints = _hints(cls)
    converted = {}
    for name, value in values.items():
        if name not in hints:
            raise unknown("config key", f"{section}.{name}", [f"{section}.{n}" for n in hints])
        converted[name] = convert(f"{section}.{name}", value, hints[name])
    return converted


@functools.cache
def _hints(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


@functools.cache
def _adapter(hint: Any) -> pydantic.TypeAdapter:
    # Inside a tuple, since Pydantic takes no rules for a dataclass that stands alone.
    return pydantic.TypeAdapter(tuple[hint], config=_RULES)


def convert(key: str, value: Any, hint: Any) -> Any:
    """The value as it is, or else in plain types, or else as the one item of a tuple."""
    value = value.item() if isinstance(value, np.generic) else value
    plain = _plain(value)
    for spelling in (value, plain, (plain,)):
        try:
            return _adapter(hint).validate_python((spelling,))[0]
        except pydantic.ValidationError as refusal:
            for error in refusal.errors():
                if message := _PAST_BOUND.get(error["type"]):
                    text = message.format(key=key, value=error["input"], **error["ctx"])
                    raise UserError(text) from None
    raise UserError(f"{key} must be {_describe(hint)}, not {value!r}.")


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Real) and not isinstance(value, bool):
        is_whole = isinstance(value, Integral) or float(value).is_integer()
        return int(value) if is_whole else float(value)  # type: ignore[call-overload]
    return value


def _describe(hint: Any) -> str:
    origin, options = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Annotated:
        return _describe(options[0])
    if origin in (Union, types.UnionType):
        return " or ".join(map(_describe, options))
    if origin is Literal:
        return "one of " + ", ".join(map(repr, options))
    if origin is tuple and options[1:] == (...,):
        return f"a list, each item {_describe(options[0])}"
    words: dict[Any, str] = {
        int: "a whole number",
        float: "a finite number",
        str: "text",
        bool: "True or False",
        Callable: "a class or function",
        type(None): "None",
    }
    return words.get(origin, str(hint))
