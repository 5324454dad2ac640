"""Retrofitted recurrence (McLeish et al. 2025): Llama's blocks under Huginn's names and type."""

from typing import ClassVar

from loopjax.errors import require
from loopjax.families.huginn.checkpoint import NORMS_IN_A_BLOCK, Huginn
from loopjax.families.llama.checkpoint import Llama3Scaling
from loopjax.pretrained.mapping import Fields

HUGINN_END = 65505


class Retrofit(Huginn):
    is_written = False
    precedence = 1  # It has Huginn's model_type.
    renamed: ClassVar = {k: v for k, v in Huginn.renamed.items() if k != "rope_base"} | {
        "rope_theta": "rotary_base",
        "num_key_value_heads": "kv_heads",
        "head_dim": "head_size",
    }
    defaults: ClassVar = {"num_key_value_heads": None, "head_dim": None}
    fixed: ClassVar = {"ffn": "swiglu", "injection": "adapter"}
    norms: ClassVar = ("attention_norm", "ffn_norm")
    rotary_scaling = Llama3Scaling()

    def describes(self, fields: Fields) -> bool:
        """Until the tensors have been seen, by a rotary base that Huginn's config does not have."""
        guess = 2 if {"rope_theta", "rope_parameters"} & fields.keys() else 4
        return super().describes(fields) and fields.get(NORMS_IN_A_BLOCK, guess) == 2

    def has_foreign_ids(self, fields: Fields) -> bool:
        return fields.get("eos_token_id") == HUGINN_END

    def settings(self, fields: Fields) -> Fields:
        values = fields.get("init_values")
        require(
            isinstance(values, dict) and {"std", "embed_scale"} <= values.keys(),
            "the section init_values needs std and embed_scale. Add them.",
        )
        scale = fields["init_values"]["embed_scale"]
        return super().settings(fields) | {
            "embedding_scale": scale,
            "state_std": fields["init_values"]["std"] * scale,
        }


CHECKPOINTS = {"retrofit": Retrofit()}
EXAMPLES = {"retrofit": Retrofit.fixed | {"state_std": 0.1}}
