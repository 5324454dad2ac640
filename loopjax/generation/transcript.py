"""An output as text, token by token: what is settled, and where a stop string ends it."""

import itertools
import operator
from collections.abc import Sequence

from loopjax.data.tokenizer import Tokenizer

LONGEST_CHARACTER = 4  # in tokens
MOST_RECENT = 32
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Transcript:
    """The text that tokens add to `prompt`. A stop string may hold special tokens."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # Decoded with the prompt's end, as some tokenizers drop a space at the start of a text.
        ordinary = [token for token in prompt if token not in tokenizer.special_tokens]
        self._opening = ordinary[-2 * LONGEST_CHARACTER :]
        self._before = tokenizer.decode(self._opening)
        self.tokens: list[int] = []
        # The text of the tokens before the `_recent` ones, which are not decoded again.
        self._earlier, self._recent = "", list[int]()
        self.stopped = False
        self.text = ""
        # After each token, how much of the text is whole characters.
        self._ends: list[int] = []
        # Each special token's text, with its place in the rest.
        self._special: list[tuple[int, str]] = []

    def decode(self, tokens: list[int]) -> str:
        whole = self._tokenizer.decode(self._opening + tokens)
        # A prompt of ids may end inside a character, which then belongs to the output.
        shared = itertools.takewhile(bool, map(operator.eq, self._before, whole))
        return whole[sum(shared) :]

    def follow(self, tokens: list[int]) -> None:
        """Takes in those of `tokens` that are new, up to one that completes a stop string."""
        for token in tokens[len(self.tokens) :]:
            if self.stopped:
                return
            self.tokens.append(token)
            if token in self._tokenizer.special_tokens:
                self._special.append((len(self.text), self._tokenizer.special_tokens[token]))
            self._recent.append(token)
            self.text = self._earlier + self.decode(self._recent)
            ends_whole = self.text[-1:].strip() not in ("", _UNFINISHED)
            if len(self._recent) >= MOST_RECENT and ends_whole:
                self._earlier, self._opening, self._recent = self.text, self._recent, []
                self._before = self._tokenizer.decode(self._opening)
            self._ends.append(len(self.text.rstrip(_UNFINISHED)))
            if (start := self._stop_start(whole=True)) is not None:
                self.text, self.stopped = self.text[:start], True

    @property
    def settled(self) -> str:
        """Without an end that more tokens could turn into a character or a stop string."""
        return self.text.rstrip(_UNFINISHED)[: self._stop_start(whole=False)]

    @property
    def pieces(self) -> list[str]:
        """Each token's text. A character that several tokens spell goes to the last of them."""
        cuts = itertools.accumulate([0, *self._ends[:-1], len(self.text)], max)
        return [self.text[start:end] for start, end in itertools.pairwise(cuts)][: len(self.tokens)]

    def _stop_start(self, whole: bool) -> int | None:
        """Where the first stop string begins: a `whole` one, or else one cut off by the end."""
        starts = []
        for special in ([], self._special) if self._stops else ():
            text = self.text
            for place, token in reversed(special):
                text = text[:place] + token + text[place:]
            text = text.rstrip(_UNFINISHED)
            found = (text.find(stop) if whole else _unfinished(text, stop) for stop in self._stops)
            starts += [_without(special, start) for start in found if start >= 0]
        return min(starts, default=None)


def _unfinished(text: str, stop: str) -> int:
    starts = range(max(0, len(text) - len(stop)), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), -1)


def _without(special: list[tuple[int, str]], index: int) -> int:
    """From a place in the text with its special tokens to that place in the text without."""
    for place, token in special:
        if index > place:
            index = max(place, index - len(token))
    return index
