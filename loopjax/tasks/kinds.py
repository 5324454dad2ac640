"""The shipped tasks, by the names that `task.kind` takes."""

from loopjax.tasks.answers import AnswerData
from loopjax.tasks.arithmetic import ArithmeticTask
from loopjax.tasks.facts import FactsTask
from loopjax.tasks.lookups import LookupsTask
from loopjax.tasks.mano import ManoTask
from loopjax.tasks.mealy import MealyTask
from loopjax.tasks.parity import ParityTask
from loopjax.tasks.permutations import PermutationsTask
from loopjax.tasks.puzzles import PUZZLES
from loopjax.tasks.text import TextData

TASKS = {
    "mealy": MealyTask,
    "mano": ManoTask,
    "parity": ParityTask,
    "permutations": PermutationsTask,
    "facts": FactsTask,
    "arithmetic": ArithmeticTask,
    "lookups": LookupsTask,
    **PUZZLES,
}
# These read the section `data`, as puzzles do.
TEXT_KINDS = {"text": TextData, "answers": AnswerData}
TEXT_TASKS = tuple(TEXT_KINDS)
