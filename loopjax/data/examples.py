"""Reads prompts with their answers, or whole chats, out of any format that has fields."""

import functools
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from loopjax.data.answer_layouts import (
    MEDIA,
    OTHER_FIELDS,
    QUESTIONS,
    Example,
    Layout,
    as_example,
    is_blank,
    is_wanted,
    kto_label,
    usual_layouts,
    with_instruction,
)
from loopjax.data.documents import as_text, report_skipped
from loopjax.data.formats import DEFAULT_FIELD, HAVE_FIELDS, Record, describe_kinds
from loopjax.data.messages import ASSISTANT, is_missing
from loopjax.data.number_columns import with_numbers
from loopjax.data.records import read_records
from loopjax.data.sources import Source
from loopjax.errors import UserError, at_place, listing, require

logger = logging.getLogger("loopjax")

# In the other formats, each object has all the keys that any has, and null where it had none.
_UNPADDED = ("jsonl", "json", "csv", "tsv")
_MOST_PLACES_SHOWN = 5


class Form(NamedTuple):
    """What a row is read as. By default it is a prompt and its answer, or a chat."""

    # Those that a row with these fields may have, the likeliest first.
    layouts: Callable[[Collection[str]], list[Layout]] = usual_layouts
    example: Callable[[Record, Layout, str], Example | None] = as_example
    # Fields that are read beside a layout's own, in lower case.
    extra: tuple[str, ...] = ()
    # For a file that has no such layout: what it has not, and a value of data.field.
    lacks: str = "neither `messages` nor `prompt` and `answer`"
    named: str = "source,target"


ANSWERS = Form()


def read_examples(
    sources: Iterable[Source],
    fields: str = DEFAULT_FIELD,
    left_out: set[str] | None = None,
    form: Form = ANSWERS,
) -> Iterator[Example]:
    """`fields` names that of a chat, or with commas between, a prompt's parts and its answer.

    The names of the fields that are not read are added to `left_out`.
    """
    skipped, unwanted = Counter[str](), Counter[str]()
    places: list[str] = []
    left_out = set() if left_out is None else left_out
    for source in sources:
        require(
            source.kind in HAVE_FIELDS,
            f"{source} is read as {describe_kinds([source.kind])}, which has no prompts and "
            "answers. Give JSON Lines, JSON, CSV, TSV, Parquet, Arrow or TFDS.",
        )
        count = 0
        for place, row, layout in _rows(source, fields, left_out, form):
            with at_place(place):
                wanted = is_wanted(row | dict.fromkeys(form.extra), layout)
                example = form.example(row, layout, place) if wanted else None
            if example and (turns := answer_turns(example)):
                count += 1
                yield example._replace(messages=example.messages[: turns[-1] + 1])
            elif wanted and not example:
                skipped[str(source)] += 1
                if len(places) < _MOST_PLACES_SHOWN:
                    places.append(place)
            else:
                unwanted[str(source)] += 1
        require(
            count,
            f"{source} holds no example that has both a prompt and an answer to train on.",
        )
    report_skipped(skipped, places)
    if unwanted:
        logger.info(
            f"Skipped {unwanted.total():,} row(s) of {listing(unwanted)} that are marked as not to "
            "be trained on."
        )


def report_left_out(fields: Collection[str]) -> None:
    if fields:
        logger.info(f"These fields are not read, and are left out: {listing(sorted(fields), 40)}.")


def answer_turns(example: Example) -> list[int]:
    """The numbers of the messages that have a loss."""
    turns = (n for n, message in enumerate(example.messages) if message["role"] == ASSISTANT)
    return [turn for turn in turns if turn and turn not in example.untrained]


def named_fields(fields: str) -> list[str]:
    return [] if fields == DEFAULT_FIELD else [name.strip() for name in fields.split(",")]


def _rows(
    source: Source, fields: str, left_out: set[str], form: Form
) -> Iterator[tuple[str, Record, Layout]]:
    named = named_fields(fields)
    choose = functools.partial(_choose, source, named, left_out, form)
    for place, record in with_numbers(source, read_records(source, choose)):
        row = {
            name if name in named else typed(name): _clean(value, name, place, source.kind)
            for name, value in record.items()
        }
        layout = _layout(row, named, form)
        unread = row.keys() - {*layout.prompt, layout.answer, layout.context, *OTHER_FIELDS}
        if "label" not in named and kto_label(row, layout) is None:
            unread |= row.keys() & {"label"}
        left_out.update(name for name in unread - {*form.extra} if not is_blank(row[name]))
        yield place, row, layout


def _layout(row: Record, named: Sequence[str], form: Form) -> Layout:
    if named:
        return Layout(tuple(named[:-1]), named[-1], context=None)
    # A table that joins several layouts has the columns of each, and a row fills only its own.
    layouts = form.layouts(row)
    filled = (x for x in layouts if not all(is_blank(row.get(n)) for n in (*x.prompt, x.answer)))
    return with_instruction(next(filled, layouts[0]), row)


def _choose(
    source: Source, named: Sequence[str], left_out: set[str], form: Form, names: Sequence[str]
) -> Sequence[str]:
    """Those of `names` that may be read."""
    spelt = {typed(name): name for name in names} | {x: x for x in names if x == typed(x)}
    wanted = set(OTHER_FIELDS) - set(map(typed, named))
    if named:
        wanted -= set(MEDIA)
    else:
        if not (layouts := form.layouts(spelt)):
            return _explain(source, names, form)
        wanted.update(x for each in layouts for x in (*each.prompt, each.answer, "context"))
        if "instruction" in spelt and any(each.prompt for each in layouts):
            wanted.update(("instruction", *QUESTIONS))
    wanted.update(form.extra)
    # A space before a column's name is for the table's reader to explain.
    found = {key: name for key, name in spelt.items() if key in wanted}
    chosen = [key if name[0].isspace() else name for key, name in found.items()]
    is_read = {*found.values(), *(spelt.get(typed(x)) if x not in names else x for x in named)}
    left_out.update(name for name in names if name not in is_read)
    return list(dict.fromkeys([*named, *chosen]))


def _explain(source: Source, names: Sequence[str], form: Form) -> Sequence[str]:
    # The table's reader explains a header that has another delimiter.
    if len(names) == 1 and re.search(r"[,;|\t]", names[0]):
        return ("prompt", "answer")
    remedy = f"Name them, as in data.field={form.named}" if source.caller else "Rename them"
    if source.kind in ("csv", "tsv"):
        remedy += ". The first row must be the one that names the columns"
    raise UserError(
        f"{source} has {form.lacks}. The fields are: {listing(names, most=40) or 'none'}. {remedy}."
    )


def typed(name: str) -> str:
    """People type a header, so its case and the space around it are forgiven."""
    return name.strip().lower()


def _clean(value: Any, field: str, place: str, kind: str, is_inner: bool = False) -> Any:
    """With sound text throughout, and None for what is missing."""
    if isinstance(value, bytes) and typed(field) in MEDIA:
        return value
    if isinstance(value, str | bytes):
        return as_text(value, field, place)
    if isinstance(value, list | tuple):
        return [_clean(each, field, place, kind, is_inner) for each in value]
    if isinstance(value, Mapping):
        entries = {key: _clean(each, field, place, kind, True) for key, each in value.items()}
        is_message = not is_inner and not entries.keys().isdisjoint(("role", "from"))
        nullable = entries if kind in _UNPADDED else ("content", "value") if is_message else ()
        return {key: x for key, x in entries.items() if x is not None or key in nullable}
    return None if is_missing(value) else value
