"""Imports a library only when some data needs it, so that everything else works without it."""

import importlib
from typing import Any

from loopjax.errors import UserError


def import_for(purpose: str, module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs the package {package} ({error}). Run `pip install {package}`."
        ) from None
