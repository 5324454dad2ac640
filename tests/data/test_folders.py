import json
import logging
from pathlib import Path

import pytest

from loopjax.data.documents import read_pieces
from loopjax.data.sources import find_sources
from loopjax.errors import UserError

from .reading import read_documents

SPLITS = {"train": ["one", "two", "three"], "validation": ["four"], "test": ["five"]}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def datasets(monkeypatch):
    """The variable HF_HUB_OFFLINE is read once, on import, and would stay on for later tests."""
    module = pytest.importorskip("datasets")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    return module


def fill(names):
    for name in names.split():
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_text(json.dumps({"text": name}))


def taken(name="d", **options):
    return " ".join(str(source.path.relative_to("d")) for source in find_sources(name, **options))


def texts(name, **options):
    return [piece.text for piece in read_pieces(find_sources(name, **options))]


def test_a_saved_dataset_dict(datasets):
    splits = {name: datasets.Dataset.from_dict({"text": rows}) for name, rows in SPLITS.items()}
    splits["unsupervised"] = datasets.Dataset.from_dict({"text": ["six"]})
    datasets.DatasetDict(splits).save_to_disk(
        "d", num_shards=dict.fromkeys(splits, 1) | {"train": 2}
    )
    datasets.load_from_disk("d").map(lambda row: {"text": "cached"})
    assert list(Path("d/train").glob("cache-*.arrow"))
    assert texts("d") == texts("d/train") == SPLITS["train"]
    assert texts("d", validation=True) == SPLITS["validation"]
    assert texts("d@test") == texts("d/test", validation=True) == SPLITS["test"]
    assert texts("d@unsupervised") == ["six"]
    Path("d/train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match=r"lists 'data-00001-of-00002\.arrow', which is not in"):
        texts("d")


@pytest.mark.parametrize(
    "pattern",
    ["data/{}-00000-of-00001.parquet", "{}.csv", "{}/part.jsonl", "en/c4-{}.00000-of-00001.json"],
)
def test_a_repository_has_the_splits_that_datasets_finds(datasets, pattern, tmp_path):
    from datasets.data_files import DataFilesDict, get_data_patterns

    for split, rows in SPLITS.items():
        (path := Path("d", pattern.format(split))).parent.mkdir(parents=True, exist_ok=True)
        writer = {".parquet": "to_parquet", ".csv": "to_csv"}.get(path.suffix, "to_json")
        getattr(datasets.Dataset.from_dict({"text": rows}), writer)(path)
    Path("d/README.md").write_text("---\nlicense: mit\n---\nAbout.")
    base = str(tmp_path / "d")
    theirs = DataFilesDict.from_patterns(get_data_patterns(base), base_path=base)
    for split, rows in SPLITS.items():
        assert [source.name for source in find_sources(f"{base}@{split}")] == list(theirs[split])
        assert texts(f"d@{split}") == rows
    assert (texts("d"), texts("d", validation=True)) == (SPLITS["train"], SPLITS["validation"])


def test_a_card_declares_splits_and_subsets():
    fill("en/a.jsonl en/deep/b.jsonl holdout.jsonl fr/a.jsonl")
    card = """---
configs:
- config_name: absent
  data_files: de/*
- config_name: fr
  data_dir: fr
- config_name: en
  default: true
  data_files:
  - {split: train, path: "en/**/*.jsonl"}
  - {split: dev, path: [holdout.jsonl]}
---
"""
    Path("d/README.md").write_text(card)
    assert (taken(), taken(validation=True)) == ("en/a.jsonl en/deep/b.jsonl", "holdout.jsonl")
    for old, new, message in [
        ("default: true", "default: false", r"several subsets \(fr, en\)"),
        ("config_name: fr", "name: fr", "must include `config_name`"),
        ("[holdout", "[[holdout", "its header is not a dataset card's"),
        ("[holdout", "[http://127.0.0.1:1/holdout", "names files outside its folder"),
        ("default: true", "default: true\n  nrows: 1", "leaves out rows by nrows"),
    ]:
        Path("d/README.md").write_text(card.replace(old, new))
        with pytest.raises(UserError, match=message):
            taken()


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        ("a.jsonl a.jsonl.bak MD5SUMS fetch.py notes.md stats.json", {}, "a.jsonl"),
        ("a.txt b.md a.txt~ README.md sha256sums.txt", {}, "a.txt b.md"),
        ("a.json.gz b.jsonl c.jsonl.00", {}, "a.json.gz b.jsonl c.jsonl.00"),
        ("AA/wiki_00 AB/wiki_00", {}, "AA/wiki_00 AB/wiki_00"),
        ("contest.txt trains.txt", {}, "contest.txt trains.txt"),
        ("a.md dev-setup/b.md unit-testing.md", {}, "a.md dev-setup/b.md unit-testing.md"),
        ("a.txt test.txt books.txt books_val.txt", {}, "a.txt books.txt"),
        ("00.jsonl 01.jsonl val.jsonl test.jsonl", {}, "00.jsonl 01.jsonl"),
        ("00.jsonl val.jsonl test.jsonl", {"validation": True}, "val.jsonl"),
        ("wiki.train.raw wiki.valid.raw wiki.test.raw", {}, "wiki.train.raw"),
        ("edu_train_001.bin edu_val_000.bin", {"validation": True}, "edu_val_000.bin"),
        ("train.parquet test.parquet sizes.csv urls.txt", {}, "train.parquet"),
        ("x/train-00000-of-00001.csv x/rest-00000-of-00001.csv", {}, "x/train-00000-of-00001.csv"),
        ("test.jsonl", {"validation": True, "caller": "train"}, "test.jsonl"),
        ("valid.jsonl", {"caller": "prepare"}, "valid.jsonl"),
        ("a.jsonl a.csv a.txt", {"format": "csv"}, "a.csv"),
        ("a.py b.c c.txt d.csv", {"format": "text"}, "a.py b.c c.txt"),
        ("part-0 part-1 README", {"format": "jsonl"}, "part-0 part-1"),
    ],
)
def test_a_folder_gives_one_format_and_one_split(files, options, expected):
    fill(files)
    assert taken(**options) == expected


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ("a.jsonl a.parquet", {"caller": "prepare"}, r"\(a.jsonl; a.parquet\).*--format"),
        ("a.txt b.txt index.csv", {}, r"several kinds \(a.txt, b.txt; index.csv\).*\*\.txt'\.$"),
        ("first.py second.py third.py package.json", {}, "several kinds"),
        ("a.txt fetch.py", {}, "several kinds"),
        ("part-0 fetch.py", {"format": "jsonl"}, "several kinds"),
        ("a.jsonl a.jsonl.gz", {}, "a compressed copy"),
        ("train.jsonl more.jsonl", {}, r"files of no split \(more.jsonl\). Name d@train"),
        ("train.csv test.csv", {"validation": True}, "no split 'validation'.*test, train.*d@SPLIT"),
        ("train.csv", {"validation": True}, "no split 'validation'"),
        ("test.csv", {"caller": "train"}, "no split 'train'"),
        ("data/en-00000-of-00001.csv data/fr-00000-of-00001.csv", {}, "splits are: en, fr"),
        ("a.csv", {"name": "d@test"}, "has no splits"),
        ("README.md", {}, "holds no text files, only README.md"),
    ],
)
def test_a_folder_that_could_mean_two_things_is_refused(files, options, message):
    fill(files)
    with pytest.raises(UserError, match=message):
        taken(**options)


def test_what_is_taken_and_left_is_said(caplog):
    fill("train.jsonl test.jsonl \x1b[2J.py")
    with caplog.at_level(logging.INFO, "loopjax"):
        assert list(read_documents("d")) == ["train.jsonl"]
        assert taken("d/*.jsonl") == "train.jsonl"
    assert "Reading 1 file of JSON Lines from the split train of d: train.jsonl." in caplog.text
    assert r"Leaving out 2 files of d: '\x1b[2J.py', test.jsonl." in caplog.text
    assert "Leaving out 1 file of other splits: d/test.jsonl." in caplog.text


def test_a_name_may_hold_an_at_sign():
    fill("a.jsonl me@test/b.jsonl me/test.jsonl")
    assert taken("d/me@test") == "me@test/b.jsonl"


def test_a_split_s_word_gives_the_files_that_carry_it():
    fill("a_training.json a_evaluation.json a_test.json")
    for word in ("training", "evaluation", "test"):
        assert taken(f"d@{word}") == f"a_{word}.json"
    assert taken("d@train") == "a_training.json"
    with pytest.raises(
        UserError, match=r"these: evaluation, test\. Choose one, and give it as d@SPLIT"
    ):
        taken("d@eval")
