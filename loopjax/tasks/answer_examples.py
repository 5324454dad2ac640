"""Reads a run's prompts and answers, and sets what it scores apart from what it trains on."""

import dataclasses
import logging
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from loopjax.data.config import DataConfig
from loopjax.data.copies import QUESTION_BYTES, CopyFinder
from loopjax.data.documents import read_pieces
from loopjax.data.examples import ASSISTANT, Example, read_examples, report_left_out
from loopjax.data.messages import REASONING_KEYS
from loopjax.data.scored import Scored
from loopjax.data.sources import Source, find_sources, split_names
from loopjax.data.stream import TokenStream
from loopjax.data.tokenizer import Tokenizer
from loopjax.data.tokenizing import encode_pieces
from loopjax.data.turns import Marked, Marker
from loopjax.errors import listing, require
from loopjax.tasks.held_out import held_out_mask
from loopjax.tasks.mixture import TOO_LONG, TOO_LONG_TO_TRAIN

logger = logging.getLogger("loopjax")

MOST_HELD_OUT = 1000

Turns = tuple[str, ...]


class Entry(NamedTuple):
    source: int
    example: Example
    sequences: list[Marked]


@dataclasses.dataclass
class Reading:
    """How files become examples, and an example becomes tokens."""

    marker: Marker

    def examples(
        self, files: Iterable[Source], fields: str, left_out: set[str]
    ) -> Iterator[Example]:
        return read_examples(files, fields, left_out)

    def sequences(self, example: Example) -> list[Marked]:
        return self.marker.marked(example)

    def needed(self, sequences: Sequence[Marked]) -> int:
        """The length of a row that holds any of them."""
        return max(len(sequence.ids) for sequence in sequences) - 1

    @property
    def counting(self) -> str:
        """For a message, what else counts towards that length."""
        return ""


class RunExamples:
    """`valid_entries` has a list for each of `valid_names`. `too_long` counts the examples that
    are left out for their length, and `longest` is the row that the others need.
    """

    def __init__(
        self,
        config: DataConfig,
        reading: Reading,
        limit: int,
        drops_long: bool,
        scored: Scored,
        for_search: bool,
    ) -> None:
        self._config, self._reading = config, reading
        self._limit, self._drops_long = limit, drops_long
        self._left_out: set[str] = set()
        self.longest = 0
        names, valid_names = split_names(config.train), split_names(config.valid)
        valid, too_long = self._read(valid_names, validation=True)
        train, untrained = self._read(names, validation=False)
        report_left_out(self._left_out | reading.marker.unread)
        if not valid_names:
            train, valid = _held_out(train, "No data.valid", at_least=0)
        total = len(train)
        train = _without(train, [*(entry.example for entry in valid), *too_long, *scored.examples])
        train = list(compress(train, ~holding_scored_text([x.example for x in train], scored)))
        if len(train) < total:
            logger.info(
                f"Leaving out {total - len(train):,} of the {total:,} training examples: they are "
                "also held out or scored."
            )
        require(
            train,
            "Every example of data.train is also held out or scored, so none is left to train on. "
            "Add other examples to data.train, or change data.valid and eval.tasks so that they "
            "do not hold the training examples.",
        )
        if for_search:
            train, valid = _held_out(train, "A learning-rate search", at_least=1)
            train = _without(train, [entry.example for entry in valid])
            require(
                train and valid,
                "data.train has too few prompts to spare any for a learning-rate search. Add "
                "prompts.",
            )
            valid_names, too_long = (), []
        self.valid_names = valid_names or names
        self.too_long = {TOO_LONG: len(too_long), TOO_LONG_TO_TRAIN: len(untrained)}
        self.train_entries = train
        self.valid_entries: list[list[Entry]] = [[] for _ in self.valid_names]
        for entry in valid:
            self.valid_entries[entry.source].append(entry)

    def _read(self, names: Sequence[str], validation: bool) -> tuple[list[Entry], list[Example]]:
        """The entries of the examples that fit a row, and the examples that do not."""
        entries, too_long, longest, total = list[Entry](), list[Example](), 0, 0
        fitting = []
        for source, name in enumerate(names):
            format, before = self._config.format, len(entries)
            files = find_sources([name], validation=validation, format=format, caller="train")
            for example in self._reading.examples(files, self._config.field, self._left_out):
                parts = self._reading.sequences(example)
                needed = self._reading.needed(parts)
                longest, total = max(longest, needed), total + 1
                if needed > self._limit:
                    too_long.append(example)
                else:
                    self.longest = max(self.longest, needed)
                    entries.append(Entry(source, example, parts))
            fitting.append(len(entries) - before)
        if not too_long:
            return entries, too_long

        which = (
            f"{len(too_long):,} of the {total:,} examples are{self._reading.counting} longer than"
        )
        places = listing([example.place for example in too_long], 3)
        require(
            self._drops_long,
            f"{which} the model's context of {self._limit:,} tokens: {places}. The longest has "
            f"{longest:,} tokens. Shorten those examples. To skip them instead, set "
            f"train.length={self._limit} or less.",
        )
        limit = f"train.length={self._limit:,}"
        remedy = f"With train.length={longest:,}, all would fit."
        for name, count in zip(names, fitting, strict=True):
            require(count, f"All the examples of {name} are longer than {limit}. {remedy}")
        logger.warning(f"{which} {limit}, and are left out: {places}. {remedy}")
        return entries, too_long


def _without(entries: list[Entry], held: Sequence[Example]) -> list[Entry]:
    return list(compress(entries, ~asked_again([entry.example for entry in entries], held)))


def _held_out(entries: list[Entry], reason: str, at_least: int) -> tuple[list[Entry], list[Entry]]:
    """By a hash of the first prompt. Of several sources, each gives some and keeps some."""
    firsts = (entry.sequences[0] for entry in entries)
    prompts = (ids[: is_answer.argmax()] for ids, is_answer in firsts)
    codes = np.array([zlib.crc32(ids.tobytes()) for ids in prompts])
    sources = np.array([entry.source for entry in entries])
    is_held = held_out_mask(codes, MOST_HELD_OUT)
    if at_least or sources.min() < sources.max():
        for own in (sources == source for source in np.unique(sources)):
            distinct = np.unique(codes[own])
            if is_held[own].all():
                is_held &= codes != distinct[-1]
            elif len(distinct) > 1 and not is_held[own].any():
                is_held |= codes == distinct[0]
    logger.info(f"{reason}: holding out {is_held.sum():,} of the {len(entries):,} examples.")
    return list(compress(entries, ~is_held)), list(compress(entries, is_held))


def asked_again(train: Sequence[Example], held: Iterable[Example]) -> Bool[np.ndarray, " train"]:
    """Those with a held-out prompt, whatever their answer. Chats may share just a greeting."""
    systems: defaultdict[Turns, set[str]] = defaultdict(set)
    telling = set()
    for example in held:
        system, prompts = _prompts(example)
        for turns in prompts:
            systems[turns].add(system)
            if turns == prompts[-1] or len("".join(turns)) >= QUESTION_BYTES:
                telling.add(turns)

    def is_held(example: Example) -> bool:
        system, prompts = _prompts(example)
        shared = (x for x in prompts if x in telling or (x == prompts[-1] and x in systems))
        # Two different system messages may each hold a passage that the question is about.
        return any(not system or systems[turns] & {"", system} for turns in shared)

    return np.array([is_held(example) for example in train], bool)


def holding_scored_text(train: Sequence[Example], scored: Scored) -> Bool[np.ndarray, " train"]:
    """Those that hold a benchmark's question, or some of a text that is scored."""
    found = np.zeros(len(train), bool)
    if not (train and (scored.texts or scored.questions)):
        return found
    tokenizer = Tokenizer.load("bytes")
    texts = [
        TokenStream([ids.astype(np.uint16) for ids, _ in encode_pieces(pieces, tokenizer)])
        for pieces in (read_pieces(sources, field) for field, sources in scored.texts)
    ]
    held = CopyFinder(texts, tokenizer.encode_arrays(scored.questions), tokenizer)
    end = np.array([tokenizer.end_of_text], np.uint16)
    examples = [
        np.concatenate([x for ids in tokenizer.encode_arrays(list(own)) for x in (ids, end)])
        for own in map(_texts, train)
    ]
    ends = np.cumsum([len(ids) for ids in examples])
    [copies] = held.copies_in([TokenStream(examples)])
    for start, stop in copies:
        first, last = np.searchsorted(ends, [start, stop - 1], "right")
        found[first : last + 1] = True
    return found


def _texts(example: Example) -> Iterator[str]:
    """The contents, and then the reasoning, the calls and the template's documents."""
    yield from _contents(example)
    for message in example.messages:
        yield from _strings([message.get(key) for key in (*REASONING_KEYS, "tool_calls")])
    yield from _strings(example.variables.get("documents"))
    if example.rejected:
        yield from _texts(example.rejected)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


def _contents(example: Example) -> Iterator[str]:
    return (str(message.get("content", "")).strip() for message in example.messages)


def _prompts(example: Example) -> tuple[str, list[Turns]]:
    """The system's message, and for each answer, what the others have said by then."""
    system, said, prompts = "", list[str](), []
    for message, text in zip(example.messages, _contents(example), strict=True):
        if message["role"] == "system":
            system += text
        elif message["role"] != ASSISTANT:
            said.append(text)
        else:
            prompts.append(tuple(said) or (system,))
    return system, prompts
