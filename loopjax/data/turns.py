"""An example as tokens: each prompt as generation gives it, and then its answer, marked."""

import itertools
import operator
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from loopjax.data.examples import Example, answer_turns
from loopjax.data.messages import calls_of
from loopjax.data.replies import Tails, Turn
from loopjax.data.tokenizer import Ids, Tokenizer
from loopjax.errors import UserError, at_place, require

# Texts after which a reply may be tokenized, so that it is not taken for the start of a text.
_ANCHORS = ("\n", "=", "0")


class Marked(NamedTuple):
    ids: Ids
    is_answer: Bool[np.ndarray, " tokens"]


class _Ending(NamedTuple):
    """A template puts `tail` after an answer. The model writes `written`, and then `token`."""

    tail: str
    written: str
    token: int


def has_template(tokenizer: Tokenizer, example: Example) -> bool:
    require(
        tokenizer.config.templates or not example.is_chat,
        f"{example.place} is a chat, and the model has no chat template. Use a model that has one, "
        "put a chat_template.jinja in its folder, or give only `prompt` and `answer`. Other text "
        "can be made part of the prompt, as in data.field=system,prompt,answer.",
    )
    return bool(tokenizer.config.templates)


def is_in_template(tokenizer: Tokenizer, name: str) -> bool:
    return any(name in template for template in tokenizer.config.templates.values())


def example_prompt(tokenizer: Tokenizer, example: Example, **variables: Any) -> Ids:
    """The ids that ask for the last message. The row's own variables overrule `variables`."""
    if not has_template(tokenizer, example):
        return tokenizer.encode_prompts([example.messages[0]["content"]])[0].astype(np.int32)
    example = example._replace(variables={**variables, **example.variables})
    with at_place(example.place):
        return _encoded(tokenizer, Turn(tokenizer, example, len(example.messages) - 1).prompt)


class Marker:
    """Marks examples. It gathers the tokens that end their answers in `turn_ends`, and in `unread`
    their variables that the template has no use for.
    """

    def __init__(self, tokenizer: Tokenizer, joins_turns: bool = True, date: str = "") -> None:
        """A model that reads its whole prompt in both directions cannot have its turns joined.

        The template takes `date` for the present.
        """
        self._tokenizer, self._joins_turns = tokenizer, joins_turns
        self._clock = {"strftime_now": datetime.fromisoformat(date).strftime} if date else {}
        self._ending: _Ending | None = None
        self._end_tokens = tokenizer.end_tokens
        self.turn_ends: list[int] = []
        self.unread: set[str] = set()

    @property
    def has_template(self) -> bool:
        return bool(self._tokenizer.config.templates)

    def marked(self, example: Example) -> list[Marked]:
        """One sequence, and another wherever a prompt does not begin with all that came before."""
        is_plain = not has_template(self._tokenizer, example)
        with at_place(example.place):
            if is_plain:
                return [_joined(*self._plain(example))]
            self.unread.update(
                x for x in example.variables if not is_in_template(self._tokenizer, x)
            )
            example = example._replace(variables={**example.variables, **self._clock})
            sequences: list[Marked] = []
            for number in answer_turns(example):
                prompt, reply = self._turn(Turn(self._tokenizer, example, number))
                sequence = _joined(prompt, reply)
                if sequences and self._joins_turns and _starts_with(prompt, sequences[-1].ids):
                    earlier = sequences.pop()
                    sequence.is_answer[: len(earlier.ids)] = earlier.is_answer
                sequences.append(sequence)
            return sequences

    def _plain(self, example: Example) -> tuple[Ids, list[int]]:
        prompt, answer = (message["content"] for message in example.messages)
        reply = _continuation(self._tokenizer, prompt, answer)
        return example_prompt(self._tokenizer, example), self._ended(reply, self._end_of_text())

    def _turn(self, turn: Turn) -> tuple[Ids, list[int]]:
        reply, ending = turn.reply(), self._ending
        # A call may have an ending of its own.
        if ending is None or not (reply.endswith(ending.tail) or calls_of(turn.message)):
            ending = self._ending = self._read_ending(turn.tails())
            if ending.token not in self.turn_ends:
                self.turn_ends.append(ending.token)
        if reply.endswith(ending.tail):
            reply = reply.removesuffix(ending.tail) + ending.written
        prompt = _encoded(self._tokenizer, turn.prompt)
        whole = _encoded(self._tokenizer, turn.prompt + reply)
        ids = whole[len(prompt) :]
        if not _starts_with(whole, prompt):  # A token would span the two.
            ids = _continuation(self._tokenizer, turn.prompt, reply)
        return prompt, self._ended(ids, ending.token)

    def _read_ending(self, tails: Tails) -> _Ending:
        """A template may close the whole chat with a further token, which ends no turn."""
        tokenizer, special = self._tokenizer, self._tokenizer.special_tokens
        last, earlier = (_continuation(tokenizer, "a", tail).tolist() for tail in tails)
        shared = last[: shared_length(last, earlier)]
        choices = [
            *(token for token in shared if token in self._end_tokens),
            *(token for token in reversed(shared) if token in special),
            *(token for token in last if token in self._end_tokens),
            *(token for token in last if token in special),
        ]
        if not choices:  # Mere text cannot stop generation, so the model learns its own end.
            if (end := self._end_of_text()) is None:
                raise UserError(
                    "neither the chat template nor the model has a token that ends an answer, so "
                    "generation could never stop. Name one as eos_token in tokenizer_config.json."
                )
            return _Ending(tails.last, "", end)
        spelling = tokenizer.decode_verbatim(choices[:1], special=True).strip()
        return _Ending(tails.last, "".join(tails.last.partition(spelling)[:2]), choices[0])

    def _end_of_text(self) -> int | None:
        own, ends = self._tokenizer.end_of_text, self._end_tokens
        return own if own in ends else next(iter(ends), None)

    def _ended(self, reply: Ids, end: int | None) -> list[int]:
        """As far as the first token that stops generation, or else with `end` after it."""
        ids: list[int] = reply.tolist()
        stops = np.flatnonzero(np.isin(reply, [*self._end_tokens, *self.turn_ends]))
        if not len(stops):
            return ids if end is None else [*ids, end]
        written, rest = ids[: stops[0] + 1], ids[stops[0] + 1 :]
        if rest and self._tokenizer.decode(rest).strip():
            token = self._tokenizer.decode_verbatim(written[-1:], special=True)
            raise UserError(
                f"the answer continues after {token!a}, at which generation stops, so the model "
                "could never write it. Take that token out of the answer."
            )
        return written


def _encoded(tokenizer: Tokenizer, text: str) -> Ids:
    return tokenizer.encode_prompts([text], start=False)[0].astype(np.int32)


def _continuation(tokenizer: Tokenizer, prompt: str, reply: str) -> Ids:
    """Ids that spell `reply` after the prompt's own. SentencePiece adds a space to a lone text."""
    texts = [prompt, reply, prompt + reply]
    opening, alone, whole = tokenizer.encode_prompts(texts, start=False)

    def spelt(*parts: Ids) -> str:
        return tokenizer.decode_verbatim(np.concatenate(parts), special=True)

    if np.array_equal(np.concatenate([opening, alone]), whole):
        return alone
    wanted = spelt(whole)
    if spelt(opening, alone) == wanted:
        return alone
    for anchor in (prompt, *_ANCHORS):
        before, both = tokenizer.encode_prompts([anchor, anchor + reply], start=False)
        if _starts_with(both, before) and spelt(opening, both[len(before) :]) == wanted:
            return both[len(before) :]
    return alone  # A vocabulary of whole words has no way to join two.


def _joined(prompt: Ids, reply: Sequence[int]) -> Marked:
    ids = np.concatenate([prompt, np.array(reply, np.int32)])
    return Marked(ids, np.arange(len(ids)) >= len(prompt))


def _starts_with(ids: Ids, opening: Ids) -> bool:
    return np.array_equal(ids[: len(opening)], opening)


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of the opening that both have."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))
