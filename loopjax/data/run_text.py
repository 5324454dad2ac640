"""Opens a run's text, and sets what it scores apart from what it trains on."""

import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from loopjax.data.bpe_sample import Sample, learn_tokenizer
from loopjax.data.config import DataConfig
from loopjax.data.corpus import Corpus, CorpusCache
from loopjax.data.division import Division
from loopjax.data.documents import TextOptions
from loopjax.data.formats import require_options_apply
from loopjax.data.prepare import bpe_size, stamp_inputs
from loopjax.data.scored import Scored
from loopjax.data.sources import (
    BUILTIN,
    FEW_FILES,
    Source,
    find_sources,
    split_names,
    without_split,
)
from loopjax.data.store import TokenStore
from loopjax.data.stream import TokenStream, size_of
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import counted, require
from loopjax.storage.paths import as_path, in_bucket

logger = logging.getLogger("loopjax")

# Of each source: enough to tell whether its documents have a start token.
_HEAD_TOKENS = 1 << 16


class Validation(NamedTuple):
    """One source's held-out tokens, and its share of the validation loss."""

    name: str
    stream: TokenStream
    share: float


class RunText:
    """With weights, each source of `data.train` is a corpus. Otherwise they are joined into one."""

    def __init__(
        self,
        config: DataConfig,
        cache: Path,
        tokenizer: Tokenizer | None,
        read_only: bool,
        scored: Scored,
        for_search: bool,
    ) -> None:
        self.config, self._scored = config, scored
        self.names, self._valid_names = split_names(config.train), split_names(config.valid)
        if not self.names:
            logger.info("No data.train: training on Python's documentation and standard library.")
            self.names = (BUILTIN,)
        find = partial(find_sources, format=config.format, caller="train")
        train = [find([name]) for name in self.names]
        self._train = [[sources] for sources in train] if config.weights else [train]
        self._valid = [find([name], validation=True) for name in self._valid_names]
        _require_apart((*self.names, *self._valid_names), cache)
        every = _joined([*train, *self._valid])
        kinds = [source.kind for source in every]
        require_options_apply(kinds, config.field, config.separator, config.format, "train")
        require(
            not (config.special_tokens and all(source.is_tokenized for source in every)),
            "data.special_tokens would be ignored: the sources are already tokens. Leave it out, "
            "or give --special-tokens to `loopjax prepare`.",
        )

        options = TextOptions(config.field, config.separator, config.special_tokens)
        self._cache = CorpusCache(cache, options, read_only)
        chosen = tokenizer or self._cache.choose_tokenizer(config.tokenizer, every)
        self.tokenizer = self._cache.as_stored(chosen or self._learnt_tokenizer(), every)
        require(
            not config.mask_documents or self.tokenizer.end_of_text is not None,
            "data.mask_documents needs a tokenizer with an end-of-text token, and this tokenizer "
            "has none. Set eos_token in a tokenizer_config.json in the tokenizer's folder, or "
            "turn off data.mask_documents.",
        )
        self.valid, self.division = self._divided(self.tokenizer)
        is_shown = self._shows_first_token()
        # Those that training's documents have.
        self.start_tokens = self.tokenizer.start_tokens if is_shown else []
        if is_shown:
            self.tokenizer = self.tokenizer.with_start()
        elif not tokenizer:  # A model that brings its tokenizer has met that token.
            self.tokenizer = self.tokenizer.without_start()
            self.valid, self.division = self._divided(self.tokenizer)
        if not tokenizer:
            self._require_unseen_by_tokenizer()
        if for_search:
            self.division = self.division.holding_out().without_copies(self._cache, self.tokenizer)
            self.valid = None
        self.validation = self._validation()
        self._report("A learning-rate search" if for_search else "No data.valid")

    def _divided(self, tokenizer: Tokenizer) -> tuple[Corpus | None, Division]:
        # Validation comes first: it is the smaller, so a fault in it shows without a long wait.
        valid = self._cache.open(self._valid, tokenizer, "valid") if self._valid else None
        scored = [valid] if valid else []
        for index, (field, sources) in enumerate(self._scored.texts):
            cache = replace(self._cache, options=self._cache.options._replace(field=field))
            scored.append(cache.open([sources], tokenizer, f"scored-{index}"))
        corpora = [self._cache.open(x, tokenizer, f"train-{n}") for n, x in enumerate(self._train)]
        division = Division.whole(corpora) if valid else Division.whole(corpora).holding_out()
        questions = self._scored.as_text()
        return valid, division.without_copies(self._cache, tokenizer, scored, questions)

    def _shows_first_token(self) -> bool:
        """Whether training has what a text with no context follows. Given tokens may lack it."""
        first = self.tokenizer.with_start().first_token
        if first in (None, self.tokenizer.end_of_text):
            return True
        sources = (x for corpus in self.division.corpora for x in corpus.by_source()[:FEW_FILES])
        return any(first in source.read(0, _HEAD_TOKENS) for source in sources)

    def _learnt_tokenizer(self) -> Tokenizer:
        options, corpora = self._cache.options, list(map(_joined, self._train))
        size = bpe_size(self.config.tokenizer)
        assert size is not None

        def learn() -> Tokenizer:
            samples = [Sample(corpus, options, 1 / len(corpora)) for corpus in corpora]
            if not self._valid:
                for sample in samples:
                    sample.hide_ends()
            # What is held out shows only in tokens. If the tokenizer saw any, it is learnt again.
            while True:
                tokenizer = learn_tokenizer(samples, size)
                _, division = self._divided(tokenizer)
                has_seen = [
                    sample.hide_all_but(division.kept(n), division.corpora[n].stream, tokenizer)
                    for n, sample in enumerate(samples)
                ]
                if not any(has_seen):
                    return tokenizer

        groups = [*self._train, self._valid, [sources for _, sources in self._scored.texts]]
        stamps = [[stamp_inputs(own, options) for own in group] for group in groups]
        return self._cache.learnt([size, options, stamps, self._scored.as_text()], learn)

    def _require_unseen_by_tokenizer(self) -> None:
        """`prepare` keeps a text's end from the tokenizer, but knows of nothing else held out."""
        tails = (size_of(tail.part.spans) for tail in self.division.tails)
        held = len(self.valid.stream) if self.valid else sum(tails)
        suspects = _joined(self._valid)
        # A few stock paragraphs turn up on both sides of any large corpus.
        if 10 * size_of(self.division.copies) > held:
            suspects += _joined(list(map(_joined, self._train)))
        for source in suspects:
            name = source.kind == "store" and TokenStore.open(source.path).origin.get("tokenizer")
            require(
                bpe_size(name) is None,
                f"The tokenizer of {source} was learnt from text that this run scores, which "
                "would make the scores too good. Use the original text files as the data, and "
                f"set data.tokenizer={name}. Or run `loopjax prepare` twice: first on the "
                "training text alone, then on the held-out text with --tokenizer set to the "
                "folder that the first run wrote.",
            )

    def _validation(self) -> list[Validation]:
        weights = self.config.weights
        if self.valid:
            names, streams = self._valid_names, self.valid.by_source()
            shares: list[float] = list(map(len, streams))
            # The validation splits of the mixture's own folders are mixed as it is.
            mixed = dict(zip(map(_dataset, self.names), weights, strict=False))
            if sorted(map(_dataset, names)) == sorted(mixed):
                shares = [mixed[_dataset(name)] for name in names]
            return list(map(Validation, names, streams, shares))
        validation = []
        for source, name in enumerate(self.names):
            tails = [tail for tail in self.division.tails if tail.part.source == source]
            arrays = [array for tail in tails for array in self.division.stream(tail.part).arrays]
            share = weights[source] if weights else sum(tail.share for tail in tails)
            validation.append(Validation(name, TokenStream(arrays), share))
        return validation

    def _report(self, reason: str) -> None:
        totals = [sum(files) for corpus in self.division.corpora for _, files in corpus.sources]
        if not self.valid:
            for (name, stream, _), total in zip(self.validation, totals, strict=True):
                counts = f"{len(stream):,} of the {total:,}"
                logger.info("%s: holding out the last %s tokens of %s.", reason, counts, name)
        if copies := self.division.copies:
            logger.info(
                f"Leaving out {size_of(copies):,} tokens of data.train, in "
                f"{counted(len(copies), 'place')}: their text is also held out or scored."
            )


def _joined(named: list[list[Source]]) -> list[Source]:
    return [source for sources in named for source in sources]


def _dataset(name: str) -> str:
    return os.path.normpath(name.partition("@")[0])


def _require_apart(names: tuple[str, ...], cache: Path) -> None:
    for name, _ in map(without_split, map(os.path.expanduser, names)):
        may_be_folder = in_bucket(name) or os.path.isdir(name)
        require(
            not (may_be_folder and cache.resolve().is_relative_to(as_path(name).resolve())),
            f"The run folder lies inside the data folder {name}, so its files would be read as "
            "text. Move it out, or name the data files.",
        )
