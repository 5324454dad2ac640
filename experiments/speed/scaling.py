"""How time and memory grow beside the work, at ten times the loops and the length."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loopjax_experiments.speed.sides import Side, take_turns
from loopjax_experiments.speed.works import LOOPFORMER, ROUNDS, random_prompts, store_model

BASE = LOOPFORMER | {
    "objective.kind": "last_loop",
    "model.blocks": 1,
    "model.loops": 4,
    "model.context": 128,
    "model.vocab_size": 256,
    "train.batch_size": 4,
}
SIZES: dict[str, dict[str, Any]] = {
    "base": {},
    "loops": {"model.loops": 40},
    "length": {"model.context": 1280},
}


def jobs(size: str, context: int) -> list[Side]:
    """A training step, and generating most of the context."""
    asked = random_prompts(1, context * 7 // 8) | {"source": None}
    side = functools.partial(Side, compiles=True, tolerance=None, folder=size)
    return [
        side(f"{size} | Training", "ours.train", {"settings": {}}),
        side(f"{size} | Generation", "ours.generate", asked),
    ]


def lines(scratch: Path) -> Iterator[str]:
    flops, sides = {}, []
    for size, change in SIZES.items():
        overrides: dict[str, Any] = BASE | change
        (scratch / size).mkdir()
        flops[size] = store_model(scratch / size, "loopformer:paper", overrides)
        sides += jobs(size, overrides["model.context"])
    timings = take_turns(sides, scratch, ROUNDS)
    yield "| Ten times the | Job | FLOPs | Time | Peak memory | Compiling |"
    yield "|---" * 6 + "|"
    for side in sides:
        timing, base = timings[side.name], timings[side.name.replace(side.folder, "base")]
        growth = (
            flops[side.folder] / flops["base"],
            timing.median / base.median,
            timing.peak_bytes / base.peak_bytes,
            timing.compile_seconds[0] / base.compile_seconds[0],
        )
        if timing is not base:
            yield f"| {side.name} | {' | '.join(f'{value:.1f}x' for value in growth)} |"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="loopjax-speed-") as name:
        print("\n".join(lines(Path(name))))
