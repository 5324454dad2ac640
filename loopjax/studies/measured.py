"""Identifies what measures a study's runs, so that rows measured otherwise are made again."""

import functools
import hashlib
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from loopjax.api import scored_digest
from loopjax.config.run import parse_config
from loopjax.studies.definition import Design

BENCHMARKS = "measure.tasks content"


def measured_digests(design: Design) -> dict[str, str]:
    """Of the benchmarks in `measure.tasks`, and of a `measure` function that the user wrote."""
    digests, tasks = {}, design.options.get("tasks")
    names = [tasks] if isinstance(tasks, str) else tasks or ()
    if names and all("=" in str(name) for name in names):  # A user's option may mean anything.
        run = parse_config(design.run_config(*design.asked[0]))
        digests[BENCHMARKS] = scored_digest(names, run, design.options.get("shots"))
    # A study with no function of the user's has a digest too, so that adding one is noticed.
    parts = list(_parts(design.study.measure, set()))
    # Bytecode differs between Pythons, so only the same Python compares this one.
    name = f"measure under {sys.implementation.cache_tag}"
    digests[name] = hashlib.sha256(repr(parts).encode()).hexdigest()
    return digests


def _parts(value: Any, seen: set[FunctionType]) -> Iterator[Any]:
    """A function's instructions, with the plain values and the user's functions that it names.

    Measuring again costs little, so this need not see through a rewrite, as a run's record does.
    """
    if isinstance(value, int | float | str | None):
        yield value
    elif isinstance(value, tuple):
        yield from (part for each in value for part in _parts(each, seen))
    elif isinstance(value, functools.partial):
        yield from _parts((value.func, value.args, tuple(value.keywords.items())), seen)
    elif isinstance(value, FunctionType) and value not in seen and _is_users(value):
        seen.add(value)
        codes = list(_nested(value.__code__))
        for code in codes:
            yield code.co_code, code.co_names
            yield from _parts(tuple(x for x in code.co_consts if x != value.__doc__), seen)
        named = tuple(value.__globals__.get(name) for code in codes for name in code.co_names)
        enclosed = tuple(cell.cell_contents for cell in value.__closure__ or ())
        yield from _parts((named, enclosed, value.__defaults__), seen)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _nested(constant) if isinstance(constant, CodeType) else ()


def _is_users(function: FunctionType) -> bool:
    is_installed = "-packages" in function.__code__.co_filename
    is_ours = f"{function.__module__}.".startswith(("loopjax.", "loopjax_experiments."))
    return not (is_installed or is_ours)
