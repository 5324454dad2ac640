"""Which source each row of training comes from, under weights that may change in the run."""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

from loopjax.data.config import DataConfig
from loopjax.errors import import_for, require


class Place(NamedTuple):
    source: int
    # How many of that source's rows come before it.
    row: int


class SourceId(NamedTuple):
    """A source by its content: of the files that it reads, and of all that it trains on."""

    files: frozenset[str]
    digest: str


class Progress(NamedTuple):
    """How far a source has been read, in the form in which a run's record keeps it."""

    files: list[str]
    digest: str
    shuffle: int
    read: int


class _Phase(NamedTuple):
    first_row: int
    # The place of each of its rows, as a Grain dataset.
    places: Any
    read_before: list[int]
    active: list[int]


class Order:
    """Each source is read on from where the last phase left it, so that no row comes twice."""

    def __init__(self, config: DataConfig, batch_size: int) -> None:
        phases = [(step * batch_size, rounded(weights)) for step, weights in config.phases]
        count = len(phases[0][1])
        places = config.places or [(source, 0) for source in range(count)]
        # What seeds each source's shuffle.
        self.shuffles = [shuffle for shuffle, _ in places]
        self._phases = [_phase(*phases[0], [read for _, read in places])]
        for first_row, shares in phases[1:]:
            self._phases.append(_phase(first_row, shares, self.read_before(first_row)))

    def __getitem__(self, row: int) -> Place:
        phase = self._phase_of(row)
        return phase.places[row - phase.first_row]

    def read_before(self, row: int) -> list[int]:
        """How many rows of each source come before this one."""
        phase = self._phase_of(row)
        read, waiting, index = list(phase.read_before), set(phase.active), row - phase.first_row
        while waiting:
            source, own = phase.places[index]
            if source in waiting:
                read[source] = own
                waiting.remove(source)
            index += 1
        return read

    def _phase_of(self, row: int) -> _Phase:
        index = bisect_right(self._phases, row, key=lambda phase: phase.first_row)
        return self._phases[max(0, index - 1)]


def rounded(weights: Sequence[float]) -> list[float]:
    """So that weights of (1, 3) and (0.1, 0.3) mix alike."""
    least = min(weight for weight in weights if weight)
    return [float(f"{weight / least:.9g}") for weight in weights]


def _phase(first_row: int, shares: Sequence[float], read: list[int]) -> _Phase:
    datasets = import_for("Training on text", "grain", "grain").MapDataset

    def places_of(source: int) -> Any:
        return datasets.range(sys.maxsize).map(lambda row: Place(source, read[source] + row))

    active = [source for source, share in enumerate(shares) if share]
    each = list(map(places_of, active))
    mixed = datasets.mix(each, [shares[source] for source in active]) if each[1:] else each[0]
    return _Phase(first_row, mixed, read, active)


def progress_of(order: Order, row: int, sources: Sequence[SourceId]) -> list[Progress]:
    each = zip(sources, order.shuffles, order.read_before(row), strict=True)
    return [Progress(sorted(source.files), source.digest, *place) for source, *place in each]


def places_after(
    known: Sequence[Progress], sources: Sequence[SourceId]
) -> tuple[tuple[tuple[int, int], ...], list[Progress]]:
    """`data.places` for these sources, and the others, which a later branch may take up again."""
    by_id = {SourceId(frozenset(each.files), each.digest): each for each in known}
    places, fresh = [], max(each.shuffle for each in known)
    for number, source in enumerate(sources, 1):
        if source in by_id:
            places.append((by_id[source].shuffle, by_id[source].read))
            continue
        require(
            all(source.files.isdisjoint(each.files) for each in known),
            f"Source {number} of the branch shares files with a source of the original run, but "
            "its training text differs, so the branch cannot resume reading where that run "
            "stopped. Keep the original sources and data.valid unchanged, and add new files as "
            "separate sources with their own weights.",
        )
        fresh += 1
        places.append((fresh, 0))
    return tuple(places), [each for source, each in by_id.items() if source not in sources]
