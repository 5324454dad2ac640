"""Halting gates and readouts (arXiv 2607.20519): every readout on every kind of trajectory."""

from typing import Any

import loopjax
from loopjax.config import pick_variant
from loopjax.tasks.questions import FIRST_DIGIT
from loopjax_experiments.halting.measure import measure
from loopjax_experiments.halting.report import report

JOINT = {"objective.kind": "gate", "model.gate": "linear"}
TRAJECTORIES: dict[str, dict] = {
    "last": {"objective.kind": "last_loop"},
    "uniform_prior": {"objective.kind": "prior", "objective.prior": "uniform"},
    "geometric_prior": {"objective.kind": "prior", "objective.prior": "geometric"},
    "joint_linear": JOINT,
    "joint_mlp": JOINT | {"model.gate": "mlp"},
    # The sweep of the penalty's weight, which is otherwise Ouro's 0.05.
    **{f"joint_linear_beta_{b:g}": JOINT | {"objective.beta": b} for b in (0.01, 0.2, 1.0)},
    "joint_kl": JOINT | {"objective.penalty": "kl"},
    "joint_kl_beta_1": JOINT | {"objective.penalty": "kl", "objective.beta": 1.0},
    # The control: if one loop is enough, there is nothing to halt.
    "one_loop": {"objective.kind": "last_loop", "model.loops": 1},
}

OPTIONS = {
    "examples": 2048,
    "learned_accuracy": 0.95,
    "timings": 3,
    "gate_steps": 300,
    "gate_learning_rate": 1e-2,
}

# The order of the bits is irrelevant, and they are learned only from short to long.
PARITY = {
    "task.kind": "parity",
    "task.modulus": 2,
    # With counts of ones held out, this model fits training and guesses on the test.
    "task.split_by": "tokens",
    "task.labels": "parts",
    "task.stage_steps": 25,
    "task.pass_accuracy": 0.75,
    "model.positions": "none",
    "model.visibility": "causal",
    "model.vocab_size": FIRST_DIGIT + 2,
    "model.outputs": (2,),
}
# A wide feed-forward layer reads parity off the count of ones, and then one loop is enough.
NARROW = {
    "model.width": 32,
    "model.heads": 2,
    "model.ffn_width": 3,
    "optimizer.learning_rate": 2e-3,  # at MANO's rate most runs stall
    "train.batch_size": 64,
}
PARITY_SIZES: dict[str, dict] = {
    "smoke": {"task.difficulty": 6},
    "demo": NARROW | {"task.difficulty": 14, "model.loops": 4, "train.steps": 2000},
    "small": NARROW
    | {
        "task.difficulty": 16,
        "model.loops": 5,
        "train.steps": 2500,
        "optimizer.learning_rate": 4e-3,
    },
    "paper": NARROW
    | {"task.difficulty": 40, "model.blocks": 1, "train.batch_size": 256, "train.steps": 100_000},
}

HEADLINE = ("mano_geometric_prior", "mano_joint_linear", "mano_one_loop")
# A strong penalty makes a gate exit soonest, so these are the prior's strongest rivals.
STRONG_GATES = ("mano_joint_linear_beta_1", "mano_joint_kl_beta_1")
ON_PARITY = ("parity_geometric_prior", "parity_joint_linear", "parity_one_loop")

# Seeds, conditions (empty: all), and changes to OPTIONS.
SIZES: dict[str, tuple[int, tuple[str, ...], dict]] = {
    "smoke": (1, ("mano_joint_linear",), {"examples": 32, "timings": 1, "gate_steps": 2}),
    "demo": (1, HEADLINE, {}),
    "small": (5, HEADLINE + STRONG_GATES + ON_PARITY, {}),
    "paper": (3, (), {"examples": 8192, "gate_steps": 5000}),
}


def get_study(size: str = "demo") -> loopjax.Study:
    seeds, chosen, options = pick_variant(SIZES, size)
    tasks = {"mano": {}, "parity": PARITY | PARITY_SIZES[size]}
    conditions: dict[str, Any] = {
        f"{task}_{name}": tasks[task] | TRAJECTORIES[name]
        for task in tasks
        for name in TRAJECTORIES
    }
    if size == "small":  # The control is still gaining when the others have levelled off.
        conditions["parity_one_loop"]["train.steps"] *= 3
    return loopjax.Study(
        title=f"Halting gates and readouts (halting:{size})",
        config=f"halting:{size}",
        conditions=conditions,
        default_conditions=chosen,
        seeds=seeds,
        options=OPTIONS | options,
        measure=measure,
        report=report,
    )
