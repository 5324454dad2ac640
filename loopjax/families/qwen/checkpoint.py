"""Qwen2 and Qwen3: Llama's layers, with biases or norms on what attention compares."""

from collections.abc import Iterator
from typing import ClassVar

from loopjax.families.llama.checkpoint import Llama
from loopjax.model.config import ModelConfig
from loopjax.pretrained.mapping import Fields, require_implemented
from loopjax.pretrained.tensors import Tensor, norm


class Qwen2(Llama):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"
    defaults: ClassVar = Llama.defaults | {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "use_sliding_window": False,
    }
    options: ClassVar = {"use_sliding_window": (False,)} | Llama.options

    def read_biases(self, fields: Fields) -> Fields:
        return {"attention_bias": "qkv"}

    def bias_fields(self, config: ModelConfig) -> Fields:
        return {}


class Qwen3(Qwen2):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    defaults: ClassVar = Qwen2.defaults | {"head_dim": 128, "attention_bias": False}
    fixed: ClassVar = Llama.fixed | {"qk_norm": True, "qk_norm_order": "before_rotary"}

    def read_biases(self, fields: Fields) -> Fields:
        require_implemented("attention_bias", fields["attention_bias"], (False, True))
        return {"attention_bias": "all" if fields["attention_bias"] else "none"}

    def bias_fields(self, config: ModelConfig) -> Fields:
        return {"attention_bias": config.attention_bias == "all"}

    def tensors(self, config: ModelConfig) -> Iterator[Tensor]:
        yield from super().tensors(config)
        for index in range(config.blocks):
            key, block = f"model.layers.{index}.self_attn", f"groups.0.blocks.{index}.attention"
            yield from norm(f"{key}.q_norm", f"{block}.query_norm")
            yield from norm(f"{key}.k_norm", f"{block}.key_norm")


CHECKPOINTS = {"qwen2": Qwen2(), "qwen3": Qwen3()}
EXAMPLES = {"qwen2": Qwen2.fixed | {"attention_bias": "qkv"}, "qwen3": Qwen3.fixed}
