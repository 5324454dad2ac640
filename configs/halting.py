"""One looped block on MANO's modular arithmetic. The halting study also sets it to parity."""

from ml_collections import ConfigDict

from loopjax import default_config
from loopjax.config import override, pick_variant
from loopjax.tasks.questions import FIRST_DIGIT

SHARED = {
    "task.kind": "mano",
    "task.split_by": "equivalents",
    "task.stage_steps": 0,  # a curriculum stalls on MANO
    "objective.kind": "prior",
    "model.blocks": 1,
    "model.tie_head": False,
    "model.injection": "add",
    "model.loop_norm": True,
    "model.bias": True,
    "model.ffn": "swiglu",
    "model.width": 32,
    "model.heads": 4,
    "model.ffn_width": 64,
    "model.rotary_base": 100.0,
    "model.embedding_std": 0.5,
    "model.remat": "none",
    "optimizer.kind": "muon",
    "optimizer.learning_rate": 1.2e-2,
    "optimizer.b2": 0.98,
    "optimizer.weight_decay": 0.01,
    "optimizer.warmup_steps": 30,
    "optimizer.schedule": "wsd",
    "optimizer.decay_share": 0.5,
    "optimizer.final_share": 0.02,
    "train.batch_size": 48,
    "train.log_every": 100,
    "train.checkpoint_every": 2000,
    "train.keep_checkpoints": 1,
}
# From the answer alone, a CPU's model does not learn MANO. So each operator is asked for its own
# value too, and for that it has to see the operands that follow it.
PARTS = {"task.labels": "parts", "model.visibility": "bidirectional"}


def _sized(modulus: int, operators: int, loops: int, steps: int) -> dict:
    task = {"task.modulus": modulus, "task.difficulty": operators}
    classes = {"model.vocab_size": FIRST_DIGIT + modulus, "model.outputs": (modulus,)}
    return task | classes | {"model.loops": loops, "train.steps": steps}


SIZES = {
    "smoke": _sized(3, 3, 2, 4)
    | PARTS
    | {"model.width": 12, "model.heads": 6, "model.ffn_width": 16, "train.batch_size": 8},
    "demo": _sized(3, 4, 5, 1500) | PARTS,
    "small": _sized(3, 4, 5, 2000) | PARTS | {"optimizer.schedule": "cosine"},
    # The task is MANO's own. The paper's summary gives no model or schedule.
    "paper": _sized(23, 10, 6, 200_000)
    | {
        "model.blocks": 2,
        "model.width": 512,
        "model.heads": 8,
        "model.ffn_width": 1408,
        "optimizer.learning_rate": 1e-3,
        "optimizer.weight_decay": 0.1,
        "optimizer.warmup_steps": 1000,
        "train.batch_size": 256,
    },
}


def get_config(variant: str = "demo") -> ConfigDict:
    return override(default_config(), SHARED | pick_variant(SIZES, variant))
