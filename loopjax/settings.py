"""Frozen, validated settings, and the way into them from a config's plain values."""

import dataclasses
import functools
import os
import sys
import types
import typing
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, TypeVar, Union

from loopjax.errors import UserError, require, unknown
from loopjax.limits import require_within_limits

T = TypeVar("T")
OUR_PACKAGES = ("loopjax.", "loopjax_experiments.")

_hints = functools.cache(typing.get_type_hints)


class Settings:
    """Base of a frozen dataclass that holds one section of a config."""

    section: ClassVar[str]

    def __post_init__(self) -> None:
        for name, value in _convert_fields(type(self), self.section, vars(self)).items():
            object.__setattr__(self, name, value)
        self.check()

    def check(self) -> None:
        """Raises UserError for values of the right type that make no sense."""

    def at_least(self, least: float, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            require(
                value is None or value >= least,
                f"{self.section}.{name} must be at least {least}, not {value}.",
            )


def build(cls: type[T], section: str, values: Mapping[str, Any]) -> T:
    """The dataclass `cls` from one section of a config. Unknown keys and wrong types are named."""
    return cls(**_convert_fields(cls, section, values))


def _convert_fields(cls: Any, section: str, values: Mapping[str, Any]) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(cls)]
    converted = {}
    for name, value in values.items():
        if name not in names:
            raise unknown("config key", f"{section}.{name}", [f"{section}.{n}" for n in names])
        hint = _hints(cls)[name]
        try:
            converted[name] = _convert(value, hint)
        except TypeError:
            raise UserError(f"{section}.{name} must be {_describe(hint)}, not {value!r}.") from None
    if cls.__module__.startswith(OUR_PACKAGES):  # A user's task may have keys of the same names.
        require_within_limits({f"{section}.{name}": value for name, value in converted.items()})
    return converted


def _convert(value: Any, hint: Any) -> Any:
    origin, options = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (Union, types.UnionType):
        for option in options:
            try:
                return _convert(value, option)
            except TypeError:
                continue
    elif origin is Literal:
        if value in options:
            return value
    elif origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(item, options[0]) for item in items)
    elif origin in (int, float):
        real = bool(isinstance(value, Real)) and not isinstance(value, bool)
        number = real and abs(value) <= sys.float_info.max  # so neither NaN nor infinite
        if number and (origin is float or isinstance(value, Integral) or value % 1 == 0):
            return origin(value)
    elif origin is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif origin is Any or isinstance(value, origin):
        return value
    raise TypeError


def _describe(hint: Any) -> str:
    origin, options = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (Union, types.UnionType):
        return " or ".join(map(_describe, options))
    if origin is Literal:
        return "one of " + ", ".join(map(repr, options))
    if origin is tuple:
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
