"""Parcae, as the authors' saving function describes it. Their config has no model_type."""

import dataclasses
import math
from collections.abc import Iterator
from typing import ClassVar

from loopjax.errors import require
from loopjax.families.huginn.checkpoint import blocks_of
from loopjax.model.config import ModelConfig
from loopjax.pretrained.mapping import CheckpointMapping, Fields, require_implemented
from loopjax.pretrained.tensors import Tensor, linear, norm, same

# Each of these could give the loop other sizes than the prelude's, or the keys fewer heads.
_SAME = {
    "recurrent_embedding_dimension": "n_embd",
    "recurrent_intermediation_embedding_dimension": "intermediate_size",
    "recurrent_num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_attention_heads",
}


class Parcae(CheckpointMapping):
    model_type = "parcae"
    is_written = False
    precedence = 1  # Its _class_name tells, whatever model_type someone has added.
    renamed: ClassVar = {
        "padded_vocab_size": "vocab_size",
        "block_size": "context",
        "n_embd": "width",
        "num_attention_heads": "heads",
        "intermediate_size": "ffn_width",
        "n_layers_in_prelude": "prelude",
        "n_layers_in_recurrent_block": "blocks",
        "n_layers_in_coda": "coda",
        "mean_recurrence": "loops",
        "norm_eps": "norm_eps",
        "qk_norm": "qk_norm",
        "tie_embeddings": "tie_head",
    }
    defaults: ClassVar = {"prelude_norm": False, "mean_backprop_depth": 8}
    fixed: ClassVar = {"cell": "parcae", "ffn": "half_relu_squared", "rotary_pairs": "adjacent"}
    options: ClassVar = {
        "injection_type": ("diagonal",),
        "block_class_name": ("TransformerPreNormBlock",),
        "norm_class_name": ("RMSNorm",),
        "mlp_class_name": ("BaseMLP",),
        "nonlin_name": ("ReLU2",),
        "state_init": ("like-init",),
        # Other ways to start also scale the embeddings or the logits.
        "init_strategy": ("scaled-zero",),
        "mup_model_scaling_factor": (1,),
        **dict.fromkeys(("bias", "qk_bias", "use_abacus"), (False,)),
        **dict.fromkeys(("clip_qkv", "logit_softcap"), (None,)),
    }
    # A layer may have a table with no gate or a gate with no table, and then uses neither.
    recomputed = r"freqs_cis|value_embeds\.\d+\.weight|.*\.ve_gate\.weight"

    def describes(self, fields: Fields) -> bool:
        return super().describes(fields) or fields.get("_class_name") == "ParcaeConfig"

    def settings(self, fields: Fields) -> Fields:
        sizes = ModelConfig.of(super().settings(fields))
        for name, other in _SAME.items():
            require_implemented(name, fields.get(name), (fields[other], None))
        rotary, kept = fields.get("rope_settings") or {}, fields["mean_backprop_depth"]
        require(isinstance(rotary, dict), "the field rope_settings must be a section.")
        require(type(kept) is int, "the field mean_backprop_depth must be a whole number.")
        for name in ("use_rope", "rope_condense_ratio"):
            require_implemented(f"rope_settings.{name}", rotary.get(name, 1), (1,))
        return super().settings(fields) | {
            "rotary_base": rotary.get("rope_base", 50_000),
            "options": {"source_norm": fields["prelude_norm"]},
            "state_std": math.sqrt(2 / 5 / sizes.width),
            "value_tables": _layers_with_tables(sizes, kept),
            **({"qk_norm_gains": False, "qk_norm_eps": 2.0**-23} if sizes.qk_norm else {}),
        }

    def tensors(self, config: ModelConfig) -> Iterator[Tensor]:
        yield same("transformer.wte.weight", "embedding")
        yield from norm("transformer.ln_prelude", "groups.0.source_norm")
        yield same("transformer.adapter.A_log", "groups.0.log_rate")
        yield same("transformer.adapter.dt_bias", "groups.0.step_bias")
        yield Tensor("transformer.adapter.B", ("groups.0.source_map.kernel",), transposed=True)
        yield from linear("transformer.C", "groups.0.state_map")
        for layer, (key, block) in enumerate(blocks_of(config)):
            yield from norm(f"{key}.norm_1", f"{block}.attention_norm")
            for theirs, ours in {"q": "query", "k": "key", "v": "value", "proj": "out"}.items():
                yield from linear(f"{key}.attn.c_{theirs}", f"{block}.attention.{ours}")
            yield from linear(f"{key}.attn.ve_gate", f"{block}.attention.value_table.gate")
            yield same(f"value_embeds.{layer}.weight", f"{block}.attention.value_table.embedding")
            yield from norm(f"{key}.norm_2", f"{block}.ffn_norm")
            yield from linear(f"{key}.mlp.fc", f"{block}.ffn.up")
            yield from linear(f"{key}.mlp.proj", f"{block}.ffn.down")
        yield from norm("transformer.ln_f", "final_norm")


def _layers_with_tables(config: ModelConfig, gradient_loops: int) -> tuple[int, ...]:
    """The authors alternate tables by distinct layers, and gates by passes at the mean depth."""
    looped = config.prelude + config.blocks

    def has_gate(layer: int) -> bool:
        passes = layer + (layer >= looped) * config.blocks * (config.loops - 1)
        return (passes + config.blocks * gradient_loops) % 2 == 1

    return tuple(
        filter(has_gate, dataclasses.replace(config, value_tables=True).layers_with_value_tables)
    )


CHECKPOINTS = {"parcae": Parcae()}
EXAMPLES = {"parcae": Parcae.fixed | {"coda": 1, "value_tables": (0, 1), "state_std": 0.1}}
