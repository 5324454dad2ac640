"""The looped transformer of the Mealy-machine study, supervised at the last position."""

import numpy as np
from ml_collections import ConfigDict

from loopjax import default_config
from loopjax.config import override, pick_variant
from loopjax.tasks import mealy

SHARED = {
    "task.kind": "mealy",
    "task.supervise": "final",
    "task.transitions": "permutation",
    "task.probe": "supervised",
    "model.vocab_size": mealy.VOCAB_SIZE,
    "model.outputs": (2, mealy.MAX_STATES),
    "model.tie_head": False,
    "model.positions": "none",
    "model.injection": "add",
    "model.loop_norm": True,
    "model.ffn": "relu",
    "model.width": 64,
    "model.ffn_width": 128,
    "model.embedding_std": 0.5,
    "optimizer.learning_rate": 1.5e-3,
    "optimizer.b2": 0.98,
    "optimizer.weight_decay": 0.01,
    "optimizer.schedule": "wsd",
    "optimizer.final_share": 0.02,
    "optimizer.skip_above": None,  # The gradient leaps at each stage of the curriculum.
    "train.batch_size": 64,
    "train.log_every": 100,
    "train.keep_checkpoints": 1,
}

# What learns soonest on a CPU. At a higher rate, runs lose what they had at the longest traces.
QUICK = {
    "model.heads": 2,
    "optimizer.kind": "muon",
    # With less, so short a run hardly decays, and its states drift past the trained depth.
    "optimizer.weight_decay": 0.5,
    "optimizer.warmup_steps": 30,
    "optimizer.decay_share": 0.6,
    "task.pass_accuracy": 0.85,
    "train.batch_size": 32,
}


def _sized(length: int, states: tuple[int, ...], inputs: tuple[int, ...], steps: int) -> dict:
    task = {"task.length": length, "task.states": states, "task.inputs": inputs}
    return task | {"model.loops": length, "train.steps": steps}


SIZES = {
    "smoke": _sized(3, (4,), (2,), 6)
    | {
        "model.width": 16,
        "model.ffn_width": 16,
        "model.blocks": 1,
        "train.batch_size": 8,
        "task.stage_steps": 2,
        "task.pass_accuracy": 0.0,
    },
    "demo": _sized(8, (4,), (2,), 2500) | QUICK,
    "small": _sized(8, (4,), (2,), 3500) | QUICK,
    "paper": _sized(32, (4, 6, 8), (2, 4), 132_000)
    | {
        "model.width": 128,
        "model.ffn_width": 512,
        "optimizer.learning_rate": 5e-4,
        "optimizer.warmup_steps": 1000,
        "train.batch_size": 256,
        "train.checkpoint_every": 2000,
        # 35 stages on a fixed clock. The paper's own lengths and durations are not published.
        "task.stages": tuple(np.clip(np.arange(-1, 34), 1, 32).tolist()),
        "task.stage_steps": 3000,
        "task.pass_accuracy": 0.0,
    },
}


def get_config(variant: str = "demo") -> ConfigDict:
    return override(default_config(), SHARED | pick_variant(SIZES, variant))
