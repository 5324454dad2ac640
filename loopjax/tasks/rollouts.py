"""The prompts that a model answers as it trains, and the keys that say how."""

import dataclasses
import hashlib
import inspect
import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeFloat

from loopjax.data.config import DataConfig
from loopjax.data.examples import Example
from loopjax.data.prompts import read_prompts
from loopjax.data.sources import Source
from loopjax.data.turns import Marked, Marker
from loopjax.errors import require
from loopjax.halting.readouts import make_exit
from loopjax.settings import AtLeastOne, Settings
from loopjax.tasks.answer_examples import Entry, Reading, RunExamples
from loopjax.tasks.answers import LENGTH_STEP, AnswerData, capped, shuffled
from loopjax.tasks.task import Batch

logger = logging.getLogger("loopjax")

# What a reward may ask to know of a sample. Its other arguments are fields of the prompt's row.
OF_SAMPLE = ("prompt", "completion", "answer", "depths", "ended")


@dataclasses.dataclass(frozen=True)
class RolloutKeys(Settings):
    """Answers that the model itself writes to the prompts of `data.train`, with their rewards.

    Args:
        group_size: The answers to each prompt. `train.batch_size` counts answers.
        temperature: That of sampling, and of the loss.
        max_new_tokens: The most tokens in an answer.
        reward: A function that gives one answer a number. By default it is 1 for an exact match
            with the row's answer, and otherwise 0.
        loop_cost: This is taken off a reward for each loop of each token of the answer.
        readout, threshold: Tokens leave the loop by this rule, as in `generate`.
    """

    section = "task"

    group_size: Annotated[int, Field(ge=2)] = 8
    temperature: Annotated[float, Field(ge=1e-3)] = 1.0
    max_new_tokens: AtLeastOne = 256
    reward: Callable | None = None
    loop_cost: NonNegativeFloat = 0.0
    readout: str | None = None
    threshold: float | None = None

    def check(self) -> None:
        make_exit(self.readout, self.threshold)
        arguments = inspect.signature(self.reward).parameters.values() if self.reward else ()
        require(
            all(each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in arguments),
            "task.reward gets only the arguments that it names, so *args or **kwargs would stay "
            "empty. Name each field that it reads, as in def reward(completion, answer).",
        )
        require(
            not self.reward or "completion" in self.reward_arguments,
            "task.reward must take the argument `completion`, which is the text of one answer, as "
            "in def reward(completion, answer).",
        )

    @property
    def reward_arguments(self) -> list[str]:
        """One that has a default keeps it, unless it is something that every sample has."""
        if not self.reward:
            return ["completion", "answer"]
        return [
            name
            for name, each in inspect.signature(self.reward).parameters.items()
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
            and (each.default is each.empty or name in OF_SAMPLE)
        ]


class Prompt(NamedTuple):
    ids: list[int]
    example: Example


@dataclasses.dataclass
class PromptReading(Reading):
    keys: RolloutKeys

    def examples(
        self, files: Iterable[Source], fields: str, left_out: set[str]
    ) -> Iterator[Example]:
        arguments = self.keys.reward_arguments
        extra = [name for name in arguments if name not in OF_SAMPLE]
        return read_prompts(files, fields, left_out, "answer" in arguments, extra)

    def sequences(self, example: Example) -> list[Marked]:
        """The prompt, with a blank answer of the greatest length."""
        [(ids, is_answer)] = self.marker.marked(example)
        prompt, new = ids[: is_answer.argmax()], self.keys.max_new_tokens
        return [Marked(np.pad(prompt, (0, new)), np.arange(len(prompt) + new) >= len(prompt))]

    def needed(self, sequences: Sequence[Marked]) -> int:
        return len(sequences[0].ids)  # The decoder holds the last token too.

    @property
    def counting(self) -> str:
        return f", with task.max_new_tokens={self.keys.max_new_tokens},"


class PromptData(AnswerData):
    """It has no batches of its own: training/rollouts.py makes them from the model's answers."""

    works_ahead = False
    _needs = "task.kind='rollouts' needs data.train: prompts, with their answers."

    def __init__(self, config: DataConfig, keys: RolloutKeys, **options: Any) -> None:
        require(
            options["batch_size"] % keys.group_size == 0,
            f"train.batch_size={options['batch_size']} counts answers, so it must be a multiple of "
            f"task.group_size={keys.group_size}.",
        )
        self.keys = keys
        super().__init__(config, **options)

    def _reading(self, marker: Marker) -> Reading:
        return PromptReading(marker, self.keys)

    def _fitting_length(self, length: int, longest: int, context: int) -> int:
        """A row holds one answer, so any more would be padding."""
        step = LENGTH_STEP if longest > LENGTH_STEP else 1
        return min(math.ceil(longest / step) * step, context)

    def _arrange(self, examples: RunExamples) -> None:
        self.train = list(map(_prompt, examples.train_entries))
        sources = examples.valid_entries
        kept = capped([[x.sequences[0] for x in own] for own in sources], self.config.valid_tokens)
        self.valid = [
            _prompt(entry)
            for entries, first in zip(sources, kept, strict=True)
            for entry in entries[: len(first)]
        ]
        self.fingerprint, self.valid_fingerprint = _digest(self.train), _digest(self.valid)
        steps = len(self.train) * self.keys.group_size / self.batch_size
        logger.info(f"{len(self.train):,} prompts: {steps:,.1f} steps an epoch.")

    def prompts(self, step: int) -> list[Prompt]:
        """Those of batch number `step`, from 0."""
        size, count = self.batch_size // self.keys.group_size, len(self.train)
        places = (divmod(index, count) for index in range(step * size, (step + 1) * size))
        return [self.train[shuffled(self.seed, epoch, count)[index]] for epoch, index in places]

    def rows(self, samples: Sequence[Marked]) -> dict[str, np.ndarray]:
        """One to a row, so that an answer's reward is that of its row."""
        return self._as_batch([[sample] for sample in samples], len(samples))

    def batch(self, step: int) -> Batch:
        raise NotImplementedError("A batch of rollouts needs the model.")

    def validation_batches(self, batch_size: int) -> Iterator[Batch]:
        return iter(())


def _prompt(entry: Entry) -> Prompt:
    [(ids, is_answer)] = entry.sequences
    return Prompt(ids[~is_answer].tolist(), entry.example)


def _digest(prompts: Sequence[Prompt]) -> str:
    digest = hashlib.sha256()
    for ids, example in prompts:
        judged_by = example.messages[-1], example.fields
        digest.update(json.dumps([ids, judged_by], default=repr, sort_keys=True).encode())
    return digest.hexdigest()
