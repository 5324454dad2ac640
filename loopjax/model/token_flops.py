"""Floating-point work counted from block passes: XLA's own count sees a scan's body once."""

from loopjax.halting.readouts import Readout
from loopjax.model.cell import cell_class
from loopjax.model.config import ModelConfig
from loopjax.model.cost import iteration_cost
from loopjax.model.layer_kinds import coda_windows, loop_windows, prelude_windows
from loopjax.model.step import has_known_cost


def block_weights(config: ModelConfig) -> int:
    """In the matrices of one `loopjax.Block`."""
    return config.width * sum(config.matrix_sides)


def adapter_weights(config: ModelConfig) -> int:
    """Those that one pass of a shipped block multiplies by."""
    width = config.width
    return sum(min(config.lora_rank, width, side) * (width + side) for side in config.matrix_sides)


def forward_flops(config: ModelConfig, length: int, loops: float) -> float:
    """Matmul FLOPs for one token of a sequence of `length`, with causal attention at half."""
    return flops_at_depth(config, length, cell_class(config).mean_depth(config, loops))


def flops_at_depth(config: ModelConfig, length: int, loops: float) -> float:
    """Where the tokens take this many iterations on average, whatever a router would choose."""
    width, inner = config.width, config.heads * config.head_width
    positions = config.registers + length
    keys = positions if config.visibility == "bidirectional" else positions / 2
    block = block_weights(config) + 2 * inner * keys
    cell = iteration_cost(config, length)
    iteration = 2 * (block + adapter_weights(config)) * cell.shipped_passes + cell.flops
    block += adapter_weights(config) * (config.lora_blocks == "all")
    if config.block and config.prelude + config.coda and not has_known_cost(config.block_type):
        alone = config.changed(**config.plain_settings, blocks=1, value_tables=False)
        block = iteration_cost(alone, length).flops / 2
    loop = iteration * loops + cell.read_flops
    stacks = 2 * block * (config.prelude + config.coda) + loop * config.groups
    once, looped = prelude_windows(config) + coda_windows(config), list[int]()
    for group in range(config.groups):
        looped += loop_windows(config, group, cell.layers)
    stacks -= 4 * inner * (_keys_spared(once, length) + _keys_spared(looped, length) * loops)
    return stacks * (positions / length) + 2 * width * config.classes


def _keys_spared(windows: list[int], length: int) -> float:
    """For the mean token. What lies before a window is a triangle, as what is causal is."""
    return sum((length - window) ** 2 for window in windows if 0 < window < length) / (2 * length)


def training_flops(
    config: ModelConfig, length: int, loops: float, gradient_loops: float | None = None
) -> float:
    """A backward pass costs twice what it goes through. Recomputation is not counted."""
    through = min(loops, gradient_loops or loops) * cell_class(config).gradient_share(config)
    return forward_flops(config, length, loops) + 2 * forward_flops(config, length, through)


def exit_flops(config: ModelConfig, length: int, depth: float, readout: Readout | None) -> float:
    """`forward_flops` at a mean `depth`, and what the readout runs after every loop."""
    if readout is None:
        return forward_flops(config, length, depth)
    gate = config.gate_mechanism
    each: float = gate.flops(config) * config.groups if gate else 0
    if readout.reads_logits:
        # Logits are not kept, so a readout that compares two loops runs the head for both.
        shift = config.prelude % (len(config.windows) or 1)
        windows = config.windows[shift:] + config.windows[:shift]
        ending = config.changed(prelude=0, value_tables=False, windows=windows)
        each += forward_flops(ending, length, 0)
        each += readout.compares * 2 * config.width * config.classes
    return flops_at_depth(config, length, depth) + each * depth
