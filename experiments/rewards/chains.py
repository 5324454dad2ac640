"""Chains of lookups as prompts: `Cadb` asks where the moves a, d and b lead from the state C."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import loopjax
from loopjax.data.tokenizer import Tokenizer
from loopjax.tasks.lookups import LookupsTask
from loopjax.tasks.task import Batch

Chain = tuple[str, str]


def chains(states: int, lookups: int) -> list[Chain]:
    """Every prompt of so many lookups with its answer, in an order that no seed changes."""
    table, found = LookupsTask(1, 0, states=states).table, []
    for first, *moves in itertools.product(range(states), repeat=1 + lookups):
        state = first
        for move in moves:
            state = table[move, state]
        prompt = chr(ord("A") + first) + "".join(chr(ord("a") + move) for move in moves)
        found.append((prompt, chr(ord("A") + state)))
    return [found[index] for index in np.random.default_rng(0).permutation(len(found))]


def write(path: Path, examples: Sequence[Chain]) -> str:
    lines = (json.dumps({"prompt": prompt, "answer": answer}) for prompt, answer in examples)
    path.write_text("\n".join(lines) + "\n", "utf-8")
    return str(path)


@dataclasses.dataclass
class ShortChains(loopjax.Task):
    """Chains of up to `longest` lookups, each length as often as the next, with their answers."""

    batch_size: int
    seed: int
    states: int
    longest: int

    def __post_init__(self) -> None:
        self.tokenizer: Tokenizer = Tokenizer.load("bytes")
        self._by_length = [self._rows(lookups) for lookups in range(1, self.longest + 1)]

    def _rows(self, lookups: int) -> np.ndarray:
        texts = [prompt + answer for prompt, answer in chains(self.states, lookups)]
        ids = np.array(self.tokenizer.encode_prompts(texts), np.int32)
        ends = (0, 0), (0, 1 + self.longest - lookups)
        return np.pad(ids, ends, constant_values=self.tokenizer.end_of_text or 0)

    def batch(self, step: int) -> Batch:
        rng = np.random.default_rng((self.seed, int(step)))
        lookups = 1 + np.arange(self.batch_size) % self.longest
        tables = (self._by_length[count - 1] for count in lookups)
        ids = np.stack([table[rng.integers(len(table))] for table in tables])
        after_prompt = np.arange(self.longest + 2) - lookups[:, None]
        weights = np.isin(after_prompt, (0, 1)).astype(np.float32)  # The answer, and its end.
        return {"inputs": ids[:, :-1], "targets": ids[:, 1:], "weights": weights}
