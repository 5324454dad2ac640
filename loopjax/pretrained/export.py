"""Writes a model as safetensors, a config and a tokenizer."""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import jax

from loopjax.data import generation_config
from loopjax.data.tokenizer_files import GENERATION_FILE, ID_KEYS
from loopjax.errors import UserError, require
from loopjax.layers.parameters import named_parameters
from loopjax.model.network import Network
from loopjax.model.transformer import LoopedTransformer
from loopjax.model.weights_mesh import without_mesh
from loopjax.pretrained.files import CONFIG_FILE, STAGING
from loopjax.pretrained.loading import load, require_config_read
from loopjax.pretrained.mapping import mapping_that
from loopjax.pretrained.native import Native
from loopjax.pretrained.unrolling import unrolled
from loopjax.pretrained.weights import write_weights
from loopjax.storage.outputs import require_nothing_lost
from loopjax.storage.paths import local_path

log = logging.getLogger("loopjax")


@without_mesh()
def export(
    model: Network | str | os.PathLike,
    out: str | os.PathLike,
    *,
    config: Any = None,
    step: int | Literal["best"] | None = None,
    averaged: bool = False,
    unroll: bool = False,
    loops: int | None = None,
) -> None:
    """Writes a model in the layout of the released family that it fits, or else in loopjax's own.

    Args:
        model: A model, or anything that `loopjax.load` reads.
        out: A new or empty folder.
        config: The config that trained it, if it has your own block or cell.
        step: Which of a run's kept checkpoints: a step, or `"best"`. By default it is the newest.
        averaged: Whether to write the run's weight average.
        unroll: Whether to write a plain transformer, with a layer for each pass of a block and
            with any adapters merged, which `transformers` loads.
        loops: The depth to unroll, by default the trained one.
    """
    folder = local_path(out)
    require(unroll or loops is None, "loops has no effect without unroll (--unroll).")
    require(
        loops is None or (isinstance(loops, Integral) and loops >= 1),
        f"loops must be a whole number from 1, not {loops!r}.",
    )
    require(
        not isinstance(model, Network) or (config is None and step is None and not averaged),
        "step=, averaged= or config= has no effect on a model that is already loaded. "
        "Leave it out.",
    )
    with _staged(folder) as staging:
        if not isinstance(model, Network):
            model = load(model, config=config, step=step, averaged=averaged)
            require_config_read(model, config)
        model_type = _write(model, staging, (loops or model.loops) if unroll else None)
    log.info("Exported to %s in the '%s' layout.", folder, model_type)


def _write(model: Network, folder: Path, unrolled_loops: int | None) -> str:
    if type(model) is not LoopedTransformer:
        raise UserError(
            f"Only the transformer can be exported, and this is a {type(model).__name__}. "
            "Keep its run folder, which loopjax.load reads with config=."
        )
    require(
        all(getattr(value, "is_fully_addressable", True) for value in jax.tree.leaves(model)),
        "The model is spread over several hosts. Export its run folder from a single process.",
    )
    model = unrolled(model, unrolled_loops) if unrolled_loops else model
    config, parameters = model.config, named_parameters(model)
    mapping = mapping_that(lambda each: each.fits(config)) or Native()
    fields = mapping.fields(config) | mapping.remote_fields(model.remote_code)
    layout, buffers = mapping.layout(config, parameters), mapping.buffers(config, parameters)
    write_weights(folder, layout, parameters, buffers)

    # Left out, these would take transformers' defaults, which are another vocabulary's ids.
    fields |= {"bos_token_id": None, "eos_token_id": None, "torch_dtype": "float32"}
    if model.tokenizer is not None:
        fields |= model.tokenizer.export(folder)
    elif model.generation_config:
        stated = model.generation_config.fields
        fields |= {name: stated[name] for name in ID_KEYS if name in stated}
    # A borrowed tokenizer may have written another model's settings.
    if model.generation_config or (folder / GENERATION_FILE).exists():
        generation_config.write_generation_config(folder, model.generation_config, model.tokenizer)
    if model.arc_tasks and model.arc_tasks.tasks:
        model.arc_tasks.save(folder)
    (folder / CONFIG_FILE).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
    return fields["model_type"]


def require_empty(out: str | os.PathLike) -> None:
    require_nothing_lost(local_path(out), None, "empty", is_ours=False, scratch=STAGING)


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """A place to write, whose files move into `folder` only when all are whole."""
    staging, is_new = folder / STAGING, not folder.exists()
    unfinished = f"{folder} holds an unfinished export. Wait for it, or delete {staging}."
    require(not staging.exists(), unfinished)
    require_empty(folder)
    try:
        staging.mkdir(parents=True)  # of two exports to one folder, only one gets past this
    except FileExistsError:
        raise UserError(unfinished) from None
    try:
        yield staging
        require_empty(folder)
        # safetensors makes its files private, whatever the umask.
        for path in staging.glob("*.safetensors"):
            shutil.copymode(staging / CONFIG_FILE, path)
        # Nothing loads a folder that has no config, so that goes last.
        for path in sorted(staging.iterdir(), key=lambda path: path.name == CONFIG_FILE):
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
