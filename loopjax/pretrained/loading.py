"""Opens any model that a user can name."""

import collections
import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh

from loopjax.compilation import keep_compiled_programs
from loopjax.config.names import load_config
from loopjax.config.run import Component
from loopjax.data import generation_config
from loopjax.data.files import read_json
from loopjax.data.tokenizer import Tokenizer
from loopjax.data.tokenizer_files import GENERATION_FILE, find_tokenizer
from loopjax.errors import UserError, require
from loopjax.layers.parameters import Parameters, named_parameters, skeleton_of
from loopjax.model.config import ModelConfig
from loopjax.model.dtypes import reconfigured
from loopjax.model.network import Network
from loopjax.model.transformer import LoopedTransformer
from loopjax.model.weights_mesh import without_mesh
from loopjax.pretrained.files import ModelFiles
from loopjax.pretrained.for_transformers import ForTransformers
from loopjax.pretrained.mapping import CheckpointMapping, Fields, Shapes, mapping_that, mappings
from loopjax.pretrained.native import Native
from loopjax.pretrained.spellings import as_stored
from loopjax.pretrained.tensors import Tensor
from loopjax.pretrained.weights import Weights
from loopjax.runs.code import require_same_code
from loopjax.runs.folder import FORMAT, RunFolder
from loopjax.runs.saved import Saved, open_run, saved_config
from loopjax.storage.paths import in_bucket
from loopjax.tasks.puzzles import arc_identifiers


@without_mesh()
def load(
    source: str | os.PathLike,
    *,
    config: Any = None,
    mesh: Mesh | None = None,
    dtype: Any = None,
    param_dtype: Any = None,
    step: int | Literal["best"] | None = None,
    averaged: bool = False,
    cache_sharing: Literal["none", "first", "last"] | int | None = None,
) -> Network:
    """Reads a trained model, with its tokenizer.

    Args:
        source: A run folder, an export, a Hugging Face folder or a hub name.
        config: The config that trained it, if it has your own block, cell or network.
        mesh: The mesh to shard it over. By default it lies on one device.
        dtype: What matrices are multiplied in: float32, bfloat16, or auto, which is bfloat16 on an
            accelerator. By default it is the model's own setting.
        param_dtype: What they are held in: float32, bfloat16 for half the memory, or int8 for a
            quarter.
        step: Which of a run's kept checkpoints: by default the newest, or else a step, or
            `"best"` for the weights, plain or averaged, that scored best on `train.keep_best`.
        averaged: Whether to read the weight average of a run with `optimizer.average_decay`.
        cache_sharing: Which keys and values each iteration reads, if not as in training: its own
            (`"none"`), the `"first"` one's, after the prompt the `"last"` one's, or those of a slot
            modulo this number.

    Returns:
        The model.
    """
    keep_compiled_programs()
    saved = open_model(source, None if config is None else load_config(config), step, averaged)
    if cache_sharing is not None:
        require(
            isinstance(saved.settings, ModelConfig),
            "cache_sharing is for loopjax's own transformer, and not for a network of your own. "
            "Leave it out.",
        )
        saved = saved._replace(skeleton=reconfigured(saved.skeleton, cache_sharing=cache_sharing))
    return saved.load(mesh, dtype, param_dtype)


def needs_config(model: Network) -> bool:
    return type(model) is not LoopedTransformer or model.config.own_code


def require_config_read(model: Network, config: Any) -> None:
    """A config that is given beside a saved model supplies only the code that the model names."""
    require(
        config is None or needs_config(model),
        "config (--config) has no effect: it supplies a model's own cell, block or network, and "
        "this model has none. Leave it out.",
    )


def open_model(
    source: str | os.PathLike,
    config: Any = None,
    step: int | str | None = None,
    averaged: bool = False,
) -> Saved:
    """Finds every fault that can be found without reading the weights."""
    saved = open_weights(source, config, step, averaged)
    require_same_code(saved.code_changes(), source)
    return saved


def open_weights(
    source: str | os.PathLike,
    config: Any = None,
    step: int | str | None = None,
    averaged: bool = False,
) -> Saved:
    """As `open_model`, for a new run, whose own code may differ from that which trained them."""
    files = ModelFiles(source)
    fields = read_json(files.config)
    if fields.get("format") == FORMAT:
        if files.folder is None:
            raise UserError(f"{files.name} is a run folder on the hub. Download it, then load it.")
        return open_run(files.folder, config, step, averaged)
    require(
        step is None and not averaged,
        f"{files.name} is not a run folder, so it has one set of weights. "
        "Leave out step and averaged.",
    )
    require(  # safetensors maps its files into memory.
        not in_bucket(files.name),
        f"{files.name} is not a run folder, and other models are read only from a disk. "
        "Copy it to one (gcloud storage cp -r), or mount the bucket.",
    )

    _check_config(files, fields, config)
    weights = Weights(files)
    mapping, settings = _described(files, fields, config, weights.shapes)
    if not settings.own_code:  # A user's block may have no tensors.
        weights.require_blocks(int(settings.block_passes(1)))
    skeleton = skeleton_of(LoopedTransformer, settings)
    layout = _checked_layout(mapping, skeleton, weights)
    if spec := find_tokenizer(files.source):
        skeleton.tokenizer = mapping.completed(Tokenizer.read(spec, files.source, fields), fields)
    else:
        skeleton.tokenizer = None
    if remote_code := mapping.remote_code(fields):
        skeleton.remote_code = remote_code
    file = files.source.find_optional(GENERATION_FILE)
    # A tokenizer has read the end tokens itself, and can tell whether they make sense.
    with_ends = not (skeleton.tokenizer or mapping.has_foreign_ids(fields))
    if generation := generation_config.of_model_folder(file, fields, with_ends):
        skeleton.generation_config = generation
    if settings.identifiers and (listed := files.find(arc_identifiers.FILE)):
        skeleton.arc_tasks = arc_identifiers.ArcIdentifiers.read(listed, settings.identifiers)
    changed = functools.partial(mapping.code_changes, fields, settings)
    return Saved(settings, skeleton, functools.partial(_read, weights, layout), changed)


def _read(
    weights: Weights,
    layout: list[Tensor],
    wanted: Mapping[str, jax.ShapeDtypeStruct],
    narrows: bool,
) -> Iterator[Parameters]:
    """A tensor at a time in any case, or all the members of a stack."""
    by_names = collections.defaultdict(list)
    for tensor in layout:
        by_names[tensor.names].append(tensor)
    for tensors in by_names.values():
        yield weights.place(tensors, wanted)


def model_settings(source: str | os.PathLike) -> ModelConfig | Component:
    """The weights need not be there. If they are, they settle what config.json leaves open."""
    files = ModelFiles(source)
    fields = read_json(files.config)
    if fields.get("format") == FORMAT:
        return saved_config(RunFolder(files.config.parent), None).model
    _check_config(files, fields, None)
    shapes = None
    with contextlib.suppress(UserError):
        shapes = Weights(files).shapes
    return _described(files, fields, None, shapes)[1]


def _check_config(files: ModelFiles, fields: Fields, config: Any) -> None:
    """Finds its faults before any weights are downloaded."""
    if all(mapping.states_sizes(fields) for mapping in mappings() if mapping.describes(fields)):
        _described(files, fields, config)


def _described(
    files: ModelFiles, fields: Fields, config: Any, shapes: Shapes | None = None
) -> tuple[CheckpointMapping, ModelConfig]:
    try:
        if shapes:
            fields = _mapping(fields, config).revised(fields, shapes)
        mapping = _mapping(fields, config)
        settings = mapping.read(fields)
        require(settings.vocab_size, "vocab_size must be at least 1, not 0.")
    except UserError as error:
        raise UserError(f"{os.path.join(files.name, files.config.name)}: {error}") from None
    return mapping, settings


def _mapping(fields: Fields, config: Any) -> CheckpointMapping:
    mapping = mapping_that(lambda each: each.describes(fields)) or Native(config)
    for each in (mapping, ForTransformers()):
        if each.describes(fields):
            return each
    kind = fields.get("model_type")
    known = ", ".join(sorted({each.model_type for each in (*mappings(), mapping)}))
    require(kind is not None, f"the field model_type is missing. It is one of {known}.")
    # No nearest name is offered: a name with another digit is another model, and not a typo.
    raise UserError(f"loopjax does not implement model_type {kind!r}, only {known}.")


def _checked_layout(
    mapping: CheckpointMapping, skeleton: LoopedTransformer, weights: Weights
) -> list[Tensor]:
    shapes, prefix = named_parameters(skeleton), mapping.optional_prefix
    layout = [as_stored(each, weights.headers) for each in mapping.layout(skeleton.config, shapes)]
    if not any(key.startswith(prefix) for key in weights.headers):
        layout = [dataclasses.replace(t, key=t.key.removeprefix(prefix)) for t in layout]
    spare = [key for key in weights.headers if re.fullmatch(mapping.recomputed, key)]
    copies = mapping.copies(skeleton.config, layout)
    weights.check(layout, shapes, [*spare, *copies])
    for copy, key in copies.items():
        require(
            copy not in weights.headers
            or (
                weights.headers[copy] == weights.headers[key]
                and np.array_equal(weights.read(copy), weights.read(key))
            ),
            f"The config.json of {weights.name} ties the head to the embedding, but {copy} "
            f"differs from {key}. Untie them there, or remove the wrong tensor."
            if copy == f"{mapping.head}.weight"
            else f"The loops of {weights.name} should share their weights, but {copy} differs from "
            f"{key}. Such a model is not the one that its config.json describes.",
        )
    return layout
