import json
from functools import cache

import huggingface_hub
import numpy as np
import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError

GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"


@cache
def load(name):
    try:
        return Tokenizer.load(name)
    except UserError as error:
        if "hub did not give it" not in str(error):
            raise
        pytest.skip(f"Cannot download {name}")


def test_a_sentencepiece_vocabulary_counts_the_bytes_of_its_text(tmp_path):
    pieces = ["</s>", "\u2581caf", "é", "\u2581", *(f"<0x{n:02X}>" for n in range(256))]
    model = tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, [], byte_fallback=True)
    tokenizers.Tokenizer(model).save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer.load(tmp_path).token_bytes[[1, 2, 3, 4 + ord("!")]].sum() == len(
        " café !".encode()
    )


def test_bytes_are_their_own_ids_here_and_in_the_saved_file(tmp_path):
    tokenizer = load("bytes")
    text = "".join(map(chr, range(0x800))) + "猫🙂"
    assert (tokenizer.vocab_size, tokenizer.end_of_text) == (257, 256)
    assert tokenizer.encode(text) == list(text.encode())
    tokenizer.save(tmp_path)
    library = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert library.encode(text).ids == list(text.encode())
    assert Tokenizer.load(tmp_path).is_bytes


def test_decoding_survives_whatever_a_model_samples():
    assert load("bytes").decode(np.array([104, 256, 300, 0xC3, 105])) == "h\ufffdi"


def test_published_ids():
    assert list(map(load(GPT2).encode, ["Hello world", ""])) == [[15496, 995], []]
    assert (load(GPT2).vocab_size, load(GPT2).end_of_text) == (50257, 50256)
    assert (load(SMOLLM).vocab_size, load(SMOLLM).end_of_text) == (49152, 0)


@pytest.mark.parametrize("name", ["bytes", GPT2, SMOLLM])
@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(text=st.text(st.characters(codec="utf-8", min_codepoint=32, max_codepoint=0x1FAFF)))
@example(text="a <|endoftext|>\n<|im_start|> b")
def test_text_comes_back_and_its_bytes_add_up(name, text):
    tokenizer = load(name)
    ids = tokenizer.encode(text)
    assert tokenizer.end_of_text not in ids
    assert tokenizer.decode(ids) == text
    assert tokenizer.token_bytes[[*ids, tokenizer.end_of_text]].sum() == len(text.encode())


def test_saving_keeps_identity(tmp_path):
    load(GPT2).save(tmp_path)
    assert len({load(GPT2), Tokenizer.load(tmp_path / "tokenizer.json"), load("bytes")}) == 2


def test_a_files_truncation_padding_and_end_token(tmp_path):
    spec = {
        "version": "1.0",
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 9}, "pad_id": 0},
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "END": 2}, "unk_token": "?"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec), encoding="utf-8-sig")
    assert Tokenizer.load(tmp_path).encode("a a b a") == [1, 1, 0, 1]
    assert Tokenizer.load(tmp_path).end_of_text is None
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "END"}}')
    assert Tokenizer.load(tmp_path).end_of_text == 2


def test_what_is_no_tokenizer_is_refused(tmp_path, monkeypatch):
    def unreachable(*args):
        raise ConnectionError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    (tmp_path / "vocab.json").write_text('{"a": 0}')
    for name, message in [
        (tmp_path, "holds no tokenizer.json"),
        (tmp_path / "vocab.json", "not a usable Hugging Face tokenizer"),
        ("absent/tokenizer.json", "does not exist"),
        ("byte", "hub did not give it .offline.*'bytes'"),
    ]:
        with pytest.raises(UserError, match=message):
            Tokenizer.load(name)
