"""What MANO and parity share: questions with one answer, and a difficulty that rises."""

import dataclasses
import hashlib
import math
import random
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeInt

from loopjax.errors import UserError, require
from loopjax.halting.readouts import READOUTS
from loopjax.model.network import Network
from loopjax.model.readout_scores import refusal
from loopjax.model.transformer import LoopedTransformer
from loopjax.settings import Loops, Unread
from loopjax.tasks.task import Batch, Rows, ShippedTask, batches_of

# A sequence is START, the question, then ASK, which is also the padding.
ASK, START, FIRST_OPERATOR, FIRST_DIGIT = 0, 1, 2, 5

Split = Literal["train", "validation", "test", "search"]
# Questions of `search` are trained on, except by a search over the rate, which validates on them.
SPLITS: list[Split] = ["test", "validation", "search", "train", "train", "train", "train", "train"]
PROBES, VALIDATION_EXAMPLES = 256, 512
EVEN_ODDS = 0.5
# A split that so many draws miss is taken to be empty.
MOST_DRAWS = 2**14


class Subquestion(NamedTuple):
    """A question inside a question, and the index of the token that is asked for its answer."""

    at: int
    tokens: list[int]
    difficulty: int
    answer: int


@dataclasses.dataclass
class QuestionTask(ShippedTask):
    """Questions whose difficulty rises in training.

    Args:
        difficulty: The most operators, or bits.
        stage_steps, pass_accuracy: Every so many steps, the hardest difficulty rises by one if 256
            fresh training questions reach this accuracy, at the last loop or at a gate's exit. With
            0 steps there is no curriculum.
        modulus: MANO's modulus m, which needs a `model.vocab_size` of m + 5 and `model.outputs` of
            (m,). Parity's is 2.
        split_by: `tokens` assigns a question to a split as it is written. `equivalents` keeps all
            its equivalents in one split.
        labels: `parts` also trains on each subexpression at its operator, or on each prefix of the
            bits, unless that part is held out. On MANO it needs bidirectional attention.
    """

    # Easier questions are too few to spare any, so they are all trained on and never tested.
    easiest_held_out: ClassVar[int]

    batch_size: int
    seed: int
    difficulty: Loops = 8
    stage_steps: NonNegativeInt = 25
    pass_accuracy: float = 0.9
    modulus: Annotated[int, Field(ge=2, le=251)] = 2
    split_by: Literal["tokens", "equivalents"] = "equivalents"
    labels: Literal["answer", "parts"] = "answer"

    def check(self) -> None:
        require(
            self.difficulty >= self.easiest_tested,
            f"task.difficulty must be at least {self.easiest_tested}, to leave examples to test.",
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stage = 0 if self.stage_steps else self.difficulty - 1
        self._validated: Split = "validation"
        self._require_questions("test", "validation", "train")

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        yield from super().unread(values)
        if values["task.stage_steps"] == 0:
            yield ["task.pass_accuracy"], "with task.stage_steps=0, which has no curriculum"

    @property
    def easiest_tested(self) -> int:
        return self.easiest_held_out

    @property
    def longest(self) -> int:
        """The tokens in the hardest question."""
        raise NotImplementedError

    def question(self, draws: random.Random, difficulty: int) -> tuple[list[int], int]:
        """Its tokens, and its answer."""
        raise NotImplementedError

    def parts(self, tokens: list[int]) -> Iterable[Subquestion]:
        raise UserError(
            f"{type(self).__name__} does not split its questions into subquestions, so "
            "task.labels='parts' has nothing to label. Set task.labels='answer'."
        )

    def normal_form(self, tokens: list[int]) -> str:
        """Text that equivalent questions share, and no others."""
        return str(tokens)

    def split_of(self, tokens: list[int]) -> Split:
        split = self._dealt_to(tokens)
        return "train" if split == "search" and self._validated != "search" else split

    def _dealt_to(self, tokens: list[int]) -> Split:
        key = bytes(tokens) if self.split_by == "tokens" else self.normal_form(tokens).encode()
        return SPLITS[hashlib.blake2b(key, digest_size=1).digest()[0] % len(SPLITS)]

    def batch(self, step: int) -> Batch:
        hardest = self.stage + 1
        # The easiest questions turn up as parts of harder ones, and then need no rows of their own.
        easiest = min(self.easiest_tested, hardest) if self.labels == "parts" else 1
        batch = self._draw(f"{self.seed} {step}", "train", self.batch_size, easiest, hardest)
        if self.labels == "parts":
            for row, asked in enumerate(batch["weights"].argmax(1)):
                for part in self.parts(batch["inputs"][row, 1:asked].tolist()):
                    # A part's label would give away the answer to a held-out question.
                    if self._is_in("train", part.tokens, part.difficulty):
                        batch["targets"][row, part.at + 1] = part.answer
                        batch["weights"][row, part.at + 1] = 1
        return batch

    def held_out(self, split: Split, count: int) -> Rows:
        """The same examples for every seed. No question is in two splits."""
        return self._draw(split, split, count, self.easiest_tested, self.difficulty)

    def validation_batches(self, batch_size: int) -> Iterable[Batch]:
        count = math.ceil(VALIDATION_EXAMPLES / batch_size) * batch_size
        return batches_of(self.held_out(self._validated, count), batch_size)

    def validate_apart(self) -> None:
        self._validated = "search"
        self._require_questions("search", "train")

    def advance(self, step: int, model: Callable[[], Network]) -> None:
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

    def _is_in(self, split: Split, tokens: list[int], difficulty: int) -> bool:
        return split == (self.split_of(tokens) if difficulty >= self.easiest_tested else "train")

    def _question_in(self, split: Split, draws: random.Random, level: int) -> tuple[list[int], int]:
        for _ in range(MOST_DRAWS):
            tokens, answer = self.question(draws, level)
            if self._is_in(split, tokens, level):
                return tokens, answer
        raise UserError(
            f"Too few questions of difficulty {level} exist to fill the split '{split}'. Raise "
            "task.difficulty or task.modulus."
        )

    def _require_questions(self, *splits: Split) -> None:
        """Now, and not when a finished run is scored."""
        for split in splits:
            self._question_in(split, random.Random(0), self.easiest_tested)

    def _draw(self, name: str, split: Split, count: int, easiest: int, hardest: int) -> Rows:
        draws = random.Random(name)
        inputs, targets = np.full((2, count, self.longest + 2), ASK, np.int32)
        weights, levels = np.zeros(inputs.shape, np.float32), np.zeros(count, np.int32)
        for row in range(count):
            level = levels[row] = draws.randint(easiest, hardest)
            tokens, answer = self._question_in(split, draws, level)
            asked = len(tokens) + 1
            inputs[row, :asked] = START, *tokens
            targets[row, asked], weights[row, asked] = answer, 1
        return {"inputs": inputs, "targets": targets, "weights": weights, "difficulty": levels}
