"""One prompt with its options, and its output: as it grows, and when it has ended."""

import hashlib
import operator
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Int, PyTree, UInt32

from loopjax.data.arrow import plain
from loopjax.data.chat import is_chat
from loopjax.data.tokenizer_files import as_list
from loopjax.errors import require
from loopjax.generation.language_model import tokenizer_of
from loopjax.generation.options import Options
from loopjax.generation.prompting import Prompt, as_trained, prompt_ids
from loopjax.generation.result import Generated
from loopjax.generation.settings import usual_new_tokens
from loopjax.generation.state import TokenRecord
from loopjax.generation.thinking import require_read
from loopjax.generation.transcript import Transcript
from loopjax.model.transformer import LoopedTransformer

FinishReason = Literal["stop", "length", "cancelled", "not_finite"]


class Request:
    """What `Engine.submit` returns. Each `Engine.step` may add to its lists.

    Attributes:
        prompt: The prompt's ids.
        tokens: Every new id, with any thinking and the one that stopped the output.
        depths: The loops that it took to choose each; in a model of several loops, their mean.
        log_probs: Each one's log-probability under the model at that depth: the log-softmax of the
            logits as they are, before any contrast, rule, temperature or trimming.
        sampling_log_probs: Under the distribution that it was drawn from, after all of those. A
            greedy token's is 0.
        alternatives: If it asked for some, the likeliest ids at each place with their `log_probs`,
            the best first.
        observed: Once it has finished, the observer's last carry for each, stacked.
        finish_reason: None until it has finished.
    """

    def __init__(
        self, model: LoopedTransformer, prompt: Prompt, options: Options, state: PyTree = None
    ) -> None:
        if isinstance(prompt, np.ndarray) and prompt.dtype == object:
            prompt = plain(prompt)  # pandas gives a chat as an array of messages.
        if arguments := options.template_arguments:
            require(
                is_chat(as_trained(model, prompt)),
                f"{next(iter(arguments))} is for the chat template, so it has no effect on a "
                "prompt that is not a chat. Give a list of messages (--chat), or leave it out.",
            )
            require_read(tokenizer_of(model), arguments)
        self.prompt = prompt_ids(model, prompt, arguments)
        self.options, self.first_state = options, state
        new = options.max_new_tokens
        if new is None:
            new = usual_new_tokens(options.fields, len(self.prompt), model.config.context)
        self.max_new_tokens = new
        # Which of the samples that the seed gives for this prompt.
        self.sample = 0
        # Is given the output after each token, and ends it with True.
        self.on_output: Callable[[Any], bool | None] | None = None

        self.tokens: list[int] = []
        self.depths: list[float] = []
        self.log_probs: list[float] = []
        self.sampling_log_probs: list[float] = []
        self.alternatives: list[dict[int, float]] = []
        self.observed: PyTree = None
        self.finish_reason: FinishReason | None = None

        self._tokenizer, self._is_chat = model.tokenizer, is_chat(prompt)
        self._is_text = self._is_chat or isinstance(prompt, str)
        self._model_stops = as_list(options.fields.get("stop_strings"))
        self._is_cut = bool(options.stops or self._model_stops) or options.think_end is not None
        self._transcript: Transcript | None = None
        self._followed = 0

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def output(self) -> str | list[int]:
        """As `generate` returns it. Until the end, without what a later token could change."""
        if self._is_text:
            return self.text
        if not self._is_cut:
            return list(self.tokens)
        return self._text().tokens if self.finished else self._text().settled_tokens

    @property
    def text(self) -> str:
        """The output as text, also for a prompt of ids."""
        if self.finished and not self._is_cut:
            return self._new_transcript().decode(self.tokens)
        return self._text().text if self.finished else self._text().settled

    def result(self) -> Generated:
        """The output, with the records of its own tokens, which leaves out any thinking."""
        first, pieces = 0, [f"{token} " for token in self.tokens]
        if self._tokenizer is not None:
            first, pieces = self._text().thinking_tokens, self._text().pieces
        own = operator.itemgetter(slice(first, first + len(pieces)))
        return Generated(
            self.output,
            pieces,
            own(self.depths),
            self.options.depth.loops,
            own(self.log_probs),
            own(self.sampling_log_probs),
            jax.tree.map(own, self.observed),
        )

    @property
    def limit(self) -> int:
        """The most tokens that its row will hold."""
        return len(self.prompt) + self.max_new_tokens

    @property
    def is_followed(self) -> bool:
        """Whether the host may end it before the decoder does."""
        return self._is_cut or self.on_output is not None

    @property
    def key(self) -> UInt32[np.ndarray, " 2"]:
        """From the prompt's tokens, and not from its place in a batch."""
        identity = repr((self.options.seed, self.sample, tuple(self.prompt))).encode()
        return np.frombuffer(hashlib.blake2b(identity, digest_size=8).digest(), "<u4")

    def check(self, model: LoopedTransformer, name: str, room: int, limit: str) -> None:
        """Refuses a prompt that the model cannot read, or that does not fit the `room`."""
        length = len(self.prompt)
        remedy = f", or ask for at most {room - length} new tokens" if length < room else ""
        require(
            self.limit <= room,
            f"{name} has {length} tokens, and with {self.max_new_tokens} new ones would pass "
            f"{limit} of {room}. Shorten it{remedy}.",
        )
        model.check({"inputs": np.array([self.prompt])}, self.options.depth.loops)

    def take(
        self, row: Int[np.ndarray, " length"], record: TokenRecord, reason: FinishReason | None
    ) -> None:
        """Adds the tokens of its row that are new. With a `reason`, the decoder has ended it."""
        for place in range(len(self.prompt) + len(self.tokens), len(row)):
            self.tokens.append(int(row[place]))
            self.depths.append(float(record.depths[place]))
            self.log_probs.append(float(record.log_probs[place]))
            self.sampling_log_probs.append(float(record.sampling_log_probs[place]))
            if (count := self.options.alternatives) and record.alternatives is not None:
                ids, log_probs = (each[place, :count].tolist() for each in record.alternatives)
                self.alternatives.append(dict(zip(ids, log_probs, strict=True)))
            if self._is_cut and self._text().stopped:
                self.finish_reason = "stop"
            elif place == len(row) - 1:
                self.finish_reason = reason
            if self.on_output is not None and self.on_output(self.output) is True:
                self.finish_reason = self.finish_reason or "cancelled"
            if self.finished:
                return
        self.finish_reason = reason

    def _text(self) -> Transcript:
        self._transcript = self._transcript or self._new_transcript()
        self._transcript.follow(self.tokens[self._followed :])
        self._followed = len(self.tokens)
        return self._transcript

    def _new_transcript(self) -> Transcript:
        # A reply is a text of its own, which does not go on from the template's.
        before, options = [] if self._is_chat else self.prompt, self.options
        return Transcript(
            self._tokenizer, before, options.stops, self._model_stops, options.think_end
        )
