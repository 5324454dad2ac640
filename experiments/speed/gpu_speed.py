"""Timings on one NVIDIA GPU of 80 GB: LoopFormer's step beside torch.compile, and decoding."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from loopjax_experiments.speed.rows import Row, compared, with_rates
from loopjax_experiments.speed.sides import Side, run_once, take_turns
from loopjax_experiments.speed.works import (
    ROUNDS,
    multiplying,
    our_training,
    product_rate,
    random_prompts,
    store_model,
    torch_training,
)

BATCH, NEW_TOKENS, BFLOAT16_TOLERANCE = 8, 128, 5e-2
TINY = {"model.blocks": 1, "model.width": 32, "model.heads": 2, "model.ffn_width": 32}
TINY |= {"model.vocab_size": 256, "model.context": 160}


def _store_loopformer(scratch: Path, rehearse: bool) -> float:
    sizes = {"train.batch_size": BATCH} | (TINY if rehearse else {})
    return store_model(scratch, "loopformer:paper", sizes)


def _in_bfloat16(attention: str, remat: str) -> Side:
    settings = {"model.dtype": "bfloat16", "model.attention": attention, "model.remat": remat}
    return our_training(f"loopjax: {attention}, {remat}", settings, BFLOAT16_TOLERANCE)


def _utilisation(flops: float, seconds: float, device: Mapping[str, Any]) -> Row:
    peak = device["peak_flops"]
    return {"utilisation": peak and flops / seconds / peak, "utilisation_target": 0.5}


def utilisation(scratch: Path, device: Mapping[str, Any], rehearse: bool) -> Iterator[Row]:
    """Each setting runs alone, and is checked against float32 before it is timed."""
    flops = _store_loopformer(scratch, rehearse)
    exact = {"model.dtype": "float32", "model.attention": "xla", "model.remat": "block"}
    expected = run_once(our_training("float32", exact), scratch).numbers
    kernels = ("xla",) if rehearse else ("cudnn", "xla")
    for attention, remat in itertools.product(kernels, ("products", "loop")):
        side = dataclasses.replace(_in_bfloat16(attention, remat), compiles=False)  # one start
        try:
            [timing] = take_turns([side], scratch, ROUNDS, expected).values()
        except (RuntimeError, AssertionError) as error:  # It may not fit, and the others may.
            yield {"work": "setting", "name": side.name, "error": str(error), "passed": False}
        else:
            yield {"work": "setting", **vars(timing), **_utilisation(flops, timing.median, device)}


def pytorch(scratch: Path, device: Mapping[str, Any], rehearse: bool) -> Iterator[Row]:
    flops, size = _store_loopformer(scratch, rehearse), 256 if rehearse else 8192
    kind = "cuda" if device["platform"] == "gpu" else "cpu"
    sides = [_in_bfloat16("xla" if rehearse else "cudnn", "products")]
    sides += [torch_training("torch_compile", compiled=not rehearse, bfloat16=True, device=kind)]
    timings = take_turns([*sides, *multiplying(size, "bfloat16", kind)], scratch, ROUNDS)
    ours, peer = (timings[side.name] for side in sides)
    row = compared("train_paper", ours, peer, 1.2, **_utilisation(flops, ours.median, device))
    yield with_rates(row, flops, product_rate(timings, size), timings)


def decoding(scratch: Path, device: Mapping[str, Any], rehearse: bool) -> Iterator[Row]:
    """At the size of Ouro-1.4B, with random weights."""
    store_model(scratch, "ouro:paper", {"train.batch_size": 1} | (TINY if rehearse else {}))
    for rows in (1, 8):
        asked = random_prompts(rows, NEW_TOKENS) | {"source": None, "param_dtype": "bfloat16"}
        side = Side(f"loopjax: batch {rows}", "ours.generate", asked, True)
        [timing] = take_turns([side], scratch, ROUNDS).values()
        rate = rows * NEW_TOKENS / timing.median
        yield {"work": f"generate_ouro_{rows}", "tokens_per_second": rate, **vars(timing)}
