"""Qwen: Llama's layers, with biases or norms on what attention compares, and experts."""

import itertools
from collections.abc import Iterator
from typing import ClassVar

from loopjax.errors import require
from loopjax.families.llama.checkpoint import Llama
from loopjax.model.config import ModelConfig
from loopjax.pretrained.mapping import Fields, require_implemented
from loopjax.pretrained.tensors import Tensor, linear, norm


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


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    renamed: ClassVar = {
        **{theirs: ours for theirs, ours in Qwen3.renamed.items() if ours != "ffn_width"},
        "moe_intermediate_size": "ffn_width",
        "num_experts": "experts",
        "num_experts_per_tok": "experts_per_token",
        "norm_topk_prob": "router_normalises",
        "router_aux_loss_coef": "balance_loss",
    }
    defaults: ClassVar = Qwen3.defaults | {
        "head_dim": None,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "router_aux_loss_coef": 0.001,
    }
    # Every layer has experts.
    options: ClassVar = Qwen3.options | {"decoder_sparse_step": (1,), "mlp_only_layers": ([], None)}

    def read(self, fields: Fields) -> ModelConfig:
        # transformers 5 writes the number of experts under another name.
        count = (
            {"num_experts": fields["num_local_experts"]} if "num_local_experts" in fields else {}
        )
        return super().read(fields | count)

    def settings(self, fields: Fields) -> Fields:
        require(fields["num_experts"], "num_experts must be at least 1.")
        return super().settings(fields)

    def tensors(self, config: ModelConfig) -> Iterator[Tensor]:
        yield from super().tensors(config)
        for index in range(config.blocks):
            key, ffn = f"model.layers.{index}.mlp", f"groups.0.blocks.{index}.ffn"
            yield from linear(f"{key}.gate", f"{ffn}.router")
            for part, expert in itertools.product(("gate", "up", "down"), range(config.experts)):
                stored = f"{key}.experts.{expert}.{part}_proj.weight"
                names = (f"{ffn}.experts.{part}.kernel",)
                yield Tensor(stored, names, transposed=True, member=expert)


CHECKPOINTS = {"qwen2": Qwen2(), "qwen3": Qwen3(), "qwen3_moe": Qwen3Moe()}
EXAMPLES = {
    "qwen2": Qwen2.fixed | {"attention_bias": "qkv"},
    "qwen3": Qwen3.fixed,
    "qwen3_moe": Qwen3.fixed | {"experts": 4},
}
