"""OLMoE's released layout, whose tensors have the names of Qwen3's model with experts."""

from typing import ClassVar

from loopjax.families.llama.checkpoint import Llama
from loopjax.families.qwen.checkpoint import Qwen3Moe


class Olmoe(Qwen3Moe):
    model_type = "olmoe"
    architecture = "OlmoeForCausalLM"
    renamed: ClassVar = {
        **{theirs: ours for theirs, ours in Qwen3Moe.renamed.items() if ours != "ffn_width"},
        "intermediate_size": "ffn_width",
    }
    defaults: ClassVar = Qwen3Moe.defaults | {
        "max_position_embeddings": 4096,
        "num_key_value_heads": None,
        "num_experts": 64,
        "rms_norm_eps": 1e-5,
        "router_aux_loss_coef": 0.01,
    }
    fixed: ClassVar = Qwen3Moe.fixed | {"block": "olmoe"}
    options: ClassVar = Llama.options | {"clip_qkv": (None,)}
    is_plain = False


CHECKPOINTS = {"olmoe": Olmoe()}
EXAMPLES = {"olmoe": Olmoe.fixed | {"experts": 4, "router_normalises": False}}
