"""MANO: the value of an expression in modular arithmetic."""

import dataclasses
import operator
import random
from collections.abc import Callable, Iterator
from typing import Annotated

from pydantic import Field

from loopjax.errors import require
from loopjax.model.network import Network
from loopjax.model.transformer import LoopedTransformer
from loopjax.tasks.questions import FIRST_DIGIT, FIRST_OPERATOR, QuestionTask, Subquestion

OPERATORS = (operator.add, operator.sub, operator.mul)
MINUS, TIMES = FIRST_OPERATOR + 1, FIRST_OPERATOR + 2


@dataclasses.dataclass
class ManoTask(QuestionTask):
    """A prefix expression with `difficulty` of the operators +, - and x, modulo `modulus`."""

    easiest_held_out = 2

    modulus: Annotated[int, Field(ge=2, le=251)] = 23

    @property
    def easiest_tested(self) -> int:
        # With a small modulus, two operators make only a few dozen questions that differ.
        spares = self.split_by == "equivalents" and self.difficulty > self.easiest_held_out
        return self.easiest_held_out + spares

    @property
    def longest(self) -> int:
        return 2 * self.difficulty + 1

    def question(self, draws: random.Random, difficulty: int) -> tuple[list[int], int]:
        if not difficulty:
            digit = draws.randrange(self.modulus)
            return [FIRST_DIGIT + digit], digit
        kind, on_left = draws.randrange(len(OPERATORS)), draws.randrange(difficulty)
        left, a = self.question(draws, on_left)
        right, b = self.question(draws, difficulty - 1 - on_left)
        return [FIRST_OPERATOR + kind, *left, *right], OPERATORS[kind](a, b) % self.modulus

    def parts(self, tokens: list[int]) -> Iterator[Subquestion]:
        """Each subexpression, asked at its operator."""
        stack: list[tuple[int, int]] = []  # a value, and where its tokens end
        for at, token in reversed(list(enumerate(tokens))):
            if token >= FIRST_DIGIT:
                stack.append((token - FIRST_DIGIT, at + 1))
                continue
            (a, _), (b, end) = stack.pop(), stack.pop()
            value = OPERATORS[token - FIRST_OPERATOR](a, b) % self.modulus
            stack.append((value, end))
            yield Subquestion(at, tokens[at:end], (end - at) // 2, value)

    def advance(self, step: int, model: Callable[[], Network]) -> None:
        if step == 1 and self.labels == "parts":
            network = model()
            require(
                not isinstance(network, LoopedTransformer) or network.config.visibility != "causal",
                "With task.labels='parts', the model predicts each operator's result at the "
                "operator's position. The operands come later, so a causal model cannot see "
                "them. Set model.visibility='bidirectional', or task.labels='answer'.",
            )
        super().advance(step, model)

    def normal_form(self, tokens: list[int]) -> str:
        """Sums and products lose their order and grouping. Modulo 2, a minus is a plus."""
        return _joined(*self._terms(iter(tokens)))

    def _terms(self, tokens: Iterator[int]) -> tuple[str, list[str]]:
        """The next subexpression: a sum's signed terms, or a product's factors."""
        token = next(tokens)
        if token >= FIRST_DIGIT:
            return "product", [str(token)]
        kind, sides = "product" if token == TIMES else "sum", []
        for own, terms in (self._terms(tokens), self._terms(tokens)):
            sides.append(terms if own == kind else ["+" * (kind == "sum") + _joined(own, terms)])
        left, right = sides
        if token == MINUS and self.modulus > 2:
            right = [("-" if term[0] == "+" else "+") + term[1:] for term in right]
        return kind, left + right


def _joined(kind: str, terms: list[str]) -> str:
    return f"{kind}({' '.join(sorted(terms))})"
