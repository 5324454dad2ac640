"""Special tokens in documents, and stored tokens whose tokenizer's files now say more."""

import json
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import errors

import loopjax
from loopjax import UserError, cli
from loopjax.data import tokenizing
from loopjax.data.bpe import byte_level_spec
from loopjax.data.config import DataConfig
from loopjax.data.documents import Piece
from loopjax.data.store import TokenStore
from loopjax.data.tokenizer import Tokenizer
from loopjax.tasks.text import TextData

END = "<|endoftext|>"


def read(tmp_path, **settings):
    config = DataConfig(**settings)
    return TextData(config, length=4, batch_size=1, seed=0, cache=tmp_path / "run" / "data")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(f"a{END}" * 40)
    return str(tmp_path / "text.txt")


@pytest.fixture
def folder(tmp_path):
    spec, folder = byte_level_spec(), tmp_path / "tokenizer"
    spec["added_tokens"].append(spec["added_tokens"][0] | {"id": 257, "content": "<stop>"})
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return folder


def test_documents_read_special_tokens_only_when_asked(text, tmp_path):
    out = tmp_path / "out"
    assert loopjax.prepare(text, out).tokens.tolist() == [*f"a{END}".encode() * 40, 256]
    cli.main(["prepare", text, "--out", str(out), "--special-tokens"])
    assert TokenStore.open(out).tokens.tolist() == [97, 256] * 40 + [256]
    asked, prepared = (
        read(tmp_path, train=text, special_tokens=True),
        read(tmp_path, train=str(out)),
    )
    assert asked.fingerprint == prepared.fingerprint != read(tmp_path, train=text).fingerprint
    with pytest.raises(UserError, match=r"data\.special_tokens would be ignored"):
        read(tmp_path, train=str(out), special_tokens=True)


def test_a_long_document_is_never_cut_inside_a_special_token():
    pieces = [Piece(part, False) for part in ("ab cd<|endof", "text|>")] * 300 + [Piece("", True)]
    with mock.patch.object(tokenizing, "SPAN_CHARACTERS", 301):
        [(ids, _)] = tokenizing.encode_pieces(pieces, Tokenizer.load("bytes"), special_tokens=True)
    assert ids.tolist() == [*b"ab cd", 256] * 300 + [256]


def test_a_token_from_another_file_changes_no_document(folder, tmp_path):
    before = Tokenizer.load(folder)
    (folder / "added_tokens.json").write_text('{"<new>": 258}')
    tokenizer = Tokenizer.load(folder)
    assert (tokenizer, tokenizer.encode("<new>")) == (before, list(b"<new>"))
    assert tokenizer.encode_prompts(["<new>"])[0].tolist() == [258]
    with pytest.raises(UserError, match="holds the token '<new>'"):
        list(tokenizing.encode_pieces([Piece("<new>", True)], tokenizer, special_tokens=True))


@pytest.mark.parametrize("holder", ["run", "store"])
def test_stored_tokens_keep_their_end_of_text(holder, folder, text, tmp_path):
    if holder == "store":
        text = str(loopjax.prepare(text, tmp_path / "store", tokenizer=folder).folder)
    before = read(tmp_path, train=text, tokenizer=str(folder))
    if holder == "run":
        before.tokenizer.save(tmp_path / "run")
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<stop>"}')
    assert Tokenizer.load(folder).end_of_text == 257
    assert read(tmp_path, train=text, tokenizer=str(folder)).fingerprint == before.fingerprint


def test_a_model_trained_with_anothers_tokenizer_stops_at_end_of_text(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": 257}')
    (folder / "config.json").write_text("Not a model's.")
    assert Tokenizer.load(folder).end_tokens == [257, 256]


@pytest.mark.parametrize("status", [404, 503])
def test_a_hub_that_lacks_a_file_or_does_not_answer(status, folder, monkeypatch):
    (folder / "chat_template.json").write_text('{"chat_template": "found"}')

    def cached(name, file):
        return str(folder / file) if (folder / file).exists() else None

    def download(name, file):
        if path := cached(name, file):
            return path
        cause = OSError()
        cause.response = mock.Mock(status_code=status)
        raise errors.LocalEntryNotFoundError("No answer") from cause

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: False)
    if status != 404:
        with pytest.raises(UserError, match=r"did not give tokenizer_config\.json"):
            Tokenizer.load("someone/tiny")
        # Once the cache knows which files do not exist, the hub is not needed.
        monkeypatch.setattr(
            huggingface_hub, "try_to_load_from_cache", lambda *file: cached(*file) or object()
        )
    assert Tokenizer.load("someone/tiny").config.templates == {"default": "found"}
