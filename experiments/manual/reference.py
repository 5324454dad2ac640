"""The manual's reference pages, written from docstrings, config schemas and command parsers."""

import argparse
import dataclasses
import inspect
import re
import typing
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import loopjax
from loopjax.cli import make_parsers
from loopjax.config.run import SECTIONS, TASKS, TEXT_KEYS
from loopjax.registry import registered, shipped_objectives

NOTICE = "<!-- Written by `python -m loopjax_experiments.manual`. Edit the source instead. -->\n"
# The trainer gives these to a task.
SUPPLIED = ("batch_size", "seed", "data")
# The keys of `model.` that take a name from one of the families' tables.
OFFERED = {"cell": "CELLS", "block": "BLOCKS", "injection": "INJECTIONS", "gate": "GATES"}
# The API's topics, each with its public names in the order in which a user meets them.
TOPICS = {
    "Training": "train branch load_config default_config describe shipped prepare read_metrics "
    "report_runs",
    "Loading and sharing a model": "load convert export serve",
    "Running a model": "LoopedTransformer ModelConfig Plan generate Engine evaluate solve",
    "Stopping early": "record Trajectory compare_readouts exit_distribution exit_loops",
    "Looking inside": "diagnose answers_by_loop arrival_loops frontier_loops Capture Trace Fold "
    "Freeze Reset Swap anisotropy cka curvature entropy",
    "Comparing models": "study Study Run Results Page same_flops same_parameters",
    "Writing your own parts": "check Cell Iteration Block Context Attention FeedForward Experts "
    "Buffer Network loop Task",
    "Devices": "plan make_mesh join_hosts",
    "Errors": "UserError",
}
# Methods that only loopjax itself calls.
INTERNAL = {
    "Attention": "gated",
    "Context": "visible with_columns by_token",
    "Engine": "enqueue",
    "LoopedTransformer": "forward begin finish for_chunks prepared",
    "Network": "shares_prefix check_readout forward",
    "Page": "shaded publish reported",
}


def pages() -> dict[str, str]:
    parts = {"api": _api(), "config": _config(), "tasks": _tasks(), "commands": _commands()}
    return {f"docs/reference/{name}.md": "\n".join([NOTICE, *own]) for name, own in parts.items()}


def parsed(thing: Any) -> tuple[str, dict[str, str], str]:
    """A docstring's opening, its arguments, and what it returns. An entry may name several."""
    text, _, returns = inspect.cleandoc(thing.__doc__ or "").partition("\nReturns:\n")
    text, _, arguments = text.partition("\nArgs:\n")
    entries = re.findall(r"^ {4}([\w*, ]+): (.*(?:\n {8}.*)*)", arguments, re.MULTILINE)
    return text.strip(), {k: " ".join(v.split()) for k, v in entries}, " ".join(returns.split())


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [[*header], ["---"] * len([*header]), *rows]
    return "".join(f"| {' | '.join(c.replace('|', '&#124;') for c in line)} |\n" for line in lines)


def _code(names: Iterable[Any]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _api() -> Iterator[str]:
    topics = {topic: names.split() for topic, names in TOPICS.items()}
    listed = sorted(name for names in topics.values() for name in names)
    assert listed == loopjax.__all__, f"Give a topic to {set(listed) ^ set(loopjax.__all__)}."
    yield "# Python API\n\nThese are the public names, by topic. Each is used as `loopjax.NAME`.\n"
    for topic, names in topics.items():
        yield f"## {topic}\n"
        for name in names:
            yield from _public(name)


def _public(name: str) -> Iterator[str]:
    yield f"### {name}\n"
    if (public := getattr(loopjax, name)) in SECTIONS.values():
        yield "Its fields are the [config keys under `model.`](config.md#model).\n"
        return
    yield from _entry(name, public)
    for member, value in vars(public).items() if inspect.isclass(public) else ():
        is_property = isinstance(value, property)
        value = getattr(value, "__func__", getattr(value, "fget", value))
        is_private = member.startswith("_") and member != "__call__"
        is_internal = is_private or member in INTERNAL.get(name, "").split()
        if inspect.isfunction(value) and value.__doc__ and not is_internal:
            yield f"#### {name}.{member.replace('_', chr(92) + '_')}\n"
            yield from [f"{parsed(value)[0]}\n"] if is_property else _entry(member, value)


def _entry(name: str, thing: Any) -> Iterator[str]:
    text, arguments, returns = parsed(thing)
    if arguments or not inspect.isclass(thing):
        yield f"```python\n{name}{_signature(thing)}\n```\n"
    yield f"{text}\n"
    if arguments:
        rows = ((_code(names.split(", ")), meaning) for names, meaning in arguments.items())
        yield _table(("Argument", "Meaning"), rows)
    if returns:
        yield f"**Returns.** {returns}\n"


def _signature(thing: Any) -> str:
    """Without annotations, and with only those defaults that print alike everywhere."""
    is_plain = inspect.isclass(thing) and not issubclass(thing, tuple)
    signature = inspect.signature(thing.__init__ if is_plain else thing)

    def bare(each: inspect.Parameter) -> inspect.Parameter:
        is_shown = each.default is each.empty or isinstance(
            each.default, int | float | str | tuple | None
        )
        return each.replace(annotation=each.empty, default=each.default if is_shown else ...)

    own = [bare(each) for name, each in signature.parameters.items() if name not in ("self", "cls")]
    return str(inspect.Signature(own)).replace("Ellipsis", "...")


def _config() -> Iterator[str]:
    yield (
        "# Config keys\n\nSet any of these with `--config.SECTION.KEY=VALUE`, or in Python with a "
        "dict of dotted keys. The top-level key `seed` fixes the weights, the order of the data "
        "and every draw. [Tasks and objectives](tasks.md) have keys of their own.\n"
    )
    for section, schema in SECTIONS.items():
        yield from _keys(f"## {section}", schema)


def _tasks() -> Iterator[str]:
    yield (
        "# Tasks and objectives\n\nThe keys under `task.` and `objective.` depend on their `kind`. "
        "The tasks `text`, `answers` and `preferences` have none, and read "
        "[`data.`](config.md#data) instead, as `rollouts` does too.\n"
    )
    for section, kinds in {"task": TASKS | TEXT_KEYS, "objective": shipped_objectives()}.items():
        for kind, schema in kinds.items():
            yield from _keys(f"## {section}.kind={kind}", schema, SUPPLIED)


def _keys(heading: str, schema: Any, supplied: Sequence[str] = ()) -> Iterator[str]:
    """A schema's docstring, or that of a class it inherits from, must describe each of its keys."""
    defaults = {f.name: f.default for f in dataclasses.fields(schema) if f.name not in supplied}
    hints, rows = typing.get_type_hints(schema), []
    for owner in (schema, *reversed(schema.__mro__[1:])):  # its own keys, then the most basic
        for entry, meaning in parsed(owner)[1].items():
            names = entry.split(", ")
            for name in names:
                choices = list(_choices(hints[name]))
                if schema is loopjax.ModelConfig and name in OFFERED:
                    choices = ["none"] if defaults[name] == "none" else []
                    choices += registered("cell", OFFERED[name])
                if choices:
                    of = f" for `{name}`" if names[1:] else ""
                    meaning += f" The choices{of} are {_code(choices)}."
            rows.append((_code(names), _code(repr(defaults.pop(name)) for name in names), meaning))
    assert not defaults, f"The docstring of {schema.__name__} lacks {', '.join(defaults)}."
    yield f"{heading}\n\n{parsed(schema)[0]}\n"
    if rows:
        yield _table(("Key", "Default", "Meaning"), rows)


def _choices(hint: Any) -> Iterator[str]:
    for part in typing.get_args(hint):
        yield from [part] if typing.get_origin(hint) is Literal else _choices(part)


def _commands() -> Iterator[str]:
    yield (
        "# Commands\n\nEach command calls [a Python function](api.md). With `--json`, "
        "it prints one JSON document on standard output. Progress goes to standard error.\n"
    )
    for name, parser in make_parsers()[1].items():
        actions = [each for each in parser._actions if each.dest != "help"]
        words = (str(each.metavar or each.dest) for each in actions if not each.option_strings)
        yield f"## {name}\n\n```text\n{' '.join(['loopjax', name, *words])}\n```\n"
        yield " ".join(filter(None, (parser.description, parser.epilog))) + "\n"
        yield _table(("Argument", "Meaning"), map(_option, actions))


def _option(action: argparse.Action) -> tuple[str, str]:
    value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
    meaning = (action.help or "") % vars(action) + " (required)" * bool(
        action.required and action.option_strings
    )
    return _code(
        [f"{' '.join(action.option_strings)} {value}".strip().replace("|", " or ")]
    ), meaning.replace("<", "&lt;")
