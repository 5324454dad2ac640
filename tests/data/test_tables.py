import csv
import io

import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loopjax.errors import UserError

from .reading import read_documents

TEXTS = ["One, with a comma.", 'Café "two"\n\nand\ta tab', "NA", "007"]


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_documents(path))


@settings(max_examples=60)
@given(
    texts=st.lists(st.text('a,;\t\n" é\\\u2028', min_size=1).map("a".__add__), min_size=1),
    suffix=st.sampled_from(["csv", "tsv"]),
)
def test_a_table_that_arrow_wrote_is_read_back(tmp_path_factory, texts, suffix):
    path = tmp_path_factory.getbasetemp() / f"written.{suffix}"
    options = pyarrow.csv.WriteOptions(delimiter="," if suffix == "csv" else "\t")
    pyarrow.csv.write_csv(pa.table({"id": range(len(texts)), "text": texts}), path, options)
    assert list(read_documents(path)) == texts


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    rows = [("text", "id"), *((text.replace("\n", "\r\n"), 1) for text in TEXTS), ("", ""), ()]
    csv.writer(saved := io.StringIO(newline="")).writerows(rows)
    content = saved.getvalue().encode("utf-8-sig")
    assert read(tmp_path / "a.CSV", content) == TEXTS
    assert read(tmp_path / "joined.csv", content * 2) == TEXTS * 2


def test_a_table_as_people_type_it(tmp_path):
    assert read(tmp_path / "a.csv", " \nID,Text \n1,a\n  \n2, b ") == ["a", " b "]
    assert read(tmp_path / "a.csv", "Text,text\na,b") == ["b"]


def test_a_cell_may_be_a_book(tmp_path):
    book = "A line, and another.\n" * 200_000
    assert read(tmp_path / "a.csv", f'id,text\n1,"{book}"\n2,x') == [book, "x"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,text\n1,"a\nb"\n2,one, two\n', "line 4: the row has 3 cells, .* header 2"),
        ("a.csv", "text,id\na,1\nb", "line 3: the row has 1 cell,"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "line 2: a quote is not closed"),
        ("a.tsv", 'id\ttext\n1\t"Yes," she said\n', "line 2: a quote .* own quotes doubled"),
        ("a.csv", "id;text\n1;a\n", "divided by semicolons, not by commas"),
        ("a.csv", "id\ttext\n1\ta\n", "divided by tabs, not by commas. Give it the suffix .tsv"),
        ("a.csv", "id,n, text\n1,2, a\n", "line 1: a space comes before the name 'text'"),
        ("a.csv", "My export\nid,text\n1,a\n", "first row must be the one that names the columns"),
        ("a.csv", "text,text\na,b\n", "several columns named 'text'"),
        ("a.csv", "id,text\n", "a.csv is empty"),
        ("a.csv", b"text\na\ncaf\xe9\n", "line 3: the text is not UTF-8"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary("int8", pa.string())]
)
def test_arrow_streams_and_files(tmp_path, new, kind):
    table = pa.table({"id": range(500), "text": pa.array([*TEXTS, None] * 100, kind)})
    with new(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table, max_chunksize=300)
    content = sink.getvalue().to_pybytes()
    assert read(tmp_path / "a.arrow", content) == TEXTS * 100
    with pytest.raises(UserError, match="cut short"):
        read(tmp_path / "cut.arrow", content[:-100])
