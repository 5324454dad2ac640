"""One row as a chat, in the layouts of TRL, OpenAI, Alpaca and ShareGPT."""

import contextlib
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from loopjax.data.formats import Record
from loopjax.data.messages import (
    ASSISTANT,
    EXAMPLE,
    REASONING_KEYS,
    SYSTEM,
    USER,
    Chat,
    content_text,
    from_json,
    is_missing,
    usual_messages,
    usual_tools,
)
from loopjax.errors import UserError, listing, require

# Each key, and the value at which it asks for training. The last few weigh parts of a text, which
# is refused as any other value but yes and no is.
FLAGS = {
    **dict.fromkeys(("weight", "train", "training", "trainable", "kto_tag"), True),
    **dict.fromkeys(("loss_mask", "step_loss_mask", "loss_weight", "loss_scale"), True),
    **dict.fromkeys(("mask", "masked"), False),
    **dict.fromkeys(("train_detail", "training_detail", "train_details"), True),
    **dict.fromkeys(("completion_mask", "assistant_masks", "train_on_turn", "sample_weight"), True),
}
# On a row, `loss` is more often a measurement.
MESSAGE_FLAGS = FLAGS | {"loss": True}

_WORDS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


class Example(NamedTuple):
    """A chat that ends with an answer. Unless it `is_chat`, it is just a prompt and its answer."""

    messages: Chat
    is_chat: bool
    place: str
    # For the chat template, such as `tools`.
    variables: Mapping[str, Any] = {}
    # The numbers of the assistant's messages that have no loss.
    untrained: frozenset[int] = frozenset()
    # Whether the answer was stored as a number, which has no one spelling.
    is_number: bool = False
    # In a pair, the same prompt with the worse answer.
    rejected: "Example | None" = None
    # Those of its row that a reward reads.
    fields: Mapping[str, Any] = {}


class Layout(NamedTuple):
    """The fields of a prompt's parts and of its answer. With no parts, `answer` is a whole chat."""

    prompt: tuple[str, ...]
    answer: str
    # A passage that the prompt is about.
    context: str | None = "context"


# The first of these that a row has.
USUAL_FIELDS = (
    *((name,) for name in ("messages", "conversations", "conversation")),
    *(("prompt", name) for name in ("answer", "completion", "response")),
    ("question", "answer"),
    ("instruction", "output"),
    ("input", "output"),
    *((name, "response") for name in ("instruction", "question", "query")),
    ("prompt", "output"),
)
# An `instruction` is joined to these.
QUESTIONS = ("prompt", "question", "query")
# What a message may say beside its content.
_SAID = ("tool_calls", "function_call", *REASONING_KEYS)
_SYSTEMS = ("system", "system_prompt", "system_message")
_VARIABLES = ("tools", "functions", "documents", "chat_template_kwargs", "enable_thinking")
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
# These are read beside any layout.
OTHER_FIELDS = (*_SYSTEMS, "history", *_VARIABLES, *MEDIA, *FLAGS, "label")
# The arguments that say how to render, which are not a row's to give.
_RESERVED = {
    *("messages", "conversation", "add_generation_prompt", "continue_final_message", "tokenize"),
    *("template", "chat_template", "continue_last", "self", "strftime_now"),
}


def usual_layouts(
    names: Collection[str], usual: Sequence[tuple[str, ...]] = USUAL_FIELDS
) -> list[Layout]:
    layouts = []
    for *asking, answer in (fields for fields in usual if set(fields) <= set(names)):
        before = ["instruction"] if asking == ["question"] else []
        after = ["input"] if asking and asking != ["input"] else []
        parts = tuple(name for name in (*before, *asking, *after) if name in names)
        layouts.append(Layout(parts, answer))
    return layouts


def with_instruction(layout: Layout, row: Record) -> Layout:
    """With both an instruction and its question, unless the one was made from the other."""
    if not layout.prompt or is_blank(instruction := row.get("instruction")):
        return layout

    def is_new(name: str) -> bool:
        texts = [row[name], *_contents(row[name])]
        return not any(str(instruction).strip() in str(text) for text in texts)

    first, *rest = layout.prompt
    if first in QUESTIONS and is_new(first):
        return layout._replace(prompt=("instruction", *layout.prompt))
    if first == "instruction" and set(rest).isdisjoint(QUESTIONS):
        asking = [name for name in QUESTIONS if not is_blank(row.get(name)) and is_new(name)]
        return layout._replace(prompt=(first, *asking[:1], *rest))
    return layout


def _contents(value: Any) -> list[Any]:
    listed = _listed(value, as_json=False) or []
    return [each.get("content", each.get("value")) for each in listed if isinstance(each, Mapping)]


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def kto_label(row: Record, layout: Layout) -> bool | None:
    """Whether the answer is a good one. A number may as well be a class, but for KTO's layout."""
    label = row.get("label")
    is_word = str(label).strip().isalpha()
    return truth(label) if is_word or layout.answer == "completion" else None


def is_wanted(row: Record, layout: Layout) -> bool:
    others = _others(row, layout)
    return asks_for_training(others, FLAGS) is not False and kto_label(others, layout) is not False


def as_example(row: Record, layout: Layout, place: str) -> Example | None:
    """None if the prompt or the answer is missing. It may have no answer that is trained."""
    others = _others(row, layout)
    for field in MEDIA:
        require(
            field not in others,
            f"The row has '{field}', and the model reads only text. Remove the field, or name "
            "the fields to train on in data.field.",
        )
    if is_blank(row[layout.answer]):
        return None
    if layout.prompt:
        parts = {field: row[field] for field in layout.prompt if not is_blank(row[field])}
        asked, is_listed = _prompt(parts)
        answered = _answer(row, layout.answer, is_listed)
        is_chat = is_listed or _listed(row[layout.answer], as_json=False) is not None
    else:
        asked, answered, is_chat = [], _chat(row[layout.answer], layout.answer), True
    if not answered or (layout.prompt and not asked):
        return None

    own, history = [*asked, *answered], _history(others.get("history"))
    if _has_gap([*history, *own]):
        return None
    if layout.context in others:
        _add_context(own, _text(others[layout.context], layout.context, several=True))
    messages = _with_earlier(own, history, others)
    variables = _variables(others)
    is_chat = is_chat or len(messages) > 2 or bool(variables)
    untrained = _untrained(messages, first=max(len(messages) - len(answered), 1))
    answer = row[layout.answer]
    is_number = type(answer) is int or (type(answer) is float and math.isfinite(answer))
    return Example(messages, is_chat, place, variables, untrained, is_number)


def _messages(listed: list[Any]) -> Chat:
    """A null content stays None. A system's message that has nothing else is dropped."""
    chat = []
    for given in listed:
        if not _is_null(given):
            chat += usual_messages([given])
            continue
        [message] = usual_messages([{**given, "content": ""}])
        if message["role"] not in (SYSTEM, "developer"):
            chat.append(message | {"content": None})
        elif message.keys() - {"role", "content", "name", *MESSAGE_FLAGS}:
            chat.append(message)
    return chat


def _is_null(message: Any) -> bool:
    if not isinstance(message, Mapping):
        return False
    contents = [message[key] for key in ("content", "value") if key in message]
    return bool(contents) and all(map(is_missing, contents)) and not _says_more(message)


def _says_more(message: Mapping[str, Any]) -> bool:
    return any(not is_blank(message.get(key)) for key in _SAID)


def _has_gap(chat: Chat) -> bool:
    """Whether a message is empty, as far as the last answer. A tool may well return no text."""
    last = max((n for n, message in enumerate(chat) if message["role"] == ASSISTANT), default=-1)
    for number, message in enumerate(chat):
        content = message.get("content", "")
        must_speak = number <= last and message["role"] in (USER, ASSISTANT)
        if content is None or (must_speak and is_blank(content) and not _says_more(message)):
            return True
    return False


def _others(row: Record, layout: Layout) -> dict[str, Any]:
    own = (*layout.prompt, layout.answer)
    return {key: value for key, value in row.items() if key not in own and not is_blank(value)}


def _text(value: Any, field: str, several: bool = False) -> str:
    """With `several`, a list of texts is read as paragraphs."""
    if value is None or isinstance(value, str):
        return value or ""
    if type(value) in (int, float):  # A spreadsheet makes numbers of what a CSV file has as text.
        return str(value)
    if isinstance(value, list) and all(isinstance(part, Mapping) for part in value):
        return content_text(value)
    if several and isinstance(value, list):
        return "\n\n".join(_text(part, field) for part in value)
    raise UserError(f"the field '{field}' is of type {type(value).__name__}, and must be text.")


def _listed(value: Any, as_json: bool = True) -> list[Any] | None:
    """The messages that a field holds, if it holds messages and not text."""
    if as_json and isinstance(value, str) and re.match(r"\[\{'(role|content|from)': ", value):
        from_json(value, "messages")  # Refuses what Python printed, which would pass for text.
    if as_json and isinstance(value, str) and value.lstrip().startswith("["):
        with contextlib.suppress(UserError):
            value = from_json(value, "")
    listed = value if isinstance(value, list) else [value]
    spellings = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    first = listed[0] if listed else None
    is_message = isinstance(first, Mapping) and any(keys <= first.keys() for keys in spellings)
    return listed if is_message else None


def listed_messages(value: Any) -> Chat:
    """Those that a field holds. Text holds none."""
    return _messages(_listed(value) or [])


def _chat(value: Any, field: str) -> Chat:
    chat = from_json(value, field) or []
    require(isinstance(chat, list), f"'{field}' must be a list of messages, such as {EXAMPLE}.")
    return _messages(chat)


def _prompt(parts: Record) -> tuple[Chat, bool]:
    """Its messages, and whether it was given as messages."""
    if len(parts) == 1 and (listed := _listed(*parts.values())):
        return _messages(listed), True
    for field, value in parts.items():
        require(
            not _listed(value, as_json=field == "prompt"),
            f"'{field}' holds messages, so the prompt cannot be joined from {listing(parts)}. Put "
            "all of it in the messages, and remove the other fields.",
        )
    texts = (_text(value, field) for field, value in parts.items())
    prompt = "\n\n".join(text for text in texts if text.strip())
    return [{"role": USER, "content": prompt}] if prompt else [], False


def _answer(row: Record, field: str, may_be_json: bool) -> Chat:
    if listed := _listed(row[field], may_be_json):
        return _messages(listed)
    return [{"role": ASSISTANT, "content": _text(row[field], field)}]


def _add_context(messages: Chat, context: str) -> None:
    """Before the first question, unless a chat was made with it already."""
    asking = [message for message in messages if message["role"] != ASSISTANT]
    if len(context.split()) > 1 and any(context in each.get("content", "") for each in asking):
        return
    questions = [message for message in asking if message["role"] == USER]
    require(
        questions,
        "The row has a 'context', but no user message to add it to. Add a user message, or remove "
        "the field.",
    )
    questions[0]["content"] = f"{context}\n\n{questions[0].get('content', '')}"


def _with_earlier(messages: Chat, history: Chat, others: Record) -> Chat:
    """With the row's system message and its history."""
    opening = [message for message in messages[:1] if message["role"] == SYSTEM]
    chat = [*opening, *history, *messages[len(opening) :]]
    for field in (field for field in _SYSTEMS if field in others):
        system = _text(others[field], field)
        if chat[0]["role"] != SYSTEM:
            chat.insert(0, {"role": SYSTEM, "content": system})
        require(
            chat[0].get("content", "").strip() == system.strip(),
            f"The row has '{field}', and another system message too. Keep one of them.",
        )
    return chat


def _history(value: Any) -> Chat:
    history = from_json(value, "history") or []
    if listed := _listed(history):
        return _messages(listed)
    require(
        isinstance(history, list) and all(isinstance(x, list) and len(x) == 2 for x in history),
        '\'history\' must be a list of messages, or of pairs such as [["Hello", "Hi"]].',
    )
    turns = (turn for pair in history for turn in zip((USER, ASSISTANT), pair, strict=True))
    return _messages([{"role": role, "content": content} for role, content in turns])


def _variables(others: Record) -> dict[str, Any]:
    given = from_json(others.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    require(isinstance(given, Mapping), "'chat_template_kwargs' must be a JSON object.")
    variables = {name: value for name, value in given.items() if value is not None}
    if reserved := _RESERVED & variables.keys():
        raise UserError(f"'chat_template_kwargs' may not set '{min(reserved)}'. Remove it.")
    listed = (from_json(others.get(field), field) or [] for field in ("tools", "functions"))
    if tools := [tool for own in listed for tool in usual_tools(own)]:
        variables["tools"] = tools
    if documents := from_json(others.get("documents"), "documents"):
        variables["documents"] = documents
    if "enable_thinking" in others:
        variables["enable_thinking"] = truth(others["enable_thinking"])
        require(variables["enable_thinking"] is not None, "'enable_thinking' must be a boolean.")
    return variables


def _untrained(messages: Chat, first: int) -> frozenset[int]:
    """Those before `first` are the prompt's. The flags are taken out of the messages."""
    roles = [message["role"] for message in messages]
    require(
        ASSISTANT in roles[first:],
        f"the chat has no answer to train on. Add a message of the role '{ASSISTANT}' "
        f"after the prompt. Its roles are: {listing([*dict.fromkeys(roles)])}.",
    )
    untrained = set()
    for number, (role, message) in enumerate(zip(roles, messages, strict=True)):
        flags = {key: message.pop(key) for key in MESSAGE_FLAGS if key in message}
        is_asked = asks_for_training(flags, MESSAGE_FLAGS)
        if is_asked and role != ASSISTANT:
            raise UserError(
                f"a message of the role {role!a:.40} is marked for training by {listing(flags)}, "
                "but only the assistant's messages are trained on. Remove that key from the "
                "message."
            )
        if role == ASSISTANT and (is_asked is False or (number < first and not is_asked)):
            untrained.add(number)
    return frozenset(untrained)


def truth(value: Any) -> bool | None:
    """Of a flag as any format spells it. It is None for anything else."""
    return _WORDS.get(str(value).strip().lower())


def asks_for_training(values: Mapping[str, Any], flags: Mapping[str, bool]) -> bool | None:
    """None if nothing is said. One flag against it is enough."""
    said = []
    for key in flags:
        if values.get(key) in (None, "", []):
            continue
        if (value := truth(values[key])) is None:
            raise UserError(
                f"'{key}' must be 0 or 1, because an answer is trained on whole or not at all, "
                f"but it is {values[key]!a:.60}. Correct it, or rename the field if it means "
                "something else."
            )
        said.append(value == flags[key])
    return all(said) if said else None
