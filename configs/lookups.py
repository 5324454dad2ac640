"""A plain loop of one block on chains of lookups, where each lookup takes a loop."""

from ml_collections import ConfigDict

from loopjax.config import family_config

STATES = 12
SHARED = {
    "task.kind": "lookups",
    "task.states": STATES,
    "task.longest": 5,
    "task.length": 24,
    "task.valid_rows": 512,
    "model.vocab_size": 2 * STATES,
    "model.width": 32,
    "model.heads": 2,
    "model.ffn_width": 128,
    "model.blocks": 1,
    "model.loops": 6,
    "model.context": 24,
    "model.rotary_base": 100.0,
    "model.tie_head": False,
    "model.embedding_std": 0.3,
    "optimizer.kind": "muon",
    "optimizer.learning_rate": 1e-2,
    "optimizer.schedule": "wsd",
    "optimizer.decay_share": 0.9,
    "optimizer.final_share": 0.0,
    "optimizer.warmup_steps": 20,
    "train.batch_size": 32,
    "train.log_every": 100,
    "train.checkpoint_every": 5000,
    "train.keep_checkpoints": 1,
}
SIZES: dict[str, dict] = {
    "smoke": {
        "model.width": 16,
        "model.loops": 4,
        "task.longest": 4,
        "task.length": 16,
        "task.valid_rows": 16,
        "optimizer.warmup_steps": 2,
        "train.batch_size": 8,
        "train.steps": 4,
    },
    "demo": {"train.steps": 3000},
}


def unshared(config: ConfigDict) -> dict:
    """A plain transformer that needs every one of its layers."""
    depth = config.model.loops
    steps = 2 * config.train.steps
    return {"model.blocks": depth, "model.loops": 1, "task.longest": depth, "train.steps": steps}


def get_config(variant: str = "demo") -> ConfigDict:
    return family_config(variant, SHARED, SIZES, {"unshared": unshared})
