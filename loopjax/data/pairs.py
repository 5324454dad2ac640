"""Reads a prompt with a chosen and a rejected answer, in TRL's plain and conversational forms."""

import functools
import logging
import re
from collections.abc import Iterable, Iterator

from loopjax.data.answer_layouts import (
    Example,
    Layout,
    as_example,
    is_blank,
    listed_messages,
    usual_layouts,
)
from loopjax.data.examples import Form, answer_turns, named_fields, read_examples, typed
from loopjax.data.formats import DEFAULT_FIELD, Record
from loopjax.data.messages import ASSISTANT
from loopjax.data.sources import Source
from loopjax.data.turns import shared_length
from loopjax.errors import counted, require

logger = logging.getLogger("loopjax")

_PROMPTS = ("prompt", "question", "instruction", "query", "input", "conversations", "messages")
# With no prompt, each side holds it.
PAIR_FIELDS = (*((name, "chosen") for name in _PROMPTS), ("chosen",))


def read_pairs(
    sources: Iterable[Source], fields: str, left_out: set[str], has_template: bool
) -> Iterator[Example]:
    """Each is the chosen example, with its `rejected`. `fields` ends with those of the two."""
    named, rejected = named_fields(fields), "rejected"
    if named:
        require(
            len(named) > 1,
            f"data.field={fields} must end with the fields of the chosen and the rejected answer, "
            "as in data.field=question,better,worse.",
        )
        rejected = typed(named.pop())
    form = Form(
        layouts=functools.partial(usual_layouts, usual=PAIR_FIELDS),
        example=functools.partial(_as_pair, rejected=rejected, has_template=has_template),
        extra=(rejected,),
        lacks="no `chosen` and `rejected`",
        named="question,better,worse",
    )
    ties = 0
    for example in read_examples(sources, ",".join(named) or DEFAULT_FIELD, left_out, form):
        if example.rejected and example.rejected.messages == example.messages:
            ties += 1
        else:
            yield example
    if ties:
        logger.info(f"Skipped {counted(ties, 'row')} whose two answers are the same.")


def _as_pair(
    row: Record, layout: Layout, place: str, *, rejected: str, has_template: bool
) -> Example | None:
    names = layout.answer, rejected
    require(rejected in row, f"the row has '{layout.answer}' and no '{rejected}'.")
    if any(is_blank(row[name]) for name in names):
        return None
    are_whole = [_is_whole_chat(row[name]) for name in names]
    require(
        all(are_whole) or not any(are_whole),
        f"one of '{names[0]}' and '{names[1]}' is a whole chat, and the other only an answer. "
        "Write both in the same way.",
    )
    if all(are_whole):
        _require_repeated(row, layout)
        layout = layout._replace(prompt=())
    elif not layout.prompt:
        require(
            not has_template and not any(listed_messages(row[name]) for name in names),
            "the row has no 'prompt', so the chat template cannot tell the question from the "
            "answers. Add that field, or give both sides as whole chats.",
        )
        row, layout = row | _parted(row, *names), layout._replace(prompt=("prompt",))
    good, bad = (as_example(row, layout._replace(answer=name), place) for name in names)
    if not (good and bad):
        return None
    if good.messages == bad.messages:
        return good._replace(rejected=bad)
    first = shared_length(good.messages, bad.messages)
    require(
        all(first in answer_turns(side) for side in (good, bad)),
        f"'{names[0]}' and '{names[1]}' first differ at message {first + 1}. In both chats, that "
        "message must be an assistant's answer that is trained on. Make the chats identical up "
        "to the answer that you want to compare.",
    )
    good, bad = (_from_turn(side, first) for side in (good, bad))
    return good._replace(rejected=bad)


def _is_whole_chat(value: object) -> bool:
    chat = listed_messages(value)
    return bool(chat) and chat[0]["role"] != ASSISTANT


def _require_repeated(row: Record, layout: Layout) -> None:
    """Beside whole chats a prompt is not read, so it must say nothing that they do not."""
    said = [str(message.get("content")) for message in listed_messages(row[layout.answer])]
    for name in (name for name in layout.prompt if not is_blank(row[name])):
        asked = [message.get("content") for message in listed_messages(row[name])] or [row[name]]
        require(
            all(any(str(text).strip() in each for each in said) for text in asked),
            f"the row has two prompts: one in '{name}', and a different one in the chat in "
            f"'{layout.answer}'. Remove one of the two prompts.",
        )


def _parted(row: Record, chosen: str, rejected: str) -> Record:
    """The whole words that two texts open with are their prompt."""
    good, bad = str(row[chosen]), str(row[rejected])
    shared = good[: shared_length(good, bad)]
    words = re.match(r".*\S(?=\s)", shared, re.DOTALL)
    require(
        words,
        f"the row has no 'prompt'. The words that '{chosen}' and '{rejected}' both start with "
        "would serve as the prompt, but they start differently. Add a 'prompt' field.",
    )
    end = words.end() if words else 0
    return {"prompt": good[:end], chosen: good[end:], rejected: bad[end:]}


def _from_turn(example: Example, first: int) -> Example:
    """Answers that both sides share are part of the prompt."""
    turns = answer_turns(example)
    untrained = example.untrained | {turn for turn in turns if turn < first}
    return example._replace(messages=example.messages[: turns[-1] + 1], untrained=untrained)
