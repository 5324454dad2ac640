"""GPT-2: a plain transformer, which is one iteration of a loop over all its layers."""

from collections.abc import Iterator
from functools import partial
from typing import ClassVar

from loopjax.model.config import ModelConfig
from loopjax.pretrained.mapping import CheckpointMapping, Fields, require_implemented
from loopjax.pretrained.tensors import Tensor, linear, norm, query_key_value, same

ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
}

# GPT-2 stores its blocks' matrices as (in, out), as we do.
conv1d = partial(linear, transposed=False)


class GPT2(CheckpointMapping):
    model_type = "gpt2"
    architecture = "GPT2LMHeadModel"
    renamed: ClassVar = {
        "vocab_size": "vocab_size",
        "n_positions": "context",
        "n_embd": "width",
        "n_head": "heads",
        "n_inner": "ffn_width",
        "n_layer": "blocks",
        "layer_norm_epsilon": "norm_eps",
        "tie_word_embeddings": "tie_head",
    }
    defaults: ClassVar = {
        "n_inner": None,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        "activation_function": "gelu_new",
    }
    fixed: ClassVar = {"loops": 1, "positions": "learned", "norm": "layer", "bias": True}
    options: ClassVar = {
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    }
    recomputed = r".*\.attn\.(masked_)?bias"  # the causal mask
    optional_prefix = "transformer."
    is_plain = True

    def settings(self, fields: Fields) -> Fields:
        activation = fields["activation_function"]
        require_implemented("activation_function", activation, tuple(ACTIVATIONS))
        return super().settings(fields) | {"ffn": ACTIVATIONS[activation]}

    def fields(self, config: ModelConfig) -> Fields:
        names = (theirs for theirs, ours in ACTIVATIONS.items() if ours == config.ffn)
        return super().fields(config) | {"activation_function": next(names, None)}

    def tensors(self, config: ModelConfig) -> Iterator[Tensor]:
        yield same("transformer.wte.weight", "embedding")
        yield same("transformer.wpe.weight", "position_embedding")
        for index in range(config.blocks):
            key, block = f"transformer.h.{index}", f"groups.0.blocks.{index}"
            yield from norm(f"{key}.ln_1", f"{block}.attention_norm")
            yield from conv1d(f"{key}.attn.c_attn", *query_key_value(block))
            yield from conv1d(f"{key}.attn.c_proj", f"{block}.attention.out")
            yield from norm(f"{key}.ln_2", f"{block}.ffn_norm")
            yield from conv1d(f"{key}.mlp.c_fc", f"{block}.ffn.up")
            yield from conv1d(f"{key}.mlp.c_proj", f"{block}.ffn.down")
        yield from norm("transformer.ln_f", "final_norm")


CHECKPOINTS = {"gpt2": GPT2()}
EXAMPLES = {"gpt2": GPT2.fixed}
