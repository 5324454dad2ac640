"""What all kinds of puzzle share: rows of tokens, batches of them, and what is held out."""

import dataclasses
import functools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from loopjax.data.config import DataConfig
from loopjax.data.sources import Names, Source, find_sources
from loopjax.errors import UserError, require
from loopjax.model.config import ModelConfig
from loopjax.settings import Unread
from loopjax.tasks.held_out import Codes, codes_of, count_left_out, digest_of, held_out_mask
from loopjax.tasks.puzzles.origins import Origin
from loopjax.tasks.task import Batch, Rows, ShippedTask, padded

log = logging.getLogger("loopjax")

Tokens = Int[np.ndarray, "puzzles length"]
Cells = Int[np.ndarray, " length"]

PADDING = 0
MOST_HELD_OUT = 2048
# Validation runs every depth of every puzzle, so it takes only the first of those held out.
MOST_VALIDATED = 256


class Puzzles(NamedTuple):
    """A target that is padding is not scored, so a puzzle with no known answer has only those."""

    places: np.ndarray
    inputs: Tokens
    targets: Tokens
    identifiers: Int[np.ndarray, " puzzles"] | None = None

    @property
    def size(self) -> int:
        return len(self.inputs)

    def take(self, which: slice | np.ndarray | list[int]) -> "Puzzles":
        return Puzzles(*(None if part is None else part[which] for part in self))  # type: ignore[arg-type]

    def digest(self) -> str:
        return digest_of(self.inputs, self.targets)

    def require_answers(self) -> "Puzzles":
        if (unknown := ~self.targets.any(1)).any():
            raise UserError(f"{self.places[unknown.argmax()]}: the answer is missing. Add it.")
        return self

    def batch(self) -> Rows:
        """Each puzzle's weights sum to 1."""
        scored = self.targets != PADDING
        weights = scored / np.maximum(scored.sum(1, keepdims=True), 1)
        arrays = {"inputs": self.inputs, "targets": self.targets, "identifiers": self.identifiers}
        ids = {name: x.astype(np.int32) for name, x in arrays.items() if x is not None}
        return {**ids, "weights": weights.astype(np.float32)}


class Parts(NamedTuple):
    training: Puzzles
    held_out: Puzzles


class _Prepared(NamedTuple):
    parts: Parts
    files_digest: str


@dataclasses.dataclass
class PuzzleTask(ShippedTask):
    """A kind of puzzle. Its files are read only when they are first needed."""

    data_keys = ("train", "valid", "format")
    scored_whole = True
    # What tells a puzzle that is given as a string from the name of a file.
    spelling: ClassVar[re.Pattern | None] = None
    # Lower tokens are padding, or marks that show where a line or an answer ends.
    first_cell_token: ClassVar[int] = PADDING + 1

    batch_size: int = 1
    seed: int = 0
    data: DataConfig = dataclasses.field(default_factory=DataConfig)

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        yield from super().unread(values)
        if not (values["data.train"] or values["data.valid"]):
            yield ["data.format"], "without data.train or data.valid"

    def read_files(self) -> dict[str, Puzzles]:
        """Those of `data.train` and of `data.valid`, by key, where it is set."""
        raise NotImplementedError

    def split(self, files: Mapping[str, Puzzles]) -> tuple[Puzzles, Puzzles]:
        """Those to train on, and those held out."""
        return self.kept_apart(files["train"], files.get("valid"))

    def classes(self, puzzles: Puzzles) -> Codes:
        """The same for a puzzle and for all that augmentation makes of it."""
        return codes_of(puzzles.inputs)

    def repeats(self, puzzles: Puzzles, others: Puzzles) -> Bool[np.ndarray, " puzzles"]:
        """Whether each is one of `others`, or augmentation could make one of the other."""
        return np.isin(self.classes(puzzles), self.classes(others))

    def kept_apart(self, training: Puzzles, held_out: Puzzles | None) -> tuple[Puzzles, Puzzles]:
        """No class is on both sides. With none `held_out`, the same classes are at every seed."""
        own = self.classes(training)
        if held_out is None:
            shared = held_out_mask(own, MOST_HELD_OUT)
            log.info(f"No data.valid: holding out {shared.sum():,} of the {len(own):,} puzzles.")
            held_out = training.take(shared)
        else:
            count_left_out(shared := np.isin(own, self.classes(held_out)))
        return training.take(~shared), held_out

    def set_apart(self, training: Puzzles) -> tuple[Puzzles, Puzzles]:
        """What a search over the rate trains on, and what it validates on."""
        own = self.classes(training)
        chosen = held_out_mask(own, MOST_VALIDATED) | (own == own.min())
        return training.take(~chosen), training.take(chosen)

    def read(self, sources: Sequence[Origin], model: ModelConfig) -> Puzzles:
        """A user's puzzles, as rows for a trained model."""
        raise NotImplementedError

    def narrowed(self, names: Names, held_out: bool) -> Names:
        """For a kind whose published folders have a layout of their own."""
        return names

    def verdicts(self, inputs: Any, targets: Any, answers: Any) -> dict[str, Any]:
        """Whether each row of `answers` is `solved`, among other metrics. JAX can trace it."""
        return {"solved": ((answers == targets) | (targets == PADDING)).all(1)}

    def cell_accuracy(self, targets: Any, answers: Any) -> Any:
        """Of each row. A solution with no cells is judged by its marks. JAX can trace it."""
        cells = targets >= self.first_cell_token
        cells |= (targets != PADDING) & ~cells.any(1, keepdims=True)
        return ((answers == targets) & cells).sum(1) / cells.sum(1).clip(1)

    def groups(self, puzzles: Puzzles) -> Int[np.ndarray, " puzzles"]:
        """Numbers from 0. A score is the mean, over these groups, of each one's mean."""
        return np.arange(puzzles.size)

    def written(self, answer: Cells, puzzle: Cells) -> Any:
        """An answer in the form that it has in a file."""
        raise NotImplementedError

    def drawn(self, answer: Cells, puzzle: Cells) -> str:
        """An answer as lines of text."""
        raise NotImplementedError

    def varied(self, puzzles: Puzzles, rng: np.random.Generator) -> Puzzles:
        """Augmentation."""
        return puzzles

    @property
    def vocab_size(self) -> int:
        raise NotImplementedError

    @functools.cached_property
    def _prepared(self) -> _Prepared:
        files = self.read_files()
        training, held_out = (part.require_answers() for part in self.split(files))
        require(
            training.size,
            "No puzzle is left to train on, because each one is also held out, or is equivalent "
            "to a puzzle that is held out. "
            + (
                "Add different puzzles to data.train."
                if self.data.train
                else "Raise task.size or task.count."
            ),
        )
        digests = (f"{key}:{x.digest()}" for key, x in files.items())
        return _Prepared(Parts(training, held_out), " ".join(digests))

    @functools.cached_property
    def parts(self) -> Parts:
        """Those that are trained on, and those that are validated on."""
        return self._prepared.parts

    def validate_apart(self) -> None:
        training, apart = self.set_apart(self._prepared.parts.training)
        require(
            training.size and apart.size,
            "There are too few training puzzles to set any apart for a learning-rate search. Give "
            "more, or set the learning rate yourself.",
        )
        self.parts = Parts(training, apart)

    @property
    def model_sizes(self) -> dict[str, int]:
        return {"vocab_size": self.vocab_size, "context": self.parts.training.inputs.shape[1]}

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        return self.parts.training.digest()

    @property
    def valid_fingerprint(self) -> str:  # type: ignore[override]
        return self.parts.held_out.digest()

    @property
    def files_fingerprint(self) -> str:  # type: ignore[override]
        return self._prepared.files_digest

    def sources(self, key: str) -> list[Source]:
        names = self.narrowed(getattr(self.data, key), held_out=key == "valid")
        return find_sources(names, validation=key == "valid", format=self.data.format)

    def batch(self, step: int) -> Batch:
        training, rng = self.parts.training, np.random.default_rng([self.seed, int(step)])
        chosen = training.take(rng.integers(training.size, size=self.batch_size))
        return self.varied(chosen, rng).batch()

    def validation_batches(self, batch_size: int) -> Iterator[Batch]:
        puzzles = self.parts.held_out.take(slice(MOST_VALIDATED))
        shares = np.pad(_shares(self.groups(puzzles)), (0, -puzzles.size % batch_size))
        batches = in_batches(puzzles, batch_size)
        for batch, own in zip(batches, shares.reshape(-1, batch_size), strict=True):
            yield batch | {"scored_whole": np.ones(batch_size, bool), "shares": own}

    def diagnosis_batches(self, batch_size: int) -> Iterator[Batch]:
        return in_batches(self.parts.held_out, batch_size)


def _shares(groups: Int[np.ndarray, " puzzles"]) -> Float[np.ndarray, " puzzles"]:
    """How much each counts, so that all groups count alike. Their mean is 1."""
    sizes = np.bincount(groups)
    return (len(groups) / (len(sizes) * sizes[groups])).astype(np.float32)


def in_batches(puzzles: Puzzles, size: int) -> Iterator[Rows]:
    for start in range(0, puzzles.size, size):
        yield padded(puzzles.take(slice(start, start + size)).batch(), size)
