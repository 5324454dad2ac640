"""The controlled pair: one small model on a task that needs steps, and one that needs storage."""

from typing import Any

from loopjax.tasks.facts import name_tokens

TASKS = ("permutations", "facts")
ITEMS, ORDERS, ANSWERS = 3, 6, 64

# With two layers, a plain model composes nearly as many shuffles as a looped one.
MODEL = {
    "model.groups": 1,
    "model.heads": 2,
    "model.ffn_width": 32,
    "model.local_slots": 64,
    "model.global_slots": 32,
}
RECIPE = {
    # With rotary positions alone, attention cannot tell a shuffle from the same one made twice.
    "model.positions": "learned",
    "optimizer.weight_decay": 0.01,
    "train.length": None,
    "train.log_every": 50,
    "eval.tasks": (),
}


def _pair(length: int, facts: int, steps: int) -> dict[str, dict[str, Any]]:
    own = {
        "permutations": {
            "task": {"kind": "permutations", "items": ITEMS, "length": length},
            "model.width": 32,
            "model.context": length,
            "model.vocab_size": ORDERS,
            "train.batch_size": 32,
        },
        # It is so narrow that no model has room for all the facts.
        "facts": {
            "task": {"kind": "facts", "facts": facts, "answers": ANSWERS},
            "model.width": 12,
            "model.context": 1,
            "model.vocab_size": name_tokens(facts),
            "model.outputs": (ANSWERS,),
            "optimizer.learning_rate": 3.2e-2,
            "train.batch_size": min(facts, 512),
        },
    }
    length_of_run = {"train.steps": steps, "train.validate_every": max(1, steps // 10)}
    return {task: MODEL | RECIPE | own[task] | length_of_run for task in TASKS}


SIZES = {
    "smoke": _pair(length=4, facts=64, steps=4),
    "demo": _pair(length=10, facts=4096, steps=1500),
    "small": _pair(length=10, facts=4096, steps=1500),
}
