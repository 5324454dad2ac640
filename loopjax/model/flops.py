"""Floating-point work counted from block passes: XLA's own count sees a scan's body once."""

from dataclasses import replace

from loopjax.halting.readouts import Readout
from loopjax.model.config import ModelConfig


def forward_flops(config: ModelConfig, length: int, loops: float) -> float:
    """Matrix-product FLOPs for one token of a sequence of `length`, with causal attention at half.

    A training step costs three times this; recomputation is not counted.
    """
    width, inner = config.width, config.heads * config.head_width
    projections = 2 * width * (inner + config.key_heads * config.head_width)
    ffn = (3 if config.ffn == "swiglu" else 2) * width * config.hidden_width
    block = projections + ffn + inner * length
    banks = [slots for slots in (config.local_slots, config.global_slots) if slots]
    iteration = sum(width * (2 * slots + width + config.memory_gate_width) for slots in banks)
    iteration += 2 * width * width * (config.injection == "adapter")
    head = width * config.classes
    return 2 * (block * config.block_passes(loops) + iteration * config.groups * loops + head)


def exit_flops(config: ModelConfig, length: int, depth: float, readout: Readout | None) -> float:
    """`forward_flops` at a mean `depth`, and what the readout runs after every loop."""
    if readout is None:
        return forward_flops(config, length, depth)
    gate = {"none": 0, "mlp": config.width + 1}.get(config.gate, 1) * 2 * config.width
    each: float = gate * config.groups
    if readout.reads_logits:
        # Logits are not kept, so a readout that compares two loops runs the head for both.
        each += forward_flops(replace(config, prelude=0), length, 0)
        each += readout.compares * forward_flops(replace(config, prelude=0, coda=0), length, 0)
    return forward_flops(config, length, depth) + each * depth
