"""The model with the server's settings, and a request's body as requests for the engine."""

import dataclasses
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from loopjax.errors import require, unknown
from loopjax.generation.depth import Depth
from loopjax.generation.engine import Engine
from loopjax.generation.language_model import tokenizer_of, window_length
from loopjax.generation.options import Options, checked_options
from loopjax.generation.policy import with_policy
from loopjax.generation.request import Request
from loopjax.generation.settings import LENGTHS, SAMPLING, SettingsLike, settings_for
from loopjax.halting.readouts import READOUTS
from loopjax.model.readout_scores import refusal as readout_refusal
from loopjax.model.transformer import LoopedTransformer
from loopjax.model.weights_mesh import without_mesh
from loopjax.serving.bodies import MOST_TOP_LOGPROBS, Chat, Completion, Generation
from loopjax.serving.errors import ApiError, refusal

USUAL_READOUTS = ("gate", "entropy")
USUAL_COMPLETION_TOKENS = 16  # as at OpenAI
# A text that has more for each token of room is refused without being tokenized.
CHARACTERS_PER_TOKEN = 32
MOST_LOG_PROBS = 2**20


@dataclasses.dataclass(frozen=True)
class Served:
    """It changes nothing, so any thread may use it."""

    model: LoopedTransformer
    name: str
    max_length: int
    max_loops: int
    readouts: tuple[str, ...]
    generation_config: SettingsLike
    # For a request that gives none.
    temperature: float

    @classmethod
    def checked(
        cls,
        model: LoopedTransformer,
        name: str,
        max_length: int | None,
        max_loops: int | None,
        readouts: Sequence[str] | None,
        generation_config: SettingsLike,
    ) -> "Served":
        tokenizer_of(model)
        require(
            isinstance(name, str) and name and name.isprintable(),
            f"name must be printable text, not {name!r}.",
        )
        max_loops = model.loops if max_loops is None else max_loops
        if readouts is None:
            usual = USUAL_READOUTS if max_loops != 1 and not model.config.routes else ()
            readouts = [x for x in usual if not readout_refusal(model.config, READOUTS[x])]
        require(
            isinstance(readouts, list | tuple),
            f"readouts is a list of names, such as ['entropy'], not {readouts!r}.",
        )
        for readout in readouts:
            if readout not in READOUTS:
                raise unknown("readout", str(readout), READOUTS)
        temperature = settings_for(model, generation_config, samples=True).get("temperature", 1.0)
        length = window_length(model, max_length)
        return cls(model, name, length, max_loops, tuple(readouts), generation_config, temperature)

    @property
    def alternatives(self) -> int:
        return min(MOST_TOP_LOGPROBS, self.model.config.vocab_size)

    def make_engine(self, batch_size: int | None) -> Engine:
        return Engine(
            self.model,
            batch_size=batch_size,
            max_length=self.max_length,
            max_loops=self.max_loops,
            readouts=self.readouts,
            alternatives=self.alternatives,
            generation_config=self.generation_config,
        )

    def require_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"There is no model {name!a:.80}. This server has {self.name!r}."
            raise ApiError(404, message, "model_not_found", "model")

    @without_mesh()
    def requests(self, body: Generation) -> list[Request]:
        """One for each choice, in OpenAI's order. They get the samples that `generate` gives."""
        if isinstance(body, Completion) and body.echo and body.logprobs is not None:
            self._require_scorable()
        options, copies = self._options(body), Counter[tuple[int, ...]]()
        requests = []
        for prompt in body.prompts:
            for _ in range(body.n):
                request = self._request(body, prompt, options)
                request.sample = copies[tuple(request.prompt)]
                copies[tuple(request.prompt)] += 1
                requests.append(request)
        if body.alternatives is not None:
            _require_few_log_probs(body, requests)
        return requests

    def _options(self, body: Generation) -> Options:
        temperature = self.temperature if body.temperature is None else body.temperature
        seed = secrets.randbits(64) if body.seed is None else body.seed % 2**64
        given: dict[str, Any] = {
            "temperature": temperature,
            "top_k": body.top_k,
            "top_p": body.top_p,
        }
        if not temperature and body.top_p == 1:
            given["top_p"] = None
        thinks = body.chat_template_kwargs.enable_thinking if isinstance(body, Chat) else None
        return checked_options(
            self.model,
            self._settings_beside(given | dict.fromkeys(LENGTHS, body.new_tokens)),
            self._depth(body),
            body.new_tokens,
            **given,
            seed=seed if temperature else None,  # A greedy output is the same for every seed.
            stop=body.stop,
            enable_thinking=thinks,
            alternatives=min(body.alternatives or 0, self.alternatives),
        )

    def _settings_beside(self, given: Mapping[str, Any]) -> SettingsLike:
        """The server's settings are defaults, which give way to a request's own."""
        if not isinstance(self.generation_config, Mapping):
            return self.generation_config
        overruled = {name for name, value in given.items() if value is not None}
        if not given["temperature"]:
            overruled |= {*SAMPLING, "do_sample"}
        return {name: x for name, x in self.generation_config.items() if name not in overruled}

    def _depth(self, body: Generation) -> Depth:
        # These come first, since a plan of any other length would be compiled.
        for name, loops in {"loops": body.loops or 0, "schedule": len(body.schedule or ())}.items():
            if loops > self.max_loops:
                message = f"This server runs at most {self.max_loops} loops (--max-loops)."
                raise refusal(name, f"{message} Ask for fewer.")
        if body.readout not in (None, *self.readouts):
            offered = ", ".join(self.readouts) or "none"
            message = f"This server does not offer the readout {body.readout!a:.60}."
            raise refusal("readout", f"{message} It has: {offered} (--readouts).")
        asked = body.loops, body.readout, body.threshold, body.delay
        loops, *exit = with_policy(None, asked, body.schedule)
        if loops is None and body.schedule is None:
            loops = min(self.model.loops, self.max_loops)
        return Depth.checked(self.model, loops, body.schedule, *exit)

    def _request(self, body: Generation, prompt: Any, options: Options) -> Request:
        is_chat = isinstance(body, Chat)
        param, most = "messages" if is_chat else "prompt", CHARACTERS_PER_TOKEN * self.max_length
        size = sum(len(message["content"]) for message in prompt) if is_chat else len(prompt)
        if size > most:
            message = (
                f"The prompt is far past this server's {self.max_length:,} tokens. Shorten it."
            )
            raise refusal(param, message, "context_length_exceeded")

        request = Request(self.model, prompt, options)
        room = self.max_length - len(request.prompt)
        if body.new_tokens is None:
            if options.fields.keys().isdisjoint(LENGTHS):
                request.max_new_tokens = room if is_chat else USUAL_COMPLETION_TOKENS
            request.max_new_tokens = max(1, min(request.max_new_tokens, room))
        if request.max_new_tokens > room:
            message = (
                f"The prompt has {len(request.prompt):,} tokens, and with "
                f"{request.max_new_tokens:,} new ones would pass this server's "
                f"{self.max_length:,}. Shorten it, or lower max_tokens."
            )
            raise refusal(param, message, "context_length_exceeded")
        request.check(self.model, "The prompt", self.max_length, "the server's max_length")
        return request

    def _require_scorable(self) -> None:
        config = self.model.config
        if config.visibility != "causal" or config.cache_sharing == "last":
            raise refusal(
                "echo",
                "This model attends differently to a prompt and to the text that follows it, so "
                "echo has no log-probabilities to give. Score it with loopjax eval.",
            )


def _require_few_log_probs(body: Generation, requests: Sequence[Request]) -> None:
    echoes = isinstance(body, Completion) and body.echo
    tokens = sum(request.limit if echoes else request.max_new_tokens for request in requests)
    if tokens * (1 + (body.alternatives or 0)) > MOST_LOG_PROBS:
        message = f"A reply may hold at most {MOST_LOG_PROBS:,} log-probabilities. Ask for fewer."
        raise refusal("logprobs", message)
