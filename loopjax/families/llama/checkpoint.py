"""Llama, which is also SmolLM2's layout: a plain transformer."""

from collections.abc import Iterator
from numbers import Real
from typing import ClassVar

from loopjax.errors import require
from loopjax.model.config import ModelConfig
from loopjax.pretrained.mapping import CheckpointMapping, Fields, require_implemented
from loopjax.pretrained.tensors import Tensor, linear, norm, same


class Llama3Scaling:
    rope_type = "llama3"
    # In the order of `model.rotary_scaling`.
    names: tuple[str, ...] = (
        "factor",
        "low_freq_factor",
        "high_freq_factor",
        "original_max_position_embeddings",
    )

    def read(self, option: str, section: Fields, fields: Fields) -> tuple[float, ...]:
        context = self.names[-1]
        stated = section.get(context, fields.get("max_position_embeddings"))
        section = section | {context: fields.get(context, stated)}
        for name in self.names:
            is_number = isinstance(section.get(name), Real)
            require(is_number, f"{option} needs a number as {name}. Add it.")
        return tuple(section[name] for name in self.names)

    def fields(self, scaling: tuple[float, ...]) -> Fields:
        if not scaling:
            return {}
        section = dict(zip(self.names, (*scaling[:-1], int(scaling[-1])), strict=True))
        return {"rope_scaling": {"rope_type": self.rope_type, **section}}


class Llama(CheckpointMapping):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    renamed: ClassVar[Fields] = {
        "vocab_size": "vocab_size",
        "max_position_embeddings": "context",
        "hidden_size": "width",
        "num_attention_heads": "heads",
        "num_key_value_heads": "kv_heads",
        "head_dim": "head_size",
        "intermediate_size": "ffn_width",
        "num_hidden_layers": "blocks",
        "rope_theta": "rotary_base",
        "rms_norm_eps": "norm_eps",
        "tie_word_embeddings": "tie_head",
    }
    defaults: ClassVar[Fields] = {
        "max_position_embeddings": 2048,
        "num_key_value_heads": None,
        "head_dim": None,
        "rope_theta": 10000.0,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    fixed: ClassVar[Fields] = {"loops": 1, "ffn": "swiglu"}
    options: ClassVar[dict[str, tuple]] = {"hidden_act": ("silu", "swish")}
    rotary_scaling: Llama3Scaling = Llama3Scaling()
    is_plain = True

    def settings(self, fields: Fields) -> Fields:
        kinds = fields.get("layer_types") or []
        for kind in kinds if isinstance(kinds, list) else [kinds]:
            require_implemented("one of layer_types", kind, ("full_attention",))
        return super().settings(fields) | self.read_biases(fields)

    def fields(self, config: ModelConfig) -> Fields:
        scaling = self.rotary_scaling.fields(config.rotary_scaling)
        return super().fields(config) | scaling | self.bias_fields(config)

    def read_biases(self, fields: Fields) -> Fields:
        bias = fields.get("attention_bias", False)
        require(
            bias == fields.get("mlp_bias", False),
            "attention_bias and mlp_bias differ, which loopjax does not implement. "
            "It loads models with both or neither.",
        )
        return {"bias": bool(bias)}

    def bias_fields(self, config: ModelConfig) -> Fields:
        return {"attention_bias": config.bias, "mlp_bias": config.bias}

    def tensors(self, config: ModelConfig) -> Iterator[Tensor]:
        yield same("model.embed_tokens.weight", "embedding")
        for index in range(config.blocks):
            yield from layer(f"model.layers.{index}", f"groups.0.blocks.{index}")
        yield from norm("model.norm", "final_norm")


def layer(key: str, block: str) -> Iterator[Tensor]:
    yield from norm(f"{key}.input_layernorm", f"{block}.attention_norm")
    for part in ("query", "key", "value", "out"):
        yield from linear(f"{key}.self_attn.{part[0]}_proj", f"{block}.attention.{part}")
    yield from norm(f"{key}.post_attention_layernorm", f"{block}.ffn_norm")
    for part in ("gate", "up", "down"):
        yield from linear(f"{key}.mlp.{part}_proj", f"{block}.ffn.{part}")


CHECKPOINTS = {"llama": Llama()}
EXAMPLES = {"llama": Llama.fixed | {"kv_heads": 1, "rotary_scaling": (8, 1, 4, 8)}}
