"""An output as text, token by token: what is settled, and where a stop string ends it.

A token costs the same however long the output is, and whatever it holds.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from loopjax.data.tokenizer import Tokenizer
from loopjax.data.turns import shared_length

LONGEST_CHARACTER = 4  # in tokens
# A token is decoded after at least so many others, as some tokenizers drop a text's first space.
CONTEXT = 2 * LONGEST_CHARACTER
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Stop(NamedTuple):
    """The place in the text at which a stop string begins, and the tokens up to its end."""

    place: int
    tokens: int


class _Search:
    """Finds strings in characters that come one by one, with special tokens or without."""

    def __init__(self, strings: Sequence[str], before: str = "") -> None:
        self._strings, self._longest = strings, max(map(len, strings), default=0)
        before = before[len(before) - self._longest :] if len(before) > self._longest else before
        self._recent = [before, before]
        self._places = [[0] * len(before), [0] * len(before)]

    def take(self, character: str, place: int, is_special: bool) -> list[int]:
        """The places at which those strings begin that this completes."""
        starts = []
        for view in range(1 if is_special else 2) if self._strings else ():
            recent = self._recent[view] = (self._recent[view] + character)[-self._longest :]
            places = self._places[view] = [*self._places[view], place][-self._longest :]
            starts += [places[-len(text)] for text in self._strings if recent.endswith(text)]
        return starts

    def unfinished(self) -> list[int]:
        """The places from which more characters could complete one."""
        return [
            place
            for recent, places in zip(self._recent, self._places, strict=True)
            for index, place in enumerate(places)
            if any(text.startswith(recent[index:]) for text in self._strings)
        ]


class Transcript:
    """The text that tokens add to `prompt`. A stop string may hold special tokens.

    One of `model_stops` may begin in the prompt, as in transformers. With a `think_end`, the text
    is what follows the last of those, and stop strings end nothing before the first.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        stops: Sequence[str],
        model_stops: Sequence[str] = (),
        think_end: str | int | None = None,
    ) -> None:
        self._tokenizer, self._think_end = tokenizer, think_end
        ordinary = [token for token in prompt if token not in tokenizer.special_tokens]
        self._opening = ordinary[-CONTEXT:]
        self._window, self._window_text = self._opening, tokenizer.decode(self._opening)
        self._tokens, self._characters = list[int](), list[str]()
        # How many characters are whole: now, and after each token.
        self._whole, self._ends = 0, list[int]()
        self._stops = [*stops, *model_stops]
        before = tokenizer.decode_verbatim(prompt, special=True) if model_stops else ""
        self._searches = [_Search(stops), _Search(model_stops, before)]
        self._end_search = _Search([think_end] if isinstance(think_end, str) else [])
        self._stop: Stop | None = None
        # What thinking takes up, and the text that `settled` last gave.
        self._start, self.thinking_tokens, self._streamed = 0, 0, ""

    def decode(self, tokens: list[int]) -> str:
        before, whole = map(self._tokenizer.decode, (self._opening, self._opening + tokens))
        # A prompt of ids may end inside a character, which then belongs to the output.
        return whole[shared_length(before, whole) :]

    def follow(self, tokens: Iterable[int]) -> None:
        """Takes in more tokens, up to one that completes a stop string."""
        for token in tokens:
            if self.stopped:
                return
            self._tokens.append(token)
            for character in self._tokenizer.special_tokens.get(token, ""):
                self._search(character, self._whole, is_special=True)
            self._spell(token)
            whole = len(self._characters) - _cut_off(self._characters)
            for place in range(self._whole, whole):
                self._search(self._characters[place], place, is_special=False)
            self._whole = whole
            self._ends.append(whole)
            if token == self._think_end:
                self._begin_answer(whole)

    def _spell(self, token: int) -> None:
        decode = self._tokenizer.decode
        if len(self._window) >= 2 * CONTEXT:
            self._window = self._window[-CONTEXT:]
            self._window_text = decode(self._window)
        text = decode([*self._window, token])
        if text == self._window_text and not decode([token, token]):
            return  # It stands for no text, and must not push out those that do.
        shared = shared_length(self._window_text, text)
        del self._characters[max(0, len(self._characters) - len(self._window_text) + shared) :]
        self._characters += text[shared:]
        self._window, self._window_text = [*self._window, token], text

    def _search(self, character: str, place: int, is_special: bool) -> None:
        if self._end_search.take(character, place, is_special):
            self._begin_answer(place + (not is_special))
        elif self.has_thought and place == self._start and character.isspace() and not is_special:
            self._start += 1
        else:
            for search in self._searches:
                for start in search.take(character, place, is_special):
                    self._stop_at(start)

    def _stop_at(self, place: int) -> None:
        """Of those that one token completes, the one that begins first counts."""
        count = len(self._tokens)
        if self._stop is None or (self._stop.tokens == count and place < self._stop.place):
            self._stop = Stop(place, count)

    def _begin_answer(self, place: int) -> None:
        self._start, self.thinking_tokens, self._streamed = place, len(self._tokens), ""
        self._searches, self._stop = [_Search(self._stops)], None

    @property
    def whole_characters(self) -> int:
        """How many the tokens so far have spelt, with any thinking and any stop string."""
        return self._whole

    @property
    def has_thought(self) -> bool:
        return self.thinking_tokens > 0

    @property
    def _may_be_thinking(self) -> bool:
        return self._think_end is not None and not self.has_thought

    @property
    def has_stop(self) -> bool:
        return self._stop is not None

    @property
    def stopped(self) -> bool:
        return self.has_stop and not self._may_be_thinking

    @property
    def thought(self) -> str:
        return "".join(self._characters[: self._start])

    @property
    def text(self) -> str:
        return "".join(self._characters[self._start : self._stop.place if self._stop else None])

    @property
    def tokens(self) -> list[int]:
        return self._tokens[self.thinking_tokens : self._stop.tokens if self._stop else None]

    @property
    def settled(self) -> str:
        """Without an end that more tokens could turn into a character or a stop string."""
        if self._may_be_thinking:
            return ""
        if self._stop:
            return self.text
        end = min([self._whole, *(p for search in self._searches for p in search.unfinished())])
        self._streamed += "".join(self._characters[self._start + len(self._streamed) : end])
        return self._streamed

    @property
    def settled_tokens(self) -> list[int]:
        return [] if self._may_be_thinking else self.tokens

    @property
    def pieces(self) -> list[str]:
        """Each token's text. A character that several tokens spell goes to the last of them."""
        text, count = self.text, len(self.tokens)
        ends = [
            end - self._start for end in self._ends[self.thinking_tokens :][: max(0, count - 1)]
        ]
        cuts = itertools.accumulate([0, *ends, len(text)], max)
        return [text[start:end] for start, end in itertools.pairwise(cuts)][:count]


def _cut_off(characters: list[str]) -> int:
    """How many at the end may yet become one character."""
    last = "".join(characters[1 - LONGEST_CHARACTER :])
    return len(last) - len(last.rstrip(_UNFINISHED))
