"""The adapters of a model that has no loop, as PEFT stores a LoRA."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg

from loopjax.errors import UserError, require
from loopjax.layers.parameters import named_parameters
from loopjax.model.transformer import LoopedTransformer
from loopjax.pretrained.card import hub_name
from loopjax.pretrained.loading import load
from loopjax.pretrained.mapping import CheckpointMapping, function_of, mapping_that
from loopjax.pretrained.tensors import Tensor
from loopjax.pretrained.weights import write_weights

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MERGE = "Export it with --to transformers, or with --unroll, which merges the adapters."


def write_adapter(
    model: LoopedTransformer, base: str | os.PathLike | None, folder: Path, dtype: str
) -> None:
    mapping, parameters = _plain_mapping(model), named_parameters(model)
    if base is None:
        raise UserError("An adapter needs the model that it was trained on. Give base (--base).")
    _require_frozen(model, base)
    factors, ranks, is_conv1d = dict[str, Any](), dict[str, int](), False
    for tensor in mapping.layout(model.config, parameters):
        layers = [name.removesuffix(".kernel") for name in tensor.names]
        if f"{layers[0]}.lora_a" not in parameters:
            continue
        # Matrices that are stored as one get one adapter, of their ranks together.
        a = np.concatenate([parameters[f"{layer}.lora_a"] for layer in layers], axis=1)
        b = scipy.linalg.block_diag(*(parameters[f"{layer}.lora_b"] for layer in layers))
        module = tensor.key.removesuffix(".weight")
        factors |= {f"{module}.lora_A": a, f"{module}.lora_B": b}
        ranks[re.split(r"\.\d+\.", module)[-1]], is_conv1d = len(b), not tensor.transposed

    layout = [Tensor(f"base_model.model.{x}.weight", (x,), transposed=True) for x in factors]
    write_weights(folder, layout, factors, {}, dtype, only_file=WEIGHTS)
    rank = model.config.lora_rank
    others = {module: each for module, each in ranks.items() if each != rank}
    fields = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "inference_mode": True}
    fields |= {"base_model_name_or_path": hub_name(base), "target_modules": sorted(ranks)}
    # PEFT scales an adapter by its alpha over its rank, and ours have no scale.
    fields |= {"r": rank, "lora_alpha": rank, "rank_pattern": others, "alpha_pattern": others}
    fields |= {"fan_in_fan_out": is_conv1d}
    (folder / CONFIG).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def _plain_mapping(model: LoopedTransformer) -> CheckpointMapping:
    config = model.config
    require(config.lora_rank, "The model has no adapters (model.lora_rank). Leave out --to peft.")
    require(
        config.loops == 1 and not config.lora_loops,
        f"PEFT has no loops, and no adapter for each iteration. {MERGE}",
    )
    require(not config.experts, "PEFT stores experts' adapters in another form. Use --unroll.")
    plain = config.changed(lora_rank=0)
    if not (mapping := mapping_that(lambda each: each.is_plain and each.fits(plain))):
        raise UserError(
            "Without its adapters, this model is not an architecture that transformers has. "
            f"{MERGE}"
        )
    return mapping


def _require_frozen(model: LoopedTransformer, base: str | os.PathLike) -> None:
    """Otherwise the adapter would load without complaint, and give another model."""
    original = load(base)
    if not isinstance(original, LoopedTransformer):
        raise UserError(f"{base} is not a transformer. Give another base (--base).")
    ours = function_of(model.config.changed(lora_rank=0))
    theirs = function_of(original.config) | {"context": ours["context"]}
    differing = [f"model.{key}" for key in ours if ours[key] != theirs[key]]
    if not differing:
        own, frozen = named_parameters(model), named_parameters(original)
        # A shorter context keeps only the first learned positions.
        differing = [x for x in frozen if not np.array_equal(own[x], frozen[x][: len(own[x])])]
    if differing:
        raise UserError(
            f"The model differs from {base} in {differing[0]}, and not only in its adapters. "
            f"Give the base (--base) that it was trained on. Or else: {MERGE}"
        )
