import argparse
import json
import logging
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from loopjax.cli import prepare as command
from loopjax.data import tokenizing
from loopjax.data.bpe import byte_level_spec
from loopjax.data.prepare import prepare
from loopjax.data.store import TokenStore
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError

from ..memory import peak_bytes

KILLED_WHILE_SAVING = """
import os, signal, sys
from loopjax.data.prepare import prepare, Tokenizer
Tokenizer.save = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
prepare(sys.argv[1], sys.argv[2], separator=" ")
"""


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text("one two")
    return tmp_path / "a.txt"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_command_writes_the_documented_format(text, out):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    command.run(parser.parse_args([str(text), f"--out={out}", "--separator= ", "--workers=1"]))
    assert np.fromfile(out / "tokens.bin", "<u2").tolist() == [*b"one", 256, *b"two", 256]
    manifest = json.loads((out / "store.json").read_text())
    assert [manifest[key] for key in ("version", "tokens", "documents")] == [1, 8, 2]


def test_a_format_is_named_where_the_suffix_does_not_say(tmp_path, out):
    (path := tmp_path / "part-0").write_text('{"text": "x"}')
    assert prepare(path, out).tokens.tolist() == [*b'{"text": "x"}', 256]
    assert prepare(path, out, format="jsonl").tokens.tolist() == [*b"x", 256]
    assert prepare(path.rename(tmp_path / "a.jsonl.07"), out).tokens.tolist() == [*b"x", 256]


@pytest.mark.parametrize(
    ("name", "flag", "message"),
    [
        ("a.txt", "--field=body", "--field .* would be ignored.*--format"),
        ("part-0", "--field=text", "--field .* would be ignored.*--format"),
        ("a.jsonl", "--separator=x", "--separator .* would be ignored"),
        ("a.parquet", "--format=csv", "--format .* would be ignored"),
        ("a.jsonl", "--format=xml", "Unknown format 'xml'"),
        ("a.jsonl.part1", "--workers=1", "Set --format .* to jsonl"),
        ("a.jsonl", "--field=body", "no field 'body'.*Choose one with --field"),
    ],
)
def test_a_wrong_option_is_named_as_the_command_spells_it(tmp_path, out, name, flag, message):
    (tmp_path / name).write_text('{"text": "x"}')
    command.add_arguments(parser := argparse.ArgumentParser())
    with pytest.raises(UserError, match=message):
        command.run(parser.parse_args([str(tmp_path / name), f"--out={out}", flag]))


def test_empty_and_null_rows_are_skipped_and_counted(tmp_path, out, caplog):
    rows = [{"text": text} for text in ("a", None, "", "b")]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with caplog.at_level(logging.INFO, "loopjax"):
        assert prepare(tmp_path / "a.jsonl", out).tokens.tolist() == [*b"a", 256, *b"b", 256]
    assert "Skipped 2 empty or null rows" in caplog.text


def test_ids_past_16_bits_are_kept(text, out):
    spec = byte_level_spec()
    filler = {f"x{index}": index for index in range(256, 70_000)}
    spec["model"]["vocab"] |= filler | {"<|endoftext|>": 70_000}
    spec["added_tokens"][0]["id"] = 70_000
    assert prepare(text, out, tokenizer=Tokenizer(spec)).tokens.tolist() == [*b"one two", 70_000]


def test_a_bpe_is_trained_on_the_spot(text, out):
    store = prepare(text, out, tokenizer="bpe:262")
    assert [store.tokenizer.decode([id]) for id in store.tokens] == ["one", " two", ""]
    with pytest.raises(UserError, match="at least 257"):
        prepare(text, out, tokenizer="bpe:8k")


def test_a_store_is_kept_until_its_input_changes(text, out):
    first = prepare(text, out)
    written = (out / "tokens.bin").stat().st_ino
    prepare(text, out)
    assert (out / "tokens.bin").stat().st_ino == written
    text.write_text("six")
    assert prepare(text, out).tokens.tolist() == [*b"six", 256]
    assert first.tokens.tolist() == [*b"one two", 256]


def test_a_store_inside_the_source_folder_is_not_read_as_text(text, out):
    assert prepare(text.parent, out).digest == prepare(text.parent, out).digest


def test_writers_to_one_folder_take_turns(text, out):
    with ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(lambda _: prepare(text, out), range(4)))
    assert [store.tokens.tolist() for store in stores] == [[*b"one two", 256]] * 4


@pytest.mark.parametrize("name", ["notes.txt", "store.json", "tokens.bin"])
def test_someone_elses_folder_is_left_alone(text, out, name):
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(UserError, match="new or empty folder"):
        prepare(text, out)
    with pytest.raises(UserError, match="Cannot write"):
        prepare(text, out / name)
    assert {path.name: path.read_text() for path in out.iterdir()} == {name: "mine"}


def test_bad_input_leaves_the_earlier_store(text, out):
    digest = prepare(text, out).digest
    text.write_bytes(b"caf\xe9")
    with pytest.raises(UserError, match="not UTF-8"):
        prepare(text, out)
    assert TokenStore.open(out).digest == digest


@pytest.mark.parametrize("over_a_store", [False, True])
def test_a_killed_prepare_is_refused_and_then_redone(text, out, over_a_store):
    if over_a_store:
        prepare(text, out)
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, text, out])
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(UserError, match="unfinished"):
        TokenStore.open(out)
    assert prepare(text, out).tokens.tolist() == [*b"one two", 256]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("tokens.bin", lambda data: data[:-2], "does not hold its 8 tokens"),
        ("store.json", lambda data: data.replace(b'n": 1', b'n": 2'), "format version 2"),
        ("store.json", lambda data: data[:50], "broken JSON"),
        ("store.json", lambda data: data.replace(b"uint16", b"object"), "damaged"),
        ("tokenizer.json", lambda data: data.replace(b'x": true', b'x": false'), "not the one"),
    ],
)
def test_a_damaged_store_is_refused_and_then_redone(text, out, name, damage, message):
    prepare(text, out)
    (out / name).write_bytes(damage((out / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        TokenStore.open(out).tokenizer.encode("")
    assert prepare(text, out).tokenizer.is_bytes


@pytest.mark.parametrize("merges", [[], [(b"o", b"n")]], ids=["bytes", "bpe"])
def test_memory_does_not_grow_with_one_long_document(text, out, merges, monkeypatch):
    monkeypatch.setattr(tokenizing, "_BATCH_CHARACTERS", 1 << 15)
    tokenizer = Tokenizer(byte_level_spec(merges))
    text.write_text("one two.")
    prepare(text, out.with_name("first"), tokenizer=tokenizer)  # Its imports take memory too.
    text.write_text("one two. " * 450_000)
    # Stands in for the library, whose Python integers take long to trace.
    tokenizer.encode_arrays = lambda texts: [np.frombuffer(t.encode(), np.uint8) for t in texts]
    # Each thread holds batches of its own, so more of them would tie the peak to the machine.
    peak = peak_bytes(lambda n: prepare(text, out / str(n), tokenizer=tokenizer, workers=1))
    assert peak < text.stat().st_size / 2
    store = TokenStore.open(out / "0")
    assert len(store) == text.stat().st_size + 1
