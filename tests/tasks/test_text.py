import gzip
import json
import logging
import os
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loopjax.data.bpe import byte_level_spec
from loopjax.data.config import DataConfig
from loopjax.data.prepare import prepare
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import UserError
from loopjax.tasks.text import TextData

DOCUMENTS = [f"Document {index}:\n\ncafé {'la' * index}\n" for index in range(12)]
TOKENS = [token for text in DOCUMENTS for token in [*text.encode(), 256]]
JSON_LINES = "".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text(JSON_LINES)
    (tmp_path / "valid.txt").write_text("Held apart: é.", encoding="utf-8")
    # Each id appears once, so a window tells where it came from.
    np.arange(200, dtype="<u2").tofile("count.bin")
    np.full(100, 250, "<u2").tofile("same.bin")


def load(train="a.jsonl", *, length=8, batch_size=4, seed=0, given=None, follow=False, **config):
    sizes = {"length": length, "batch_size": batch_size, "seed": seed, "read_only": follow}
    return TextData(DataConfig(train, **config), **sizes, cache="run/data", tokenizer=given)


def write_llm_c(name, magic, count, tokens):
    with open(name, "wb") as file:
        file.write(np.array([magic, 1, count] + [0] * 253, "<i4").tobytes() + tokens.tobytes())


def gather(batches, key="targets"):
    return np.concatenate([batch[key][batch["weights"] > 0] for batch in batches]).tolist()


def test_the_same_documents_give_the_same_batches_in_every_format(tmp_path):
    windows = [text.replace("\n", "\r\n") for text in DOCUMENTS]
    (tmp_path / "folder").mkdir()
    for index, text in enumerate(windows):
        (tmp_path / f"folder/{index:02}.txt").write_bytes(text.encode("utf-8-sig"))
    (tmp_path / "one.txt").write_text("<>".join(DOCUMENTS), encoding="utf-8")
    (tmp_path / "c4.JSON.GZ").write_bytes(gzip.compress(JSON_LINES.encode()))
    pq.write_table(pa.table({"text": windows, "id": range(12)}), "a.parquet", row_group_size=5)
    prepare("a.jsonl", "store")
    np.array(TOKENS, "<u2").tofile("nanogpt.bin")
    write_llm_c("llmc.bin", 20240520, len(TOKENS), np.array(TOKENS, "<u2"))
    expected = load()
    names = ["folder", "folder/*", "one.txt", "c4.JSON.GZ", "a.parquet", "store"]
    for name in [*names, "store/tokens.bin", "nanogpt.bin", "llmc.bin"]:
        data = load(name, separator="<>" if name == "one.txt" else "")
        assert data.fingerprint == expected.fingerprint, name
        np.testing.assert_equal(data.batch(3), expected.batch(3))


@pytest.mark.parametrize("length", [1, 3, 6, 8, 12, 199])
def test_an_epoch_has_each_window_once(length):
    count = 199 // length
    data = load("count.bin", valid="valid.txt", length=length, batch_size=count)
    for epoch in range(3):
        batch = data.batch(epoch)
        targets = np.sort(batch["targets"], axis=None)
        np.testing.assert_array_equal(targets, targets[0] + np.arange(count * length))
        np.testing.assert_array_equal(batch["targets"], batch["inputs"] + 1)


def test_epochs_and_seeds_differ_and_no_token_is_always_lost():
    data, other = (load("count.bin", valid="valid.txt", batch_size=24, seed=s) for s in (0, 1))
    orders = [data.batch(0), data.batch(1), other.batch(0)]
    assert len({tuple(np.argsort(batch["inputs"][:, 0])) for batch in orders}) == 3
    assert set(gather(map(data.batch, range(40)))) == set(range(1, 200))


def test_a_batch_is_the_same_whatever_the_hosts_and_the_way_there():
    data = load(mask_documents=True)
    hosts = [load(mask_documents=True).batches(50, rows) for rows in (slice(0, 1), slice(1, 4))]
    for step in range(50, 56):
        parts = [next(host) for host in hosts]
        joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        np.testing.assert_equal(joined, data.batch(step))
    integers = dict.fromkeys(("inputs", "targets", "segments", "positions"), np.int32)
    assert {key: array.dtype for key, array in joined.items()} == integers | {"weights": np.float32}


def test_a_host_may_hold_any_rows():
    data, rows = load(), np.array([3, 0, 2])
    np.testing.assert_equal(next(data.batches(5, rows))["inputs"], data.batch(5)["inputs"][rows])


@pytest.mark.parametrize(
    "settings",
    [{"train": "a.jsonl", "tokenizer": "bpe:270"}, {"train": "same.bin,a.jsonl,count.bin"}],
)
def test_other_hosts_use_what_the_first_prepared_and_write_nothing(tmp_path, settings):
    def cache():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("run/**/*")}

    with pytest.raises(UserError, match="first host should have written it"):
        load(follow=True, **settings)
    assert not (tmp_path / "run").exists()
    first = load(valid="valid.txt", **settings)
    before = cache()
    for name in ("a.jsonl", "valid.txt", "same.bin", "count.bin"):
        os.utime(name, (1, 1))
    other = load(valid="valid.txt", follow=True, **settings)
    assert (other.fingerprint, cache()) == (first.fingerprint, before)
    np.testing.assert_equal(other.batch(2), first.batch(2))


def test_another_host_with_other_tokens_is_refused():
    load("same.bin")
    np.full(99, 250, "<u2").tofile("same.bin")
    with pytest.raises(UserError, match="differs in size from the first host's"):
        load("same.bin", follow=True)


def test_sources_mix_by_weight_and_not_by_size():
    data = load("count.bin,same.bin", weights=(1, 3), batch_size=400)
    assert Counter(data.batch(7)["inputs"][:, 0] == 250) == {True: 300, False: 100}
    assert data.fingerprint == load("count.bin,same.bin", weights=(0.1, 0.3)).fingerprint
    assert data.fingerprint != load("count.bin,same.bin", weights=(1, 2)).fingerprint
    capped = load("count.bin,same.bin", weights=(1, 3), valid_tokens=6)
    assert gather(capped.validation_batches(2)) == [190, 191, 192, 193, 250, 250]


def test_sources_without_weights_are_read_end_to_end():
    data = load("same.bin,a.jsonl,count.bin", valid="valid.txt", length=len(TOKENS) + 299)
    assert data.batch(0)["targets"][0].tolist() == [250] * 99 + TOKENS + list(range(200))


@pytest.mark.parametrize(("length", "batch_size"), [(1, 1), (7, 3), (len(TOKENS), 1), (150, 9)])
def test_validation_counts_each_token_and_byte_once(length, batch_size):
    data = load("count.bin,count.bin", valid="a.jsonl", length=length)
    batches = list(data.validation_batches(batch_size))
    assert {array.shape for batch in batches for array in batch.values()} == {(batch_size, length)}
    assert gather(batches) == TOKENS
    assert gather(batches, "inputs") == [256, *TOKENS[:-1]]
    assert sum(batch["bytes"].sum() for batch in batches) == len("".join(DOCUMENTS).encode())


def test_held_out_tokens_are_announced_and_never_trained_on(caplog):
    with caplog.at_level(logging.INFO, "loopjax"):
        data = load("count.bin")
    assert "holding out the last 10 of the 200 tokens of count.bin" in caplog.text
    assert gather(data.validation_batches(1)) == list(range(190, 200))
    assert max(gather(map(data.batch, range(300)))) == 189
    assert data.fingerprint == load("count.bin", valid_tokens=3).fingerprint
    assert data.fingerprint != load("count.bin", valid="valid.txt").fingerprint


def test_documents_are_masked_from_each_other(tmp_path):
    (tmp_path / "short.txt").write_text("ab|c|def")
    data = load(valid="short.txt", separator="|", mask_documents=True, length=4)
    batch = next(data.validation_batches(2))
    assert batch["inputs"].tolist() == [[256, *b"ab", 256], [*b"c", 256, *b"de"]]
    assert batch["segments"].tolist() == [[0, 0, 0, 1], [0, 1, 1, 1]]
    assert batch["positions"].tolist() == [[0, 1, 2, 0], [0, 0, 1, 2]]


def test_raw_text_is_prepared_once_and_a_change_is_noticed(tmp_path, caplog):
    first = load(tokenizer="bpe:270")
    with caplog.at_level(logging.INFO, "loopjax"):
        caplog.clear()
        assert load(tokenizer="bpe:270").fingerprint == first.fingerprint
    assert "Prepared" not in caplog.text and "Training" not in caplog.text
    (tmp_path / "a.jsonl").write_text(JSON_LINES.replace("11", "99"))
    assert load(given=first.tokenizer).fingerprint != first.fingerprint
    before = load("same.bin").fingerprint
    np.full(101, 251, "<u2").tofile("same.bin")
    assert load("same.bin").fingerprint != before


def test_llm_c_shards_keep_their_32_bit_ids():
    spec = byte_level_spec()
    spec["model"]["vocab"] |= {f"x{index}": index for index in range(257, 70_000)}
    ids = np.arange(69_900, 70_000, dtype="<u4")
    write_llm_c("llama.bin", 20240801, 100, ids)
    given = Tokenizer(spec)
    with pytest.raises(UserError, match="token id 69999"):
        load("llama.bin")
    data = load("count.bin", valid="llama.bin", given=given)
    assert gather(data.validation_batches(2)) == ids.tolist()


def test_an_option_may_serve_only_some_of_the_sources(tmp_path):
    (tmp_path / "shard").write_text(JSON_LINES.replace('"text"', '"body"'))
    data = load("count.bin,shard", valid="shard", field="body", format="jsonl")
    assert gather(data.validation_batches(2)) == TOKENS
    (tmp_path / "ids").write_bytes((tmp_path / "count.bin").read_bytes())
    assert load("ids", format="bin").fingerprint == load("count.bin").fingerprint


def test_a_store_brings_its_tokenizer():
    store = prepare("a.jsonl", "store", tokenizer="bpe:270")
    data = load("store", valid="valid.txt")
    assert data.tokenizer == store.tokenizer == load("store", tokenizer="bpe:270").tokenizer
    assert data.tokenizer.decode(gather(data.validation_batches(1))) == "Held apart: é."
    assert data.fingerprint == load(tokenizer="store", valid="valid.txt").fingerprint
    with pytest.raises(UserError, match="store was prepared with another tokenizer"):
        load("store", given=Tokenizer.load("bytes"))


def test_with_no_source_it_trains_on_python_and_says_so(caplog):
    with caplog.at_level(logging.INFO, "loopjax"):
        data = load("", length=256, batch_size=64)
    assert "No data.train" in caplog.text
    assert int(re.search(r"Prepared ([\d,]+) tokens", caplog.text)[1].replace(",", "")) > 1_000_000
    assert "def " in data.tokenizer.decode(gather([data.batch(0)]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": "valid.txt", "length": 14}, "valid.txt has 14 tokens once 2 .* needs 15"),
        ({"train": "gpt2.bin"}, "gpt2.bin holds the token id 50256, beyond the vocabulary of 257"),
        ({"valid": "gpt2.bin"}, "gpt2.bin holds the token id 50256"),
        ({"train": "odd.bin"}, "odd.bin has an odd number of bytes"),
        ({"train": "wide.bin"}, "wide.bin seems to hold ids of 32 bits"),
        ({"train": "."}, "files of several kinds .*a.jsonl; count.bin"),
        ({"train": "cut.bin"}, "cut.bin is shorter than its header says: it holds 99 .* not 100"),
        ({"train": "joined.bin"}, "joined.bin is longer than its header says"),
        ({"train": "weights.bin"}, "llm.c's file of weights"),
        ({"field": "body"}, "no field 'body'.*Choose one with data.field.$"),
        ({"train": "valid.txt", "field": "body"}, "data.field would be ignored.*data.format"),
        ({"separator": "|"}, "data.separator would be ignored"),
        ({"train": "", "separator": "|"}, "data.separator would be ignored"),
        ({"train": "count.bin", "format": "csv"}, "data.format would be ignored"),
        ({"format": "jsonlines"}, "Did you mean 'jsonl'"),
        ({"train": "run"}, "run folder lies inside the data folder"),
        ({"valid": "absent.txt"}, "absent.txt does not exist"),
        ({"train": "count.bin", "tokenizer": "bpe:300"}, "trains a new tokenizer"),
        ({"tokenizer": "bpe"}, "data.tokenizer 'bpe' needs a vocabulary size"),
        ({"weights": (1, 2)}, "data.weights .* 2 for 1"),
        ({"weights": (0,)}, "data.weights needs a weight that is greater than 0"),
        ({"weights": (float("nan"),)}, "data.weights must be a list, each item a finite"),
        ({"train": 3}, "data.train must be text"),
        ({"field": ""}, "data.field"),
        ({"valid_tokens": -1}, "data.valid_tokens"),
        ({"mask_documents": "no"}, "data.mask_documents"),
    ],
)
def test_bad_data_stops_at_construction(tmp_path, settings, message):
    np.array([*range(99), 50256], "<u2").tofile("gpt2.bin")
    np.arange(99, dtype="<u4").tofile("wide.bin")
    write_llm_c("cut.bin", 20240801, 100, np.arange(99, dtype="<u4"))
    write_llm_c("joined.bin", 20240520, 50, np.arange(99, dtype="<u2"))
    write_llm_c("weights.bin", 20240326, 1024, np.arange(99, dtype="<u2"))
    (tmp_path / "odd.bin").write_bytes(b"abc")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.txt").write_text("notes")
    with pytest.raises(UserError, match=message):
        load(**settings)


def test_importing_loads_no_heavy_library():
    heavy = {"jax", "flax", "grain", "pyarrow", "tensorflow_datasets", "backports.zstd"}
    code = f"import sys, loopjax.tasks.text; assert not sys.modules.keys() & {heavy}"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("name", "modules", "package"),
    [
        ("a.parquet", ["pyarrow"], "pyarrow"),
        ("a.arrow", ["pyarrow"], "pyarrow"),
        ("a.txt.zst", ["backports.zstd", "compression.zstd"], "backports.zstd"),
        ("tfds:stories", ["tensorflow_datasets"], "tensorflow-datasets"),
        ("a.jsonl", ["grain"], "grain"),
    ],
)
def test_a_missing_package_is_named(tmp_path, monkeypatch, name, modules, package):
    (tmp_path / name).write_text(JSON_LINES)
    monkeypatch.delitem(sys.modules, "loopjax.data.tfds", raising=False)
    monkeypatch.delattr(sys.modules["loopjax.data"], "tfds", raising=False)
    for module in modules:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=f"pip install {package}"):
        load(name).batch(0)
