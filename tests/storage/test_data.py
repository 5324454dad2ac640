import bz2
import gzip
import json
import lzma
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loopjax.data import tokenizing
from loopjax.data.config import DataConfig
from loopjax.data.documents import read_pieces
from loopjax.data.prepare import prepare
from loopjax.data.sources import find_sources
from loopjax.data.store import TokenStore
from loopjax.errors import UserError
from loopjax.evaluation.benchmarks.reading import read_benchmark
from loopjax.storage import buckets
from loopjax.tasks.text import TextData

DOCUMENTS = [f"Document {index}: café {'la' * index}\n" for index in range(12)]
TOKENS = np.array([token for text in DOCUMENTS for token in [*text.encode(), 256]], "<u2")
WIDE_TOKENS = TOKENS.astype("<u4").tobytes()
JSON_LINES = "".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS).encode()


def load(train, *, cache="gs://bucket/run/data", read_only=False, **config):
    sizes = {"length": 8, "batch_size": 16, "seed": 0}
    return TextData(DataConfig(train, **config), **sizes, cache=cache, read_only=read_only)


def parquet(columns):
    pq.write_table(pa.table(columns), sink := pa.BufferOutputStream(), row_group_size=5)
    return sink.getvalue().to_pybytes()


def arrow(columns):
    table = pa.table(columns)
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table, max_chunksize=5)
    return sink.getvalue().to_pybytes()


@pytest.fixture
def local(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(JSON_LINES)
    return lambda **config: load(str(tmp_path / "a.jsonl"), cache=tmp_path / "cache", **config)


def test_every_kind_of_source_gives_the_batches_of_a_local_file(store, local, tmp_path):
    files = {
        "a.jsonl.gz": gzip.compress(JSON_LINES),
        "a.jsonl.zst": pa.compress(JSON_LINES, "zstd", asbytes=True),
        "a.parquet": parquet({"id": range(12), "text": DOCUMENTS}),
        "a.jsonl.xz": lzma.compress(JSON_LINES),
        "a.csv.bz2": bz2.compress("".join(["text\n", *(f'"{d}"\n' for d in DOCUMENTS)]).encode()),
        "a.bin": TOKENS.tobytes(),
        "wide.bin": struct.pack("<3i1012x", 20240801, 7, len(TOKENS)) + WIDE_TOKENS,
        "hub/data/train-00000-of-00001.parquet": parquet({"text": DOCUMENTS}),
        "hub/data/test-00000-of-00001.parquet": parquet({"text": ["Held out."]}),
        "saved/state.json": b'{"_data_files": [{"filename": "0.arrow"}]}',
        "saved/0.arrow": arrow({"text": DOCUMENTS}),
        "shards/0.bin": np.array([20240520] + [0] * 255, "<i4").tobytes() + TOKENS[:50].tobytes(),
        "shards/1.bin": TOKENS[50:].tobytes(),
    } | {f"text/{n // 10}/{n}.txt": text.encode() for n, text in enumerate(DOCUMENTS)}
    for name, content in files.items():
        store.put(name, content)
    prepare(tmp_path / "a.jsonl", "gs://bucket/store")
    assert store.objects["store/tokens.bin"] == TOKENS.tobytes()
    expected = local()
    for name in [
        *list(files)[:7],
        "hub",
        "hub@train",
        "saved",
        "shards",
        "text",
        "text/**/*.txt",
        "store",
    ]:
        data = load(f"gs://bucket/{name}")
        assert data.fingerprint == expected.fingerprint or name in ("shards", "wide.bin")
        np.testing.assert_equal(data.batch(3), expected.batch(3))
        np.testing.assert_equal(*(list(d.validation_batches(1)) for d in (data, expected)))


def test_a_host_reads_only_its_rows_and_all_at_once(store):
    store.put("big.bin", (np.arange(500_000) % 251).astype("<u2").tobytes())
    load("gs://bucket/big.bin")
    store.reads.clear()
    data = load("gs://bucket/big.bin", read_only=True)
    assert sum(size for _, size in store.reads) < 10_000
    store.reads.clear()
    store.latency = 0.3
    batch = data.batch(5, np.arange(0, 16, 2))
    assert store.reads == [("big.bin", 2 * 9)] * 8 and store.most_waiting > 4
    np.testing.assert_array_equal(batch["targets"], (batch["inputs"] + 1) % 251)

    store.latency = 0
    store.put("big.bin", bytes(1_000_000))
    with pytest.raises(OSError, match="replaced or deleted while in use"):
        data.batch(6)


def test_raw_text_is_prepared_once_and_a_change_is_noticed(store, local):
    store.put("a.jsonl", JSON_LINES)
    first = load("gs://bucket/a.jsonl", tokenizer="bpe:270")
    store.read_only = True
    for read_only in (False, True):
        again = load("gs://bucket/a.jsonl", tokenizer="bpe:270", read_only=read_only)
        assert again.fingerprint == first.fingerprint
    assert local(tokenizer="bpe:270").fingerprint == first.fingerprint
    assert local(tokenizer="gs://bucket/run/data/train-0").fingerprint == first.fingerprint
    store.read_only = False
    store.put("a.jsonl", JSON_LINES.replace(b"11", b"99"))
    assert load("gs://bucket/a.jsonl", tokenizer="bpe:270").fingerprint != first.fingerprint


def test_text_streams_through_and_a_late_fault_leaves_the_earlier_store(store, monkeypatch):
    monkeypatch.setattr(buckets, "BLOCK_BYTES", 1 << 18)
    monkeypatch.setattr(tokenizing, "_BATCH_CHARACTERS", 1 << 15)
    text = b"one two\n" * 150_000
    store.put("a.txt", text)
    digest = prepare("gs://bucket/a.txt", "gs://bucket/store").digest
    assert np.frombuffer(store.objects["store/tokens.bin"], "<u2").tolist() == [*text, 256]
    reads = [size for name, size in store.reads if name == "a.txt"]
    assert sum(reads) == len(text) and len(reads) <= 5 and max(reads) <= 2 << 18

    store.put("a.txt", text + b"caf\xe9")
    with pytest.raises(UserError, match="line 150001: the text is not UTF-8"):
        prepare("gs://bucket/a.txt", "gs://bucket/store")
    assert TokenStore.open("gs://bucket/store").digest == digest and not store.uploads
    assert len(store.objects["store/tokens.bin"]) == 2 * len(text) + 2


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        ("bucket/no.txt", "bucket/out", r"gs://bucket/no.txt does not exist\.$"),
        ("absent/*.txt", "bucket/out", "matches nothing"),
        ("private/a.txt", "bucket/out", "credentials"),
        ("bucket/text/a.txt", "absent/out", "There is no bucket absent"),
        ("bucket/text/a.txt", "private/out", "credentials"),
        ("bucket/text/a.txt", "bucket/text", "new or empty folder"),
        ("bucket/text/a.txt", "bucket/text/a.txt", "is a file"),
    ],
)
def test_a_mistake_is_named(store, source, out, message):
    store.put("text/a.txt", b"text")
    with pytest.raises((UserError, OSError), match=message):
        prepare(f"gs://{source}", f"gs://{out}")
    assert list(store.objects) == ["text/a.txt"]


def test_a_run_folder_inside_the_data_is_refused(store):
    store.put("run/a.jsonl", JSON_LINES)
    with pytest.raises(UserError, match="run folder lies inside the data folder"):
        load("gs://bucket/run")


def test_task_files(store):
    row = {"goal": "Boil it", "sol1": "Use heat.", "sol2": "Use ice."}
    store.put("piqa/valid.jsonl", json.dumps(row).encode())
    store.put("piqa/valid-labels.lst", b"1\n")
    store.put("piqa/0.parquet", parquet({k: [v] for k, v in (row | {"label": 1}).items()}))
    for name in ("valid.jsonl", "*.parquet"):
        [benchmark] = read_benchmark("piqa", f"gs://bucket/piqa/{name}")
        assert [item.gold for item in benchmark.items] == [1]

    request = {"context": "Q", "continuation": " A"}
    row = {"task_name": "t", "doc_id": 0, "idx": 0, "request": request}
    for variant in "ab":
        store.put(f"olmes/t/{variant}/requests.jsonl", json.dumps(row).encode())
    names = [benchmark.task for benchmark in read_benchmark("olmes", "gs://bucket/olmes")]
    assert names == ["olmes/t/a", "olmes/t/b"]


def test_a_tfds_folder(store, upload, tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
    features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
    features.save_config(tmp_path)
    records = [features.serialize_example({"text": text}) for text in DOCUMENTS]
    shard = b"".join(struct.pack("<QI", len(r), 0) + r + bytes(4) for r in records)
    (tmp_path / "stories-train.tfrecord-00000-of-00001").write_bytes(shard)
    splits = [{"name": "train", "shardLengths": ["12"]}]
    info = {"name": "stories", "version": "1.0.0", "fileFormat": "tfrecord", "splits": splits}
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    upload(tmp_path, "tfds/stories/1.0.0")
    monkeypatch.setenv("TFDS_DATA_DIR", "gs://bucket/tfds")
    for name in ("gs://bucket/tfds/stories/1.0.0", "tfds:stories"):
        assert [piece.text for piece in read_pieces(find_sources(name))] == DOCUMENTS
