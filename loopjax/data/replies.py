"""Finds the text that a model should write after a prompt, by asking its chat template.

A template can only render whole chats. So a mark is put in the place of a text, to see where that
text goes and whether it is shown at all.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from loopjax.data.answer_layouts import Example
from loopjax.data.messages import ASSISTANT, REASONING_KEYS, SYSTEM, USER, Chat, calls_of
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError, require

# Plain letters and digits, which no filter or escape changes.
_MARK, _ANCHOR = "7mark4f1c9e2b", "7anchor4f1c9e2b"
_MARKED_ANSWER = {"role": ASSISTANT, "content": _MARK}

OPEN, CLOSE = "<think>", "</think>"

_EMPTY_BLOCK = re.compile(rf"\s*({OPEN})?\s*{CLOSE}\s*")


class Tails(NamedTuple):
    """What follows an answer's text when it is the last message, and when the chat goes on."""

    last: str
    earlier: str


class Turn:
    """One of the assistant's messages, with the `prompt` that generation gives for it."""

    def __init__(self, tokenizer: Tokenizer, example: Example, number: int) -> None:
        self._tokenizer, self._variables = tokenizer, example.variables
        self._before, self.message = example.messages[:number], example.messages[number]
        self.prompt = self._render(self._before, asks=True)

    def reply(self) -> str:
        """With all that the template puts after it."""
        self._require_whole_prompt()
        whole = self._answered(self.message)
        reply = whole[len(self.prompt) :] if whole.startswith(self.prompt) else self._realigned()
        self._require_whole_answer(whole, reply)
        if self._loses_reasoning():
            templates = "".join(self._tokenizer.config.templates.values())
            knows_blocks = OPEN in templates or CLOSE in templates
            reply = _restored(self.prompt, reply, self.message, knows_blocks)
        return _following(self.prompt, reply)

    def tails(self) -> Tails:
        _, mark, last = self._answered(_MARKED_ANSWER).rpartition(_MARK)
        require(mark, "the chat template leaves out the answer's text, so it cannot be trained on.")
        longer = [*self._before, _MARKED_ANSWER, {"role": USER, "content": _ANCHOR}]
        try:
            _, mark, earlier = self._render(longer, asks=True).rpartition(_MARK)
        except UserError:  # Some templates take only one question.
            return Tails(last, last)
        return Tails(last, earlier if mark else last)

    def _loses_reasoning(self) -> bool:
        if not _reasoning_of(self.message).strip():
            return False
        return _MARK not in self._answered(_with_reasoning(self.message, _MARK))

    def _realigned(self) -> str:
        """The reply, where the template writes the prompt otherwise once it has been answered."""
        before = [*self._before[:-1], self._before[-1] | {"content": _ANCHOR}]
        texts = [
            self._render(before, asks=True),
            self._render([*before, self.message], asks=False),
            self._render([*before, _MARKED_ANSWER], asks=False),
        ]
        if all(_ANCHOR in text for text in texts):
            texts = [text.rpartition(_ANCHOR)[2] for text in texts]
        asked, whole, marked = texts
        for opening in (asked, marked.rpartition(_MARK)[0]):
            if opening and whole.startswith(opening):
                return whole[len(opening) :]
        remedy = "Use a template in which a chat with its answer starts with the generation prompt"
        if _reasoning_of(self.message).strip():
            remedy = "If thinking is turned off, turn it on, or remove the answer's reasoning"
        raise UserError(
            "this answer cannot be trained on, because the chat template writes the prompt in one "
            "way for generation and in another when the chat includes the answer. For generation "
            f"the prompt ends with {asked[-60:]!a}, and the answer does not follow that text in "
            f"the full chat. {remedy}."
        )

    def _require_whole_prompt(self) -> None:
        """Of what is new since the last answer. A template is free to forget older turns."""
        answers = [n for n, message in enumerate(self._before) if message["role"] == ASSISTANT]
        numbers = {*range(max(answers, default=-1) + 1, len(self._before))}
        # Some show the system's message, and tools, only with a question.
        is_question = self._before[-1]["role"] == USER
        if is_question and self._before[0]["role"] == SYSTEM:
            numbers.add(0)
        for number in sorted(numbers):
            message = self._before[number]
            if message.get("content", "").strip() not in self.prompt:
                chat = self._before.copy()
                chat[number] = message | {"content": _MARK}
                require(
                    _MARK in self._render(chat, asks=True),
                    f"the chat template leaves out a message of the role {message['role']!a:.40}. "
                    "Give it a role that the template has, or use another template.",
                )
        for name in ("tools", "documents"):
            if is_question and self._variables.get(name):
                others = {key: value for key, value in self._variables.items() if key != name}
                require(
                    self._render(self._before, asks=True, variables=others) != self.prompt,
                    f"the chat template leaves out the row's '{name}', so the model would never "
                    f"see them. Use a template that writes {name} into the prompt, or describe "
                    "them in a message and remove the field.",
                )

    def _require_whole_answer(self, whole: str, reply: str) -> None:
        calls, text = calls_of(self.message), _after_reasoning(self.message).strip()
        if text and (calls or text not in reply):
            require(
                self._answered(self.message | {"content": _MARK}).count(_MARK),
                "the chat template leaves out the answer's text"
                + (
                    " when the answer also has tool calls. Remove the text from this answer."
                    if calls
                    else "."
                ),
            )
        for number, call in enumerate(calls):
            function = call["function"] | {"name": _MARK, "arguments": {_MARK: _MARK}}
            others = [*calls[:number], call | {"function": function}, *calls[number + 1 :]]
            require(
                self._answered(self.message | {"tool_calls": others}) != whole,
                "the chat template leaves out a tool call of the answer. Use a template that "
                "writes them, or spell them out in the message's content.",
            )

    def _answered(self, message: dict[str, Any]) -> str:
        return self._render([*self._before, message], asks=False)

    def _render(self, chat: Chat, asks: bool, variables: Mapping[str, Any] | None = None) -> str:
        variables = self._variables if variables is None else variables
        return self._tokenizer.render_chat(chat, add_generation_prompt=asks, **variables)


def _reasoning_of(message: Mapping[str, Any]) -> str:
    for key in REASONING_KEYS:
        if str(message.get(key, "")).strip():
            return str(message[key])
    before, close, _ = message.get("content", "").rpartition(CLOSE)
    return before.lstrip().removeprefix(OPEN) if close else ""


def _with_reasoning(message: Mapping[str, Any], reasoning: str) -> dict[str, Any]:
    """With this in the place of its own."""
    if keys := [key for key in REASONING_KEYS if str(message.get(key, "")).strip()]:
        return {**message, **dict.fromkeys(keys, reasoning)}
    return {**message, "content": f"{OPEN}{reasoning}{CLOSE}{_after_reasoning(message)}"}


def _after_reasoning(message: Mapping[str, Any]) -> str:
    return message.get("content", "").rpartition(CLOSE)[2]


def _restored(prompt: str, reply: str, message: Mapping[str, Any], knows_blocks: bool) -> str:
    """The reply of a template that cuts out reasoning, as it was before the cut."""
    require(
        not prompt.rstrip().endswith(CLOSE),
        "the answer has reasoning, and the chat template's prompt leaves no place for any. Turn "
        "thinking on in the row's chat_template_kwargs, or remove the reasoning.",
    )
    if empty := _EMPTY_BLOCK.match(reply):
        reply = reply[empty.end() :]
    reasoning, rest = _reasoning_of(message), _after_reasoning(message)
    if CLOSE in message.get("content", ""):
        gap = rest[: len(rest) - len(rest.lstrip())]
        return f"{OPEN}{reasoning}{CLOSE}{gap}{reply.lstrip() if gap else reply}"
    require(
        knows_blocks,
        "the chat template leaves out the answer's reasoning. Put it in the message's content as "
        "the model should write it, or remove it.",
    )
    return f"{OPEN}\n{reasoning.strip()}\n{CLOSE}\n\n{reply.lstrip()}"


def _following(prompt: str, reply: str) -> str:
    """If the prompt opens a block, the reply does not open it again, and must close it."""
    opened = prompt.rstrip()
    if not opened.endswith(OPEN):
        return reply
    gap = prompt[len(opened) :]
    if CLOSE not in reply:
        return f"{gap}{CLOSE}{2 * gap}{reply}"
    if reply.lstrip().startswith(OPEN):
        return reply.lstrip().removeprefix(OPEN).removeprefix(gap)
    return reply
