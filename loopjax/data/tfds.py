"""Reads TensorFlow Datasets, without TensorFlow. Slow to import."""

import contextlib
import importlib
import logging
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loopjax.errors import UserError, require, unknown
from loopjax.storage.paths import as_path, in_bucket

try:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import naming, read_only_builder, registered
except Exception as error:  # An old protobuf raises an error of its own.
    raise UserError(
        f"Cannot import TFDS ({error}). Run `pip install tensorflow-datasets protobuf --upgrade`."
    ) from None

logger = logging.getLogger("loopjax")

_RECORD_HEADER = struct.Struct("<QI")  # A TFRecord's length, and the checksum of that.
_RECORD_FOOTER_BYTES = 4


def prepared_folder(dataset: str) -> Path:
    """Where NAME[/CONFIG][:VERSION] lies under TFDS_DATA_DIR. Builds it there if it must."""
    try:
        name, options = naming.parse_builder_name_kwargs(dataset)
    except ValueError:
        raise UserError(
            f"tfds:{dataset} is neither a prepared TFDS folder nor NAME[/CONFIG][:VERSION]."
        ) from None
    require(not name.namespace, f"tfds:{dataset} is a community dataset. Name a prepared folder.")
    # TFDS reads the variable on import only, which in a notebook may be before it is set.
    if data_dir := os.environ.get("TFDS_DATA_DIR"):
        options["data_dir"] = data_dir
    # Some builders, such as c4 and wikipedia, register only when their module is imported.
    with contextlib.suppress(ImportError):
        importlib.import_module(f"tensorflow_datasets.text.{name.name}")
    with contextlib.suppress(registered.DatasetNotFoundError):
        return as_path(read_only_builder.builder_from_files(name.name, **options).data_dir)
    try:
        builder_class = registered.imported_builder_cls(name.name)
    except registered.DatasetNotFoundError:
        known = tfds.list_builders(with_community_datasets=False)
        nearest = str(unknown("TFDS dataset", name.name, known)).partition(" Choose from")[0]
        raise UserError(
            f"{nearest} Set TFDS_DATA_DIR to the folder that holds your prepared datasets."
        ) from None
    require(
        not in_bucket(data_dir or ""),
        f"tfds:{dataset} is not in {data_dir}, and cannot be built in a bucket. "
        "Build it with `tfds build`, and copy its folder there.",
    )
    logger.info("Building tfds:%s, which downloads it.", dataset)
    try:
        builder = builder_class(**options, file_format="array_record")
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for results.
            builder.download_and_prepare(download_config=config)
    except Exception as error:  # A builder may need the network, Beam or a manual download.
        raise UserError(
            f"TFDS could not build {dataset}: {error}\n"
            "Build it with `tfds build`, and name its folder or set TFDS_DATA_DIR."
        ) from None
    return as_path(builder.data_dir)


def splits_in(folder: Path) -> list[str]:
    return list(_builder(folder).info.splits)


def read_split(folder: Path, split: str) -> Iterator[dict[str, Any]]:
    builder = _builder(folder)
    files = [as_path(file) for file in builder.info.splits[split].filepaths]
    for file in files:
        require(file.exists(), f"{file} does not exist, though the dataset lists it.")
    if builder.info.file_format in tfds.core.FileFormat.with_random_access():
        require(
            not in_bucket(folder),
            f"Only TFDS datasets in the TFRecord format can be read from a bucket, and {folder} "
            "has another format. Copy it to a disk, and run `loopjax prepare` with --out in the "
            "bucket.",
        )
        try:
            yield from builder.as_data_source(split=split)
        except ImportError as error:
            raise UserError(
                f"Reading {folder} needs the package array-record ({error}). "
                "Run `pip install array-record`."
            ) from None
        except (RuntimeError, ValueError, IndexError) as error:
            raise UserError(f"The dataset in {folder} is damaged: {error}") from None
    else:
        for file in files:
            yield from map(builder.info.features.deserialize_example_np, _tf_records(file))


def _builder(folder: Path) -> Any:
    try:
        return tfds.builder_from_directory(folder)
    except Exception as error:  # TFDS passes on whatever its parsers raise.
        raise UserError(f"TFDS cannot read the dataset in {folder}: {error}") from None


def _tf_records(path: Path) -> Iterator[bytes]:
    """TFDS writes this format by default, and reads it only through TensorFlow."""
    damaged = f"{path} is cut short, or is not a TFRecord file."
    size = path.stat().st_size
    with path.open("rb") as file:
        while header := file.read(_RECORD_HEADER.size):
            require(len(header) == _RECORD_HEADER.size, damaged)
            length, _ = _RECORD_HEADER.unpack(header)
            require(file.tell() + length + _RECORD_FOOTER_BYTES <= size, damaged)
            yield file.read(length)
            file.read(_RECORD_FOOTER_BYTES)
