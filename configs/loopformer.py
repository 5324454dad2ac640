"""LoopFormer (arXiv 2602.11451) as `loopformer:SIZE`; its baselines as `loopformer:SIZE_NAME`."""

import functools

from ml_collections import ConfigDict

from loopjax.config import Condition, family_config
from loopjax.studies.baselines import ONE_LOOP
from loopjax_configs._recipes import BRIEF_MUON, SLOW_MODULATION, SMOKE_RUN

SHARED = {
    "objective.kind": "shortcut",
    "model.modulation": "time_and_step",
    "model.loops": 8,
    "model.norm_eps": 2.0**-23,
    "model.residual_init": "blocks",
}

# Rotary positions and Muon learn much more than the published recipe in so few steps.
ON_A_CPU = {
    "model.blocks": 1,
    "model.width": 64,
    "model.heads": 2,
    "model.ffn_width": 160,
    "model.context": 64,
    "data.valid_tokens": 2**15,
    "objective.group_rows": 1,
    **BRIEF_MUON,
    **SLOW_MODULATION,
    "train.batch_size": 16,
    "train.log_every": 100,
    "train.keep_checkpoints": 1,
}

SIZES: dict[str, dict] = {
    "smoke": ON_A_CPU
    | {
        "model.width": 16,
        "model.ffn_width": 32,
        "model.context": 16,
        "model.loops": 4,
        **SMOKE_RUN,
    },
    "demo": ON_A_CPU | {"train.steps": 350},
    "small": ON_A_CPU
    | {
        "model.width": 32,
        "model.ffn_width": 80,
        "model.context": 32,
        "data.valid_tokens": 2**14,
        "optimizer.learning_rate": 2e-2,
        "optimizer.schedule": "cosine",
        "optimizer.final_share": 0.0,
        "optimizer.weight_decay": 0.01,
        "train.steps": 1500,
        "train.validate_every": 150,
    },
    "paper": {
        "model.blocks": 3,
        "model.width": 2048,
        "model.heads": 32,
        "model.ffn_width": 5120,
        "model.context": 1024,
        "model.positions": "learned",
        "model.vocab_size": 50304,
        "model.init_std": 0.02,
        # The authors draw 40 shortcuts for each update.
        "objective.group_rows": 12,
        # The shards of EleutherAI/the_pile_deduplicated.
        "data.train": "pile",
        "data.tokenizer": "openai-community/gpt2",
        "data.valid_tokens": 2**21,
        "train.needs_data": True,
        "optimizer.learning_rate": 6e-4,
        "optimizer.warmup_steps": 2000,
        "optimizer.weight_decay": 0.2,
        "train.batch_size": 480,
        "train.steps": 50_000,
        "train.validate_every": 1000,
        "train.checkpoint_every": 1000,
    },
}

PLAIN_BLOCKS, LOOP_INDEX = {"model.modulation": "none"}, {"model.modulation": "iteration"}
# The whole section is replaced, since the shortcut's options would be refused.
FULL_PASS_ONLY = {"objective": {"kind": "last_loop"}}
NO_CONSISTENCY = {"objective.consistency_weight": 0.0}


def unshared(divisor: int, config: ConfigDict) -> dict:
    """A plain transformer with the block passes of the looped one at 1/`divisor` of its loops."""
    blocks = config.model.blocks * max(1, config.model.loops // divisor)
    return PLAIN_BLOCKS | FULL_PASS_ONLY | ONE_LOOP | {"model.blocks": blocks}


RELATIVES: dict[str, Condition] = {
    "base": functools.partial(unshared, 1),
    "base_half": functools.partial(unshared, 2),
    "base_quarter": functools.partial(unshared, 4),
    "base_loop": PLAIN_BLOCKS | FULL_PASS_ONLY,
    "tmlt": LOOP_INDEX | FULL_PASS_ONLY,
    "early_exit": PLAIN_BLOCKS | NO_CONSISTENCY,
    "early_exit_consistency": PLAIN_BLOCKS,
    "tmlt_early_exit": LOOP_INDEX | NO_CONSISTENCY,
    "tmlt_early_exit_consistency": LOOP_INDEX,
}


def get_config(variant: str = "demo") -> ConfigDict:
    return family_config(variant, SHARED, SIZES, RELATIVES)
