"""How many rows to decode or score at once, from the memory that the devices have left."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from loopjax.backend import TENSOR_AXIS, compute_dtype, platform
from loopjax.device_memory import device_bytes, held_bytes, is_cpu
from loopjax.layers.kernels import held_scores
from loopjax.model.chunks import LOGITS_PER_CHUNK, LOGITS_PER_DEVICE
from loopjax.model.config import ModelConfig
from loopjax.model.cost import empty_cache
from loopjax.parallel.mesh import row_shards

# The sizes below are estimates, and an allocator loses some memory between its blocks.
USABLE_SHARE = 0.8
# Beyond these a larger batch gains little. The CPU's rows are for all its devices together.
CPU_DECODING_ROWS, ACCELERATOR_DECODING_ROWS = 16, 64
# An accelerator scores this many times as many tokens at once as a CPU does.
ACCELERATOR_SCORING = 8
# A chunk's float32 logits are held about three times over.
BYTES_PER_LOGIT = 4 * 3


def free_bytes(model: Any, mesh: Mesh) -> int:
    """On one device. Hosts must agree on it, so on several only the weights count as in use."""
    stats = mesh.local_devices[0].memory_stats() or {}
    in_use = 0 if mesh.is_multi_process else stats.get("bytes_in_use", 0)
    return device_bytes(mesh) - max(in_use, held_bytes(model))


def decoding_rows(
    config: ModelConfig,
    mesh: Mesh,
    free: int,
    capacity: int,
    depths: Sequence[int],
    probes: bool = False,
) -> int:
    row = decoding_row_bytes(config, mesh, capacity, depths, probes)
    if is_cpu(mesh):
        return min(CPU_DECODING_ROWS, _fitting(mesh, free, row, CPU_DECODING_ROWS))
    if probes:  # Only a readout makes the logits of a whole prompt.
        free -= _chunk_bytes(config, mesh, ACCELERATOR_DECODING_ROWS * capacity)
    return _fitting(mesh, free, row, ACCELERATOR_DECODING_ROWS)


def decoding_row_bytes(
    config: ModelConfig,
    mesh: Mesh,
    capacity: int,
    depths: Sequence[int],
    probes: bool,
    prompt: int = 0,
) -> int:
    """`depths` has the loops of each cache that a row needs. The `prompt` may fill it."""
    caches = sum(cache_bytes(config, mesh, capacity, loops, probes) for loops in depths)
    return caches + _activation_bytes(config, mesh, prompt or capacity)


def scoring_rows(
    config: ModelConfig, mesh: Mesh, free: int, width: int, cpu_tokens: int, exits: bool = False
) -> int:
    tokens = cpu_tokens * (1 if is_cpu(mesh) else ACCELERATOR_SCORING)
    row = scoring_row_bytes(config, mesh, width, exits)
    if not is_cpu(mesh):
        free -= _chunk_bytes(config, mesh, max(tokens, width))
    return _fitting(mesh, free, row, max(1, tokens // width))


def scoring_row_bytes(config: ModelConfig, mesh: Mesh, width: int, exits: bool) -> int:
    """Tokens that exit leave their keys and values behind, in a cache of one iteration."""
    held = 2 * cache_bytes(config, mesh, width, 1, probes=True) if exits else 0
    return held + _activation_bytes(config, mesh, width)


def cache_bytes(
    config: ModelConfig, mesh: Mesh, capacity: int, loops: int, probes: bool = False
) -> int:
    """Of one row, on one device."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        cache = jax.eval_shape(lambda: empty_cache(config, 1, capacity, loops, probes))
    tensor = mesh.shape[TENSOR_AXIS]
    return held_bytes(cache) // (1 if config.key_heads % tensor else tensor)


def _activation_bytes(config: ModelConfig, mesh: Mesh, length: int) -> int:
    """What one row needs inside a block, if its attention is not fused, and for its logits."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        size = compute_dtype(config.dtype).itemsize
    layers = config.ffn_layers
    token = 4 * (7 + layers) * config.width + size * 3 * layers * config.hidden_width
    scores = (4 + size) * held_scores(config.heads, length)
    logits = min(LOGITS_PER_CHUNK, length * config.classes)
    return length * token + scores + BYTES_PER_LOGIT * logits


def _chunk_bytes(config: ModelConfig, mesh: Mesh, tokens: int) -> int:
    """An accelerator's chunk of logits does not shrink with its rows, so it is set aside first."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return BYTES_PER_LOGIT * min(LOGITS_PER_DEVICE[platform()], tokens * config.classes)


def _fitting(mesh: Mesh, free: int, row_bytes: int, most: int) -> int:
    """Rows for the whole mesh. Each device gets `most`, or else a power of two, so few compile."""
    fit = max(1, int(USABLE_SHARE * free) // row_bytes)
    return row_shards(mesh) * (most if fit >= most else 1 << (fit.bit_length() - 1))
