"""Further training of whatever model `init.source` names."""

from ml_collections import ConfigDict

from loopjax import default_config
from loopjax.config import override, pick_variant

SHARED = {
    "init.source": "HuggingFaceTB/SmolLM2-135M",
    "data.valid_tokens": 2**15,
    "optimizer.learning_rate": 1e-4,
    "optimizer.warmup_steps": 20,
    "train.batch_size": 8,
    "train.steps": 500,
    "train.log_every": 10,
    "train.keep_checkpoints": 2,
}

ANSWERS = {"task.kind": "answers", "train.batch_size": 4}
LORA = {
    "model.lora_rank": 16,
    "optimizer.only": ("*.lora_*",),
    "optimizer.learning_rate": 1e-3,
    "optimizer.weight_decay": 0.0,
}
# Both move a trained model only a little, so they take far lower rates than supervised tuning.
DPO = {
    "task.kind": "preferences",
    "objective.kind": "dpo",
    "optimizer.learning_rate": 1e-6,
    "optimizer.weight_decay": 0.0,
    "train.batch_size": 4,
}
GRPO = {
    "task.kind": "rollouts",
    "objective.kind": "grpo",
    "optimizer.learning_rate": 1e-6,
    "optimizer.weight_decay": 0.0,
    # Where rewards are rare, the steps that have one would be taken for spikes.
    "optimizer.skip_above": None,
    "train.batch_size": 32,
}
CHAT_MODEL = {"init.source": "HuggingFaceTB/SmolLM2-135M-Instruct"}
SLOWER = {"optimizer.learning_rate": 1e-5}

SIZES = {
    "plain": {},
    # The middle third of SmolLM2-135M, at a depth drawn for each step.
    "looped": {"init.loop_layers": (10, 19), "init.loops": 3, "depth.kind": "uniform"},
    # McLeish et al.'s recipe: some layers are dropped, and the depth rises as the model heals.
    "retrofit": {
        "init.prelude": 6,
        "init.loop_layers": (14, 23),
        "init.loops": 4,
        "model.injection": "adapter",
        "depth.kind": "poisson",
        "depth.ramp_steps": 375,
        "depth.gradient_loops": 8,
    },
    "answers": ANSWERS,
    "lora": LORA,
    "lora_answers": LORA | ANSWERS,
    "dpo": CHAT_MODEL | DPO,
    "lora_dpo": CHAT_MODEL | DPO | LORA | SLOWER,
    "grpo": CHAT_MODEL | GRPO,
    "lora_grpo": CHAT_MODEL | GRPO | LORA | SLOWER,
    # A new gate on a frozen trajectory. No gradient passes through the blocks.
    "gate": {
        "init.source": "run",
        "init.gate": "linear",
        "objective.kind": "gate",
        "optimizer.only": ("groups.0.gate*",),
        "optimizer.learning_rate": 3e-3,
        "optimizer.weight_decay": 0.0,
    },
}


def get_config(variant: str = "plain") -> ConfigDict:
    return override(default_config(), SHARED | pick_variant(SIZES, variant))
