"""LoopFormer: one loop whose blocks are modulated by time and step size."""

import re
from collections.abc import Iterator
from typing import ClassVar

from loopjax.errors import require
from loopjax.model.config import ModelConfig
from loopjax.pretrained.mapping import CheckpointMapping, Fields, Shapes
from loopjax.pretrained.tensors import Tensor, linear, norm, query_key_value, same

# What the authors' code runs unless it is told otherwise.
USUAL_LOOPS = 8
RELEASED_WIDTH, RELEASED_LOOPS = 2048, {1: 24, 2: 12, 3: 8}
# Other names, which the authors' loader reads too.
_ALIASES = {
    "n_positions": "block_size",
    "max_position_embeddings": "block_size",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "hidden_size": "n_embd",
}
# The tensor and the axis that show each size. None shows the number of heads.
_SHOWN_BY = {
    "vocab_size": ("gpt.transformer.wte.weight", 0),
    "n_embd": ("gpt.transformer.wte.weight", 1),
    "block_size": ("gpt.transformer.wpe.weight", 0),
    "intermediate_dim": ("gpt.transformer.h.blocks.0.mlp.c_fc.weight", 0),
}
_ONE_A_BLOCK = r"gpt\.transformer\.h\.blocks\.\d+\.attn\.c_attn\.weight"


def _stated(fields: Fields) -> Fields:
    # An export is known by having `bos_token_id`, even as null.
    given = {name: x for name, x in fields.items() if x is not None or name == "bos_token_id"}
    return {name: given[alias] for alias, name in _ALIASES.items() if alias in given} | given


def _unstated_loops(fields: Fields) -> int:
    """The releases do not state their depth, which follows from their number of blocks."""
    # An export with no `loops` was made at 8. It has this field, and transformers did not write it.
    is_export = "bos_token_id" in fields and "transformers_version" not in fields
    if is_export or fields["n_embd"] != RELEASED_WIDTH or not isinstance(fields["n_layer"], int):
        return USUAL_LOOPS
    return RELEASED_LOOPS.get(fields["n_layer"], USUAL_LOOPS)


class LoopFormer(CheckpointMapping):
    model_type = "loopformer"
    architecture = "LoopFormerGPTForCausalLM"
    auto_map: ClassVar = {
        "AutoConfig": "modeling_loopformer.GPTConfig",
        "AutoModelForCausalLM": "modeling_loopformer.LoopFormerGPTForCausalLM",
    }
    renamed: ClassVar = {
        "vocab_size": "vocab_size",
        "block_size": "context",
        "n_embd": "width",
        "n_head": "heads",
        "intermediate_dim": "ffn_width",
        "n_layer": "blocks",
        "bias": "bias",
    }
    defaults: ClassVar = {
        "vocab_size": 50304,
        "block_size": 1024,
        "n_embd": 2048,
        "n_head": 32,
        "intermediate_dim": 5120,
        "n_layer": 3,
        "bias": False,
    }
    # No field holds the eps, which is PyTorch's default for float32.
    fixed: ClassVar = {
        "norm_eps": 2.0**-23,
        "positions": "learned",
        "modulation": "time_and_step",
    }
    head = "gpt.lm_head"

    def states_sizes(self, fields: Fields) -> bool:
        return _stated(fields).keys() >= self.defaults.keys()

    def revised(self, fields: Fields, shapes: Shapes) -> Fields:
        """The releases leave their sizes to the defaults in each one's own Python file."""
        shown: Fields = {
            name: shapes[key][axis]
            for name, (key, axis) in _SHOWN_BY.items()
            if len(shapes.get(key, ())) == 2
        }
        if blocks := sum(bool(re.fullmatch(_ONE_A_BLOCK, key)) for key in shapes):
            shown["n_layer"] = blocks
        shown["bias"] = any(key.endswith(".attn.c_attn.bias") for key in shapes)
        return shown | _stated(fields)

    def read(self, fields: Fields) -> ModelConfig:
        fields = _stated(fields)
        width, heads = (self.defaults | fields)["n_embd"], self.defaults["n_head"]
        require(
            "n_head" in fields or type(width) is not int or width % heads == 0,
            f"the field n_head is missing, and its default of {heads} does not divide the "
            f"width of {width}. The tensors do not show the number of heads, so add n_head to "
            "the config.",
        )
        return super().read(fields)

    def settings(self, fields: Fields) -> Fields:
        return super().settings(fields) | {"loops": fields.get("loops") or _unstated_loops(fields)}

    def fields(self, config: ModelConfig) -> Fields:
        """`loops` is ours. It only ever states a depth that the authors' models have."""
        fields = super().fields(config)
        is_usual = config.loops in (USUAL_LOOPS, _unstated_loops(fields))
        return fields | {"loops": config.loops if is_usual else USUAL_LOOPS}

    def tensors(self, config: ModelConfig) -> Iterator[Tensor]:
        yield same("gpt.transformer.wte.weight", "embedding")
        yield same("gpt.transformer.wpe.weight", "position_embedding")
        for theirs, ours in (("time", "time"), ("dt", "step")):
            yield from linear(f"gpt.{theirs}_embedder.mlp.0", f"groups.0.{ours}_embedding.first")
            yield from linear(f"gpt.{theirs}_embedder.mlp.2", f"groups.0.{ours}_embedding.second")
        for index in range(config.blocks):
            key, block = f"gpt.transformer.h.blocks.{index}", f"groups.0.blocks.{index}"
            yield from linear(f"{key}.adaLN_modulation.1", f"{block}.modulation")
            yield from linear(f"{key}.attn.c_attn", *query_key_value(block))
            yield from linear(f"{key}.attn.c_proj", f"{block}.attention.out")
            yield from linear(f"{key}.mlp.c_fc", f"{block}.ffn.up")
            yield from linear(f"{key}.mlp.c_proj", f"{block}.ffn.down")
        yield from norm("gpt.transformer.norm_f", "final_norm")


CHECKPOINTS = {"loopformer": LoopFormer()}
EXAMPLES = {"loopformer": LoopFormer.fixed | {"loops": USUAL_LOOPS}}
