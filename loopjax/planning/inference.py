"""Compiles generation or scoring for given devices, as `generate` and `evaluate` would run them."""

import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from loopjax.backend import TENSOR_AXIS, batch_axes
from loopjax.device_memory import held_bytes
from loopjax.errors import require
from loopjax.evaluation.scoring import TOKENS_PER_SHARD, score_depths, score_plan
from loopjax.evaluation.windows import PackedRow
from loopjax.generation.batching import as_prompts, cache_capacity
from loopjax.generation.decoding import Until, decode_in_lockstep, layouts, prefill
from loopjax.generation.depth import Depth
from loopjax.generation.language_model import language_model, window_length
from loopjax.generation.options import checked_options
from loopjax.generation.request import Request
from loopjax.generation.sampling import Sampler
from loopjax.generation.state import DecodeSettings
from loopjax.layers.parameters import (
    count_parameters,
    skeleton_of,
    with_parameters,
)
from loopjax.limits import require_counts
from loopjax.model.config import ModelConfig
from loopjax.model.dtypes import dtypes_of, with_dtypes
from loopjax.model.token_flops import forward_flops
from loopjax.model.transformer import LoopedTransformer
from loopjax.parallel import batch_size as sizes
from loopjax.parallel.chips import Chip
from loopjax.parallel.placement import mesh_with_shape, whole_shards
from loopjax.parallel.sharding import laid_out
from loopjax.planning import memory_advice
from loopjax.planning.compiling import Job, costs
from loopjax.recurrence.plan import Plan

log = logging.getLogger("loopjax")


def plan_inference(
    job: str,
    config: ModelConfig,
    devices: Sequence[Any],
    chip: Chip,
    *,
    batch_size: int | None = None,
    length: int | None = None,
    loops: int | None = None,
    dtype: Any = None,
    param_dtype: Any = None,
    mesh: Sequence[int] | None = None,
) -> dict[str, Any]:
    counts = {"batch_size": batch_size, "length": length, "loops": loops}
    require_counts(1, **{name: count for name, count in counts.items() if count is not None})
    require(
        (length or 0) <= config.context,
        f"length={length} is past the model's context limit of {config.context}. Lower it.",
    )
    layout = mesh_with_shape(mesh, devices)
    model = skeleton_of(LoopedTransformer, config)
    model = with_dtypes(language_model(model), dtype, param_dtype)
    model = with_parameters(model, laid_out(model, layout))
    length, loops = window_length(model, length), loops or model.loops
    model.check({"inputs": np.zeros((1, 1), np.int32)}, loops)

    free = memory_advice.allocatable(chip, devices[0].platform) - held_bytes(model)
    if job == "generate":
        length = cache_capacity(model, length)
        usual = sizes.decoding_rows(model.config, layout, free, length, [loops])
    else:
        usual = sizes.scoring_rows(model.config, layout, free, length, TOKENS_PER_SHARD)
    rows = whole_shards(layout, batch_size or usual)
    log.info(f"Compiling {count_parameters(model):,} parameters for {rows} x {length:,} tokens.")
    make = _generation if job == "generate" else _scoring
    found = costs(make(model, layout, rows, length, Plan.fixed(loops)), chip)
    found |= {"batch_size": rows, "length": length, "loops": loops, **dtypes_of(model)}
    if not found["fits"]:
        found["advice"] += memory_advice.inference_advice(found, usual)
    return found


def _generation(model: LoopedTransformer, mesh: Mesh, rows: int, length: int, plan: Plan) -> Job:
    """The longest prompts that the cache can hold. A step adds one token to every row."""
    config, loops = model.config, plan.max_loops
    settings, depth = DecodeSettings(model, loops), Depth(loops)
    request = Request(model, [0] * length, checked_options(model, False, depth, 0))
    prompts = as_prompts(settings, [request], rows, length)
    until = Until(prompts.rows.prompt_length, np.int32(1), np.int32(0))  # type: ignore[arg-type]
    plan, prompts, until = _shapes(mesh, PartitionSpec(), (plan, prompts, until))
    with jax.set_mesh(mesh):
        filling = prefill.lower(settings, prompts, plan, None, length)
        state = jax.tree.map(
            lambda x, spec: x.update(sharding=NamedSharding(mesh, spec)),
            filling.out_info,
            layouts(filling.out_info, mesh.shape[TENSOR_AXIS]),
        )
        decoding = decode_in_lockstep.lower(settings, Sampler(), plan, None, state, until)

    flops = rows * forward_flops(config, 2 * length, loops)  # The last token sees every key.
    keys = state.cache.groups[0].layers[0].keys
    own_rows, _, *one_row = keys.sharding.shard_shape(keys.shape)
    slot = (own_rows, *one_row)
    return Job(mesh, model, [filling, decoding], flops, cache_slot=slot)


def _scoring(model: LoopedTransformer, mesh: Mesh, rows: int, length: int, plan: Plan) -> Job:
    """Packed requests, which need a mask, and then windows of text. A step scores one batch."""
    flops = rows * length * forward_flops(model.config, length, plan.max_loops)
    row = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype), PackedRow(length).arrays()
    )
    packed = _shapes(mesh, PartitionSpec(batch_axes(mesh)), row)
    windows = {name: x for name, x in packed.items() if name != "ends"}
    rest = _shapes(mesh, PartitionSpec(), (np.int32(1), np.ones(plan.max_loops, bool)))
    with jax.set_mesh(mesh):
        if model.config.cache_sharing == "last":  # Then each window has a row to itself.
            count, shapes = rest[0], _shapes(mesh, PartitionSpec(), plan)
            programs = [score_plan.lower(model, windows, count, shapes, None)]
        else:
            programs = [score_depths.lower(model, batch, *rest) for batch in (packed, windows)]
    return Job(mesh, model, programs, flops)


def _shapes(mesh: Mesh, spec: PartitionSpec, tree: Any) -> Any:
    layout = NamedSharding(mesh, spec)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout), tree)
