"""The Tiny Recursive Model (Jolicoeur-Martineau 2025). `paper` is its recipe for Sudoku-Extreme.

The relatives `_attention`, `_maze`, `_arc` and `_pairs` have attention across positions.
"""

import math

from ml_collections import ConfigDict

from loopjax.config import family_config, override

SHARED = {
    "model.cell": "trm",
    "model.block": "mixer",
    "model.blocks": 2,
    "model.visibility": "bidirectional",
    "model.positions": "none",
    "model.norm_placement": "post",
    "model.norm_gains": False,
    "model.norm_eps": 1e-5,
    "model.tie_head": False,
    "model.softmax": "stablemax",
    "task.kind": "sudoku",
    "objective.kind": "deep_supervision",
    "optimizer.schedule": "wsd",
    "train.keep_checkpoints": 1,
}


def sized(width: int, inner: int, loops: int, batch_size: int, steps: int) -> dict:
    return {
        "model.width": width,
        "model.heads": max(2, width // 64),
        "model.ffn_width": inner,
        "model.embedding_scale": math.sqrt(width),
        "model.embedding_std": 1 / math.sqrt(width),
        "model.loops": loops,
        "train.batch_size": batch_size,
        "train.steps": steps,
    }


def _options(cycles: int, latent_steps: int, mixer_width: int) -> dict:
    options = {"cycles": cycles, "latent_steps": latent_steps, "mixer_width": mixer_width}
    return {"model.options": ConfigDict(options, type_safe=False)}


# Our own recipe for a CPU. With biases and small first weights, learning starts at once.
QUICK = {
    "model.registers": 1,
    "model.ffn": "gelu",
    "model.bias": True,
    "model.init_std": 0.04,
    "optimizer.kind": "muon",
    "optimizer.warmup_steps": 20,
    "optimizer.decay_share": 0.6,
    "optimizer.final_share": 0.02,
    "train.log_every": 100,
    "train.checkpoint_every": 1000,
}
# At so high a rate, the weights would learn a puzzle by heart if it stayed for more steps.
EASY = {"optimizer.learning_rate": 1e-2, "objective.segments": 3}
HARD = {"optimizer.learning_rate": 3e-3, "objective.segments": 8, "task.reveal": 0.35}
PUBLISHED = {
    "model.narrow_stream": True,
    "model.ffn": "swiglu",
    "model.registers": 16,
    "model.identifiers": 1,
    "task.count": 1000,
    "train.needs_data": True,
    "optimizer.kind": "adam_atan2",
    "optimizer.learning_rate": 1e-4,
    "optimizer.warmup_steps": 2000,
    "optimizer.final_share": 1.0,
    "optimizer.weight_decay": 1.0,
    "optimizer.clip": None,
    "optimizer.average_decay": 0.999,
    "train.validate_every": 5000,
    "train.checkpoint_every": 5000,
}
SMOKE = {"task.size": 4, "task.count": 64, "optimizer.kind": "adam_atan2"}
SIZES = {
    "smoke": QUICK | sized(16, 32, 2, 8, 4) | _options(2, 1, 16) | SMOKE | {"model.blocks": 1},
    "demo": QUICK | sized(64, 128, 8, 32, 2500) | _options(2, 2, 128) | EASY,
    "small": QUICK | sized(96, 128, 16, 64, 11_000) | _options(2, 2, 160) | HARD,
    "paper": PUBLISHED | sized(512, 1536, 16, 768, 65_104) | _options(3, 6, 512),
}


def with_attention(config: ConfigDict) -> dict:
    options = {key: value for key, value in config.model.options.items() if key != "mixer_width"}
    return {
        "model.block": None,
        "model.positions": "rotary",
        "model.options": ConfigDict(options, type_safe=False),
    }


def on_task(kind: str, config: ConfigDict) -> dict:
    changes = with_attention(config) | {"task": ConfigDict({"kind": kind}, type_safe=False)}
    if config.model.options.latent_steps > 4 and kind != "pairs":
        changes["model.options.latent_steps"] = 4
    if kind == "arc_agi":  # The data gives the number of identifiers.
        changes |= {"model.identifiers": 0, "optimizer.weight_decay": 0.1}
        if config.optimizer.kind == "adam_atan2":
            changes["optimizer.rates"] = ("identifier_vectors=100",)
    return changes


RELATIVES = {
    "attention": with_attention,
    "maze": lambda config: on_task("maze", config),
    "arc": lambda config: on_task("arc_agi", config),
    "pairs": lambda config: on_task("pairs", config),
}


def get_config(variant: str = "demo") -> ConfigDict:
    config = family_config(variant, SHARED, SIZES, RELATIVES)
    if variant == "smoke_arc":  # Solving runs the model on every view.
        config = override(config, {"task.views": 4})
    if variant == "paper_maze":  # The authors' command builds Maze-Hard with no augmentation.
        config = override(config, {"task.symmetries": False})
    return config
