"""A call's outputs, in the form of their prompts: as they grow, and when they have ended."""

from collections.abc import Callable, Sequence
from typing import Any

from loopjax.data.chat import is_chat
from loopjax.generation.language_model import tokenizer_of
from loopjax.generation.prompting import Prompt
from loopjax.generation.result import Generated
from loopjax.generation.transcript import Transcript
from loopjax.model.transformer import LoopedTransformer


class Outputs:
    def __init__(
        self,
        model: LoopedTransformer,
        prompts: Sequence[Prompt],
        ids: Sequence[list[int]],
        stops: Sequence[str],
        model_stops: Sequence[str],
        think_end: str | int | None,
        on_output: Callable[[int, Any], bool | None] | None,
    ) -> None:
        self._model, self._prompts, self._ids, self._on_output = model, prompts, ids, on_output
        self._cuts = stops, model_stops, think_end
        self._are_cut = bool(stops or model_stops) or think_end is not None
        self._is_text = [isinstance(prompt, str) or is_chat(prompt) for prompt in prompts]
        self.are_followed = self._are_cut or on_output is not None
        # Of the outputs that have begun and not ended.
        self._transcripts: dict[int, Transcript] = {}
        self._tokens: dict[int, list[int]] = {}

    def report(self, index: int, token: int, is_last: bool) -> bool:
        """Takes an output's next token, and says whether the output ends with it."""
        if not (self._are_cut or self._is_text[index]):
            self._tokens.setdefault(index, []).append(token)
            return self._tell(index, lambda: list(self._tokens[index])) or is_last
        text = self._transcripts[index] = self._transcripts.get(index) or self._transcript(index)
        text.follow([token])
        is_last = is_last or text.stopped

        def so_far() -> str | list[int]:
            if self._is_text[index]:
                return text.text if is_last else text.settled
            return text.tokens if is_last else text.settled_tokens

        return self._tell(index, so_far) or is_last

    def plain(self, index: int, new: list[int]) -> str | list[int]:
        if not self._are_cut:
            self._transcripts.pop(index, None)
            return self._transcript(index).decode(new) if self._is_text[index] else new
        text = self._ended(index, new)
        return text.text if self._is_text[index] else text.tokens

    def with_depths(self, index: int, new: list[int], depths: list[float], loops: int) -> Generated:
        if self._model.tokenizer is None:
            return Generated(new, [f"{token} " for token in new], depths, loops)
        text = self._ended(index, new)
        output, pieces = text.text if self._is_text[index] else text.tokens, text.pieces
        return Generated(output, pieces, depths[text.thinking_tokens :][: len(pieces)], loops)

    def _tell(self, index: int, so_far: Callable[[], Any]) -> bool:
        """Making `so_far` copies the output, so it is made only for a caller who wants it."""
        return self._on_output is not None and self._on_output(index, so_far()) is True

    def _ended(self, index: int, new: list[int]) -> Transcript:
        if (text := self._transcripts.pop(index, None)) is None:
            text = self._transcript(index)
            text.follow(new)
        return text

    def _transcript(self, index: int) -> Transcript:
        # A reply is a text of its own, which does not go on from the template's.
        before = [] if is_chat(self._prompts[index]) else self._ids[index]
        return Transcript(tokenizer_of(self._model), before, *self._cuts)
