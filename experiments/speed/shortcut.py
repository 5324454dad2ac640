"""What the shortcut pass adds to a LoopFormer's training step."""

import jax
import numpy as np

from loopjax_experiments.speed.abstract import make_learner
from loopjax_experiments.speed.steps import timed_steps
from loopjax_experiments.speed.works import LOOPFORMER

LOOPS, REPEATS = LOOPFORMER["model.loops"], 2


def main() -> None:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    with_shortcut, without = (
        timed_steps(make_learner("loopformer:paper", LOOPFORMER | kind, jax.devices()[:1]))
        for kind in ({}, {"objective.kind": "last_loop"})
    )
    plain: list[float] = []
    by_length: dict[int, list[float]] = {loops: [] for loops in range(1, LOOPS)}
    # The two take turns, so that a change in the machine's speed falls on both.
    while min(map(len, by_length.values())) < REPEATS:
        seconds, terms = next(with_shortcut)
        total, weight = terms["shortcut_loops"]
        by_length[round(float(total / weight))].append(seconds)
        plain.append(next(without)[0])
    usual, low, high = np.mean(plain), min(plain), max(plain)
    print(f"Without the shortcut: {usual:.2f} s ({low:.2f} to {high:.2f}, {len(plain)} steps)")
    for loops, times in by_length.items():
        print(f"A shortcut of {loops}: {np.mean(times) / usual:.2f}x ({len(times)} steps)")
    # Every length is equally likely, however often this run happened to draw it.
    print(f"On average: {np.mean([np.mean(t) for t in by_length.values()]) / usual:.2f}x")


if __name__ == "__main__":
    main()
