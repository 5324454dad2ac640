"""The controlled pair: one small model on a task that needs steps, and one that needs storage."""

from typing import Any

from loopjax.tasks.facts import name_tokens

TASKS = ("permutations", "facts")
ITEMS, ORDERS, ANSWERS = 3, 6, 64

MODEL = {
    "model.groups": 2,
    "model.width": 32,
    "model.heads": 2,
    "model.ffn_width": 64,
    "model.local_slots": 128,
    "model.global_slots": 64,
}
RECIPE = {
    # With rotary positions alone, attention cannot tell a shuffle from the same one made twice.
    "model.positions": "learned",
    "optimizer.weight_decay": 0.01,
    "train.length": None,
    "train.validate_every": None,
    "eval.tasks": (),
}


def _pair(length: int, facts: int, steps: tuple[int, int]) -> dict[str, dict[str, Any]]:
    own = {
        "permutations": {
            "task": {"kind": "permutations", "items": ITEMS, "length": length},
            "model.context": length,
            "model.vocab_size": ORDERS,
            "train.batch_size": 32,
        },
        "facts": {
            "task": {"kind": "facts", "facts": facts, "answers": ANSWERS},
            "model.context": 1,
            "model.vocab_size": name_tokens(facts),
            "model.outputs": (ANSWERS,),
            "train.batch_size": 512,
        },
    }
    pairs = zip(TASKS, steps, strict=True)
    return {task: MODEL | RECIPE | own[task] | {"train.steps": count} for task, count in pairs}


SIZES = {
    "smoke": _pair(length=4, facts=64, steps=(4, 4)),
    # On permutations, a thousand steps can leave the routers where they began.
    "demo": _pair(length=12, facts=8192, steps=(3000, 1000)),
    "small": _pair(length=12, facts=32768, steps=(5000, 5000)),
}
