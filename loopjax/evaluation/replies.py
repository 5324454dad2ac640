"""Parts what a model wrote, or a reference, into its thinking and its answer."""

import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from loopjax.data.replies import CLOSE
from loopjax.data.tokenizer import Tokenizer
from loopjax.evaluation.numbers import final_number, marked_result
from loopjax.generation.transcript import Transcript

# None is no answer, and so equals no other. A Fraction may end any text. A Decimal stands alone.
Answer = str | Fraction | Decimal | None
_NUMERAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
# Enough of a prompt's end to hold the mark that opens thinking, spelt in bytes.
PROMPT_END = 64


class Reply(NamedTuple):
    whole: str
    # What follows the thinking, or all of it if no thinking has ended.
    text: str
    is_thinking: bool
    ran_out: bool


class ReplyReader:
    """`think_end` is the caller's, and `must_think` says that a model was asked to."""

    def __init__(
        self, tokenizer: Tokenizer, think_end: str | int | None, must_think: bool = False
    ) -> None:
        self._tokenizer, self._must_think = tokenizer, must_think or think_end is not None
        self._end = end = CLOSE if think_end is None else think_end
        self._closing = end if isinstance(end, str) else self._spelt([end]).strip()
        # As <think> is to </think>, and [THINK] to [/THINK].
        is_tag = re.fullmatch(r"\W+/\w+\W+", self._closing.strip())
        self._opening = self._closing.strip().replace("/", "", 1) if is_tag else None

    def is_in(self, template: str) -> bool:
        return self._must_think or any(x and x in template for x in (self._opening, self._closing))

    def reference(self, text: str, is_number: bool) -> Answer:
        answer = text.rpartition(self._closing)[2].strip()
        if self._opening and answer.startswith(self._opening):
            return None
        number = final_number(answer) if is_number else marked_result(answer)
        return answer if number is None and not is_number else number

    def reply(self, prompt: list[int], new: list[int], stops: Sequence[str], ended: bool) -> Reply:
        """`ended` says that something other than a stop string or lack of room ended it."""
        read = Transcript(self._tokenizer, [], stops, think_end=self._end)
        read.follow(new)
        ran_out = not (ended or read.has_stop)
        is_thinking = bool(self._opening and self._opening in self._spelt(read.tokens))
        if not read.has_thought:
            asked = self._spelt(prompt[-PROMPT_END:]).rstrip()
            is_thinking |= bool(self._opening and asked.endswith(self._opening))
            is_thinking |= self._must_think and ran_out
        return Reply(read.thought + read.text, read.text, is_thinking, ran_out)

    def answer(self, reply: Reply, wanted: Answer) -> Answer:
        """What the reply gives, read as the same kind of answer as `wanted`."""
        # A reference may speak of the opening mark.
        is_quoted = isinstance(wanted, str) and self._opening and self._opening in wanted
        if wanted is None or (reply.is_thinking and not is_quoted):
            return None
        if isinstance(wanted, Decimal):
            found = _NUMERAL.fullmatch(reply.text.strip())
            return Decimal(found[0]) if found else None
        return reply.text.strip() if isinstance(wanted, str) else final_number(reply.text)

    def is_right(self, reply: Reply, wanted: Answer) -> bool:
        return wanted is not None and self.answer(reply, wanted) == wanted

    def _spelt(self, ids: list[int]) -> str:
        return self._tokenizer.decode_verbatim(ids, special=True)
