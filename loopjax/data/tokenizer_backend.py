"""The `tokenizers` library, before and after its version 1.0."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tokenizers
from jaxtyping import Int

# Version 1.0 changed the interface, and `transformers` still requires the older one.
_COMPILES = hasattr(tokenizers.Tokenizer, "compile")

Ids = Int[np.ndarray, " _tokens"]


class Backend:
    def __init__(self, spec: dict[str, Any], reads_special: bool) -> None:
        library: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._spells_special = not reads_special
        if not _COMPILES:
            library.encode_special_tokens = self._spells_special
        self._library = library.compile() if _COMPILES else library

    def encode(self, texts: Sequence[str], add_special: bool) -> list[Ids]:
        if _COMPILES:
            encodings = self._library.encode_batch(
                list(texts),
                add_special_tokens=add_special,
                encode_special_tokens=self._spells_special,
            )
            return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        encodings = self._library.encode_batch_fast(list(texts), add_special_tokens=add_special)
        return [np.array(encoding.ids, np.int64) for encoding in encodings]

    def decode(self, ids: list[int], special: bool) -> str:
        return self._library.decode(ids, skip_special_tokens=not special)


@contextmanager
def encoding_threads(count: int | None) -> Iterator[None]:
    """Limits the threads that encode a batch. None leaves the default, one for each core."""
    library: Any = tokenizers
    if count is None:
        yield
    elif _COMPILES:
        before = library.get_max_threads()
        library.set_max_threads(count)
        try:
            yield
        finally:
            library.set_max_threads(before)
    else:
        # The older library reads this once, when it first encodes a batch.
        os.environ["RAYON_NUM_THREADS"] = str(count)
        yield
