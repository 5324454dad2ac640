"""The parity of a string of bits."""

import dataclasses
import random
from collections.abc import Iterator

from loopjax.errors import require
from loopjax.tasks.questions import FIRST_DIGIT, QuestionTask, Split, Subquestion


@dataclasses.dataclass
class ParityTask(QuestionTask):
    """Whether an odd number of `difficulty` bits are 1."""

    easiest_held_out = 6

    def check(self) -> None:
        require(self.modulus == 2, f"Parity has a task.modulus of 2, not {self.modulus}.")
        super().check()

    @property
    def longest(self) -> int:
        return self.difficulty

    def question(self, draws: random.Random, difficulty: int) -> tuple[list[int], int]:
        bits = [draws.getrandbits(1) for _ in range(difficulty)]
        return [FIRST_DIGIT + bit for bit in bits], sum(bits) % 2

    def parts(self, tokens: list[int]) -> Iterator[Subquestion]:
        """Each prefix, asked at its last bit."""
        for length in range(1, len(tokens) + 1):
            prefix = tokens[:length]
            yield Subquestion(length - 1, prefix, length, prefix.count(FIRST_DIGIT + 1) % 2)

    def normal_form(self, tokens: list[int]) -> str:
        return str(sorted(tokens))

    def _dealt_to(self, tokens: list[int]) -> Split:
        if self.split_by == "tokens":
            return super()._dealt_to(tokens)
        # A length has too few counts of ones for a hash, which could leave a split with none. One
        # of the five commonest is tested, in a rotation that gives both answers and leaves no
        # count of ones or of zeros unseen at other lengths.
        length = len(tokens)
        above_half = tokens.count(FIRST_DIGIT + 1) - length // 2
        places: dict[int, Split] = {0: "test", 2: "validation", 4: "search"}
        by_count = {(2 * length + place) % 5 - 2: split for place, split in places.items()}
        return by_count.get(above_half, "train")
