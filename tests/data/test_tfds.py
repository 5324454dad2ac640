import struct

import pytest

from loopjax.data.sources import find_sources, scored_sources, training_split_beside
from loopjax.errors import UserError

from .reading import read_documents

tfds = pytest.importorskip("tensorflow_datasets")

SPLITS = {"train": ["one é", "two"], "validation": ["three"]}


class LoopjaxStories(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, dl_manager):
        return {split: self._generate_examples(split) for split in SPLITS}

    def _generate_examples(self, split):
        return enumerate({"text": text} for text in SPLITS[split])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
    return tmp_path / "loopjax_stories/1.0.0"


def test_a_dataset_is_built_once_and_read_by_name_or_folder(folder, monkeypatch):
    assert list(read_documents("tfds:loopjax_stories")) == SPLITS["train"]
    monkeypatch.setattr(LoopjaxStories, "download_and_prepare", None)
    assert list(read_documents("tfds:loopjax_stories:1.0.0@validation")) == ["three"]
    assert list(read_documents(folder)) == SPLITS["train"]
    assert list(read_documents(f"tfds:{folder}@validation")) == ["three"]
    assert find_sources(folder, validation=True)[0].split == "validation"


@pytest.mark.parametrize("name", ["tfds:loopjax_stories", "tfds:{}", "{}"])
def test_a_held_out_split_is_scored(folder, name):
    find_sources("tfds:loopjax_stories")
    name = name.format(folder)
    assert [source.split for source in scored_sources(name)] == ["validation"]
    assert [source.split for source in scored_sources(f"{name}@train")] == ["train"]
    assert training_split_beside(f"{name}@validation") == f"{name}@train"


def test_tf_records_are_read_without_tensorflow(folder):
    find_sources("tfds:loopjax_stories")
    features = tfds.builder_from_directory(folder).info.features
    records = [features.serialize_example({"text": text}) for text in SPLITS["train"]]
    content = b"".join(struct.pack("<QI", len(data), 0) + data + bytes(4) for data in records)
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    shard = folder / "loopjax_stories-train.tfrecord-00000-of-00001"
    shard.write_bytes(content)
    assert list(read_documents(folder)) == SPLITS["train"]
    shard.write_bytes(content[:-5])
    with pytest.raises(UserError, match="cut short"):
        list(read_documents(folder))


def test_mistakes_are_named(folder):
    for name, field, message in [
        ("tfds:loopjax_stories@test", "text", "no split 'test'.*train, validation"),
        ("tfds:loopjax_stories", "body", "example 1: no field 'body'. The fields are: text"),
        ("tfds:loopjax_storeis", "text", "Did you mean 'loopjax_stories'"),
        ("tfds:someone:stories", "text", "community dataset"),
        (folder.parent, "text", "Name its own folder"),
    ]:
        with pytest.raises(UserError, match=message):
            list(read_documents(name, field))
    (shard,) = folder.glob("*train.array_record*")
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(UserError, match="damaged"):
        list(read_documents(folder))
