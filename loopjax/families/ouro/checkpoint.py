"""Ouro: Llama's layers in one loop, with a norm on each update and an exit gate."""

from collections.abc import Iterator
from typing import ClassVar

from loopjax.families.llama.checkpoint import Llama
from loopjax.model.config import ModelConfig
from loopjax.pretrained.tensors import Tensor, linear, norm


class Ouro(Llama):
    model_type = "ouro"
    architecture = "OuroForCausalLM"
    is_plain = False
    auto_map: ClassVar = {
        "AutoConfig": "configuration_ouro.OuroConfig",
        "AutoModel": "modeling_ouro.OuroModel",
        "AutoModelForCausalLM": "modeling_ouro.OuroForCausalLM",
    }
    renamed: ClassVar = Llama.renamed | {"total_ut_steps": "loops"}
    defaults: ClassVar = {
        "num_key_value_heads": None,
        "head_dim": None,
        "tie_word_embeddings": False,
    }
    fixed: ClassVar = {
        "ffn": "swiglu",
        "norm_placement": "sandwich",
        "loop_norm": True,
        "gate": "linear",
    }
    options: ClassVar = Llama.options | {
        "early_exit_threshold": (1.0, None),
        "early_exit_step": (None,),
        "use_sliding_window": (False,),
        "attention_bias": (False,),
        "mlp_bias": (False,),
    }

    def tensors(self, config: ModelConfig) -> Iterator[Tensor]:
        yield from super().tensors(config)
        for index in range(config.blocks):
            key, block = f"model.layers.{index}", f"groups.0.blocks.{index}"
            yield from norm(f"{key}.input_layernorm_2", f"{block}.attention_post_norm")
            yield from norm(f"{key}.post_attention_layernorm_2", f"{block}.ffn_post_norm")
        yield from linear("model.early_exit_gate", "groups.0.gate")


CHECKPOINTS = {"ouro": Ouro()}
EXAMPLES = {"ouro": Ouro.fixed}
