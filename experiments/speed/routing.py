"""The training time that Mixture-of-Recursions saves, beside the FLOPs that its routers skip."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from loopjax.model.token_flops import flops_at_depth
from loopjax.parallel import cores
from loopjax.parallel.batches import place_batch
from loopjax.training.tuning import TunedStep, on_cores
from loopjax_experiments.speed.abstract import make_learner
from loopjax_experiments.speed.steps import random_text

SIZES = {
    "model.width": 256,
    "model.heads": 4,
    "model.ffn_width": 704,
    "model.blocks": 4,
    "model.loops": 4,
    "model.context": 256,
    "model.vocab_size": 257,
    "optimizer.learning_rate": 0.0,  # so that every step routes alike
}
SIDES: dict[str, dict[str, Any]] = {
    "no router": {"model.cell": None},
    "expert choice": {"model.options.capacities": (1, 0.625, 0.375, 0.1875)},
    "token choice": {"model.cell": "mor_token"},
}
ROUNDS = 5


def training_step(changes: dict[str, Any]) -> Callable[[], tuple[float, float]]:
    """A function that takes a step, as the trainer lays it out, and gives its seconds and FLOPs."""
    learner = on_cores(make_learner("mor:smoke", SIZES | changes, jax.devices()[:1]))
    model, length = learner.config.text_model()
    with jax.set_mesh(learner.mesh):
        state, take_step = learner.first_state(), TunedStep(learner, {})
        batch = place_batch(random_text(learner.config), learner.mesh)

    def step() -> tuple[float, float]:
        nonlocal state
        with jax.set_mesh(learner.mesh):
            began = time.perf_counter()
            state, terms = jax.block_until_ready(take_step(state, batch, np.int32(0)))
            seconds = time.perf_counter() - began
        depth = model.loops * np.divide(*jax.device_get(terms.get("cell/active", (1, 1))))
        return seconds, flops_at_depth(model, length, depth)

    return step


def main() -> None:
    cores.make_devices()
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}; medians of {ROUNDS}")
    steps = [training_step(changes) for changes in SIDES.values()]
    # Taking turns spreads any drift of the machine over all sides. The first turn compiles.
    turns = np.array([[step() for step in steps] for _ in range(1 + ROUNDS)])[1:]
    for side, name in enumerate(SIDES):
        saved, skipped = (1 - turns[:, side] / turns[:, 0]).T
        print(
            f"{name}: {np.median(turns[:, side, 0]):.2f} s a step, {skipped[0]:.1%} fewer FLOPs, "
            f"{np.median(saved):.1%} less time ({saved.min():.1%} to {saved.max():.1%})"
        )


if __name__ == "__main__":
    main()
