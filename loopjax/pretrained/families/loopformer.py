"""LoopFormer: one loop whose blocks are modulated by time and step size."""

from collections.abc import Iterator
from typing import ClassVar

from loopjax.model.config import ModelConfig
from loopjax.pretrained.family import Family, Fields
from loopjax.pretrained.layout import Tensor, linear, norm, query_key_value, same

# What the authors' code runs unless it is told otherwise.
USUAL_LOOPS = 8
RELEASED_WIDTH, RELEASED_LOOPS = 2048, {1: 24, 2: 12, 3: 8}


def _unstated_loops(fields: Fields) -> int:
    """The releases do not state their depth, which follows from their number of blocks."""
    # An export with no `loops` was made at 8. It has this field, and transformers did not write it.
    is_export = "bos_token_id" in fields and "transformers_version" not in fields
    if is_export or fields["n_embd"] != RELEASED_WIDTH or not isinstance(fields["n_layer"], int):
        return USUAL_LOOPS
    return RELEASED_LOOPS.get(fields["n_layer"], USUAL_LOOPS)


class LoopFormer(Family):
    model_type = "loopformer"
    architecture = "LoopFormerGPTForCausalLM"
    renamed: ClassVar = {
        "vocab_size": "vocab_size",
        "block_size": "context",
        "n_embd": "width",
        "n_head": "heads",
        "intermediate_dim": "ffn_width",
        "n_layer": "blocks",
        "bias": "bias",
    }
    defaults: ClassVar = {
        "vocab_size": 50304,
        "block_size": 1024,
        "n_embd": 2048,
        "n_head": 32,
        "intermediate_dim": 5120,
        "n_layer": 3,
        "bias": False,
    }
    # No field holds the eps, which is PyTorch's default for float32.
    fixed: ClassVar = {
        "norm_eps": 2.0**-23,
        "positions": "learned",
        "modulation": "time_and_step",
    }
    head = "gpt.lm_head"

    def settings(self, fields: Fields) -> Fields:
        return super().settings(fields) | {"loops": fields.get("loops") or _unstated_loops(fields)}

    def fields(self, config: ModelConfig) -> Fields:
        """`loops` is ours. It only ever states a depth that the authors' models have."""
        fields = super().fields(config)
        is_usual = config.loops in (USUAL_LOOPS, _unstated_loops(fields))
        return fields | {"loops": config.loops if is_usual else USUAL_LOOPS}

    def tensors(self, config: ModelConfig) -> Iterator[Tensor]:
        yield same("gpt.transformer.wte.weight", "embedding")
        yield same("gpt.transformer.wpe.weight", "position_embedding")
        for theirs, ours in (("time", "time"), ("dt", "step")):
            yield from linear(f"gpt.{theirs}_embedder.mlp.0", f"groups.0.{ours}_embedding.first")
            yield from linear(f"gpt.{theirs}_embedder.mlp.2", f"groups.0.{ours}_embedding.second")
        for index in range(config.blocks):
            key, block = f"gpt.transformer.h.blocks.{index}", f"groups.0.blocks.{index}"
            yield from linear(f"{key}.adaLN_modulation.1", f"{block}.modulation")
            yield from linear(f"{key}.attn.c_attn", *query_key_value(block))
            yield from linear(f"{key}.attn.c_proj", f"{block}.attention.out")
            yield from linear(f"{key}.mlp.c_fc", f"{block}.ffn.up")
            yield from linear(f"{key}.mlp.c_proj", f"{block}.ffn.down")
        yield from norm("gpt.transformer.norm_f", "final_norm")
