"""The controlled pair: one small model on a task that needs steps, and one that needs storage."""

from typing import Any

from loopjax.tasks.facts import name_tokens

# The first two are the pair. Permutations need steps too, but a run on them may stall for good.
TASKS = ("lookups", "facts", "permutations")
STATES, ANSWERS, ITEMS, ORDERS = 8, 64, 3, 6
# A layer makes one lookup in each pass.
HARD_LOOKUPS, LONGEST = 2, 3

MODEL = {
    "model.groups": 1,
    "model.width": 32,
    "model.heads": 2,
    "model.ffn_width": 64,
    "model.local_slots": 64,
    "model.global_slots": 32,
}
RECIPE = {
    "optimizer.weight_decay": 0.01,
    "train.batch_size": 32,
    "train.length": None,
    "eval.tasks": (),
}


def _tasks(length: int, facts: int, steps: int) -> dict[str, dict[str, Any]]:
    own = {
        "lookups": {
            "task": {"kind": "lookups", "states": STATES, "longest": LONGEST, "length": length},
            "model.context": length,
            "model.vocab_size": 2 * STATES,
            "model.rotary_base": 100.0,
        },
        "facts": {
            "task": {"kind": "facts", "facts": facts, "answers": ANSWERS},
            # So narrow that no model has room for all the facts.
            "model.width": 12,
            "model.ffn_width": 32,
            "model.context": 1,
            "model.vocab_size": name_tokens(facts),
            "model.outputs": (ANSWERS,),
            "optimizer.learning_rate": 6.4e-2,
            "train.batch_size": min(facts, 1024),
        },
        "permutations": {
            "task": {"kind": "permutations", "items": ITEMS, "length": length},
            "model.groups": 2,
            "model.context": length,
            "model.vocab_size": ORDERS,
            # With rotary positions alone, one shuffle looks like the same one made twice.
            "model.positions": "learned",
            "train.steps": 2 * steps,
        },
    }
    run = {"train.steps": steps, "train.validate_every": max(1, steps // 10)}
    return {task: MODEL | RECIPE | run | own[task] for task in TASKS}


SIZES = {
    "smoke": _tasks(length=8, facts=64, steps=4),
    "demo": _tasks(length=12, facts=16_384, steps=1500),
    "small": _tasks(length=12, facts=16_384, steps=1500),
}
