"""Adaptive loops and memory: every layer is a loop with a router, step scales and gated banks."""

from collections.abc import Iterator
from typing import ClassVar

from loopjax.model.config import ModelConfig
from loopjax.pretrained.mapping import CheckpointMapping
from loopjax.pretrained.tensors import Tensor, linear, norm, same


class AdaptiveMemory(CheckpointMapping):
    model_type = "adaptive_memory"
    renamed: ClassVar = {
        "vocab_size": "vocab_size",
        "sequence_length": "context",
        "n_embd": "width",
        "n_head_q": "heads",
        "n_head_kv": "kv_heads",
        "intermediate_size": "ffn_width",
        "n_layer": "groups",
        "max_loops": "loops",
        "num_local_slots": "local_slots",
        "num_global_slots": "global_slots",
        "rope_base": "rotary_base",
        "norm_eps": "norm_eps",
        "memory_norm_eps": "memory_norm_eps",
        "use_weight_tying": "tie_head",
    }
    defaults: ClassVar = {"sequence_length": 4096}
    fixed: ClassVar = {
        "blocks": 1,
        "ffn": "swiglu",
        "qk_norm": True,
        "gate": "router",
        "step_scale": -7.0,
    }
    options: ClassVar = {"halt_threshold": (1.0,)}
    head = "transformer.lm_head"

    def tensors(self, config: ModelConfig) -> Iterator[Tensor]:
        yield same("transformer.wte.weight", "embedding")
        yield from norm("memory_registry.q_norm", "memory.query_norm")
        yield from norm("memory_registry.k_norm", "memory.key_norm")
        for part in ("keys", "values"):
            yield same(f"memory_registry.global_{part}", f"memory.bank.{part}")
            yield Tensor(
                f"memory_registry.local_{part}",
                tuple(f"groups.{index}.memory.bank.{part}" for index in range(config.groups)),
                axis=0,
                reshaped=(config.groups, config.local_slots, config.width),
            )
        for index in range(config.groups):
            yield from _layer(f"transformer.h.{index}", f"groups.{index}")
        yield from norm("transformer.lm_head_norm", "final_norm")


def _layer(key: str, group: str) -> Iterator[Tensor]:
    yield same(f"{key}.loop_scales", f"{group}.step_scales")
    yield from linear(f"{key}.router.linear", f"{group}.gate")
    yield from norm(f"{key}.mem_norm", f"{group}.memory.norm")
    for bank in ("local", "global"):
        yield from linear(f"{key}.{bank}_mem_gate.mem_proj", f"{group}.memory.{bank}_read.project")
        yield from linear(f"{key}.{bank}_mem_gate.gate_net", f"{group}.memory.{bank}_read.gate")

    key, block = f"{key}.block", f"{group}.blocks.0"
    yield from norm(f"{key}.attention_norm", f"{block}.attention_norm")
    for part in ("query", "key", "value"):
        yield from linear(f"{key}.attn.{part[0]}_attn", f"{block}.attention.{part}")
    for part in ("query", "key"):
        yield from norm(f"{key}.attn.{part[0]}_norm", f"{block}.attention.{part}_norm")
    yield from linear(f"{key}.attn.c_proj", f"{block}.attention.out")
    yield from norm(f"{key}.ffn_norm", f"{block}.ffn_norm")
    for theirs, ours in (("W", "gate"), ("V", "up"), ("W_2", "down")):
        yield from linear(f"{key}.mlp.{theirs}", f"{block}.ffn.{ours}")


CHECKPOINTS = {"adaptive_memory": AdaptiveMemory()}
EXAMPLES = {
    "adaptive_memory": AdaptiveMemory.fixed | {"groups": 2, "local_slots": 4, "global_slots": 4}
}
