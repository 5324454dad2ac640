"""Reads prompts for a model to answer, each with whatever its reward is judged by."""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence

from loopjax.data.answer_layouts import (
    QUESTIONS,
    USUAL_FIELDS,
    Example,
    Layout,
    as_example,
    is_blank,
    listed_messages,
    usual_layouts,
)
from loopjax.data.examples import Form, answer_turns, read_examples, typed
from loopjax.data.formats import Record
from loopjax.data.messages import ASSISTANT
from loopjax.data.sources import Source
from loopjax.errors import require

# No row has this field, since their names are read in lower case.
NO_ANSWER = "NONE"
# Takes the place of an answer, so that a chat template shows how a turn opens and ends.
STAND_IN = "?"
_ANSWERED = (*USUAL_FIELDS, ("problem", "answer"), ("prompt", "solution"))
_UNANSWERED = tuple((name, NO_ANSWER) for name in (*QUESTIONS, "instruction", "problem", "input"))


def read_prompts(
    sources: Iterable[Source],
    fields: str,
    left_out: set[str],
    needs_answer: bool,
    extra: Sequence[str] = (),
) -> Iterator[Example]:
    """Only an example's last answer is asked for. Its `fields` hold those that `extra` names."""
    form = Form(
        layouts=_layouts,
        example=functools.partial(_as_prompt, needs_answer=needs_answer, extra=extra),
        extra=tuple(map(typed, extra)),
        lacks="neither `prompt` nor `messages`",
    )
    return read_examples(sources, fields, left_out, form)


def _layouts(names: Collection[str]) -> list[Layout]:
    return usual_layouts(names, _ANSWERED) or usual_layouts([*names, NO_ANSWER], _UNANSWERED)


def _as_prompt(
    row: Record, layout: Layout, place: str, *, needs_answer: bool, extra: Sequence[str]
) -> Example | None:
    for name in extra:
        require(
            typed(name) in row,
            f"task.reward takes '{name}' as an argument, but the row has no such field. Add the "
            "field, or rename the argument. Each argument must be named after a field of the row, "
            "or be one of prompt, completion, answer, depths and ended.",
        )
    fields = {name: row[typed(name)] for name in extra}
    if not layout.prompt:
        if is_blank(row[layout.answer]):
            return None
        chat = listed_messages(row[layout.answer])
        if not chat or chat[-1]["role"] != ASSISTANT:
            layout = layout._replace(prompt=(layout.answer,), answer=NO_ANSWER)
    require(
        layout.answer != NO_ANSWER or not needs_answer,
        "the row has no 'answer' to compare with what the model writes. Add one, name it in "
        "data.field, or give a task.reward that needs none.",
    )
    if not needs_answer and is_blank(row.get(layout.answer)):
        row = row | {layout.answer: STAND_IN}
    if not (example := as_example(row, layout, place)):
        return None
    return example._replace(
        untrained=example.untrained | set(answer_turns(example)[:-1]), fields=fields
    )
