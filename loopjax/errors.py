"""The one exception for mistakes that a user can mend."""

import difflib
from collections.abc import Iterable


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
