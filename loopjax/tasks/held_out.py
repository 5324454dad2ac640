"""What is scored is never trained on. An example is known by a code, which its copies share."""

import hashlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Int, UInt64

from loopjax.data.division import HELD_OUT_SHARE
from loopjax.errors import require
from loopjax.tasks.task import Rows, batches_of

log = logging.getLogger("loopjax")

Codes = UInt64[np.ndarray, " examples"]

# The chance that a training draw is a held-out one, below which no run is expected to meet any.
NEGLIGIBLE = 1e-8
# Held-out sets that would take more than this share of the draws are thinned.
CROWDED = 1 / 4
PROBES, THINNED_TO_ONE_IN = 256, 8
# Above the streams of every task.
PROBE_STREAM, SEARCH_STREAM, REDRAW_STREAM = 1001, 1002, 1003


def codes_of(rows: Iterable[np.ndarray]) -> Codes:
    digests = (hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows)
    return np.frombuffer(b"".join(digests), "<u8")


def digest_of(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array))
    return digest.hexdigest()


def joined(parts: Sequence[Rows]) -> Rows:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def count_left_out(shared: Bool[np.ndarray, " examples"]) -> None:
    if shared.any():
        log.info(f"Not training on {shared.sum():,} examples that repeat held-out ones.")


class HeldOut:
    """The held-out sets of a task that draws its examples afresh, and draws that avoid them.

    Args:
        sets: The examples that are scored, by name. They must not depend on the run's seed.
        draw: Gives so many examples, the same for the same numbers.
        codes: Of each example.
        remedy: The task's option that makes more examples possible.
    """

    def __init__(
        self,
        sets: Mapping[str, Rows],
        draw: Callable[[tuple[int, ...], int], Rows],
        codes: Callable[[Rows], Codes],
        remedy: str,
    ) -> None:
        self._draw, self._codes, self._remedy = draw, codes, remedy
        self._sets, self._reserved = dict(sets), np.concatenate([*map(codes, sets.values())])
        # How many of training's draws have been replaced so far.
        self.left_out = 0
        # Where there are few examples: all that were drawn, to be dealt to the sets and training.
        self._pool: Rows | None = None
        probe = draw((PROBE_STREAM,), PROBES)
        if self._is_reserved(probe).mean() > CROWDED:
            self._pool = joined([*sets.values(), probe])
            self._thin(self._pool)

    @property
    def sets(self) -> Mapping[str, Rows]:
        require(
            self._sets,
            "This task has too few different examples to hold any out of training. "
            f"Raise {self._remedy}.",
        )
        return self._sets

    def fingerprint(self, chance: float) -> str:
        """Training's batches depend on the sets, if a draw has a real `chance` to be in one."""
        codes = [self._codes(rows) for rows in self.sets.values()]
        return digest_of(*codes) if chance > NEGLIGIBLE else ""

    def avoided(self, rows: Rows, numbers: tuple[int, ...]) -> Rows:
        """`rows`, in which each that is held out has been drawn again, as `numbers` decide."""
        for attempt in itertools.count(1):
            if not (held := self._is_reserved(rows)).any():
                break
            before, self.left_out = self.left_out, self.left_out + int(held.sum())
            if not before or len(str(before)) < len(str(self.left_out)):  # at each power of ten
                log.info(f"Held-out examples drawn and left out so far: {self.left_out:,}.")
            fresh = self._draw((REDRAW_STREAM, *numbers, attempt), int(held.sum()))
            for name, values in rows.items():
                values[held] = fresh[name]
        return rows

    def batches(self, name: str, size: int) -> Iterator[Rows]:
        return batches_of(self.sets[name], size)

    def replace(self, name: str) -> None:
        """Gives a set new examples, which were in no set. Its old ones stay out of training."""
        count = len(self.sets[name]["inputs"])
        if self._pool is None:
            rows = self.avoided(self._draw((SEARCH_STREAM,), count), (SEARCH_STREAM,))
        else:
            rows = self._dealt(self._pool, len(self.sets), count)
        self._sets[name] = rows
        self._reserved = np.concatenate([self._reserved, self._codes(rows)])

    def _is_reserved(self, rows: Rows) -> Bool[np.ndarray, " examples"]:
        return np.isin(self._codes(rows), self._reserved)

    def _thin(self, pool: Rows) -> None:
        if len(np.unique(self._codes(pool))) < THINNED_TO_ONE_IN:
            self._sets, self._reserved = {}, self._reserved[:0]
            return
        for part, (name, rows) in enumerate(self._sets.items()):
            self._sets[name] = self._dealt(pool, part, len(rows["inputs"]))
        self._reserved = np.concatenate([*map(self._codes, self._sets.values())])

    def _dealt(self, pool: Rows, part: int, count: int) -> Rows:
        """So many, with repeats, from one part of the distinct examples."""
        ranks = np.unique(self._codes(pool), return_inverse=True)[1]
        chosen = np.resize(np.flatnonzero(ranks % THINNED_TO_ONE_IN == part), count)
        return {name: values[chosen] for name, values in pool.items()}


def held_out_mask(codes: Int[np.ndarray, " examples"], most: int) -> Bool[np.ndarray, " examples"]:
    """The examples with the lowest hash codes, so that copies fall on one side at every seed."""
    distinct = np.unique(codes)
    return np.isin(codes, distinct[: min(int(HELD_OUT_SHARE * len(distinct)), most)])
