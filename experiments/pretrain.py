"""A looped language model beside its one-loop and unshared equivalents, by depth.

loopjax study pretrain --workdir out --config.data.train=FILE --config.data.valid=FILE
"""

import sys
from collections.abc import Iterator

from ml_collections import ConfigDict

import loopjax
from loopjax.cli import main
from loopjax.config import pick_variant
from loopjax.studies.baselines import ONE_LOOP

# The training config and the count of seeds.
SIZES = {
    "smoke": ("lm:smoke", 1),
    "demo": ("lm:tiny", 1),
    "small": ("lm:tiny", 3),
    "paper": ("lm:base", 1),
}
MEANINGS = {
    "looped": "The config as it stands",
    "one_loop": "The same weights, run once",
    "unshared": "As many block passes as looped, each with weights of its own",
}


def unshared(config: ConfigDict) -> dict:
    return ONE_LOOP | {"model.blocks": config.model.blocks * config.model.loops}


def measure(model: loopjax.LoopedTransformer, run: loopjax.Run) -> Iterator[dict]:
    last = loopjax.read_metrics(run.folder)[-1]
    for name in ("loss", "bits_per_byte"):
        yield {"metric": name, "value": last[f"valid/{name}"]}
        for key, value in last.items():
            if key.startswith(f"valid/{name}_at_"):
                loop = int(key.rpartition("_")[2])
                depth = {"loop": loop, "block_passes": model.config.block_passes(loop)}
                yield {"metric": f"{name}_by_depth", "value": value, **depth}


def report(results: loopjax.Results, page: loopjax.Page) -> None:
    for condition in results.distinct("condition"):
        score = results.where(condition=condition, metric="bits_per_byte").summary()
        page.finding(f"{condition} has {score} validation bits per byte at its trained depth.")
    titles = {"Validation loss (nats a token)": "loss", "Bits per byte": "bits_per_byte"}
    panels = {title: results.where(metric=f"{name}_by_depth") for title, name in titles.items()}
    page.conditions(MEANINGS)
    caption = "Lower is better. A looped model's line shows what each further loop buys."
    page.curves("loss_by_depth", panels, "block_passes", caption=caption)
    page.summary_table({title: results.where(metric=name) for title, name in titles.items()})


def get_study(size: str = "demo") -> loopjax.Study:
    config, seeds = pick_variant(SIZES, size)
    conditions: dict = {"looped": {}, "one_loop": ONE_LOOP, "unshared": unshared}
    title = f"Looped, one-loop and unshared language models ({config})"
    return loopjax.Study(config, conditions, seeds, title, measure=measure, report=report)


if __name__ == "__main__":
    main(["study", "pretrain", *sys.argv[1:]])
