"""Teaches a loop short chains of lookups, and then only rewards its answers to longer ones.

It writes results.csv in the folder, with the accuracy on the test chains at each depth.
"""

import argparse
import csv
import logging
from collections.abc import Iterator
from pathlib import Path

import loopjax
from loopjax_experiments.rewards.chains import ShortChains, chains, write

STATES, TAUGHT, ASKED, LOOPS = 6, 3, 5, 6
HELD_OUT = 500
ONE_DEVICE = {"mesh.data": 1, "mesh.fsdp": 1, "mesh.tensor": 1}
SUPERVISED = ONE_DEVICE | {
    "task": {"kind": ShortChains, "states": STATES, "longest": TAUGHT},
    "model.vocab_size": 257,
    "model.loops": LOOPS,
    "model.context": 32,
    "train.steps": 1000,
}
REWARDED = ONE_DEVICE | {
    "task.max_new_tokens": 2,
    "optimizer.kind": "muon",
    "optimizer.learning_rate": 2e-3,
    "optimizer.schedule": "wsd",
    "optimizer.decay_share": 0.5,
    "optimizer.final_share": 0.0,
    "train.batch_size": 256,
    "train.steps": 300,
    "train.log_every": 50,
    "train.validate_every": 50,
    "train.checkpoint_every": 1000,
}
WEIGHTS = ("last", "uniform")


def accuracies(folder: Path, seed: int, steps: int | None) -> Iterator[dict]:
    every = chains(STATES, ASKED)
    parts = every[:HELD_OUT], every[HELD_OUT : 2 * HELD_OUT], every[2 * HELD_OUT :]
    test, valid, train = (
        write(folder / f"{name}.jsonl", part)
        for name, part in zip(("test", "valid", "train"), parts, strict=True)
    )
    common = {"seed": seed} | ({"train.steps": steps} if steps else {})
    start = folder / f"supervised_{seed}"
    models = {"supervised": loopjax.train("lookups:demo", start, SUPERVISED | common)}
    inputs = {"init.source": str(start), "data.train": train, "data.valid": valid}
    for weights in WEIGHTS:
        keys = REWARDED | common | inputs | {"objective.loop_weights": weights}
        models[weights] = loopjax.train("finetune:grpo", folder / f"{weights}_{seed}", keys)
    for name, model in models.items():
        for row in loopjax.evaluate(model, {"answers": test}, loops=range(1, LOOPS + 1)):
            yield {"model": name, "seed": seed} | {k: row[k] for k in ("loops", "metric", "value")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, help="of each run, for a quick trial")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    args.workdir.mkdir(parents=True, exist_ok=True)
    rows = [row for seed in args.seeds for row in accuracies(args.workdir, seed, args.steps)]
    with (args.workdir / "results.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    for row in rows:
        if row["loops"] == LOOPS:
            print(f"{row['model']}, seed {row['seed']}: {row['metric']} is {row['value']:.1%}")


if __name__ == "__main__":
    main()
