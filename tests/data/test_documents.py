import gzip
import json
import os
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loopjax.data import documents
from loopjax.data.documents import read_pieces
from loopjax.data.sources import find_sources
from loopjax.errors import UserError

from .reading import read_documents

LFS = f"version https://git-lfs.github.com/spec/v1\noid sha256:{64 * '0'}\nsize 9\n"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_a_text_file_is_one_document_with_its_blank_lines(tmp_path):
    path = write(tmp_path / "a.txt", "\ufeff\r\none\r\n\r\n\r\ntwo \r\n")
    assert list(read_documents(path)) == ["\none\n\n\ntwo \n"]
    assert list(read_documents(path, separator=r"\n\n\n")) == ["\none", "two \n"]


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    text=st.text("ab\né", max_size=40).map("é".__add__),
    separator=st.text("ab\n", max_size=3),
    block=st.integers(1, 7),
)
def test_reading_in_blocks_equals_splitting_the_whole(tmp_path_factory, text, separator, block):
    path = write(tmp_path_factory.getbasetemp() / "blocks.txt", text.replace("\n", "\r\n"))
    expected = [part for part in text.split(separator) if part] if separator else [text]
    with mock.patch.object(documents, "BLOCK_CHARACTERS", block):
        assert list(read_documents(path, separator=separator)) == expected


def test_folders_globs_and_lists_are_read_in_order(tmp_path):
    for name in ("b.txt", "a.txt", "sub/c.md", ".DS_Store", ".git/config"):
        write(tmp_path / name, name)
    everything = ["a.txt", "b.txt", "sub/c.md"]
    assert list(read_documents(tmp_path)) == everything
    assert list(read_documents(f"{tmp_path}/**")) == everything
    assert list(read_documents(f"{tmp_path}/**/*.md")) == ["sub/c.md"]
    assert list(read_documents(f"{tmp_path}/b.txt, {tmp_path}/a*")) == ["b.txt", "a.txt"]


def test_a_name_may_hold_commas_and_brackets(tmp_path):
    assert list(read_documents(str(write(tmp_path / "war, peace [1].txt", "x")))) == ["x"]


def test_a_datasets_notes_are_not_data(tmp_path):
    write(tmp_path / "README.md", "about")
    write(tmp_path / "data/a.jsonl", '{"body": "x"}\n{"body": ""}')
    assert list(read_documents(tmp_path, field="body")) == ["x"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", "\ufeff \n", "a.txt is empty"),
        ("a.txt.gz", gzip.compress(b"", mtime=0), "a.txt.gz is empty"),
        ("a.jsonl", "\n\n", "a.jsonl is empty"),
        ("a.txt", b"one\ncaf\xe9\n", r"a.txt, line 2: the text is not UTF-8 \(byte 0xe9"),
        ("a.txt", "one".encode("utf-16-le"), "a.txt, line 1: .* not UTF-8"),
        ("a.jsonl", '{"text": "x"}\n{"id": 1, "body": "x"}', "line 2: no field 'text'.*id, body"),
        ("a.jsonl", '{"text": null}', "a.jsonl is empty"),
        ("a.txt", "one".encode("utf-16"), "The file is UTF-16. Save it as UTF-8"),
        ("a.txt", "語".encode("utf-16"), "The file is UTF-16"),
        ("a.csv", "text\none".encode("utf-32"), "The file is UTF-32"),
        ("a.jsonl", gzip.compress(b"{}", mtime=0), "compressed with gzip. Give it the suffix .gz"),
        ("a.txt", LFS, "a.txt is a Git LFS pointer"),
        ("a.parquet", LFS, "a.parquet is a Git LFS pointer"),
        ("a.jsonl.zst", LFS, "a.jsonl.zst is a Git LFS pointer"),
        ("a.tar.gz", "words", "is an archive. Unpack it"),
        ("a.jsonl.aa", '{"text": "x"}', "may hold JSON Lines.*Give it the suffix .jsonl"),
        ("a.jsonl", '[\n{"text": "x"}\n]', "an array or indented JSON.*the suffix .json"),
        ("a.jsonl", '{"\\u001b[2J": 1}', r"The fields are: '\\x1b\[2J'"),
        ("a.arrow", "words, and more", "a.arrow is .* not Arrow"),
        ("a.jsonl", '{"text": ["x"]}', "line 1: the field 'text' is of type list"),
        ("a.jsonl", r'{"text": "\ud83d"}', "line 1: the text is not UTF-8"),
        ("a.parquet", "words", "a.parquet is .* not Parquet"),
        ("a.parquet.gz", "words", "Decompress it first"),
        ("a.bin", "ab", "a.bin holds tokens"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        list(read_documents(write(tmp_path / name, content)))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": [1], "body": ["x"]}, "no field 'text'.*id, body"),
        ({"text": [1]}, "row 1: the field 'text' is of type int"),
        ({"text": pa.array([b"x", b"\xff"]).view(pa.string())}, "row 2: the text is not UTF-8"),
        ({"text": pa.array([], pa.string())}, "is empty"),
    ],
)
def test_a_bad_parquet_file_is_named_with_its_fault(tmp_path, columns, message):
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=f"a.parquet.*{message}"):
        list(read_documents(tmp_path / "a.parquet"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("{}/absent.txt", "absent.txt does not exist"),
        ("{}/*.txt", r"\*.txt matches nothing"),
        ("{}", "holds no text files"),
        ("s3://bucket/a.txt", "only local paths"),
    ],
)
def test_a_name_that_finds_nothing_is_refused(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        list(read_documents(name.format(tmp_path)))


@pytest.mark.parametrize(
    ("name", "start", "row"),
    [
        ("a.txt", "", "word "),
        ("a.jsonl", "", '{"text": "word"}\n'),
        ("a.json", "[", '{"text": "word"},'),
        ("a.csv", "id,text\n", "1,word\n"),
    ],
)
def test_the_first_piece_comes_before_the_rest_is_read(tmp_path, name, start, row):
    pieces = read_pieces(
        find_sources(write(tmp_path / name, (start + row * 30_000).encode() + b"\xff"))
    )
    assert next(pieces).text.startswith("word")
    with pytest.raises(UserError, match="not UTF-8"):
        list(pieces)


@pytest.mark.skipif("LOOPJAX_TEST_DATA" not in os.environ, reason="LOOPJAX_TEST_DATA is not set")
def test_a_real_dolma_folder():
    folder = Path(os.environ["LOOPJAX_TEST_DATA"], "text/dolma-samples")
    packed, plain = sorted(folder.iterdir())
    lines = (gzip.decompress(packed.read_bytes()) + plain.read_bytes()).splitlines()
    assert list(read_documents(folder)) == [json.loads(line)["text"] for line in lines]
