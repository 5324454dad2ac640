"""Timings on one NVIDIA GPU of 80 GB: four published training steps, and decoding."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from loopjax_experiments.speed import made_up_arc
from loopjax_experiments.speed.rows import Row, compared
from loopjax_experiments.speed.sides import Side, Timing, Worker, run_once, take_turns
from loopjax_experiments.speed.works import ROUNDS, STEADY_RATE, random_prompts, store_model

NEW_TOKENS, BFLOAT16_TOLERANCE = 128, 5e-2
SPEED_UP_GOAL = 1.2
ONE_PIECE = {"model.remat": "products", "train.micro_batches": 1}
# As PyTorch has. Memory that JAX takes bit by bit lies in pieces, none of which holds a large step.
WHOLE_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95"}
TINY = {"model.blocks": 1, "model.width": 32, "model.ffn_width": 32, "train.batch_size": 2}
TINY_TEXT = TINY | {"model.heads": 2, "model.vocab_size": 256, "model.context": 160}
TINY_TRM = TINY | {"model.options.cycles": 2, "model.options.latent_steps": 1}
TINY_ARC = TINY_TRM | {"model.heads": 2, "task.size": 5, "task.views": 2}


class Step(NamedTuple):
    config: str
    overrides: Mapping[str, Any]
    # What a rehearsal changes.
    tiny: Mapping[str, Any]
    peer: str


STEPS = {
    "ouro": Step("ouro:paper", {"train.batch_size": 1}, TINY_TEXT, "peers.train"),
    # All rows share one shortcut, as they do in the PyTorch model.
    "loopformer": Step(
        "loopformer:paper",
        {"train.batch_size": 20, "objective.group_rows": 0},
        TINY_TEXT,
        "peers.train",
    ),
    "trm": Step("trm:paper", {"train.batch_size": 768}, TINY_TRM, "torch_trm.train"),
    "trm_arc": Step("trm:paper_arc", {"train.batch_size": 96}, TINY_ARC, "torch_trm.train"),
}


def training(name: str, scratch: Path, device: Mapping[str, Any], rehearse: bool) -> Iterator[Row]:
    """Our row comes first, so that it is not lost if PyTorch fails or runs out of time."""
    step = STEPS[name]
    overrides = {**STEADY_RATE, **ONE_PIECE, **step.overrides, **(step.tiny if rehearse else {})}
    if name == "trm_arc":
        overrides |= made_up_arc.write_tasks(scratch / "arc")
    asked = {"config": step.config, "overrides": overrides, "steps": ROUNDS + 1, "longest": True}
    flops = run_once(Side("inputs", "inputs.model", asked), scratch).numbers

    def speed(timing: Timing) -> Row:
        peak = device["peak_flops"]
        return {"seconds": timing.median, "utilisation": peak and flops / timing.median / peak}

    options: dict[str, Any] = {"settings": {"model.dtype": "bfloat16"}, "writes_program": True}
    side = Side("loopjax", "ours.train", options, environment=WHOLE_GPU)
    ours, expected = _alone(side, scratch)
    model = run_once(Side("model", "gpu_speed.modelled", {"kind": device["kind"]}), scratch).numbers
    about = {"work": step.config, "rows": overrides["train.batch_size"], **speed(ours), **model}
    finite = bool(np.isfinite(expected).all())
    yield about | {"ours": vars(ours), "passed": finite}

    kind = "cuda" if device["platform"] == "gpu" else "cpu"
    options = {"compiled": not rehearse, "bfloat16": True, "device": kind}
    peer, numbers = _alone(Side("torch_compile", step.peer, options), scratch)
    difference = float(np.abs(np.divide(numbers, expected) - 1).max())
    yield {
        **about,
        **{f"torch_compile_{key}": value for key, value in speed(peer).items()},
        **compared(step.config, ours, peer, target=SPEED_UP_GOAL),
        # Of the first step's loss and gradient norm.
        "relative_difference": difference if np.isfinite(difference) else None,
        "passed": difference <= BFLOAT16_TOLERANCE,
    }


def _alone(side: Side, scratch: Path) -> tuple[Timing, Any]:
    """With the numbers of its first step. Two sides of this size do not fit on one GPU."""
    with Worker(side, scratch) as worker:
        first, *timed = (worker() for _ in range(ROUNDS + 1))
    seconds = [reply.seconds for reply in timed]
    return Timing(side.name, seconds, timed[-1].peak_bytes, [first.compile_seconds]), first.numbers


def modelled(scratch: Path, kind: str) -> Any:
    """`loopjax plan`'s model of the very program that was timed. An unknown device is an H100."""
    from loopjax.parallel.chips import GPUS
    from loopjax.parallel.hlo import Program
    from loopjax.planning.step_time import kernels, modelled_time
    from loopjax.recurrence.expected import Expected

    chip = next((chip for chip in GPUS.values() if kind.startswith(chip.kind)), GPUS["h100"])
    # Only a shortcut is drawn, and it takes every iteration that it can.
    shortcut = len(json.loads((scratch / "recipe.json").read_text())["draws"][0][1]) or 1
    program = Program((scratch / "step.hlo").read_text())
    work = list(kernels(program, Expected((1, 0), shortcut, shortcut)))
    return lambda: modelled_time(work, (), chip, True, 0) | {"modelled_for": chip.kind}


def decoding(scratch: Path, rehearse: bool) -> Iterator[Row]:
    """At the size of Ouro-1.4B, with random weights."""
    store_model(scratch, "ouro:paper", {"train.batch_size": 1} | (TINY_TEXT if rehearse else {}))
    for rows in (1, 8):
        asked = random_prompts(rows, NEW_TOKENS) | {"source": None, "param_dtype": "bfloat16"}
        side = Side(f"loopjax: batch {rows}", "ours.generate", asked)
        [timing] = take_turns([side], scratch, ROUNDS).values()
        rate = rows * NEW_TOKENS / timing.median
        yield {"work": f"generate_ouro_{rows}", "tokens_per_second": rate, **vars(timing)}
