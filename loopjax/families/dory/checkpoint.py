"""Dory, as it was released and as `save_pretrained` writes it.

The release counts attention and feed-forward as separate layers, in its config and in its tensors'
names. `save_pretrained` writes the same config, with the tensors named in pairs.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from loopjax.errors import require
from loopjax.limits import MOST_BLOCKS
from loopjax.model.config import ModelConfig
from loopjax.model.layer_kinds import rotary_base_of, window_of
from loopjax.pretrained.mapping import CheckpointMapping, Fields, require_implemented
from loopjax.pretrained.spellings import also_as
from loopjax.pretrained.tensors import Tensor, linear, same

SLIDING, FULL, FEED_FORWARD = "sliding_attention", "full_attention", "mlp"
USUAL_BASES = {SLIDING: 1e4, FULL: 1e7}
CACHE_MODES = {"per_loop": "none", "last_loop": "last"}
STACKS = {"n_input_layers": "prelude", "n_recurrent_layers": "blocks", "n_output_layers": "coda"}
# The keys of `save_pretrained(save_original_format=False)` differ in these parts too.
INNER_NAMES = {"backbone.": "model.", ".embeddings.": ".embed_tokens.", ".g_proj.": ".gate_proj."}


class Dory(CheckpointMapping):
    model_type = "dory"
    architecture = "DoryForCausalLM"
    renamed: ClassVar = STACKS | {
        "vocab_size": "vocab_size",
        "max_position_embeddings": "context",
        "hidden_size": "width",
        "num_attention_heads": "heads",
        "num_key_value_heads": "kv_heads",
        "head_dim": "head_size",
        "intermediate_size": "ffn_width",
        "n_recurrent_loops": "loops",
        "initializer_range": "logit_scale",
        "tie_word_embeddings": "tie_head",
    }
    defaults: ClassVar = {
        "max_position_embeddings": 8192,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "n_input_layers": 8,
        "n_recurrent_layers": None,
        "n_output_layers": 8,
        "n_recurrent_loops": 2,
        "initializer_range": 0.0177,
        "ngpt_alpha_init": 0.05,
        "tie_word_embeddings": False,
        "sliding_window": 1024,
        "recurrent_kv_cache_mode": "per_loop",
    }
    fixed: ClassVar = {
        "block": "dory",
        "injection": "unit_sum",
        "ffn": "swiglu",
        "attention_gate": True,
        "norm": "unit",
        "norm_gains": False,
    }
    options: ClassVar = {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
    }

    def read(self, fields: Fields) -> ModelConfig:
        fields = _by_pairs(self.defaults | fields)
        by_layer = {
            "windows": _shortest([_window(fields, kind) for kind in fields["layer_types"]]),
            "rotary_bases": _shortest([_base(fields, kind) for kind in fields["layer_types"]]),
        }
        # Other families have one value of each, or none.
        read = {"sliding_window": None, "rope_parameters": None, "by_layer": by_layer}
        return super().read(fields | read)

    def settings(self, fields: Fields) -> Fields:
        mode = fields["recurrent_kv_cache_mode"]
        require_implemented("recurrent_kv_cache_mode", mode, tuple(CACHE_MODES))
        for name in ("initializer_range", "ngpt_alpha_init"):
            is_valid = type(fields[name]) in (int, float) and fields[name] > 0
            require(is_valid, f"{name} must be a number above 0, not {json.dumps(fields[name])}.")
        options = {
            "scale_init": fields["initializer_range"],
            "rate_init": fields["ngpt_alpha_init"],
        }
        own = {"cache_sharing": CACHE_MODES[mode], "options": options}
        return super().settings(fields) | fields["by_layer"] | own

    def fields(self, config: ModelConfig) -> Fields:
        layers = range(int(config.block_passes(1)))
        windows = [window_of(config, layer) for layer in layers]
        kinds = [SLIDING if window else FULL for window in windows]
        bases = {kind: rotary_base_of(config, layer) for layer, kind in enumerate(kinds)}
        return super().fields(config) | {
            **{theirs: 2 * getattr(config, ours) for theirs, ours in STACKS.items()},
            "num_hidden_layers": 2 * len(layers),
            "layer_types": [each for kind in kinds for each in (kind, FEED_FORWARD)],
            "sliding_window": max(windows) or self.defaults["sliding_window"],
            "rope_parameters": {
                kind: {"rope_type": "default", "rope_theta": base} for kind, base in bases.items()
            },
            "ngpt_alpha_init": config.options.get("rate_init"),
            "recurrent_kv_cache_mode": "last_loop"
            if config.cache_sharing == "last"
            else "per_loop",
        }

    def misfits(self, config: ModelConfig) -> list[str]:
        """Lists of different lengths may give every layer the same window and base."""
        layers = range(int(config.block_passes(1)))
        windows = _shortest([window_of(config, layer) for layer in layers])
        bases = _shortest([rotary_base_of(config, layer) for layer in layers])
        return super().misfits(config.changed(windows=windows, rotary_bases=bases))

    def tensors(self, config: ModelConfig) -> Iterator[Tensor]:
        embedding = same("backbone.embeddings.weight", "embedding")
        yield also_as(embedding, _inner_key(embedding.key))
        yield same("lm_head.logit_scale", "logit_scale")
        stacks = {"prelude": config.prelude, "groups.0.blocks": config.blocks, "coda": config.coda}
        blocks = (f"{stack}.{index}" for stack, count in stacks.items() for index in range(count))
        for index, block in enumerate(blocks):
            first, second, pair = (
                f"backbone.layers.{n}" for n in (2 * index, 2 * index + 1, index)
            )
            released = [
                *_attention(f"{first}.mixer", f"{first}.attn_alpha", block),
                *_feed_forward(f"{second}.mixer", f"{second}.mlp_alpha", block),
            ]
            paired = [
                *_attention(f"{pair}.self_attn", f"{pair}.lambda_1", block),
                *_feed_forward(f"{pair}.mlp", f"{pair}.lambda_2", block),
            ]
            for tensor, other in zip(released, paired, strict=True):
                yield also_as(tensor, other.key, _inner_key(other.key))


def _attention(key: str, rate: str, block: str) -> Iterator[Tensor]:
    for part in ("query", "key", "value", "out", "gate"):
        yield from linear(f"{key}.{part[0]}_proj", f"{block}.attention.{part}")
    yield same(f"{key}.sqk", f"{block}.attention.query_scale")
    yield same(f"{key}.s_gate", f"{block}.attention.gate_scale")
    yield same(rate, f"{block}.attention_rate")


def _feed_forward(key: str, rate: str, block: str) -> Iterator[Tensor]:
    for part in ("gate", "up", "down"):
        yield from linear(f"{key}.{part}_proj", f"{block}.ffn.{part}")
    for part in ("gate", "up"):
        yield same(f"{key}.suv_{part}", f"{block}.ffn.{part}_scale")
    yield same(rate, f"{block}.ffn_rate")


def _inner_key(key: str) -> str:
    for outer, inner in INNER_NAMES.items():
        key = key.replace(outer, inner)
    return key


def _by_pairs(fields: Fields) -> Fields:
    """With attention and feed-forward counted as one layer, and every layer's type listed."""
    counts: Fields = {name: fields.get(name) for name in ("num_hidden_layers", *STACKS)}
    for name, count in counts.items():
        is_valid = type(count) is int or (count is None and name == "n_recurrent_layers")
        require(is_valid, f"the field {name} must be a whole number, not {json.dumps(count)}.")
    kinds = fields.get("layer_types")
    require(isinstance(kinds, list | None), "layer_types must be a list.")
    if kinds and FEED_FORWARD in kinds:
        are_even = not any(count % 2 for count in counts.values() if count)
        require(
            are_even and kinds[1::2] == [FEED_FORWARD] * len(kinds[::2]),
            f"layer_types lists '{FEED_FORWARD}' layers separately, so each attention layer must "
            f"be followed by exactly one '{FEED_FORWARD}' layer. For the same reason, "
            f"num_hidden_layers, {', '.join(STACKS)} must be even. Correct those fields.",
        )
        kinds, counts = kinds[::2], {name: count and count // 2 for name, count in counts.items()}
    total, prelude, looped, coda = counts.values()
    if looped is None:
        looped = counts["n_recurrent_layers"] = total - prelude - coda
    require(
        prelude + looped + coda == total <= MOST_BLOCKS and (kinds is None or len(kinds) == total),
        f"{', '.join(STACKS)} must add up to num_hidden_layers, and layer_types must have "
        f"an entry for each layer. The model may have at most {MOST_BLOCKS:,} pairs of "
        "attention and feed-forward layers. Correct those fields.",
    )
    kinds = kinds or [SLIDING if (layer + 1) % 4 else FULL for layer in range(total)]
    for kind in kinds:
        require_implemented("one of layer_types", kind, (SLIDING, FULL))
    return fields | counts | {"layer_types": kinds}


def _window(fields: Fields, kind: str) -> int:
    if kind == FULL:
        return 0
    window = fields["sliding_window"]
    require(
        type(window) is int and window > 0,
        f"sliding_window must be a whole number from 1, not {json.dumps(window)}.",
    )
    return window


def _base(fields: Fields, kind: str) -> float:
    if (sections := fields.get("rope_parameters")) is None:
        return USUAL_BASES[kind]
    section = sections.get(kind) if isinstance(sections, dict) else None
    require(
        isinstance(section, dict) and "rope_theta" in section,
        f"rope_parameters needs a section {kind} with its rope_theta. Add it.",
    )
    assert isinstance(section, dict)
    for name, value in section.items():
        if name != "rope_theta":
            known = {"rope_type": "default", "partial_rotary_factor": 1}.get(name)
            require_implemented(f"rope_parameters.{kind}.{name}", value, (known,))
    return section["rope_theta"]


def _shortest(values: Sequence[Any]) -> tuple:
    """The shortest list that gives `values` when it is repeated."""
    size = next((n for n in range(1, len(values)) if values[n:] == values[:-n]), len(values))
    return tuple(values[:size])


CHECKPOINTS = {"dory": Dory()}
_TINY = Dory.fixed | {
    "prelude": 1,
    "blocks": 2,
    "coda": 1,
    "windows": (3, 3, 0),
    "rotary_bases": (10.0, 10.0, 1e4),
    "tie_head": False,
    "logit_scale": 0.3,
    "options": {"scale_init": 0.3, "rate_init": 0.5},
}
EXAMPLES = {"dory": _TINY}
