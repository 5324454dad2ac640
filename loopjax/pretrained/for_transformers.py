"""The layout that `modeling_looped.py` reads, so that `transformers` runs a model still looped."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loopjax.errors import listing, require
from loopjax.layers.expert_keys import ExpertKeys
from loopjax.model.config import ModelConfig
from loopjax.pretrained.mapping import CheckpointMapping, Fields, explicit_settings, function_of
from loopjax.pretrained.tensors import Tensor
from loopjax.runs.folder import as_json
from loopjax.storage.formats import Format

FORMAT = Format("loopjax_looped", 1, "an export for transformers", key="model_type")
# It is copied as it is, and never imported here.
CODE = Path(__file__).with_name("modeling_looped.py")
# The keys that the code implements. A model that sets any other is refused.
KEYS = (
    *("vocab_size", "context", "width", "prelude", "groups", "blocks", "coda", "loops"),
    *("heads", "kv_heads", "head_size", "windows", "ffn", "ffn_width"),
    *("bias", "qk_bias", "attention_bias", "attention_gate"),
    *("qk_norm", "qk_norm_gains", "qk_norm_eps", "qk_norm_order"),
    *("positions", "rotary_base", "rotary_bases", "rotary_pairs", "rotary_scaling"),
    *("norm", "norm_eps", "norm_gains", "norm_placement", "loop_norm", "coda_norm"),
    *("injection", "adapter_bias", "state_std", "gate", "modulation", "modulation_scale"),
    *("step_scale", "residual_scaling", "lora_rank", "lora_loops", "lora_blocks"),
    *("embedding_scale", "tie_head", "logit_scale"),
)
KINDS = {
    "injection": ("none", "add", "adapter", "decay", "orthogonal", "unit_sum"),
    "gate": ("none", "linear", "mlp", "router"),
}
THEIR_KEYS = {"tie_head": "tie_word_embeddings", "loops": "trained_loops"}
THEIR_TENSORS = {
    "embedding": "embed_tokens.weight",
    "position_embedding": "position_embedding.weight",
    "head.kernel": "lm_head.weight",
}
PARTS = {
    "cell": "its cell",
    "block": "its block",
    "experts": "its experts",
    "cache_sharing": "keys and values that iterations share",
    "visibility": "attention that is not causal",
}


class ForTransformers(CheckpointMapping):
    model_type = FORMAT.name
    recomputed = ""

    def fields(self, config: ModelConfig) -> Fields:
        require(
            not (parts := _obstacles(config)),
            "The model cannot be exported for transformers, because the modeling code that "
            f"loopjax exports does not implement {listing(parts)}. Export it without --to, or try "
            "--unroll.",
        )
        settings = explicit_settings(config)
        return FORMAT.marked(
            architectures=["LoopedForCausalLM"],
            auto_map={
                "AutoConfig": f"{CODE.stem}.LoopedConfig",
                "AutoModelForCausalLM": f"{CODE.stem}.LoopedForCausalLM",
            },
            loops=config.loops,
            **as_json({THEIR_KEYS.get(key, key): settings[key] for key in KEYS}),
        )

    def read(self, fields: Fields) -> ModelConfig:
        FORMAT.checked(fields, "it")
        names = {key: THEIR_KEYS.get(key, key) for key in KEYS}
        for name in ("loops", *names.values()):
            require(name in fields, f"the field {name} is missing. Add it.")
        config = ModelConfig.of({key: fields[name] for key, name in names.items()})
        require(
            not fields.get("schedule"),
            "the field schedule is set, but loopjax takes a schedule with each call. Remove the "
            "field.",
        )
        require(
            fields["loops"] == config.loops or not (config.depth_limit or config.residual_scaling),
            f"the field loops must be {config.loops}, because the model's scales are for "
            f"{config.loops} loops. Set it back. To run at another depth, pass the number of "
            "loops with each call.",
        )
        return config.changed(loops=fields["loops"])

    def remote_code(self, fields: Fields) -> None:
        """Only an export that copies the file may name it."""

    def layout(self, config: ModelConfig, parameters: Mapping[str, Any]) -> list[Tensor]:
        tensors = []
        for name in parameters:
            layer, _, part = name.rpartition(".")
            key = THEIR_TENSORS.get(name, f"{layer}.weight" if part in ("kernel", "gain") else name)
            tensors.append(Tensor(key, (name,), transposed=part == "kernel"))
        return tensors


def _obstacles(config: ModelConfig) -> list[str]:
    ours, usual = function_of(config), function_of(ModelConfig())
    keys = [key for key in ours if key not in KEYS and ours[key] != usual[key]]
    keys += [key for key, kinds in KINDS.items() if ours[key] not in kinds]
    # These only go with a part that is named already.
    details = {*ExpertKeys.__annotations__, "options", "applies_to"} - {"experts"}
    named = [key for key in keys if key not in details] or keys
    return [f"{PARTS[key]} (model.{key})" if key in PARTS else f"model.{key}" for key in named]
