"""The shipped tasks, by the names that `task.kind` takes."""

from loopjax.tasks.answers import AnswerData
from loopjax.tasks.arithmetic import ArithmeticTask
from loopjax.tasks.facts import FactsTask
from loopjax.tasks.lookups import LookupsTask
from loopjax.tasks.mano import ManoTask
from loopjax.tasks.mealy import MealyTask
from loopjax.tasks.parity import ParityTask
from loopjax.tasks.permutations import PermutationsTask
from loopjax.tasks.preferences import PreferenceData
from loopjax.tasks.puzzles import PUZZLES
from loopjax.tasks.rollouts import PromptData, RolloutKeys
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
# Those whose rows are whole examples, each of which opens with a prompt.
EXAMPLE_KINDS = {"answers": AnswerData, "preferences": PreferenceData, "rollouts": PromptData}
EXAMPLE_TASKS = tuple(EXAMPLE_KINDS)
# These read the section `data`, as puzzles do.
TEXT_KINDS = {"text": TextData, **EXAMPLE_KINDS}
TEXT_TASKS = tuple(TEXT_KINDS)
# The keys under `task.` of those of them that have any.
TEXT_KEYS = {"rollouts": RolloutKeys}
