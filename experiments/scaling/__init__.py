"""For this many FLOPs, how wide, and how many loops? A grid of runs, and a scaling law."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ml_collections import ConfigDict

import loopjax
from loopjax.config import Condition, pick_variant
from loopjax.errors import require
from loopjax.limits import require_counts
from loopjax.report.results import Row
from loopjax_experiments.scaling.grid import costs, shaped
from loopjax_experiments.scaling.report import HELD_OUT, report

OPTIONS = {"halvings": 2, "flops": 0.0}
# The widths and the loops of the grid, and the width and the loops of the run that tests its fit.
SIZES: dict[str, tuple[Sequence[int], Sequence[int], tuple[int, int]]] = {
    "smoke": ((8,), (2,), (16, 2)),
    "demo": ((16, 32, 64), (1, 2, 4), (96, 3)),
    "small": ((16, 32, 48, 64), (1, 2, 4, 8), (128, 3)),
    "paper": ((384, 512, 768, 1024), (1, 2, 4, 8), (1536, 3)),
}


def _first_decay(config: ConfigDict) -> int:
    """The last step at which the rate is at its peak."""
    return config.train.steps - round(config.optimizer.decay_share * config.train.steps)


def _trunk(width: int, loops: int, config: ConfigDict) -> dict[str, Any]:
    return shaped(width, loops, config) | {"train.keep_checkpoints": None}


def _cooldowns(config: ConfigDict, halvings: int) -> Iterator[tuple[int, int]]:
    """Where each shorter run leaves the trunk, and where it ends."""
    for share in (2**-n for n in range(halvings, 0, -1)):
        yield int(share * _first_decay(config)), int(share * config.train.steps)


def check(config: ConfigDict, options: ConfigDict) -> None:
    require_counts(0, **{"measure.halvings": options.halvings})
    require(options.flops >= 0, "measure.flops is a budget for training, or 0 for the grid's own.")
    require(config.task.kind == "text", "The scaling study trains on text: leave task.kind unset.")
    optimizer, every = config.optimizer, config.train.checkpoint_every
    require(
        optimizer.schedule == "wsd" and not optimizer.decay_steps,
        "Cooldowns branch from a constant rate, so keep optimizer.schedule='wsd', and give its "
        "fall as optimizer.decay_share.",
    )
    for start, _ in _cooldowns(config, options.halvings):
        require(
            start >= max(1, optimizer.warmup_steps) and start % every == 0,
            f"A cooldown branches at step {start}, which must be past the warm-up and a multiple "
            f"of train.checkpoint_every={every}. Change that, train.steps or measure.halvings.",
        )


def measure(model: loopjax.LoopedTransformer, run: loopjax.Run) -> Iterator[Row]:
    """Each shorter run is the trunk up to its own cooldown, so only that has to be trained."""
    config, folders = model.config, {run.config.train.steps: run.folder}
    for start, end in _cooldowns(run.config, run.options.halvings):
        folders[end] = run.folder / "cooldowns" / str(end)
        keys = {"train.steps": end, "train.keep_checkpoints": 1, "train.validate_every": None}
        loopjax.branch(run.folder, folders[end], keys, step=start, config=run.config)
    once, looped, flops = costs(run.config, config.width, config.loops, config.vocab_size)
    about = {"width": config.width, "loops": config.loops, "once": once, "looped": looped}
    for steps, folder in sorted(folders.items()):
        tokens = steps * run.config.train.batch_size * (run.config.train.length or config.context)
        loss = loopjax.read_metrics(folder)[-1]["valid/loss"]
        yield {"metric": "loss", "value": loss, **about, "tokens": tokens, "flops": flops * tokens}
    yield {"metric": "vocab_size", "value": config.vocab_size}
    if run.options.flops:
        yield {"metric": "budget", "value": run.options.flops}


def get_study(
    size: str = "demo", widths: Sequence[int] = (), loops: Sequence[int] = ()
) -> loopjax.Study:
    """`widths` and `loops` replace those of the size's grid."""
    usual_widths, usual_loops, larger = pick_variant(SIZES, size)
    conditions: dict[str, Condition] = {
        f"width{width}_loops{count}": functools.partial(_trunk, width, count)
        for width, count in itertools.product(widths or usual_widths, loops or usual_loops)
    }
    return loopjax.Study(
        title=f"How wide, and how many loops? (scaling:{size})",
        config=f"scaling:{size}",
        conditions=conditions | {HELD_OUT: functools.partial(_trunk, *larger)},
        options=OPTIONS | ({"halvings": 1} if size == "smoke" else {}),
        measure=measure,
        report=report,
        check=check,
    )
