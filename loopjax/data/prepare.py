"""Tokenizes text once, into a store from which training reads at random."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from loopjax.data.bpe import SMALLEST_VOCABULARY
from loopjax.data.bpe_sample import Sample, learn_tokenizer
from loopjax.data.documents import TextOptions, read_pieces, report_skipped
from loopjax.data.formats import DEFAULT_FIELD, TypedField, require_format, require_options_apply
from loopjax.data.sources import Names, Source, by_file, find_sources
from loopjax.data.store import TokenStore, claim, marked_unfinished, write_store
from loopjax.data.tokenizer import Tokenizer
from loopjax.data.tokenizing import encode_pieces, one_thread_a_batch
from loopjax.errors import UserError, counted, require
from loopjax.storage.formats import json_digest
from loopjax.storage.paths import as_path, map_paths

logger = logging.getLogger("loopjax")


def prepare(
    sources: Names,
    out: str | Path,
    *,
    tokenizer: str | Path | Tokenizer = "bytes",
    field: str | None = None,
    separator: str | None = None,
    workers: int | None = None,
    format: str | None = None,
    special_tokens: bool = False,
) -> TokenStore:
    """Tokenizes text once, for training. A store made alike from unchanged files is kept.

    Args:
        sources: Files, folders, globs, `hf:NAME` or `tfds:NAME`.
        out: A folder that is new, empty or an earlier store.
        tokenizer: 'bytes', 'bpe:SIZE', a hub name or a path.
        field: The field or column that holds the text. None: `text`.
        separator: Divides plain text into documents. None: one document a file.
        workers: Threads that tokenize. None: one a core.
        format: 'text', 'jsonl', 'json', 'csv', 'tsv', 'parquet' or 'arrow', if no suffix says.
        special_tokens: Whether such text as `<|im_start|>` becomes its token.
    """
    require(workers is None or workers >= 1, f"workers must be at least 1, not {workers}.")
    out = as_path(out)
    field = DEFAULT_FIELD if field is None else TypedField(field)
    require_format(format or "")
    found = find_sources(sources, format=format or "", caller="prepare")
    require(found, "There is nothing to prepare. Name a file, a folder, a glob or a dataset.")
    require_options_apply([source.kind for source in found], field, separator, format, "prepare")
    options = TextOptions(field, separator or "", special_tokens)
    return prepare_sources(by_file(found), out, tokenizer, options, workers)


def prepare_sources(
    parts: Sequence[Sequence[Source]],
    out: Path,
    tokenizer: str | Path | Tokenizer,
    options: TextOptions,
    workers: int | None = None,
) -> TokenStore:
    """The store records how many tokens each of the `parts` has."""
    sources, size = [source for part in parts for source in part], bpe_size(tokenizer)
    if size is None and not isinstance(tokenizer, Tokenizer):
        tokenizer = Tokenizer.load(tokenizer)
    known = tokenizer if isinstance(tokenizer, Tokenizer) else None  # or it has yet to be learnt
    origin: dict[str, Any] = {
        "inputs": stamp_inputs(sources, options),
        "parts": [len(part) for part in parts],
        "tokenizer": known.fingerprint if known else tokenizer,
    }
    if known and known.start_tokens:
        origin["start_tokens"] = known.start_tokens
    if options.special_tokens:
        origin["special_tokens"] = known.prompt_fingerprint if known else tokenizer
    if (store := _reusable(out, origin)) is not None:  # Reading needs no lock.
        return store
    skipped: Counter[str] = Counter()
    with claim(out):
        if (store := _reusable(out, origin)) is not None:  # Made while this waited.
            return store
        with marked_unfinished(out):
            if known is None:
                assert size is not None
                sample = Sample(sources, options)
                sample.hide_ends()
                with one_thread_a_batch() if workers else nullcontext():
                    known = learn_tokenizer([sample], size)
            texts = (read_pieces(x, options.field, options.separator, skipped) for x in parts)
            threads = workers or _cores()
            encoded = (encode_pieces(x, known, options.special_tokens, threads) for x in texts)
            with one_thread_a_batch():
                write_store(out, encoded, known, origin)
        store = TokenStore.open(out)
    report_skipped(skipped)
    documents = counted(store.documents, "document")
    logger.info("Prepared %s tokens of %s in %s.", f"{len(store):,}", documents, out)
    return store


def _cores() -> int:
    """Those that this process may use, where the system tells."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _reusable(folder: Path, origin: dict[str, Any]) -> TokenStore | None:
    with suppress(UserError, FileNotFoundError):  # Absent, unfinished or damaged: make it again.
        store = TokenStore.open(folder)
        if store.origin == origin and store.tokenizer:
            logger.info("Using the %s tokens prepared in %s.", f"{len(store):,}", folder)
            return store
    return None


def bpe_size(tokenizer: object, key: str = "The tokenizer") -> int | None:
    """The SIZE of 'bpe:SIZE'; None for any other tokenizer."""
    if not isinstance(tokenizer, str) or tokenizer.partition(":")[0] != "bpe":
        return None
    size = tokenizer.partition(":")[2]
    require(
        size.isdecimal() and int(size) >= SMALLEST_VOCABULARY,
        f"{key} '{tokenizer}' needs a vocabulary size of at least {SMALLEST_VOCABULARY}, "
        "as in 'bpe:8192'.",
    )
    return int(size)


def stamp_inputs(sources: Sequence[Source], options: TextOptions) -> str:
    return json_digest([map_paths(Source.stamp, sources), options.field, options.separator])
