"""Nanbeige4.2: all of a Llama's layers in one loop, with the final norm after each iteration."""

from typing import ClassVar

from loopjax.families.llama.checkpoint import Llama
from loopjax.model.config import ModelConfig
from loopjax.pretrained.mapping import Fields

# Its config class has these mechanisms, which the release leaves off.
_SWITCHES = (
    *("qk_layernorm", "enable_double_loop_split", "loop_share_kv"),
    *("enable_hyper_connection", "enable_mhc", "enable_depth_attention"),
)


class Nanbeige(Llama):
    model_type = "nanbeige"
    architecture = "NanbeigeForCausalLM"
    is_plain = False
    auto_map: ClassVar = {
        "AutoConfig": "configuration_nanbeige.NanbeigeConfig",
        "AutoModel": "modeling_nanbeige.NanbeigeModel",
        "AutoModelForCausalLM": "modeling_nanbeige.NanbeigeForCausalLM",
    }
    renamed: ClassVar = Llama.renamed | {"num_loops": "loops"}
    defaults: ClassVar = Llama.defaults | {"num_loops": 1, "skip_loop_final_norm": False}
    options: ClassVar = Llama.options | {
        "skip_loop_final_norm": (False, True),
        **dict.fromkeys(_SWITCHES, (False, None)),
        **dict.fromkeys(("emb_neighbor_num", "ngram_vocab_size_ratio"), (None,)),
    }

    def settings(self, fields: Fields) -> Fields:
        return super().settings(fields) | {"loop_norm": not fields["skip_loop_final_norm"]}

    def fits(self, config: ModelConfig) -> bool:
        return config.loops > 1 and super().fits(config)


CHECKPOINTS = {"nanbeige": Nanbeige()}
EXAMPLES = {"nanbeige": Nanbeige.fixed | {"loops": 2, "loop_norm": True}}
