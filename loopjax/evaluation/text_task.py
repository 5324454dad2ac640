"""The documents that `--task text` scores, read no further than its limit needs."""

from loopjax.data.documents import read_documents, read_pieces
from loopjax.data.sources import find_sources
from loopjax.data.tokenizer import Tokenizer

# Cutting a text can change its last few tokens, so this many more are read than are scored.
SPARE_TOKENS = 256
USUAL_CHARACTERS_A_TOKEN = 4


class TextTask:
    def __init__(self, path: str, limit: int | None) -> None:
        """A file that cannot be read is refused here, before any model is loaded."""
        self._limit = limit
        if limit is None:
            self._whole = list(read_documents(path))
        else:
            self._sources = find_sources(path)
            next(read_pieces(self._sources))

    def documents(self, tokenizer: Tokenizer, length: int) -> list[str]:
        """Enough for `limit` windows of `length`. The last may be cut, well past those windows."""
        if self._limit is None:
            return self._whole
        documents, text, windows, size = list[str](), "", self._limit, 0
        for piece in read_pieces(self._sources):
            text, wanted = text + piece.text, windows * length + SPARE_TOKENS
            size = max(size, USUAL_CHARACTERS_A_TOKEN * wanted)
            while size < len(text):
                if len(tokenizer.encode(text[:size])) >= wanted:
                    return [*documents, text[:size]]
                size *= 2
            if piece.ends_document:
                documents.append(text)
                windows -= -(-len(tokenizer.encode(text)) // length)
                text, size = "", 0
                if windows <= 0:
                    break
        return documents
