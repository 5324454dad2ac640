"""Opens a run's sources as token streams, preparing raw text in the run's cache."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import numpy as np

from loopjax.data.documents import TextOptions
from loopjax.data.files import read_json
from loopjax.data.prepare import bpe_size, prepare_sources
from loopjax.data.sources import Source, by_file
from loopjax.data.store import StoredTokens, TokenStore, open_bin
from loopjax.data.stream import Span, TokenStream
from loopjax.data.tokenizer import CONFIG_FILE, SPEC_FILE, Tokenizer
from loopjax.errors import UserError, require
from loopjax.storage.formats import json_digest
from loopjax.storage.paths import locked, map_paths, write_whole

logger = logging.getLogger("loopjax")

_SCAN_TOKENS = 1 << 22

# The largest id and the digest of a .bin file, which does not record them itself.
Note = dict[str, Any]
MARK_TOKENS = 256


@dataclass(frozen=True)
class Corpus:
    """Sources that are read end to end, with a digest of each run of their tokens."""

    stream: TokenStream
    digests: list[str]
    # For each name that the user gave: its first token, and the tokens of each of its files.
    sources: list[tuple[int, list[int]]]

    def by_source(self) -> list[TokenStream]:
        return [self.stream.slice(start, start + sum(files)) for start, files in self.sources]

    def file_marks(self) -> frozenset[str]:
        """Tell one file from another by its size and a few of its tokens, whatever joins it."""
        sizes = [size for _, files in self.sources for size in files if size]
        middles = (end - size // 2 for end, size in zip(accumulate(sizes), sizes, strict=True))
        return frozenset(
            json_digest([size, self.stream.read(at, at + min(size // 2, MARK_TOKENS)).tolist()])
            for at, size in zip(middles, sizes, strict=True)
        )


@dataclass(frozen=True)
class CorpusCache:
    """Keeps whatever is slow to derive from a run's sources, until they change."""

    folder: Path
    options: TextOptions
    # Another host has filled the folder. Its stamps say nothing of this host's copies of the files.
    read_only: bool = False

    def choose_tokenizer(self, name: str, sources: Sequence[Source]) -> Tokenizer | None:
        """None if it has yet to be learnt."""
        stores = [TokenStore.open(source.path) for source in sources if source.kind == "store"]
        if not name:
            return stores[0].tokenizer if stores else Tokenizer.load("bytes")
        if bpe_size(name) is None:
            return Tokenizer.load(name)
        if stores and stores[0].origin.get("tokenizer") == name:
            return stores[0].tokenizer
        for source in sources:
            require(
                not source.is_tokenized,
                f"data.tokenizer={name} trains a new tokenizer, but {source} holds the tokens of "
                "another tokenizer. Name the original text, or set data.tokenizer to the "
                "tokenizer that made those tokens.",
            )
        if self.read_only:  # Every store holds the tokenizer that made it.
            return TokenStore.open(self._left_by_first_host("train-0")).tokenizer
        return None

    def learnt(self, key: object, learn: Callable[[], Tokenizer]) -> Tokenizer:
        folder = self._entry("bpe", key)
        saved_last = folder / CONFIG_FILE
        if not saved_last.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with locked(self.folder / ".lock"):
                if not saved_last.exists():
                    learn().save(folder)
        return Tokenizer.load(folder)

    def copies(self, key: object, find: Callable[[], list[list[Span]]]) -> list[list[Span]]:
        """What `find` once gave. `key` holds no path or time, so every host has the same."""
        file = self._entry("overlap", key).with_suffix(".json")
        if self.read_only:
            self._left_by_first_host(file.name)
        elif not file.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            write_whole(file, json.dumps({"overlap": find()}))
        return read_json(file)["overlap"]

    def as_stored(self, tokenizer: Tokenizer, sources: Sequence[Source]) -> Tokenizer:
        """With the end of text of a run or store whose files were read otherwise."""
        if len(set(tokenizer.config.document_ends)) > 1:
            stores = (source.path for source in sources if source.kind == "store")
            for folder in (self.folder.parent, *stores):
                if (folder / SPEC_FILE).exists():
                    stored = Tokenizer.load(folder)
                    if folder == self.folder.parent and stored.end_of_text is None:
                        continue  # That run's documents ran into each other: it cannot go on so.
                    if (earlier := tokenizer.ending_like(stored)) == stored:
                        return earlier
        return tokenizer

    def open(self, named: Sequence[Sequence[Source]], tokenizer: Tokenizer, slot: str) -> Corpus:
        """`named` has the files of each name that the user gave."""
        parts = [(index, part) for index, own in enumerate(named) for part in by_file(own)]
        bins = self._open_bins([part[0] for _, part in parts if part[0].kind == "bin"], slot)
        runs: list[tuple[StoredTokens, str]] = []
        sizes: list[list[int]] = [[] for _ in named]
        for is_tokenized, group in groupby(parts, lambda pair: pair[1][0].is_tokenized):
            owners, files = zip(*group, strict=True)
            if not is_tokenized:
                store = self._prepared(files, f"{slot}.{len(runs)}" if runs else slot, tokenizer)
                runs.append((store.tokens, store.digest))
                for owner, size in zip(owners, store.parts, strict=True):
                    sizes[owner].append(size)
                continue
            for owner, [source] in zip(owners, files, strict=True):
                if source.kind == "store":
                    store = _checked_store(source.path, tokenizer)
                    runs.append((store.tokens, store.digest))
                    sizes[owner] += store.parts
                else:
                    runs.append(_checked_bin(source, *bins[source], tokenizer))
                    sizes[owner].append(len(runs[-1][0]))
        arrays, digests = zip(*runs, strict=True)
        starts = accumulate(map(sum, sizes), initial=0)
        return Corpus(TokenStream(arrays), list(digests), list(zip(starts, sizes, strict=False)))

    def _prepared(
        self, parts: Sequence[Sequence[Source]], name: str, tokenizer: Tokenizer
    ) -> TokenStore:
        if self.read_only:
            return _checked_store(self._left_by_first_host(name), tokenizer)
        return prepare_sources(parts, self.folder / name, tokenizer, self.options)

    def _open_bins(
        self, sources: Sequence[Source], slot: str
    ) -> dict[Source, tuple[StoredTokens, Note]]:
        if not sources:
            return {}
        arrays = map_paths(open_bin, [s.path for s in sources])
        lengths, index = list(map(len, arrays)), f"{slot}.bins.json"
        if self.read_only:
            listed = read_json(self._left_by_first_host(index))
            require(
                listed["tokens"] == lengths,
                f"This host's copy of {', '.join(map(str, sources))} differs in size from the "
                "first host's. Give every host the same files.",
            )
            notes = listed["notes"]
        else:
            self.folder.mkdir(parents=True, exist_ok=True)
            stamps = map_paths(Source.stamp, sources)
            files = [self._entry("bin", stamp).with_suffix(".json") for stamp in stamps]
            known = zip(files, arrays, map_paths(_known_note, files), strict=True)
            notes = [note or _scan(tokens, file) for file, tokens, note in known]
            write_whole(self.folder / index, json.dumps({"tokens": lengths, "notes": notes}))
        return dict(zip(sources, zip(arrays, notes, strict=True), strict=True))

    def _left_by_first_host(self, name: str) -> Path:
        require(
            (self.folder / name).exists(),
            f"{self.folder / name} does not exist, though the first host should have written it. "
            "Put the run folder where every host sees it: in a bucket, or on a shared disk.",
        )
        return self.folder / name

    def _entry(self, kind: str, key: object) -> Path:
        return self.folder / f"{kind}-{json_digest(key)[:16]}"


def _known_note(file: Path) -> Note | None:
    with suppress(UserError):
        return read_json(file)
    return None


def _scan(tokens: StoredTokens, file: Path) -> Note:
    largest, digest = 0, hashlib.sha256()
    for start in range(0, len(tokens), _SCAN_TOKENS):
        block = np.asarray(tokens[start : start + _SCAN_TOKENS])
        largest = max(largest, int(np.max(block)))
        digest.update(block.data)
    note = {"largest": largest, "sha256": digest.hexdigest()}
    file.write_text(json.dumps(note))
    return note


def _checked_store(folder: Path, tokenizer: Tokenizer) -> TokenStore:
    store = TokenStore.open(folder)
    require(
        store.tokenizer_fingerprint == tokenizer.fingerprint,
        f"{folder} was prepared with another tokenizer than this run's, which has "
        f"{tokenizer.vocab_size:,} tokens. Run `loopjax prepare` with the same tokenizer for every "
        "source. Then set data.tokenizer to that tokenizer, or leave the key empty.",
    )
    return store


def _checked_bin(
    source: Source, tokens: StoredTokens, note: Note, tokenizer: Tokenizer
) -> tuple[StoredTokens, str]:
    require(
        note["largest"] < tokenizer.vocab_size,
        f"{source} holds the token id {note['largest']}, beyond the vocabulary of "
        f"{tokenizer.vocab_size}. Set data.tokenizer to the one that made it "
        "(nanoGPT uses openai-community/gpt2).",
    )
    if tokenizer.is_bytes:
        logger.info("Reading the ids in %s as bytes; data.tokenizer can say otherwise.", source)
    return tokens, note["sha256"]
