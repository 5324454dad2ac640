"""Makers' published figures for one JAX device, which is half a chip on TPU7, TPU7x and TPU8i."""

import re
from typing import NamedTuple

GIB = 2**30


class Chip(NamedTuple):
    kind: str
    # Dense bfloat16 FLOP/s.
    peak_flops: float
    memory_bytes: int
    memory_bandwidth: float
    # Bytes a second over all of a chip's links to its neighbours, both directions together.
    # Without it, the model of a step's time leaves communication out.
    link_bandwidth: float | None
    # A TPU's TensorCores, or a GPU's multiprocessors.
    cores: int


TPUS = {
    "v4": Chip("TPU v4", 275e12, 32 * GIB, 1230e9, None, 2),
    "v5e": Chip("TPU v5 lite", 197e12, 16 * GIB, 820e9, 400e9, 1),
    "v5p": Chip("TPU v5", 459e12, 95 * GIB, 2765e9, 1200e9, 2),
    "v6e": Chip("TPU v6 lite", 918e12, 32 * GIB, 1640e9, 800e9, 1),
    # JAX sees each of its two TensorCores as a device.
    "tpu7x": Chip("TPU7x", 2307e12 / 2, 192 * GIB // 2, 7400e9 / 2, None, 1),
    # These three are from jax/_src/tpu_info.py of jax 0.12.1, which gives no figure for links.
    "tpu7": Chip("TPU7", 2310e12 / 2, 206 * 10**9 // 2, 7400e9 / 2, None, 1),
    "tpu8i": Chip("TPU8i", 1101e12 / 2, 309 * 10**9 // 2, 8600e9 / 2, None, 1),
    "tpu8t": Chip("TPU8t", 996.1e12, 231 * 10**9, 6400e9, None, 1),
}
# The SXM boards, where there is a choice.
GPUS = {
    "a100": Chip("NVIDIA A100-SXM4-80GB", 312e12, 85_100_068_864, 2039e9, 600e9, 108),
    "h100": Chip("NVIDIA H100 80GB HBM3", 989e12, 84_929_347_584, 3352e9, 900e9, 132),
    "h200": Chip("NVIDIA H200", 989e12, 141 * 10**9, 4800e9, 900e9, 132),
    "l4": Chip("NVIDIA L4", 121e12, 24 * 10**9, 300e9, None, 58),
}


def peak_flops(device_kind: str) -> float | None:
    """None for a relative with another peak, such as an L40 or an H100 PCIe."""
    if re.search(r"\bA100\b", device_kind):  # All its boards have one peak.
        return GPUS["a100"].peak_flops
    kind = re.sub(r" 141GB HBM3e$", "", device_kind).replace("TPU v5p", "TPU v5")
    return next((chip.peak_flops for chip in (TPUS | GPUS).values() if chip.kind == kind), None)
