"""Writes what a release stores, and lists its interface: `python record.py NEW_FOLDER`.

It is run once, with that release installed. The folder is then never changed.
"""

import argparse
import contextlib
import importlib
import inspect
import json
import pkgutil
import shutil
import sys
from pathlib import Path

import jax
import numpy as np

import loopjax
import loopjax.cli

TEXT = "".join(f"{n} times {n} is {n * n}.\n" for n in range(120))
TOKENS = [[49, 50, 32, 116, 105, 109, 101, 115]]
SAVED_STEP = 3

# Written out, since a shipped config may change its values.
RUN = {
    "model": {
        "width": 8,
        "heads": 2,
        "ffn_width": 16,
        "context": 16,
        "blocks": 1,
        "loops": 3,
        "injection": "add",
        "loop_norm": True,
        "gate": "linear",
        "embedding_std": 0.5,
    },
    "data": {"train": "text.txt", "valid_tokens": 64},
    "optimizer": {"learning_rate": 0.02, "warmup_steps": 2},
    "train": {"steps": 6, "batch_size": 4, "log_every": 1, "checkpoint_every": SAVED_STEP},
    "mesh": {"data": 1, "fsdp": 1, "tensor": 1},
}
RUNS = {
    "adamw": {"objective.kind": "gate"},
    "muon": {"optimizer.kind": "muon", "data.train": "store", "depth.kind": "uniform"},
}
STUDY = {"two": {"model.loops": 2}, "three": {}}
STUDY_STEPS = {"train.steps": 2}

MODULES = (
    "loopjax.harness",
    "loopjax.config",
    "loopjax.cli",
    "loopjax.data.graded",
    "loopjax.model.loop",
    "loopjax.model.network",
    "loopjax.training.baselines",
    "loopjax_experiments.maze.network",
    "loopjax_experiments.maze.task",
    "loopjax_experiments.mealy.examples",
)


def signatures():
    """The arguments of every public function, class and method."""
    public = {f"loopjax.{name}": getattr(loopjax, name) for name in loopjax.__all__}
    for module in map(importlib.import_module, MODULES):
        own = {
            f"{module.__name__}.{name}": value
            for name, value in vars(module).items()
            if name[0] != "_" and getattr(value, "__module__", None) == module.__name__
        }
        public |= own if module is not loopjax.cli else {"loopjax.cli.main": module.main}
    for name in ("Network", "Task", "Plan", "Results", "Page", "Trajectory", "Block", "Attention"):
        kind = getattr(loopjax, name)
        methods = (key for key in vars(kind) if key[0] != "_" or key == "__call__")
        public |= {f"loopjax.{name}.{key}": getattr(kind, key) for key in methods}
    return {name: arguments(value) for name, value in public.items() if callable(value)}


def arguments(function):
    """`name` or `name=default`, after a star if it cannot be given by position."""
    if isinstance(function, type):
        if issubclass(function, Exception):
            return []
        function = function.__new__ if issubclass(function, tuple) else function.__init__

    def described(parameter):
        star = "*" if parameter.kind > parameter.POSITIONAL_OR_KEYWORD else ""
        if parameter.default is parameter.empty:
            return star + parameter.name
        plain = isinstance(parameter.default, int | float | str | tuple | None)
        return f"{star}{parameter.name}={repr(parameter.default) if plain else '...'}"

    return list(map(described, inspect.signature(function).parameters.values()))


def flags():
    found = {}
    for _, name, _ in pkgutil.iter_modules(loopjax.cli.__path__):
        parser = argparse.ArgumentParser()
        importlib.import_module(f"loopjax.cli.{name}").add_arguments(parser)
        found[name] = [flag for action in parser._actions for flag in action.option_strings]
    return found


def interface():
    configs = [
        f"{name}:{size}"
        for name in ("mealy", "maze", "halting", "loopformer", "memory", "reuse")
        for size in ("smoke", "demo", "small", "paper")
    ]
    configs += ["lm:smoke", "lm:tiny", "lm:base", "ouro:smoke", "ouro:paper", "finetune"]
    configs += ["finetune:looped", "finetune:gate", "loopformer:paper_base", "memory:paper_deep"]
    return {
        "signatures": signatures(),
        "flags": flags(),
        "defaults": loopjax.default_config().to_dict(),
        "configs": {name: sorted(loopjax.load_config(name).task.keys()) for name in configs},
    }


def stored():
    expected = {}
    Path("text.txt").write_text(TEXT)
    store = loopjax.prepare("text.txt", "store", tokenizer="bpe:270")
    expected["store"] = {"tokens": len(store), "documents": store.documents}
    for name, overrides in RUNS.items():
        loopjax.train(RUN, name, overrides)
        rows = loopjax.read_metrics(name)
        # As a kill just after the first save would have left it.
        shutil.rmtree(f"{name}/checkpoints/6")
        Path(name, "metrics.jsonl").write_text(
            "".join(json.dumps(row) + "\n" for row in rows[:SAVED_STEP])
        )
        logits = np.asarray(loopjax.load(name)(TOKENS).logits)[0, -1, ::16]
        expected[name] = {"next_rows": rows[SAVED_STEP:], "logits": logits.tolist()}

    loopjax.export("adamw", "export")
    # A diagnosis of so small a model would choose no readout, and leave three fields unused.
    policy = importlib.import_module("loopjax.inference.policy")
    policy.write_policy(Path("policy.json"), policy.Policy(3, "gate", 0.55, 1))
    asked = {"tasks": "text=text.txt", "limit": 8}
    expected["scores"] = loopjax.evaluate("export", **asked, loops=[1, 3])
    expected["scores_by_policy"] = loopjax.evaluate("export", **asked, policy="policy.json")
    expected["generated"] = loopjax.generate(loopjax.load("export"), TOKENS, 6)
    expected["study"] = loopjax.study(loopjax.Study(RUN, STUDY), "study", STUDY_STEPS).rows

    # Caches, pictures and names that hold the host's.
    for pattern in ("*/data", "**/seed_0/data", "**/tensorboard", "study/figures", "**/.*lock"):
        for path in list(Path().glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    Path("study/report.html").unlink()
    for mark in Path().rglob("commit_success.txt"):  # Orbax writes the folder's path in it.
        mark.write_text("")
    return expected


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        for file, content in (("interface.json", interface()), ("expected.json", stored())):
            Path(file).write_text(json.dumps(content, indent=1) + "\n")
