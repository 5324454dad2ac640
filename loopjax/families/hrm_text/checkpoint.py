"""HRM-Text, in the spellings of transformers and of the authors' export."""

import re
from collections.abc import Iterator
from typing import ClassVar

from loopjax.data.chat import FOR_PLAIN_TEXT
from loopjax.data.tokenizer import Tokenizer
from loopjax.errors import require
from loopjax.families.llama.checkpoint import Llama
from loopjax.model.config import ModelConfig
from loopjax.pretrained.mapping import CheckpointMapping, Fields, Shapes
from loopjax.pretrained.tensors import Tensor, linear, query_key_value, same

END_OF_ANSWER = "<|box_end|>"
# The authors' training data has one prompt and one answer, so earlier turns go into the prompt.
TEMPLATE = """\
{%- set tags = {
    'direct': '<|object_ref_start|>',
    'cot': '<|object_ref_end|>',
    'noisy': '<|quad_start|>',
    'synth': '<|quad_end|>',
} -%}
{%- set is_answered = not add_generation_prompt and messages[-1].role == 'assistant' -%}
{%- macro text(message) -%}
    {%- if message.content is string -%}
        {{- message.content -}}
    {%- else -%}
        {{- message.content | map(attribute='text') | join -}}
    {%- endif -%}
{%- endmacro -%}
<|im_start|>
{%- for name in (condition | default('direct')).split(',') -%}
    {{- tags.get(name.strip()) or raise_exception('A condition is one of ' ~ tags | join(', ')) -}}
{%- endfor -%}
{%- for message in (messages[:-1] if is_answered else messages) -%}
    {{- ('' if loop.first else '\\n\\n') ~ text(message) -}}
{%- endfor -%}
<|im_end|>
{%- if is_answered -%}
    {{- text(messages[-1]) -}}<|box_end|>
{%- endif -%}
"""


class HRMText(CheckpointMapping):
    model_type = "hrm_text"
    architecture = "HrmTextForCausalLM"
    renamed: ClassVar = Llama.renamed | {"H_cycles": "loops"}
    defaults: ClassVar = Llama.defaults | {"H_cycles": 2, "L_cycles": 3, "prefix_lm": True}
    fixed: ClassVar = {
        "cell": "hrm_text",
        "ffn": "swiglu",
        "attention_gate": True,
        "norm_gains": False,
        "loop_norm": True,
    }
    options: ClassVar = Llama.options | {"attention_bias": (False,), "mlp_bias": (False,)}

    def settings(self, fields: Fields) -> Fields:
        require(type(fields["L_cycles"]) is int, "the field L_cycles must be a whole number.")
        scale, std = fields.get("embedding_scale"), fields.get("initializer_range")
        if scale is None and isinstance(std, float) and std > 0:
            scale = 1 / std  # as in transformers
        require(scale is not None, "the field embedding_scale is missing. Add it.")
        return super().settings(fields) | {
            # Beside this field, num_hidden_layers counts every pass.
            "blocks": fields.get("num_layers_per_stack") or fields["num_hidden_layers"],
            "embedding_scale": scale,
            "visibility": "prefix" if fields["prefix_lm"] else "causal",
            "options": {"latent_steps": fields["L_cycles"]},
        }

    def fields(self, config: ModelConfig) -> Fields:
        steps = config.options.get("latent_steps", 1)
        return super().fields(config) | {
            "L_cycles": steps,
            "num_layers_per_stack": config.blocks,
            "num_hidden_layers": config.blocks * config.loops * (steps + 1),
            "embedding_scale": config.embedding_scale,
            "prefix_lm": config.visibility == "prefix",
        }

    def revised(self, fields: Fields, shapes: Shapes) -> Fields:
        """With no num_layers_per_stack, num_hidden_layers counts one stack, both, or every pass.

        The authors' export counts both, if the model was trained with `half_layers`.
        """
        count = sum(key.startswith("model.L_module.") and "gqkv_proj" in key for key in shapes)
        whole = self.defaults | fields
        passes = whole["H_cycles"] * (whole["L_cycles"] + 1)
        fits = whole["num_hidden_layers"] in (count, 2 * count, passes * count)
        is_open = fields.get("num_layers_per_stack") is None
        return fields | {"num_layers_per_stack": count} if fits and is_open else fields

    def completed(self, tokenizer: Tokenizer, fields: Fields) -> Tokenizer:
        """The release has no chat template, and was trained on nothing but prompts in one form."""
        # What we exported was trained with the template that it has, or with none.
        is_export = "num_layers_per_stack" in fields and "initializer_range" not in fields
        if tokenizer.config.templates or is_export:
            return tokenizer
        tags = re.findall(r"<\|\w+\|>", TEMPLATE)
        ids = dict(zip(tags, tokenizer.encode_prompts(tags, start=False), strict=True))
        if any(len(tokens) != 1 for tokens in ids.values()):  # It was trained on other data.
            return tokenizer
        tokenizer = tokenizer.with_template(FOR_PLAIN_TEXT + TEMPLATE)
        return tokenizer.also_ending_at(int(ids[END_OF_ANSWER][0]))

    def tensors(self, config: ModelConfig) -> Iterator[Tensor]:
        yield same("model.embed_tokens.weight", "embedding")
        yield same("model.z_L_init", "groups.0.first_latent")
        for theirs, ours in (("L", "blocks"), ("H", "answer_blocks")):
            for index in range(config.blocks):
                key, block = f"model.{theirs}_module.layers.{index}", f"groups.0.{ours}.{index}"
                fused = f"{block}.attention.gate", *query_key_value(block)
                yield from linear(f"{key}.attn.gqkv_proj", *fused)
                yield from linear(f"{key}.attn.o_proj", f"{block}.attention.out")
                yield from linear(f"{key}.mlp.gate_up_proj", f"{block}.ffn.gate", f"{block}.ffn.up")
                yield from linear(f"{key}.mlp.down_proj", f"{block}.ffn.down")


CHECKPOINTS = {"hrm_text": HRMText()}
EXAMPLES = {"hrm_text": HRMText.fixed | {"visibility": "prefix", "options": {"latent_steps": 1}}}
