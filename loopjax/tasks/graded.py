"""Tasks with one answer and a known difficulty: MANO's modular arithmetic, and parity."""

import dataclasses
import hashlib
import operator
import random
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal

import numpy as np

from loopjax.errors import require
from loopjax.halting.readouts import READOUTS
from loopjax.model.readout_scores import refusal
from loopjax.model.transformer import LoopedTransformer
from loopjax.tasks.task import Batch, Task

# A sequence is START, the question, then ASK, which is also the padding.
ASK, START, FIRST_OPERATOR, FIRST_DIGIT = 0, 1, 2, 5
OPERATORS = (operator.add, operator.sub, operator.mul)

Split = Literal["train", "validation", "test"]
SPLITS: list[Split] = ["test", "validation", "train", "train", "train", "train", "train", "train"]
PROBES, VALIDATION_EXAMPLES = 256, 512
EVEN_ODDS = 0.5


@dataclasses.dataclass
class GradedTask(Task):
    """Training draws difficulties from 1 to the stage's. docs/halting-study.md has the options."""

    # Easier questions are too few to spare any, so they are all trained on and never tested.
    easiest_held_out: ClassVar[int]

    batch_size: int
    seed: int
    difficulty: int = 8
    stage_steps: int = 25
    pass_accuracy: float = 0.9
    modulus: int = 2

    def __post_init__(self) -> None:
        require(
            self.difficulty >= self.easiest_held_out,
            f"task.difficulty must be at least {self.easiest_held_out}, to leave examples to test.",
        )
        require(self.stage_steps >= 0, "task.stage_steps must be at least 0.")
        self.stage = 0 if self.stage_steps else self.difficulty - 1

    @property
    def longest(self) -> int:
        """The tokens in the hardest question."""
        raise NotImplementedError

    def question(self, draws: random.Random, difficulty: int) -> tuple[list[int], int]:
        """Its tokens, and its answer."""
        raise NotImplementedError

    def batch(self, step: int) -> Batch:
        return self._draw(f"{self.seed} {step}", "train", self.batch_size, 1, self.stage + 1)

    def held_out(self, split: Split, count: int) -> Batch:
        """The same examples for every seed. No question is in two splits."""
        return self._draw(split, split, count, self.easiest_held_out, self.difficulty)

    def validation_batches(self, batch_size: int) -> Iterable[Batch]:
        count = -(-VALIDATION_EXAMPLES // batch_size) * batch_size
        whole = self.held_out("validation", count)
        for start in range(0, count, batch_size):
            yield {name: value[start : start + batch_size] for name, value in whole.items()}

    def advance(self, step: int, model: Callable[[], Any]) -> None:
        """Moves on when fresh training questions of the stage's difficulty are answered well."""
        level = self.stage + 1
        if level == self.difficulty or step % self.stage_steps:
            return
        probe = self._draw(f"probe {self.seed} {step}", "train", PROBES, level, level)
        network, asked = model(), probe["weights"] > 0
        rules: list[dict] = [{}]
        # A trained gate leaves the loops that it does not choose unsupervised, the last one too.
        if isinstance(network, LoopedTransformer) and not refusal(network.config, READOUTS["gate"]):
            rules.append({"readout": "gate", "threshold": EVEN_ODDS, "decide_at": asked.argmax(1)})
        answers = (np.asarray(network(probe["inputs"], **rule).logits).argmax(-1) for rule in rules)
        accuracy = max((given == probe["targets"])[asked].mean() for given in answers)
        self.stage += bool(accuracy >= self.pass_accuracy)

    def _draw(self, name: str, split: Split, count: int, easiest: int, hardest: int) -> Batch:
        draws = random.Random(name)
        inputs, targets = np.full((2, count, self.longest + 2), ASK, np.int32)
        weights, levels = np.zeros(inputs.shape, np.float32), np.zeros(count, np.int32)
        for row in range(count):
            level = levels[row] = draws.randint(easiest, hardest)
            tokens, answer = self.question(draws, level)
            while level >= self.easiest_held_out and _split_of(tokens) != split:
                tokens, answer = self.question(draws, level)
            asked = len(tokens) + 1
            inputs[row, :asked] = START, *tokens
            targets[row, asked], weights[row, asked] = answer, 1
        return {"inputs": inputs, "targets": targets, "weights": weights, "difficulty": levels}


def _split_of(tokens: list[int]) -> Split:
    return SPLITS[hashlib.blake2b(bytes(tokens), digest_size=1).digest()[0] % len(SPLITS)]


@dataclasses.dataclass
class ManoTask(GradedTask):
    """A prefix expression with `difficulty` of the operators +, - and x, modulo `modulus`."""

    easiest_held_out = 2

    modulus: int = 23

    def __post_init__(self) -> None:
        super().__post_init__()
        require(2 <= self.modulus <= 251, f"task.modulus must be 2 to 251, not {self.modulus}.")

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


@dataclasses.dataclass
class ParityTask(GradedTask):
    """Whether an odd number of `difficulty` bits are 1."""

    easiest_held_out = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.modulus == 2, f"Parity has a task.modulus of 2, not {self.modulus}.")

    @property
    def longest(self) -> int:
        return self.difficulty

    def question(self, draws: random.Random, difficulty: int) -> tuple[list[int], int]:
        bits = [draws.getrandbits(1) for _ in range(difficulty)]
        return [FIRST_DIGIT + bit for bit in bits], sum(bits) % 2
