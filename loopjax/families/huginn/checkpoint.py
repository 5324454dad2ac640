"""Huginn: a prelude, a loop that an adapter feeds with the prelude's output, and a coda."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from loopjax.errors import require
from loopjax.layers.rotary import rotary_table
from loopjax.model.config import ModelConfig
from loopjax.pretrained.mapping import CheckpointMapping, Fields, Shapes
from loopjax.pretrained.tensors import Tensor, Weight, linear, norm, query_key_value, same

# Not a field of theirs. It records what the tensors showed, which tells a retrofitted model apart.
NORMS_IN_A_BLOCK = "loopjax.norms"


class Huginn(CheckpointMapping):
    model_type = "huginn_raven"
    architecture = "RavenForCausalLM"
    auto_map: ClassVar = {
        "AutoConfig": "raven_config_minimal.RavenConfig",
        "AutoModelForCausalLM": "raven_modeling_minimal.RavenForCausalLM",
    }
    renamed: ClassVar = {
        "vocab_size": "vocab_size",
        "block_size": "context",
        "n_embd": "width",
        "n_heads": "heads",
        "intermediate_size": "ffn_width",
        "n_layers_in_prelude": "prelude",
        "n_layers_in_recurrent_block": "blocks",
        "n_layers_in_coda": "coda",
        "mean_recurrence": "loops",
        "rope_base": "rotary_base",
        "norm_eps": "norm_eps",
        "qk_bias": "qk_bias",
        "bias": "adapter_bias",
        "tie_embeddings": "tie_head",
    }
    fixed: ClassVar = {
        "ffn": "swiglu",
        "rotary_pairs": "adjacent",
        "norm_placement": "sandwich_sum",
        "coda_norm": True,
        "injection": "adapter",
        "state_std": math.sqrt(2 / 5),
    }
    options: ClassVar = {
        "block_class_name": ("SandwichBlock",),
        "mlp_class_name": ("GatedMLP",),
        "nonlin_name": ("SiLU",),
        "norm_class_name": ("RMSNorm_llama",),
        "injection_type": ("linear",),
        "state_init": ("like-init",),
        "test_time_noise": (0,),
    }
    recomputed = "freqs_cis"
    norms: ClassVar[tuple[str, ...]] = (
        "attention_norm",
        "attention_post_norm",
        "ffn_norm",
        "ffn_post_norm",
    )

    def revised(self, fields: Fields, shapes: Shapes) -> Fields:
        require(
            not any(".q_norm." in key for key in shapes),
            "this checkpoint's blocks normalise their queries and keys, as OLMo's do, and "
            "loopjax does not implement that for retrofitted models. Use a retrofitted model "
            "that was made from a Llama.",
        )
        return fields | {NORMS_IN_A_BLOCK: 4 if any(".norm_3." in key for key in shapes) else 2}

    def settings(self, fields: Fields) -> Fields:
        width = ModelConfig.of(super().settings(fields)).width  # checked before we take its root
        return super().settings(fields) | {"embedding_scale": math.sqrt(width)}

    def fields(self, config: ModelConfig) -> Fields:
        return super().fields(config) | {"n_layers": config.block_passes(1)}

    def tensors(self, config: ModelConfig) -> Iterator[Tensor]:
        yield same("transformer.wte.weight", "embedding")
        yield from linear("transformer.adapter", "groups.0.adapter")
        for key, block in blocks_of(config):
            for number, name in enumerate(self.norms, start=1):
                yield from norm(f"{key}.norm_{number}", f"{block}.{name}")
            yield from _layers(key, block, config)
        yield from norm("transformer.ln_f", "final_norm")

    def buffers(self, config: ModelConfig, parameters: Mapping[str, Any]) -> dict[str, Weight]:
        cos, sin = rotary_table(config, config.head_width, jnp.arange(config.context)[None])
        buffers = {"freqs_cis": np.stack([cos, sin], axis=-1)}
        if config.tie_head:
            buffers[f"{self.head}.weight"] = np.asarray(parameters["embedding"])
        return buffers


def blocks_of(config: ModelConfig) -> Iterator[tuple[str, str]]:
    """Their name and ours for each distinct block, in order."""
    for theirs, ours, count in (
        ("prelude", "prelude", config.prelude),
        ("core_block", "groups.0.blocks", config.blocks),
        ("coda", "coda", config.coda),
    ):
        yield from ((f"transformer.{theirs}.{n}", f"{ours}.{n}") for n in range(count))


def _layers(key: str, block: str, config: ModelConfig) -> Iterator[Tensor]:
    yield from linear(f"{key}.attn.Wqkv", *query_key_value(block))
    yield Tensor(
        f"{key}.attn.qk_bias",
        (f"{block}.attention.query.bias", f"{block}.attention.key.bias"),
        reshaped=(2, 1, config.heads, config.head_width),
    )
    yield from linear(f"{key}.attn.proj", f"{block}.attention.out")
    yield from linear(f"{key}.mlp.fc", f"{block}.ffn.gate", f"{block}.ffn.up")
    yield from linear(f"{key}.mlp.proj", f"{block}.ffn.down")


CHECKPOINTS = {"huginn": Huginn()}
EXAMPLES = {"huginn": Huginn.fixed | {"prelude": 1, "coda": 1, "embedding_scale": 4.0}}
