"""Writes a model as safetensors, a config, a tokenizer and a model card."""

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
from loopjax.layers.int8 import Int8Matrix
from loopjax.layers.parameters import named_parameters, parts_by_name
from loopjax.model.dtypes import param_dtypes, with_dtypes
from loopjax.model.network import Network
from loopjax.model.transformer import LoopedTransformer
from loopjax.model.weights_mesh import without_mesh
from loopjax.pretrained.card import FILE as CARD_FILE
from loopjax.pretrained.card import Origin, origin_of, write_card
from loopjax.pretrained.files import CONFIG_FILE, STAGING
from loopjax.pretrained.for_peft import CONFIG as PEFT_CONFIG
from loopjax.pretrained.for_peft import write_adapter
from loopjax.pretrained.for_transformers import CODE, ForTransformers
from loopjax.pretrained.loading import load, require_config_read
from loopjax.pretrained.mapping import Fields, mapping_that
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
    to: Literal["transformers", "peft"] | None = None,
    base: str | os.PathLike | None = None,
    param_dtype: Any = "float32",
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
        to: With `"transformers"`, the model stays looped, and a Python file that runs it there goes
            with it. With `"peft"`, only the adapters of a model that has no loop are written.
        base: For `"peft"`, the model that they were trained on, by default the run's `init.source`.
        param_dtype: What the matrices are stored in: float32, or bfloat16 for half the size.
    """
    require(
        to in (None, "transformers", "peft"),
        f"The argument `to` must be 'transformers' or 'peft', not {to!r}.",
    )
    require(not (to and unroll), "to (--to) and unroll (--unroll) are two layouts. Choose one.")
    require(base is None or to == "peft", "base has no effect without to='peft' (--to peft).")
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
    require(
        (types := param_dtypes(param_dtype or "float32")) in (["float32"], ["bfloat16"]),
        "An export is stored in float32 or in bfloat16. For int8, give that type when you load it.",
    )
    folder, origin = local_path(out), Origin()
    require_empty(folder)
    if not isinstance(model, Network):
        source, model = model, load(model, config=config, step=step, averaged=averaged)
        require_config_read(model, config)
        origin = origin_of(source, step, averaged)
    if unroll:
        origin = origin.at_depth(loops or model.loops, model.loops)
        model = unrolled(_exportable(model), loops or model.loops)
    write(model, folder, origin._replace(start=base or origin.start), to, str(types[0]))


def write(
    model: Network, folder: Path, origin: Origin, to: str | None = None, dtype: str = "float32"
) -> None:
    model, layout = _exportable(model), to
    with _staged(folder) as staging:
        fields = _write_text_settings(model, staging)
        if to == "peft":
            write_adapter(model, origin.start, staging, dtype)
        else:
            fields = _write_model(model, staging, to, dtype) | fields
            (staging / CONFIG_FILE).write_text(json.dumps(fields, indent=2) + "\n", "utf-8")
            layout = to or fields["model_type"]
        write_card(staging, model, origin, to or "loopjax")
    log.info("Exported to %s in the '%s' layout.", folder, layout)


def _exportable(model: Network) -> LoopedTransformer:
    if type(model) is not LoopedTransformer:
        raise UserError(
            "Only loopjax's own transformer can be exported, and this is a "
            f"{type(model).__name__}. Keep its run folder, which loopjax.load reads with config=."
        )
    require(
        all(getattr(value, "is_fully_addressable", True) for value in jax.tree.leaves(model)),
        "The model is spread over several hosts. Export its run folder from a single process.",
    )
    return with_dtypes(model, param_dtype="float32") if parts_by_name(model, Int8Matrix) else model


def _write_model(model: LoopedTransformer, folder: Path, to: str | None, dtype: str) -> Fields:
    config, parameters = model.config, named_parameters(model)
    mapping = ForTransformers() if to else mapping_that(lambda x: x.fits(config)) or Native()
    fields = mapping.fields(config) | mapping.remote_fields(model.remote_code)
    layout, buffers = mapping.layout(config, parameters), mapping.buffers(config, parameters)
    write_weights(folder, layout, parameters, buffers, dtype)
    if to:
        shutil.copyfile(CODE, folder / CODE.name)
    if model.arc_tasks and model.arc_tasks.tasks:
        model.arc_tasks.save(folder)
    return fields | {"torch_dtype": dtype}


def _write_text_settings(model: LoopedTransformer, folder: Path) -> Fields:
    """The tokenizer and the settings for generation. It returns their part of config.json."""
    # Left out, these would take transformers' defaults, which are another vocabulary's ids.
    fields: Fields = {"bos_token_id": None, "eos_token_id": None}
    if model.tokenizer is not None:
        fields |= model.tokenizer.export(folder)
    elif model.generation_config:
        stated = model.generation_config.fields
        fields |= {name: stated[name] for name in ID_KEYS if name in stated}
    # A borrowed tokenizer may have written another model's settings.
    if model.generation_config or (folder / GENERATION_FILE).exists():
        generation_config.write_generation_config(folder, model.generation_config, model.tokenizer)
    return fields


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
            shutil.copymode(staging / CARD_FILE, path)
        # Nothing loads a folder that has no config, so that goes last.
        for path in sorted(staging.iterdir(), key=lambda x: x.name in (CONFIG_FILE, PEFT_CONFIG)):
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
