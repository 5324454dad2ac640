"""Dory1.0-4B's architecture from random weights, as `dory:paper`; `dory:smoke` takes seconds.

The sizes are the released model's, with a context of 16,384. The recipe is ours, and it has not
been trained: unlike nGPT's, it does not scale the matrices back to unit rows after each step.
"""

from ml_collections import ConfigDict

from loopjax import default_config
from loopjax.config import override, pick_variant
from loopjax.families.dory.checkpoint import Dory
from loopjax_configs._recipes import SMOKE_RUN

SHARED = {f"model.{key}": value for key, value in Dory.fixed.items()} | {
    "model.loops": 2,
    "model.rotary_bases": (1e4, 1e4, 1e4, 1e7),
    "model.tie_head": False,
    "model.logit_scale": 0.0177,
}


def sized(width: int, window: int) -> dict:
    return {
        "model.width": width,
        "model.embedding_std": width**-0.5,
        "model.windows": (window, window, window, 0),
    }


SIZES: dict[str, dict] = {
    "smoke": sized(16, 4)
    | {
        "model.prelude": 1,
        "model.blocks": 2,
        "model.coda": 1,
        "model.heads": 2,
        "model.ffn_width": 32,
        "model.context": 16,
        **SMOKE_RUN,
    },
    "paper": sized(2560, 1024)
    | {
        "model.prelude": 8,
        "model.blocks": 20,
        "model.coda": 8,
        "model.heads": 16,
        "model.kv_heads": 4,
        "model.head_size": 256,
        "model.ffn_width": 7168,
        "model.vocab_size": 131_072,
        "model.context": 16_384,
        "data.train": "fineweb-edu",  # a folder of shards
        "data.tokenizer": "nvidia/NVIDIA-Nemotron-Labs-Dory1.0-4B-BF16",
        "data.valid_tokens": 2**21,
        "train.needs_data": True,
        "optimizer.learning_rate": 3e-4,
        "optimizer.schedule": "wsd",
        "optimizer.warmup_steps": 2000,
        "train.batch_size": 256,
        "train.steps": 50_000,
        "train.validate_every": 1000,
        "train.checkpoint_every": 1000,
    },
}


def get_config(variant: str = "paper") -> ConfigDict:
    return override(default_config(), SHARED | pick_variant(SIZES, variant))
