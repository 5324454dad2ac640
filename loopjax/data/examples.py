"""Reads prompts with their answers, or whole chats, out of any format that has fields."""

import functools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from loopjax.data.documents import as_text, report_skipped
from loopjax.data.options import DEFAULT_FIELD, HAVE_FIELDS, describe_kinds, listing
from loopjax.data.records import read_records
from loopjax.data.sources import Source
from loopjax.errors import UserError, require

# The first of these that a file has. Alpaca's `input` follows its instruction.
USUAL_FIELDS = (
    ("messages",),
    ("prompt", "answer"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("instruction", "input", "output"),
    ("instruction", "output"),
    ("input", "output"),
)
ASSISTANT = "assistant"
_CHAT = '[{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]'


class Example(NamedTuple):
    """A prompt and its answer are a user's message and the assistant's."""

    messages: list[dict[str, Any]]
    is_chat: bool
    place: str


def read_examples(sources: Iterable[Source], fields: str = DEFAULT_FIELD) -> Iterator[Example]:
    """`fields` names that of a chat, or with commas between, a prompt's parts and its answer."""
    skipped: Counter[str] = Counter()
    for source in sources:
        require(
            source.kind in HAVE_FIELDS,
            f"{source} is read as {describe_kinds([source.kind])}, which has no prompts and "
            "answers. Give JSON Lines, JSON, CSV, TSV, Parquet, Arrow or TFDS.",
        )
        count = 0
        for place, values in read_records(source, functools.partial(_choose, source, fields)):
            if example := (_chat if len(values) == 1 else _pair)(values, place):
                count += 1
                yield example
            else:
                skipped[str(source)] += 1
        require(count, f"{source} holds no example that has both a prompt and an answer.")
    report_skipped(skipped)


def _choose(source: Source, fields: str, names: Sequence[str]) -> Sequence[str]:
    if fields != DEFAULT_FIELD:
        return [name.strip() for name in fields.split(",")]
    typed = {name.strip().lower() for name in names}
    found = next((usual for usual in USUAL_FIELDS if typed.issuperset(usual)), None)
    # The table's reader explains a header that has another delimiter.
    if found or (len(names) == 1 and re.search(r"[,;|\t]", names[0])):
        return found or USUAL_FIELDS[1]
    remedy = "Name them, as in data.field=source,target" if source.caller else "Rename them"
    if source.kind in ("csv", "tsv"):
        remedy += ". The first row must be the one that names the columns"
    raise UserError(
        f"{source} has neither `messages` nor `prompt` and `answer`. The fields are: "
        f"{listing(names, most=40) or 'none'}. {remedy}."
    )


def _pair(values: Mapping[str, Any], place: str) -> Example | None:
    # A spreadsheet makes numbers of answers that a CSV file has as text.
    texts = {name: str(x) if type(x) in (int, float) else x for name, x in values.items()}
    *parts, answer = (as_text(value, name, place) for name, value in texts.items())
    prompt = "\n\n".join(part for part in parts if part.strip())
    messages = [{"role": "user", "content": prompt}, {"role": ASSISTANT, "content": answer}]
    return Example(messages, False, place) if prompt and answer.strip() else None


def _chat(values: Mapping[str, Any], place: str) -> Example | None:
    [(field, chat)] = values.items()
    if isinstance(chat, str | bytes):  # A table's cell holds it as JSON.
        try:
            chat = json.loads(as_text(chat, field, place).strip() or "null")
        except json.JSONDecodeError:
            raise UserError(f"{place}: '{field}' must be JSON, such as {_CHAT}.") from None
    if chat in (None, []):
        return None
    require(
        isinstance(chat, list) and all(isinstance(each, dict) and "role" in each for each in chat),
        f"{place}: '{field}' must be a list of messages, such as {_CHAT}.",
    )
    # Parquet gives each message all the keys that any has.
    messages = [{key: value for key, value in each.items() if value is not None} for each in chat]
    for message in messages:
        if isinstance(message.get("content"), str | bytes):
            message["content"] = as_text(message["content"], "content", place)
    roles = [message.get("role") for message in messages]
    require(
        ASSISTANT in roles[1:],
        f"{place}: the chat has no answer, which is a message of the role '{ASSISTANT}' after "
        f"another. Its roles are: {listing([*dict.fromkeys(map(str, roles))])}.",
    )
    return Example(messages, True, place)
