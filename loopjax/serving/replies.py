"""Updates in OpenAI's forms: as the chunks of a stream, or joined into one reply."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from loopjax.generation.request import Request
from loopjax.serving.bodies import Chat, Generation
from loopjax.serving.choices import Scored, Spelling, Update

Json = dict[str, Any]


class Reply:
    def __init__(self, model: str, body: Generation, requests: Sequence[Request]) -> None:
        self._body, self._requests, self._is_chat = body, requests, isinstance(body, Chat)
        prefix, kind = "cmpl", "text_completion"
        if self._is_chat:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        identity = f"{prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()

    def chunk(self, update: Update) -> Json:
        return self._head | {"choices": [self._choice(update)]}

    def usage_chunk(self) -> Json:
        return self._head | {"choices": [], "usage": self._usage()}

    def whole(self, updates: Sequence[Update]) -> Json:
        choices = []
        for index in range(len(self._requests)):
            own = [update for update in updates if update.choice == index]
            text, last = "".join(update.text for update in own), own[-1]
            scored = [token for update in own for token in update.scored or ()]
            joined = last._replace(text=text, scored=None if last.scored is None else scored)
            choices.append(self._choice(joined))
        return self._head | {"choices": choices, "usage": self._usage()}

    def _choice(self, update: Update) -> Json:
        choice = {"index": update.choice, "finish_reason": update.finish_reason, "logprobs": None}
        scores = _chat_scores if self._is_chat else _completion_scores
        log_probs = {} if update.scored is None else {"logprobs": scores(update.scored)}
        if not self._is_chat:
            return choice | log_probs | {"text": update.text}
        # Clients join a stream's texts, so the role is sent once.
        role = {} if update.choice in self._begun else {"role": "assistant"}
        self._begun.add(update.choice)
        message = role | {"content": update.text}
        return choice | log_probs | {"delta" if self._body.stream else "message": message}

    def _usage(self) -> Json:
        read = sum(len(request.prompt) for request in self._requests[:: self._body.n])
        depths = [depth for request in self._requests for depth in request.depths]
        return {
            "prompt_tokens": read,
            "completion_tokens": len(depths),
            "total_tokens": read + len(depths),
            "mean_depth": sum(depths) / len(depths) if depths else None,
        }


def _completion_scores(scored: Sequence[Scored]) -> Json:
    def likeliest(each: Scored) -> dict[str, float] | None:
        if each.log_prob is None:
            return None
        by_text: dict[str, float] = {}
        for token, log_prob in [*each.alternatives, (each.token, each.log_prob)]:
            by_text.setdefault(token.text, log_prob)  # Of two that are spelt alike, the likelier.
        return by_text

    return {
        "tokens": [each.token.text for each in scored],
        "token_logprobs": [each.log_prob for each in scored],
        "top_logprobs": [likeliest(each) for each in scored],
        "text_offset": [each.offset for each in scored],
    }


def _chat_scores(scored: Sequence[Scored]) -> Json:
    def entry(token: Spelling, log_prob: float | None) -> Json:
        spelt = list(token.text.encode()) if token.is_whole else None
        return {"token": token.text, "logprob": log_prob, "bytes": spelt}

    content = []
    for each in scored:
        likeliest = [entry(*alternative) for alternative in each.alternatives]
        content.append(entry(each.token, each.log_prob) | {"top_logprobs": likeliest})
    return {"content": content}
