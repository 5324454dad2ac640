"""Safetensors files, single or sharded, read and written a tensor at a time."""

import collections
import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from loopjax.data.files import read_json
from loopjax.errors import UserError, listing, require
from loopjax.layers.parameters import Parameters
from loopjax.pretrained.files import ModelFiles
from loopjax.pretrained.tensors import Tensor, Weight
from loopjax.runs.saved import not_finite

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
FLOAT_TYPES = ("F32", "BF16", "F16", "F64")
# One shard is in host memory while it is written.
SHARD_BYTES = 2 * 10**9


class Weights:
    """A model's stored tensors. Only their headers are read until `read` or `place` is called."""

    def __init__(self, files: ModelFiles) -> None:
        self.name = files.name
        self.paths: dict[str, Path] = {}
        self.headers: dict[str, tuple[tuple[int, ...], str]] = {}
        for path in _weight_files(files):
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    require(
                        key not in self.paths,
                        f"The tensor {key} is in both {self.paths.get(key)} and {path}. "
                        "The shards come from different models: fetch them again.",
                    )
                    view = file.get_slice(key)
                    self.paths[key] = path
                    self.headers[key] = tuple(view.get_shape()), view.get_dtype()

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: shape for key, (shape, _) in self.headers.items()}

    def read(self, key: str) -> Weight:
        # Opened anew each time, so that the pages of the mapped file do not stay resident.
        with _open(self.paths[key]) as file:
            tensor = file.get_tensor(key)
        if not np.isfinite(tensor).all():
            raise not_finite(key, self.name)
        return tensor

    def require_blocks(self, count: int) -> None:
        """A check to make before building the blocks, which takes time for each."""
        require(
            count <= len(self.headers),
            f"The config.json of {self.name} describes {count:,} layers, but its weights have only "
            f"{len(self.headers):,} tensors. Check that they come from the same model.",
        )

    def check(
        self, layout: Sequence[Tensor], shapes: Mapping[str, Any], spare: Collection[str]
    ) -> None:
        """Requires exactly the tensors of `layout`, with any of `spare`."""
        wanted = {tensor.key: tensor.shape(shapes) for tensor in layout}
        faults = {
            "missing": [key for key in wanted if key not in self.headers],
            "unexpected": [key for key in self.headers if key not in wanted and key not in spare],
            "misshapen": [
                f"{key} is {self.headers[key][0]} and should be {shape}"
                for key, shape in wanted.items()
                if key in self.headers and self.headers[key][0] != shape
            ],
        }
        described = [f"{fault}: {listing(keys, most=4)}" for fault, keys in faults.items() if keys]
        require(
            not described,
            f"The tensors of {self.name} do not match its config.json ({'; '.join(described)}). "
            "Check that the weights and the config come from the same model.",
        )
        for key, (_, dtype) in self.headers.items():
            require(
                dtype in FLOAT_TYPES or key not in wanted,
                f"The tensor {key} of {self.name} has type {dtype}, which loopjax does not read. "
                "Use a float32, bfloat16 or float16 release.",
            )

    def place(
        self, layout: Sequence[Tensor], wanted: Mapping[str, jax.ShapeDtypeStruct]
    ) -> Parameters:
        """Each device receives only its own part, already in the type that is wanted."""
        placed, stacks = {}, collections.defaultdict[str, dict[int, Weight]](dict)
        for tensor in layout:
            for name, value in tensor.split(self.read(tensor.key), wanted).items():
                if tensor.member is not None:
                    stacks[name][tensor.member] = value
                    if len(stacks[name]) < wanted[name].shape[0]:
                        continue
                    value = np.stack([x for _, x in sorted(stacks.pop(name).items())])
                placed[name] = _placed(value, wanted[name])
        return placed


def write_weights(
    folder: Path,
    layout: Sequence[Tensor],
    parameters: Parameters,
    buffers: Mapping[str, Weight],
    dtype: str = "float32",
    only_file: str | None = None,
) -> None:
    """Matrices are stored in `dtype`. Vectors are small, and keep all their digits."""

    def stored(tensor: Tensor) -> Weight:
        array = tensor.join(parameters)
        is_matrix = array.dtype == np.float32 and parameters[tensor.names[0]].ndim > 1
        return array.astype(jnp.dtype(dtype), copy=False) if is_matrix else array

    shards: list[list[Tensor]] = [[]]
    held = total = 0
    for tensor in layout:
        size = jnp.dtype(dtype).itemsize * math.prod(tensor.shape(parameters))
        if held and held + size > SHARD_BYTES and not only_file:
            shards.append([])
            held = 0
        shards[-1].append(tensor)
        held += size

    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        numbered = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        name = numbered if shards[1:] else only_file or SINGLE_FILE
        arrays = {tensor.key: stored(tensor) for tensor in shard}
        if broken := next((key for key in arrays if not np.isfinite(arrays[key]).all()), None):
            raise not_finite(broken, "the model")
        arrays |= buffers if number == len(shards) else {}
        homes |= dict.fromkeys(arrays, name)
        total += sum(array.nbytes for array in arrays.values())
        try:
            save_file(arrays, folder / name, metadata={"format": "pt"})
        except SafetensorError as error:
            raise UserError(f"Cannot write {name} ({error}). Is the disk full?") from None
        del arrays
    if shards[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _placed(value: Weight, wanted: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.make_array_from_callback(
        value.shape, wanted.sharding, lambda part: np.asarray(value[part], wanted.dtype, order="C")
    )


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except SafetensorError as error:
        raise UserError(
            f"{path} ({path.stat().st_size:,} bytes) is truncated, damaged or a Git LFS pointer "
            f"({error}). Fetch it again."
        ) from None


def _weight_files(files: ModelFiles) -> list[Path]:
    if single := files.find(SINGLE_FILE):
        return [single]
    if not (index := files.find(INDEX_FILE)):
        found = sorted(files.folder.iterdir()) if files.folder else []
        pickles = [path.name for path in found if path.suffix in PICKLE_SUFFIXES]
        raise UserError(
            f"{files.name} has no {SINGLE_FILE} or {INDEX_FILE}. loopjax reads only safetensors, "
            f"because PyTorch's pickles ({listing(pickles, most=4) or '.bin, .pt'}) can run code "
            "when read. Fetch the safetensors files, or convert the weights to them."
        )
    homes = read_json(index).get("weight_map")
    if not (isinstance(homes, dict) and all(isinstance(name, str) for name in homes.values())):
        raise UserError(f"{index} needs a weight_map from tensors to file names. Fetch it again.")
    paths = []
    for name in sorted(set(homes.values())):
        require(
            Path(name).name == name,
            f"{index} names '{name}', which is not a file beside it. Fetch it again.",
        )
        if not (path := files.find(name)):
            raise UserError(f"{files.name} lacks {name}, which {INDEX_FILE} lists. Fetch it.")
        paths.append(path)
    return paths
