import json

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from loopjax.data.arrow import plain
from loopjax.data.records import read_records
from loopjax.data.sources import find_sources
from loopjax.errors import UserError, require

NAN = float("nan")


def read(path, content=None, **options):
    if content is not None:
        path.write_text(content)
    [source] = find_sources(path)
    return [row for _, row in read_records(source, **options)]


def saved(path, table):
    write = pyarrow.parquet.write_table if path.suffix == ".parquet" else pa.feather.write_feather
    write(table, path)
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet", "a.arrow"])
def test_nan_is_null_at_any_depth(tmp_path, name):
    def rows(missing):
        return [{"id": "007", "word": "NaN", "x": x, "in": [{"y": x}]} for x in (1.5, missing)]

    if "json" in name:
        found = read(tmp_path / name, "\n".join(map(json.dumps, rows(NAN))))
    else:
        found = read(saved(tmp_path / name, pa.Table.from_pylist(rows(NAN))))
    assert found == rows(None)


def test_the_arrays_and_bytes_of_tfds_become_plain():
    example = {"x": np.float32(NAN), "xs": np.array([1, NAN]), "texts": np.array([b"a"], object)}
    assert plain(example) == {"x": None, "xs": [1, None], "texts": ["a"]}


def test_json_is_not_padded_and_parquet_only_with_nulls(tmp_path):
    rows = [{"call": {"a": "2020-01-01"}}, {"call": {"b": 1}}]
    assert read(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows))) == rows
    padded = [{"call": {"a": "2020-01-01", "b": None}}, {"call": {"a": None, "b": 1}}]
    assert read(saved(tmp_path / "a.parquet", pa.Table.from_pylist(rows))) == padded


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_maps_and_json_columns_are_objects(tmp_path, name):
    texts = pa.array(['{"a": [1]}', '{"b": NaN}'], pa.json_())
    table = pa.table(
        {
            "map": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int8())),
            "tools": pa.ListArray.from_arrays([0, 2, 2], texts),
        }
    )
    assert read(saved(tmp_path / name, table)) == [
        {"map": {"k": 1}, "tools": [{"a": [1]}, {"b": None}]},
        {"map": None, "tools": []},
    ]


def test_cells_are_text(tmp_path):
    cells = ["007", "NA", "null", "NaN", "1.50", ""]
    rows = read(tmp_path / "a.csv", ",x\n" + "".join(f"0,{cell}\n" for cell in cells))
    assert rows == [{"column 1": "0", "x": cell} for cell in cells]


def test_a_space_after_each_comma_is_dropped_if_the_header_has_it(tmp_path):
    rows = read(tmp_path / "a.csv", '"a", "b"\n x, "y, z"\n1, " 2"\n')
    assert rows == [{"a": " x", "b": "y, z"}, {"a": "1", "b": " 2"}]
    assert read(tmp_path / "a.csv", "a,b\nx, y\n") == [{"a": "x", "b": " y"}]


def test_a_refusal_has_its_line_and_its_cause_whatever_is_chosen(tmp_path):
    def choose(names):
        require("a" in names, f"{path} lacks a.")
        return names

    for name, content, message in [
        ("a.csv", "a;b\n1,5;2\n", "line 1: the header 'a;b' is divided by semicolons"),
        ("a.jsonl", '{"a": 1}\n{"b": 1}', r"a\.jsonl, line 2 lacks a"),
    ]:
        with pytest.raises(UserError, match=message):
            read(path := tmp_path / name, content, choose=choose)
