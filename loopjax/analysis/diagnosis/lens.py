"""The logit lens: what each loop predicts at each token of one passage."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from loopjax.analysis.diagnosis.survey import PLAIN, arrivals, row
from loopjax.data.tokenizer import Tokenizer
from loopjax.model.network import Batch
from loopjax.model.predictions import Prediction
from loopjax.report.page import Page
from loopjax.report.results import Row

TOKENS, MOST_LOOPS = 96, 8
# What fits a laptop's screen, counting two characters for the space around each cell.
CHARACTERS_A_LINE = 96


class Lens:
    """The start of a batch's first row."""

    def __init__(self, batch: Batch, every: Prediction, loops: int) -> None:
        self.positions = np.flatnonzero(batch["has_answer"][0])[:TOKENS]
        self.every = jax.tree.map(lambda x: x[:, 0, self.positions], every)
        self.targets = batch["targets"][0, self.positions].reshape(len(self.positions), -1)
        self.arrival, self.trained = arrivals(self.every, loops), loops
        within = np.linspace(1, loops, min(loops, MOST_LOOPS)).round().astype(int).tolist()
        self.loops = within + [n for n in (2 * loops, 4 * loops) if n <= len(every.loss)]

    def rows(self) -> Iterator[Row]:
        for index, position in enumerate((self.positions + 1).tolist()):
            yield row(PLAIN, "lens_arrival", self.arrival[index], position=position)
            for loop in self.loops:
                chance = np.exp(-self.every.loss[loop - 1, index])
                yield row(PLAIN, "lens_probability", chance, position=position, loop=loop)

    def show(self, page: Page, tokenizer: Tokenizer | None) -> None:
        def texts(answers: np.ndarray) -> list[str]:
            return [_piece(tokenizer, ids) for ids in answers.tolist()]

        lateness = (self.arrival - 1) / (self.trained - 1)
        lines = {"target": list(zip(texts(self.targets), -lateness, strict=True))}
        lines["arrival"] = list(zip(map(str, self.arrival), -lateness, strict=True))
        for loop in self.loops:
            chances = np.exp(-self.every.loss[loop - 1])
            answers = texts(self.every.answer[loop - 1])
            lines[f"loop {loop}"] = list(zip(answers, chances, strict=True))
        page.text(
            "This logit lens shows the first passage, with each loop's likeliest answer under the "
            "right one. Orange marks a prediction that arrives late. Blue marks a loop that gives "
            "the right answer a high probability."
        )
        widths = np.max([[len(text) + 2 for text, _ in cells] for cells in lines.values()], 0)
        starts = np.unique(np.cumsum(widths) // CHARACTERS_A_LINE, return_index=True)[1]
        for start, end in itertools.pairwise([*starts, None]):
            page.shaded({name: cells[start:end] for name, cells in lines.items()})


def _piece(tokenizer: Tokenizer | None, ids: Sequence[int]) -> str:
    """A token that is no whole character, or no text at all, shows as its id."""
    if tokenizer is None:
        return ",".join(map(str, ids))
    text = tokenizer.decode(ids)
    if not text or "\N{REPLACEMENT CHARACTER}" in text:
        return f"#{ids[0]}"
    shown = (c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return "".join(shown).replace(" ", "\N{OPEN BOX}")
