"""The one exception for mistakes that a user can mend, and the parts of its messages."""

import contextlib
import difflib
import importlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any


class UserError(ValueError):
    """Names a cause and its remedy. The command line prints it without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def unknown(what: str, name: object, known: Iterable[str]) -> UserError:
    """An error for a mistyped name, with the nearest known one or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    remedy = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."
    return UserError(f"Unknown {what} '{name}'. {remedy}")


def listing(names: Collection[str], most: int = 8) -> str:
    """The first few of a user's names, as text that a terminal will not act on."""
    cut = (name if len(name) <= 120 else f"{name[:120]}..." for name in list(names)[:most])
    shown = ", ".join(name if name.isprintable() else repr(name) for name in cut)
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def import_for(purpose: str, module: str, package: str) -> Any:
    """Imports a library only when it is needed, so that everything else works without it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs the package {package} ({error}). Run `pip install {package}`."
        ) from None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


@contextlib.contextmanager
def at_place(place: str) -> Iterator[None]:
    """A refusal from inside opens with the place in a user's file that it is about."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
