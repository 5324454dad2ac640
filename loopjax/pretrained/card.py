"""An export's model card. It is meant to be published, so it names no file or folder."""

import importlib.metadata
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from loopjax.errors import counted
from loopjax.layers.parameters import count_parameters, named_parameters
from loopjax.model.transformer import LoopedTransformer
from loopjax.runs import metrics
from loopjax.runs.folder import RunFolder
from loopjax.runs.locations import located

FILE = "README.md"
HUB_NAME = r"(?:\w[\w.-]*/)?\w[\w.-]*"
# How our own cards open. Another author's may name any model, and is not read.
OPENING = "---\ntags: [loopjax]\n"
# Scores by source are left out, since a source is known by its file's name.
SCORE = re.compile(r"(valid/\w+?|eval/\w+/\w+?)(?:_at_(\d+))?", re.ASCII)
USAGE = {
    "loopjax": """import loopjax

model = loopjax.load(name)  # name is this folder, or its name on the hub""",
    "transformers": """from transformers import AutoModelForCausalLM

# name is this folder, or its name on the hub. Add loops=N for another depth.
model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)""",
    "peft": """from peft import PeftModel
from transformers import AutoModelForCausalLM

# name is this folder, or its name on the hub. base is the model that it was trained on.
base_model = AutoModelForCausalLM.from_pretrained(base)
model = PeftModel.from_pretrained(base_model, name)""",
}


class Origin(NamedTuple):
    """What is known of where an export's weights came from."""

    # The released model that they descend from.
    released: str | None = None
    # Of a run: the model that it began with, its record and the exported step's row of metrics.
    start: str | os.PathLike | None = None
    record: Mapping[str, Any] | None = None
    step: int = 0
    scores: Mapping[str, Any] = {}

    def at_depth(self, loops: int, trained: int) -> "Origin":
        """For a model that is unrolled, and so has only the scores of that depth."""
        end = f"_at_{loops}"
        scores = {n.removesuffix(end): x for n, x in self.scores.items() if n.endswith(end)}
        usual = {n: x for n, x in self.scores.items() if loops == trained and "_at_" not in n}
        return self._replace(scores=usual | scores)


def origin_of(source: str | os.PathLike, step: int | str | None, averaged: bool) -> Origin:
    if not (run := RunFolder(source)).is_run():
        return Origin(released_ancestor(source))
    number = int(run.checkpoint(step).name)
    rows = metrics.read_metrics(run.path) if (run.path / metrics.FILE).exists() else []
    scores = {name: x for row in rows if row["step"] == number for name, x in row.items()}
    if averaged or (step == "best" and run.best().is_averaged):
        prefix = "valid/averaged/"
        scores = {n.replace(prefix, "valid/"): x for n, x in scores.items() if prefix in n}
    return Origin(released_ancestor(source), _start_of(run), run.record(), number, scores)


def _start_of(run: RunFolder) -> str | None:
    return located("init.source", run.record()["config"]["init"]["source"], run.roots()) or None


def hub_name(source: str | os.PathLike) -> str | None:
    """A folder that has gone may look like one, so it counts only if it has been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    name = os.fspath(source)
    if os.path.exists(name) or not re.fullmatch(HUB_NAME, name, re.ASCII):
        return None
    try:
        return name if isinstance(try_to_load_from_cache(name, "config.json"), str) else None
    except ValueError:  # It breaks the hub's rules for names.
        return None


def released_ancestor(source: str | os.PathLike) -> str | None:
    """Through the runs and the exports that lie between, as far as they are still there."""
    seen = set()
    while (name := os.fspath(source)) not in seen and (run := RunFolder(name)).is_run():
        seen.add(name)
        source = _start_of(run) or name
    card = Path(source) / FILE
    text = card.read_text("utf-8", "replace") if card.is_file() else ""
    named = re.match(rf'{re.escape(OPENING)}base_model: "({HUB_NAME})"\n', text, re.ASCII)
    return named[1] if named else hub_name(source)


def write_card(folder: Path, model: LoopedTransformer, origin: Origin, library: str) -> None:
    base = f'base_model: "{origin.released}"\n' if origin.released else ""
    parts = [
        f"{OPENING}{base}library_name: {library}\n---",
        "# A LoRA adapter" if library == "peft" else "# A model from loopjax",
        f"```python\n{USAGE[library]}\n```",
        "## Depth",
        " ".join(_depths(model, origin)),
        "## Scores",
        *_scores(origin),
        "## Origin",
        " ".join(_history(origin)),
    ]
    (folder / FILE).write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _depths(model: LoopedTransformer, origin: Origin) -> Iterator[str]:
    config, passes = model.config, int(model.config.block_passes(model.loops))
    yield f"The whole model has {count_parameters(model):,} parameters."
    if config.lora_rank:
        adapters = [x for name, x in named_parameters(model).items() if ".lora_" in name]
        yield f"Of those, {count_parameters(adapters):,} are in its adapters."
    if config.loops == 1 and not config.mechanisms:
        yield f"It has {counted(passes, 'layer')} and no loop."
        return
    loops = "a loop" if config.groups == 1 else f"each of {config.groups} loops"
    yield f"It has {counted(config.blocks, 'block')} in {loops}."
    if config.prelude or config.coda:
        yield f"The blocks that run once number {config.prelude} before and {config.coda} after."
    yield f"Its usual depth is {counted(config.loops, 'loop')}."
    if config.depth_limit:
        yield f"It cannot run more, since it has {config.depth_limit} for only those."
    if origin.record and (kind := origin.record["config"]["depth"]["kind"]) != "fixed":
        drawn = kind if isinstance(kind, str) and kind.isidentifier() else "custom"
        yield f"In training, its depth was drawn at random (`{drawn}`)."


def _scores(origin: Origin) -> Iterator[str]:
    table: dict[str, dict[int, float]] = {}
    for name, value in origin.scores.items():
        if (match := SCORE.fullmatch(name)) and isinstance(value, int | float):
            table.setdefault(match[1], {})[int(match[2] or 0)] = value
    if not table:
        yield "None were recorded for these weights. `loopjax eval` measures them at any depth."
        return
    yield (
        f"These were measured in training, at step {origin.step:,}, before any rounding of the "
        "weights. Those under `valid/` are on the run's own held-out data."
    )
    depths = sorted({depth for row in table.values() for depth in row})
    heads = [f"At {counted(depth, 'loop')}" if depth else "As trained" for depth in depths]
    lines = [["Score", *heads], ["---"] * (1 + len(depths))]
    for name, row in table.items():
        lines.append([f"`{name}`", *(f"{row[x]:.4g}" if x in row else "" for x in depths)])
    yield "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _history(origin: Origin) -> Iterator[str]:
    if origin.released:
        yield f"It descends from `{origin.released}`, whose licence applies."
    if record := origin.record:
        start = "further" if origin.start else "from random weights"
        is_named = re.fullmatch(r"\w+(:\w+)?", recipe := str(record["recipe"] or ""), re.ASCII)
        config = f"the config `{recipe}`" if is_named else "a config of its author's"
        yield f"It was trained {start} for {counted(origin.step, 'step')}, with {config}."
    yield f"It was exported by loopjax {importlib.metadata.version('loopjax')}."
