"""Describes an NVIDIA GPU to XLA, which can then compile for it without one."""

from typing import NamedTuple

from loopjax.parallel.chips import Chip


class Multiprocessor(NamedTuple):
    compute_capability: tuple[int, int]
    float32_units: int
    clock_ghz: float
    threads: int
    shared_kib: int
    # Of the whole GPU.
    l2_mib: int


_HOPPER = Multiprocessor((9, 0), 128, 1.98, 2048, 228, 50)
MULTIPROCESSORS = {
    "a100": Multiprocessor((8, 0), 64, 1.41, 2048, 164, 40),
    "h100": _HOPPER,
    "h200": _HOPPER,
    "l4": Multiprocessor((8, 9), 128, 2.04, 1536, 100, 48),
}


def target_config(generation: str, chip: Chip) -> str:
    """A `GpuTargetConfigProto` in text form, with only the fields that every XLA we use knows."""
    core = MULTIPROCESSORS[generation]
    major, minor = core.compute_capability
    device = {
        "cuda_compute_capability": f"{{major: {major} minor: {minor}}}",
        "core_count": chip.cores,
        "fpus_per_core": core.float32_units,
        "clock_rate_ghz": core.clock_ghz,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": core.threads,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": (core.shared_kib - 1) * 1024,
        "shared_memory_per_core": core.shared_kib * 1024,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "device_memory_size": chip.memory_bytes,
        "memory_bandwidth": int(chip.memory_bandwidth),
        "l2_cache_size": core.l2_mib * 2**20,
    }
    return (
        f'platform_name: "CUDA" device_description_str: "{chip.kind}" '
        "dnn_version_info {major: 9 minor: 10} runtime_version {major: 12 minor: 9} "
        f"gpu_device_info {{{' '.join(f'{key}: {value}' for key, value in device.items())}}}"
    )
