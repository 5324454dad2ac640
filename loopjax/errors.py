"""The one exception for mistakes that a user can mend."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Names a cause and its remedy. The command line prints it without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_version(holder: object, kind: str, found: object, supported: int) -> None:
    require(
        found == supported,
        f"{holder} has {kind} format version {found!r}, and this loopjax reads version "
        f"{supported}. Upgrade loopjax.",
    )


def unknown(what: str, name: object, known: Iterable[str]) -> UserError:
    """An error for a mistyped name, with the nearest known one or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    remedy = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."
    return UserError(f"Unknown {what} '{name}'. {remedy}")
