"""The comparisons on a CPU: what each one runs, on which sides, and against which target."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from loopjax_experiments.speed.corpus import write_repeated
from loopjax_experiments.speed.rows import Row, compared, fastest, with_rates
from loopjax_experiments.speed.sides import Side, Timing, run_once, take_turns

ROUNDS = 5
GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
TEXT, ARC_EASY = "text/wikitext-2/wiki.train.tokens", "eval/arc/ARC-Easy-Test.jsonl"
PROMPT_TOKENS = 16
PRODUCT_SIZE = 2048
LOW_MEMORY = 0.4

STEADY_RATE = {"optimizer.warmup_steps": 0, "optimizer.final_share": 1.0}
LOOPFORMER = {
    "model.blocks": 3,
    "model.loops": 8,
    "model.width": 256,
    "model.heads": 4,
    "model.ffn_width": 640,
    "model.vocab_size": 8192,
    "model.context": 256,
    "train.batch_size": 8,
}
# Trained at random depths, as Huginn is, so that a shallow pass makes a good draft.
DRAFTING = {
    "model.loops": 32,
    "depth.kind": "uniform",
    "depth.gradient_loops": 4,
    "optimizer.warmup_steps": 20,
    "train.batch_size": 4,
    "train.steps": 200,
    "data.valid_tokens": 1024,
}
# Chosen on prompts from the validation text.
DRAFT = {"speculate": 5, "lookahead": 11}


def store_model(scratch: Path, config: str, overrides: Mapping[str, Any]) -> float:
    """The FLOPs of a training step."""
    options = {"config": config, "overrides": {**STEADY_RATE, **overrides}, "steps": ROUNDS + 1}
    return run_once(Side("inputs", "inputs.model", options), scratch).numbers


def our_training(name: str, settings: Mapping[str, Any], tolerance: float = 1e-3) -> Side:
    devices = {"JAX_NUM_CPU_DEVICES": str(settings.get("mesh.data", 1))}
    return Side(name, "ours.train", {"settings": settings}, True, devices, tolerance)


def torch_training(name: str, **options: Any) -> Side:
    tolerance = 5e-2 if options.get("bfloat16") else 1e-3
    return Side(name, "peers.train", options, options.get("compiled", False), tolerance=tolerance)


def multiplying(size: int, dtype: str, device: str) -> list[Side]:
    options = {"size": size, "dtype": dtype}
    return [
        Side("product: jax", "ours.multiply", options),
        Side("product: torch", "peers.multiply", options | {"device": device}),
    ]


def product_rate(timings: Mapping[str, Timing], size: int) -> float:
    """FLOP/s in the best turn of either library."""
    products = (timing for name, timing in timings.items() if name.startswith("product"))
    return 2 * size**3 / min(min(timing.seconds) for timing in products)


def _in_parts(rows: int, rows_at_once: int, remat: str) -> dict[str, Any]:
    """A JAX device for each of two cores, each taking a few rows at a time."""
    parts = {"mesh.data": 2, "mesh.fsdp": 1, "train.micro_batches": rows // (2 * rows_at_once)}
    return parts | {"model.remat": remat}


WHOLE_BATCH = torch_training("torch: eager"), torch_training("torch: compiled", compiled=True)


def _torch_variants(micro_batches: int) -> list[Side]:
    in_parts = torch_training("torch: eager, micro-batches", micro_batches=micro_batches)
    return [*WHOLE_BATCH, in_parts]


def _timed_training(sides: Sequence[Side], scratch: Path) -> tuple[dict[str, Timing], float]:
    timings = take_turns([*sides, *multiplying(PRODUCT_SIZE, "float32", "cpu")], scratch, ROUNDS)
    return timings, product_rate(timings, PRODUCT_SIZE)


def train(scratch: Path, data: Path) -> Iterator[Row]:
    flops = store_model(scratch, "loopformer:paper", LOOPFORMER)
    sides = [
        our_training("loopjax: tuned", _in_parts(8, 1, "products")),
        our_training("loopjax: defaults", {}),
        *_torch_variants(4),
        torch_training("torch_bfloat16: eager", bfloat16=True),
        torch_training("torch_bfloat16: compiled", bfloat16=True, compiled=True),
    ]
    timings, rate = _timed_training(sides, scratch)
    ours = fastest(timings, "loopjax")
    for peer, target in (("torch", 2), ("torch_bfloat16", 1)):
        row = compared("train", ours, fastest(timings, peer), target)
        yield with_rates(row, flops, rate, timings)


def train_low_memory(scratch: Path, data: Path) -> Iterator[Row]:
    """Our fastest setting within the memory allowed, or else our leanest, against whole batches."""
    flops = store_model(scratch, "loopformer:paper", LOOPFORMER)
    sides = [
        our_training("loopjax: two devices", _in_parts(8, 1, "loop")),
        our_training("loopjax: one device", {"train.micro_batches": 4}),
    ]
    timings, rate = _timed_training([*sides, *WHOLE_BATCH], scratch)
    peer = fastest(timings, "torch")
    ours = min(
        (timings[side.name] for side in sides),
        key=lambda timing: (max(timing.peak_bytes, LOW_MEMORY * peer.peak_bytes), timing.median),
    )
    row = compared("train_low_memory", ours, peer, 1.7, memory_target=LOW_MEMORY)
    yield with_rates(row, flops, rate, timings)


def mealy(scratch: Path, data: Path) -> Iterator[Row]:
    flops = store_model(scratch, "mealy:paper", {"train.batch_size": 32})
    sides = [
        our_training("loopjax: tuned", _in_parts(32, 4, "products")),
        our_training("loopjax: defaults", {}),
        *_torch_variants(2),
    ]
    timings, rate = _timed_training(sides, scratch)
    row = compared("mealy", fastest(timings, "loopjax"), fastest(timings, "torch"), 2)
    yield with_rates(row, flops, rate, timings)


def random_prompts(rows: int, new: int) -> dict[str, Any]:
    prompts = np.random.default_rng(0).integers(0, 256, (rows, PROMPT_TOKENS))
    return {"prompts": prompts.tolist(), "new": new}


def generate_looped(scratch: Path, data: Path) -> Iterator[Row]:
    # At the usual scale, an untrained model repeats one token whatever its attention does.
    sizes = {"model.context": PROMPT_TOKENS + 256, "model.init_std": None}
    store_model(scratch, "loopformer:paper", LOOPFORMER | sizes)
    asked = random_prompts(1, 256)
    sides = [
        Side("loopjax", "ours.generate", asked | {"source": None}, True),
        Side("torch_uncached", "peers.generate", asked | {"cached": False}),
        Side("torch: eager", "peers.generate", asked | {"cached": True}),
        Side("torch: compiled", "peers.generate", asked | {"cached": True, "compiled": True}, True),
    ]
    timings = take_turns(sides, scratch, ROUNDS)
    for peer, target in (("torch_uncached", 10), ("torch", 2)):
        yield compared("generate_looped", timings["loopjax"], fastest(timings, peer), target)


def generate(scratch: Path, data: Path) -> Iterator[Row]:
    for rows in (1, 8):
        asked = random_prompts(rows, 32) | {"source": SMOLLM2}
        sides = [
            Side(f"loopjax: batch {rows}", "ours.generate", asked, True),
            Side("transformers", "peers.generate_released", asked),
        ]
        ours, peer = take_turns(sides, scratch, ROUNDS).values()
        yield compared(f"generate_{rows}", ours, peer, 1)


def speculate(scratch: Path, data: Path) -> Iterator[Row]:
    options = {"config": "lm:tiny", "overrides": DRAFTING | {"data.train": str(data / TEXT)}}
    run_once(Side("inputs", "inputs.trained", options), scratch)
    unseen = (data / TEXT).with_name("wiki.test.tokens").read_bytes()
    prompts = [list(unseen[start : start + PROMPT_TOKENS]) for start in range(0, 160_000, 10_000)]
    # Sampled, since the greedy text of so small a model is a few words in a cycle.
    asked = {"source": "run", "prompts": prompts, "new": 112, "batch_size": 1, "temperature": 0.8}
    sides = [
        Side("loopjax", "ours.generate", asked | DRAFT, True),
        Side("plain", "ours.generate", asked, True),
    ]
    ours, peer = take_turns(sides, scratch, ROUNDS).values()
    yield compared("speculate", ours, peer, 1.3)


def score(scratch: Path, data: Path) -> Iterator[Row]:
    sample = {"path": str(data / ARC_EASY), "questions": 8}
    run_once(Side("inputs", "inputs.requests", sample), scratch)
    sides = [Side("loopjax", "ours.score", {"source": GPT2}, True)]
    for size in (1, 8):
        options = {"source": GPT2, "batch_size": size}
        sides.append(Side(f"lm_eval: batch {size}", "peers.score", options, tolerance=1e-3))
    timings = take_turns(sides, scratch, 3)
    yield compared("score", timings["loopjax"], fastest(timings, "lm_eval"), 2)


def prepare(scratch: Path, data: Path) -> Iterator[Row]:
    for name, size in (("whole.jsonl", 200_000_000), ("tenth.jsonl", 20_000_000)):
        write_repeated(data / TEXT, scratch / name, size)
    whole = {"file": "whole.jsonl", "source": GPT2}
    sides = [
        Side("loopjax", "corpus.prepare", whole),
        Side("tokenizers", "corpus.encode", whole),
        Side("tenth", "corpus.prepare", whole | {"file": "tenth.jsonl"}, tolerance=None),
    ]
    ours, peer, tenth = take_turns(sides, scratch, 3).values()
    growth = {"memory_over_tenth": ours.peak_bytes / tenth.peak_bytes}
    yield compared("prepare", ours, peer, 0.8, time_over_tenth=ours.median / tenth.median, **growth)


WORKS: dict[str, Callable[[Path, Path], Iterator[Row]]] = {
    work.__name__: work
    for work in (
        train,
        train_low_memory,
        mealy,
        generate_looped,
        generate,
        speculate,
        score,
        prepare,
    )
}
NEEDED_FILES = {"speculate": TEXT, "score": ARC_EASY, "prepare": TEXT}
