"""Per-layer loops with memory banks (arXiv 2603.08391), as `memory:SIZE` or `memory:SIZE_NAME`."""

import functools
from collections.abc import Callable

from ml_collections import ConfigDict

from loopjax import same_flops, same_parameters
from loopjax.config import Condition, family_config, override
from loopjax_configs._recipes import SMOKE_RUN

SHARED = {
    "objective.kind": "ponder",
    "model.blocks": 1,
    "model.loops": 3,
    "model.gate": "router",
    "model.step_scale": -7.0,
    "model.memory_gate_bias": 3.0,
    "model.ffn": "swiglu",
    "model.qk_norm": True,
    "model.rotary_base": 500_000.0,
    "model.norm_eps": 1e-5,
    "model.tie_head": False,
    "model.residual_init": "blocks",
    "optimizer.learning_rate": 3e-3,
}

# The published recipe would leave the scales near -7 for the whole of a short run.
SHORT_RUN = {
    "model.step_scale": -2.0,
    "model.embedding_std": 0.5,
    "optimizer.kind": "muon",
    "optimizer.learning_rate": 8e-3,
    "optimizer.step_scale_boost": 3.0,
    "optimizer.schedule": "wsd",
    "optimizer.decay_share": 0.5,
    "optimizer.final_share": 0.02,
    "optimizer.warmup_steps": 30,
    "train.log_every": 10,
    "train.checkpoint_every": 1000,
    "train.keep_checkpoints": 1,
}

SIZES: dict[str, dict] = {
    "smoke": {
        "model.groups": 2,
        "model.width": 16,
        "model.heads": 2,
        "model.ffn_width": 32,
        "model.context": 16,
        "model.local_slots": 8,
        "model.global_slots": 4,
        **SMOKE_RUN,
        "train.log_every": 1,
    },
    "demo": {
        **SHORT_RUN,
        "model.groups": 3,
        "model.width": 48,
        "model.heads": 2,
        "model.ffn_width": 128,
        "model.context": 64,
        "model.local_slots": 64,
        "model.global_slots": 32,
        "data.valid_tokens": 2**13,
        "train.batch_size": 8,
        "train.steps": 400,
        "train.validate_every": 20,
    },
    "small": {
        **SHORT_RUN,
        "model.groups": 4,
        "model.width": 32,
        "model.heads": 2,
        "model.ffn_width": 64,
        "model.context": 32,
        "model.local_slots": 32,
        "model.global_slots": 16,
        "data.valid_tokens": 2**13,
        "optimizer.learning_rate": 1.6e-2,
        "optimizer.schedule": "cosine",
        "optimizer.final_share": 0.0,
        "train.batch_size": 16,
        "train.steps": 1500,
        "train.validate_every": 150,
    },
    "paper": {
        "model.groups": 12,
        "model.width": 768,
        "model.heads": 12,
        "model.ffn_width": 2048,
        "model.context": 4096,
        "model.vocab_size": 50304,
        "model.local_slots": 1024,
        "model.global_slots": 512,
        "model.init_std": 0.02,
        # The shards of HuggingFaceFW/fineweb-edu.
        "data.train": "fineweb-edu",
        "data.tokenizer": "openai-community/gpt2",
        "data.valid_tokens": 2**21,
        "train.needs_data": True,
        "optimizer.warmup_steps": 386,
        "train.batch_size": 88,
        "train.steps": 38_563,
        "train.validate_every": 1000,
        "train.checkpoint_every": 1000,
    },
}

NO_MEMORY = {"model.local_slots": 0, "model.global_slots": 0}
PUBLISHED_START = {"model.step_scale": -7.0, "optimizer.step_scale_boost": 1.0}


def without_memory(derive: Callable[[ConfigDict], dict], config: ConfigDict) -> dict:
    return derive(override(config, NO_MEMORY))


RELATIVES: dict[str, Condition] = {
    "base": functools.partial(without_memory, same_parameters),
    "deep": functools.partial(without_memory, same_flops),
    **{f"loop{loops}": NO_MEMORY | {"model.loops": loops} for loops in (3, 5, 7)},
    "loop3_published_start": NO_MEMORY | {"model.loops": 3} | PUBLISHED_START,
    "open_published_start": PUBLISHED_START,
    "closed": {"model.memory_gate_bias": -3.0},
    "balanced": {"model.memory_gate_bias": 0.0},
    "scalar": {"model.memory_gate": "scalar"},
    "wide": same_parameters,
    "deep_wide": same_flops,
}


def get_config(variant: str = "paper") -> ConfigDict:
    return family_config(variant, SHARED, SIZES, RELATIVES)
