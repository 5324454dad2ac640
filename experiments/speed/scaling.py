"""How time and memory grow beside the work, at ten times the loops and the length."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loopjax_experiments.speed.sides import Side, Timing, take_turns
from loopjax_experiments.speed.works import LOOPFORMER, random_prompts, store_model

ROUNDS = 3
BASE = LOOPFORMER | {
    "objective.kind": "last_loop",
    "model.blocks": 1,
    "model.loops": 4,
    "model.context": 128,
    "model.vocab_size": 256,
    "train.batch_size": 4,
}
TENFOLD = {"loops": {"model.loops": 40}, "length": {"model.context": 1280}}


def measure(overrides: dict[str, Any]) -> tuple[float, dict[str, Timing]]:
    """The FLOPs of a training step, and the timings of that and of generating the whole context."""
    asked = random_prompts(1, overrides["model.context"] * 7 // 8) | {"source": None}
    sides = [
        Side("Training", "ours.train", {"settings": {}}, True),
        Side("Generation", "ours.generate", asked, True),
    ]
    with tempfile.TemporaryDirectory(prefix="loopjax-speed-") as name:
        flops = store_model(Path(name), "loopformer:paper", overrides)
        return flops, {s.name: take_turns([s], Path(name), ROUNDS)[s.name] for s in sides}


def lines() -> Iterator[str]:
    yield "| Ten times the | Job | FLOPs | Time | Peak memory | Compiling |"
    yield "|---" * 6 + "|"
    flops, base = measure(BASE)
    for name, change in TENFOLD.items():
        more_flops, timings = measure(BASE | change)
        for job, timing in timings.items():
            growth = (
                more_flops / flops,
                timing.median / base[job].median,
                timing.peak_bytes / base[job].peak_bytes,
                timing.compile_seconds[0] / base[job].compile_seconds[0],
            )
            yield f"| {name} | {job} | {' | '.join(f'{value:.1f}x' for value in growth)} |"


if __name__ == "__main__":
    print("\n".join(lines()))
