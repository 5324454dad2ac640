"""The ways of looping one pretrained model, at equal parameters, beside dropping its layers."""

from typing import Any

import loopjax
from loopjax.config import pick_variant
from loopjax_experiments.convert.measure import measure
from loopjax_experiments.convert.methods import METHODS
from loopjax_experiments.convert.report import report

HEADLINE = ("original", "drop", "relaxed", "damped")
HEALING = ("kind", "learning_rate", "weight_decay", "warmup_steps", "decay_share", "final_share")
RECIPE = {
    "optimizer.learning_rate": 2e-4,
    "optimizer.schedule": "wsd",
    "optimizer.decay_share": 0.5,
    "optimizer.final_share": 0.02,
    "optimizer.weight_decay": 0.0,
    "train.checkpoint_every": 1000,
    "train.keep_checkpoints": 1,
}


def _sized(steps: int, rows: int, length: int, valid_tokens: int) -> dict[str, int]:
    batch = {"train.batch_size": rows, "train.length": length, "data.valid_tokens": valid_tokens}
    return batch | {"train.steps": steps, "optimizer.warmup_steps": steps // 10}


def _on_lookups() -> dict[str, Any]:
    """For a source that `lookups:demo_unshared` has trained, healed by the recipe of `lookups`."""
    source, recipe = (loopjax.load_config(f"lookups:{name}") for name in ("demo_unshared", "demo"))
    optimizer = {f"optimizer.{key}": recipe.optimizer[key] for key in HEALING}
    train = {f"train.{key}": recipe.train[key] for key in ("batch_size", "steps", "log_every")}
    return {"init.source": "source", "task": source.task.to_dict()} | optimizer | train


# Seeds, conditions, and changes to the config `finetune`.
SIZES: dict[str, tuple[int, tuple[str, ...], dict]] = {
    "smoke": (1, ("drop", "relaxed"), _sized(2, 8, 16, 128)),
    "demo": (1, HEADLINE, _sized(30, 4, 128, 2**12)),
    "small": (1, (), _sized(100, 4, 128, 2**13) | {"optimizer.step_scale_boost": 50.0}),
    "lookups": (3, (), _on_lookups()),
    "paper": (3, (), _sized(4000, 256, 1024, 2**21)),
}


def get_study(size: str = "demo") -> loopjax.Study:
    seeds, chosen, sizes = pick_variant(SIZES, size)
    return loopjax.Study(
        title=f"Looping a pretrained model (convert:{size})",
        config=loopjax.load_config("finetune", RECIPE | sizes),
        conditions=METHODS,
        default_conditions=chosen,
        seeds=seeds,
        options={"hard_lookups": 6} if size == "lookups" else {},
        measure=measure,
        report=report,
    )
