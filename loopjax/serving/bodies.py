"""The parameters that each route takes, with their bounds. Any other is refused."""

from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
import pydantic_core
from pydantic import Field

from loopjax.generation.sampling import FEWEST_CANDIDATES
from loopjax.limits import MOST_POSITIONS
from loopjax.serving.errors import ApiError, refusal

MOST_CHOICES = 128
MOST_MESSAGES = 1024
MOST_STOPS, LONGEST_STOP = 16, 128
# OpenAI's own limits for the likeliest tokens at each place.
MOST_LOGPROBS, MOST_TOP_LOGPROBS = 5, 20
# Parameters that we lack, with the value at which each asks for nothing. Many clients send these.
NEUTRAL = {
    "annotations": [],
    "best_of": 1,
    "frequency_penalty": 0,
    "logit_bias": {},
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "store": False,
    "suffix": "",
    "tool_calls": [],
    "tool_choice": "none",
    "tools": [],
}
# Of those that have several forms, where the fault of any one form would mislead.
_FORMS = {
    "prompt": f"a text, a list of token ids, or a list of 1 to {MOST_CHOICES} of either",
    "stop": f"a text of 1 to {LONGEST_STOP} characters, or a list of up to {MOST_STOPS} of those",
    "content": 'a text, or a list of parts such as {"type": "text", "text": "Hello"}',
}

T = TypeVar("T")
# A long list of wrong items is refused at the first.
Items = Annotated[list[T], Field(min_length=1, fail_fast=True)]
Id = Annotated[int, Field(ge=0, lt=2**31)]
Length = Annotated[int, Field(ge=0, le=MOST_POSITIONS)]
Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]


class Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    @classmethod
    def parsed(cls, data: bytes) -> Self:
        try:
            given = pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not JSON: {error}.", "invalid_json") from None
        if not isinstance(given, dict):
            raise ApiError(400, "The body must be a JSON object.", "invalid_json")
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            raise _explained(error.errors()[0]) from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _only_what_is_set(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {name: x for name, x in given.items() if x is not None and x != NEUTRAL.get(name)}
        for name in kept:
            if name not in cls.model_fields:
                means_loops = name == "depth" and "loops" in cls.model_fields
                remedy = "Use 'loops' to set the depth" if means_loops else "Leave it out"
                message = f"The parameter {name!a:.60} is not supported. {remedy}."
                raise refusal(name[:60], message, "unsupported_parameter")
        return kept


def _explained(fault: pydantic_core.ErrorDetails) -> ApiError:
    path = [str(part) for part in fault["loc"]]
    if fault["type"] == "missing" and not _FORMS.keys() & path[:-1]:
        name = ".".join(path)
        return refusal(name, f"The parameter {name} is missing.", "missing_required_parameter")
    for index, part in enumerate(path):
        if part in _FORMS:
            name = ".".join(path[: index + 1])
            return refusal(name, f"{name} must be {_FORMS[part]}.")
    name = ".".join(path)
    return refusal(name, f"{name}: {fault['msg']}.")


class Addressed(Body):
    model: str | None = None


class StreamOptions(Body):
    include_usage: bool = False


class Generation(Addressed):
    """What completions and chats share."""

    max_tokens: Length | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    # A greater one would be another program to compile.
    top_k: int | None = Field(None, ge=1, le=FEWEST_CANDIDATES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stop | Annotated[list[Stop], Field(max_length=MOST_STOPS, fail_fast=True)] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    # It names the caller, and changes no output at OpenAI either.
    user: str | None = None

    loops: int | None = Field(None, ge=1)
    schedule: Items[Annotated[float, Field(gt=0, le=1)]] | None = None
    readout: str | None = None
    threshold: float | None = Field(None, ge=-1e30, le=1e30)
    delay: int | None = Field(None, ge=0)

    @property
    def prompts(self) -> list[Any]:
        raise NotImplementedError

    @property
    def alternatives(self) -> int | None:
        """How many go with each token's log-probability. None asks for no log-probabilities."""
        raise NotImplementedError

    @property
    def new_tokens(self) -> int | None:
        return self.max_tokens

    @pydantic.model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.stream_options is not None and not self.stream:
            raise refusal("stream_options", "stream_options has no effect unless stream is true.")
        if len(self.prompts) * self.n > MOST_CHOICES:
            raise refusal("n", f"The prompts times n may be at most {MOST_CHOICES}. Send fewer.")
        return self


class Completion(Generation):
    prompt: (
        str
        | Items[Id]
        | Annotated[Items[str], Field(max_length=MOST_CHOICES)]
        | Annotated[Items[Items[Id]], Field(max_length=MOST_CHOICES)]
    )
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)

    @property
    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or isinstance(self.prompt[0], int):
            return [self.prompt]
        return list(self.prompt)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[Items[TextPart], Field(max_length=MOST_MESSAGES)]

    def for_template(self) -> dict[str, str]:
        role, content = "system" if self.role == "developer" else self.role, self.content
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        return {"role": role, "content": text}


class TemplateVariables(Body):
    enable_thinking: bool | None = None


class Chat(Generation):
    messages: Annotated[Items[Message], Field(max_length=MOST_MESSAGES)]
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=MOST_TOP_LOGPROBS)
    chat_template_kwargs: TemplateVariables = TemplateVariables()

    @property
    def prompts(self) -> list[Any]:
        return [[message.for_template() for message in self.messages]]

    @property
    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    @property
    def new_tokens(self) -> int | None:
        return self.max_completion_tokens if self.max_tokens is None else self.max_tokens

    @pydantic.model_validator(mode="after")
    def _agrees_as_a_chat(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "top_logprobs has no effect unless logprobs is true.")
        if self.max_completion_tokens not in (None, self.new_tokens):
            raise refusal("max_tokens", "max_tokens and max_completion_tokens differ. Give one.")
        return self


class Tokenize(Addressed):
    prompt: str
    add_special_tokens: bool = True


class Detokenize(Addressed):
    tokens: Annotated[list[Id], Field(fail_fast=True)]
