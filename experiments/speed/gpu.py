"""On one NVIDIA GPU of 80 GB: parity, LoopFormer's step beside torch.compile, and decoding.

With --rehearse the same code runs at a tiny size on any device, without cuDNN.
"""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loopjax_experiments.speed.rows import Row, compared, with_rates
from loopjax_experiments.speed.sides import Side, Timing, run_once, take_turns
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


def training(scratch: Path, device: dict[str, Any], rehearse: bool) -> Iterator[Row]:
    """Each setting runs alone and is checked against float32. The fastest then meets PyTorch."""
    sizes = {"train.batch_size": BATCH} | (TINY if rehearse else {})
    flops = store_model(scratch, "loopformer:paper", sizes)
    exact = {"model.dtype": "float32", "model.attention": "xla", "model.remat": "block"}
    expected = run_once(our_training("float32", exact), scratch).numbers

    tried: list[tuple[Timing, Side]] = []
    kernels = ("xla",) if rehearse else ("cudnn", "xla")
    for attention, remat in itertools.product(kernels, ("products", "loop")):
        settings = {"model.dtype": "bfloat16", "model.attention": attention, "model.remat": remat}
        side = our_training(f"loopjax: {attention}, {remat}", settings, BFLOAT16_TOLERANCE)
        try:
            [timing] = take_turns([side], scratch, ROUNDS, expected).values()
        except (RuntimeError, AssertionError) as error:  # It may not fit, and the others may.
            yield {"work": "setting", "name": side.name, "error": str(error)}
            continue
        tried.append((timing, side))
        yield {"work": "setting", **vars(timing)}
    if not tried:
        return

    best, size = min(tried, key=lambda pair: pair[0].median)[1], 256 if rehearse else 8192
    kind = "cuda" if device["platform"] == "gpu" else "cpu"
    peer = torch_training("torch_compile", compiled=not rehearse, bfloat16=True, device=kind)
    timings = take_turns([best, peer, *multiplying(size, "bfloat16", kind)], scratch, ROUNDS)
    ours, peak = timings[best.name], device["peak_flops"]
    use = {"utilisation": peak and flops / ours.median / peak, "utilisation_target": 0.5}
    row = compared("train_paper", ours, timings[peer.name], 1.2, **use)
    yield with_rates(row, flops, product_rate(timings, size), timings)


def decoding(scratch: Path, rehearse: bool) -> Iterator[Row]:
    """At the size of Ouro-1.4B, with random weights."""
    store_model(scratch, "ouro:paper", {"train.batch_size": 1} | (TINY if rehearse else {}))
    for rows in (1, 8):
        asked = random_prompts(rows, NEW_TOKENS) | {"source": None}
        side = Side(f"loopjax: batch {rows}", "ours.generate", asked, True)
        [timing] = take_turns([side], scratch, ROUNDS).values()
        rate = rows * NEW_TOKENS / timing.median
        yield {"work": f"generate_ouro_{rows}", "tokens_per_second": rate, **vars(timing)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    rehearse = parser.parse_args().rehearse
    with tempfile.TemporaryDirectory(prefix="loopjax-speed-") as name:
        scratch = Path(name)
        device = run_once(Side("device", "ours.describe_device"), scratch).numbers
        if device["platform"] != "gpu" and not rehearse:
            sys.exit('JAX finds no GPU. Run: pip install ".[cuda,benchmarks]"')
        for row in itertools.chain(
            training(scratch, device, rehearse), decoding(scratch, rehearse)
        ):
            print(json.dumps(row | {"device": device["kind"]}), flush=True)


if __name__ == "__main__":
    main()
