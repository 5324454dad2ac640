import os
import random
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loopjax.data import tokenizing
from loopjax.data.bpe import byte_level_spec, learn_merges
from loopjax.data.documents import Piece
from loopjax.data.prepare import prepare
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError

PARTS = [
    "the",
    " ",
    "  ",
    "\n",
    "\n\n",
    "it's",
    "'ll",
    "1234",
    "猫",
    "。",
    "=" * 150,
    "a" * 150,
    "_",
]


def random_text(seed, parts):
    return "".join(random.Random(seed).choices(PARTS, k=parts))


@cache
def make_tokenizer(kind):
    if kind == "byte-level":
        return Tokenizer(byte_level_spec(learn_merges([random_text(0, 2000)], 400)))
    # As Llama 2's: a space goes before the text, and merges may cross the ends of words.
    merges = [["e", "▁"], ["t", "h"], ["th", "e▁"], ["▁", "▁"], ["a", "a"], ["=", "="], ["4", "\n"]]
    tokens = ["</s>", *sorted(set("▁".join(PARTS))), *map("".join, merges)]
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    vocab = {token: index for index, token in enumerate(tokens)}
    return Tokenizer(
        {
            "version": "1.0",
            "normalizer": {"type": "Sequence", "normalizers": steps},
            "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        }
    )


@pytest.mark.parametrize("kind", ["byte-level", "prefixed"])
@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(seed=st.integers(0, 1000), size=st.integers(1, 3000))
def test_documents_in_pieces_get_the_ids_of_the_whole(kind, seed, size):
    tokenizer = make_tokenizer(kind)
    texts = [random_text(seed, 300), "the", "a" * 900 + random_text(seed + 1, 40)]
    pieces = [
        Piece(text[start : start + size], start + size >= len(text))
        for text in texts
        for start in range(0, len(text), size)
    ]
    with mock.patch.multiple(tokenizing, SPAN_CHARACTERS=200, _BATCH_CHARACTERS=1500):
        blocks, ended = zip(*tokenizing.encode_pieces(pieces, tokenizer), strict=True)
    expected = [id for text in texts for id in [*tokenizer.encode(text), tokenizer.end_of_text]]
    assert np.concatenate(blocks).tolist() == expected
    assert sum(ended) == 3 < len(blocks)


@pytest.mark.skipif("LOOPJAX_TEST_DATA" not in os.environ, reason="LOOPJAX_TEST_DATA is not set")
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_long_real_file_gets_the_ids_of_the_whole(tmp_path, name):
    try:
        tokenizer = Tokenizer.load(name)
    except UserError:
        pytest.skip(f"Cannot download {name}")
    path = Path(os.environ["LOOPJAX_TEST_DATA"], "text/wikitext-2-raw/wiki.test.raw")
    store = prepare(path, tmp_path, tokenizer=tokenizer)
    assert store.tokens[:-1].tolist() == tokenizer.encode(path.read_text(encoding="utf-8"))
