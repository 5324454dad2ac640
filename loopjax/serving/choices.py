"""One of a reply's choices while it is written: what is new in it since the client last heard."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from loopjax.data.tokenizer import Tokenizer
from loopjax.data.turns import shared_length
from loopjax.generation.request import Request
from loopjax.generation.transcript import Transcript
from loopjax.serving.bodies import Chat, Completion, Generation


class Spelling(NamedTuple):
    """A token by itself. One that is only part of a character has its id in place of a text."""

    text: str
    is_whole: bool


class Scored(NamedTuple):
    """The first token of a prompt follows nothing, and so has no `log_prob`."""

    token: Spelling
    # Where it begins in the choice's text.
    offset: int
    log_prob: float | None
    alternatives: list[tuple[Spelling, float]]


class Update(NamedTuple):
    choice: int
    text: str
    # None unless log-probabilities were asked for.
    scored: list[Scored] | None
    finish_reason: str | None


class Speller:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        # Some tokenizers drop the first space of a text, so each token is read after another.
        self._before = tokenizer.encode("a")
        self._opening = tokenizer.decode_verbatim(self._before)
        self.spell = functools.cache(self._spell)

    def _spell(self, token: int) -> Spelling:
        whole = self.tokenizer.decode_verbatim([*self._before, token], special=True)
        text = whole[shared_length(self._opening, whole) :]
        if not text or "\N{REPLACEMENT CHARACTER}" in text:
            return Spelling(f"token_id:{token}", is_whole=False)
        return Spelling(text, is_whole=True)


class Choice:
    def __init__(self, index: int, request: Request, body: Generation, speller: Speller) -> None:
        self.index, self.request, self._speller = index, request, speller
        self.echoes = isinstance(body, Completion) and body.echo
        self.has_scores = body.alternatives is not None
        # It finds each token's place in the text.
        before = [] if self.echoes or isinstance(body, Chat) else request.prompt
        self._places = Transcript(speller.tokenizer, before, ())
        self._sent_characters = self._sent_tokens = 0

    def echo(
        self, log_probs: Sequence[float] = (), alternatives: Sequence[Mapping[int, float]] = ()
    ) -> Update:
        """The prompt as the model read it, with the scores of its tokens after the first."""
        prompt = self.request.prompt
        if not self.has_scores:
            self._places.follow(prompt)
            return Update(self.index, self._places.settled, None, None)
        scored = list(map(self._scored, prompt, [None, *log_probs], [{}, *alternatives]))
        return Update(self.index, self._places.settled, scored, None)

    def update(self) -> Update:
        request, text, scored = self.request, self.request.text, None
        if self.has_scores:
            scored = []
            for at in range(self._sent_tokens, len(request.tokens)):
                alternatives = request.alternatives[at] if request.alternatives else {}
                scored.append(self._scored(request.tokens[at], request.log_probs[at], alternatives))
        new = text[self._sent_characters :]
        self._sent_characters, self._sent_tokens = len(text), len(request.tokens)
        return Update(self.index, new, scored, request.finish_reason)

    def _scored(
        self, token: int, log_prob: float | None, alternatives: Mapping[int, float]
    ) -> Scored:
        spell, offset = self._speller.spell, self._places.whole_characters
        self._places.follow([token])
        spelt = [(spell(other), value) for other, value in alternatives.items()]
        return Scored(spell(token), offset, log_prob, spelt)
