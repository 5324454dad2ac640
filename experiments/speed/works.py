"""The comparisons on a CPU: what each one runs, and on which sides."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from loopjax_experiments.speed.corpus import write_documents
from loopjax_experiments.speed.rows import Row, compared, fastest, with_rates
from loopjax_experiments.speed.sides import Side, Timing, run_once, take_turns, with_other_version

# A training step is short beside the drift of a shared machine, so it takes more turns.
ROUNDS, TRAINING_ROUNDS = 5, 11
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
GATED = {
    "model.width": 256,
    "model.ffn_width": 1024,
    "model.context": 256,
    "model.loops": 8,
    "model.gate": "linear",
    "objective.kind": "gate",
    "optimizer.warmup_steps": 20,
    "train.batch_size": 2,
    "train.steps": 200,
    "data.valid_tokens": 1024,
}
# Chosen on prompts from the validation text.
DRAFT = {"speculate": 5, "lookahead": 11}


def store_model(scratch: Path, config: str, overrides: Mapping[str, Any]) -> float:
    """The FLOPs of a training step."""
    steady = {**STEADY_RATE, **overrides}
    options = {"config": config, "overrides": steady, "steps": TRAINING_ROUNDS + 1}
    return run_once(Side("inputs", "inputs.model", options), scratch).numbers


def our_training(name: str, settings: Mapping[str, Any], tolerance: float = 1e-3) -> Side:
    return Side(name, "ours.train", {"settings": settings}, True, tolerance=tolerance)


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


WHOLE_BATCH = torch_training("torch: eager"), torch_training("torch: compiled", compiled=True)


def _torch_variants(micro_batches: int) -> list[Side]:
    in_parts = torch_training("torch: eager, micro-batches", micro_batches=micro_batches)
    return [*WHOLE_BATCH, in_parts]


def _timed_training(sides: Sequence[Side], scratch: Path) -> tuple[dict[str, Timing], float]:
    every = [*with_other_version(sides), *multiplying(PRODUCT_SIZE, "float32", "cpu")]
    timings = take_turns(every, scratch, TRAINING_ROUNDS)
    return timings, product_rate(timings, PRODUCT_SIZE)


def train(scratch: Path, data: Path) -> Iterator[Row]:
    flops = store_model(scratch, "loopformer:paper", LOOPFORMER)
    timings, rate = _timed_training([our_training("loopjax", {}), *_torch_variants(4)], scratch)
    row = compared("train", timings["loopjax"], fastest(timings, "torch"))
    yield with_rates(row, flops, rate, timings)


def train_bfloat16(scratch: Path, data: Path) -> Iterator[Row]:
    flops = store_model(scratch, "loopformer:paper", LOOPFORMER)
    sides = [
        our_training("loopjax", {"model.dtype": "bfloat16"}),
        torch_training("torch_bfloat16: eager", bfloat16=True),
        torch_training("torch_bfloat16: compiled", bfloat16=True, compiled=True),
    ]
    timings, rate = _timed_training(sides, scratch)
    row = compared("train_bfloat16", timings["loopjax"], fastest(timings, "torch_bfloat16"))
    yield with_rates(row, flops, rate, timings)


def train_low_memory(scratch: Path, data: Path) -> Iterator[Row]:
    """Our budget is a share of the peak of PyTorch's eager step on the whole batch."""
    flops = store_model(scratch, "loopformer:paper", LOOPFORMER)
    budget = LOW_MEMORY * run_once(WHOLE_BATCH[0], scratch).peak_bytes / 1e9
    ours = our_training("loopjax", {"train.memory_budget": budget})
    timings, rate = _timed_training([ours, *WHOLE_BATCH], scratch)
    more = {"memory_budget": budget}
    row = compared("train_low_memory", timings["loopjax"], fastest(timings, "torch"), **more)
    yield with_rates(row, flops, rate, timings)


def mealy(scratch: Path, data: Path) -> Iterator[Row]:
    flops = store_model(scratch, "mealy:paper", {"train.batch_size": 32})
    timings, rate = _timed_training([our_training("loopjax", {}), *_torch_variants(2)], scratch)
    row = compared("mealy", timings["loopjax"], fastest(timings, "torch"))
    yield with_rates(row, flops, rate, timings)


def train_trm(scratch: Path, data: Path) -> Iterator[Row]:
    """With three segments, so that rows start afresh among the steps that are compared."""
    same = {"optimizer.kind": "adamw", "optimizer.learning_rate": 1e-3, "objective.exploration": 0}
    flops = store_model(scratch, "trm:demo", same | {"model.loops": 3})
    sides = [
        Side(f"torch: {name}", "torch_trm.train", {"compiled": compiled}, compiled, tolerance=1e-3)
        for name, compiled in (("eager", False), ("compiled", True))
    ]
    timings, rate = _timed_training([our_training("loopjax", {}), *sides], scratch)
    row = compared("train_trm", timings["loopjax"], fastest(timings, "torch"))
    yield with_rates(row, flops, rate, timings)


def _exit_row(scratch: Path, work: str, text: Path | None = None) -> Row:
    asked = {"work": work, "text": text and str(text)}
    shares = run_once(Side("inputs", "exits.calibrate", asked), scratch).numbers
    sides = [
        Side(name, "exits.run", asked | {"exits": name == "loopjax"})
        for name in ("loopjax", "plain")
    ]
    # Another version could not open this one's run folder.
    ours, peer = take_turns(sides if text else with_other_version(sides), scratch, ROUNDS).values()
    depths = {"depth_shares": shares, "mean_depth": float(shares @ np.arange(1, len(shares) + 1))}
    return compared(f"{work}_exit{'_trained' * bool(text)}", ours, peer, **depths)


def generate_exit(scratch: Path, data: Path) -> Iterator[Row]:
    yield _exit_row(scratch, "generate")


def score_exit(scratch: Path, data: Path) -> Iterator[Row]:
    yield _exit_row(scratch, "score")


def exit_trained(scratch: Path, data: Path) -> Iterator[Row]:
    options = {"config": "lm:tiny", "overrides": GATED | {"data.train": str(data / TEXT)}}
    run_once(Side("inputs", "inputs.trained", options), scratch)
    for work in ("generate", "score"):
        yield _exit_row(scratch, work, (data / TEXT).with_name("wiki.test.tokens"))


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
    timings = take_turns(with_other_version(sides), scratch, ROUNDS)
    for peer in ("torch_uncached", "torch"):
        yield compared("generate_looped", timings["loopjax"], fastest(timings, peer))


def generate(scratch: Path, data: Path) -> Iterator[Row]:
    for rows in (1, 8):
        asked = random_prompts(rows, 32) | {"source": SMOLLM2}
        sides = [
            Side(f"loopjax: batch {rows}", "ours.generate", asked, True),
            Side("transformers", "peers.generate_released", asked),
        ]
        ours, peer = take_turns(with_other_version(sides), scratch, ROUNDS).values()
        yield compared(f"generate_{rows}", ours, peer)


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
        Side("loopjax: streaming", "ours.generate", asked | {"streams": True}, True),
    ]
    ours, peer, streaming = take_turns(sides, scratch, ROUNDS).values()
    yield compared("speculate", ours, peer)
    yield compared("stream", streaming, peer)


def score(scratch: Path, data: Path) -> Iterator[Row]:
    sample = {"path": str(data / ARC_EASY), "questions": 8}
    run_once(Side("inputs", "inputs.requests", sample), scratch)
    sides = [Side("loopjax", "ours.score", {"source": GPT2}, True, tolerance=1e-3)]
    for size in (1, 8):
        options = {"source": GPT2, "batch_size": size}
        sides.append(Side(f"lm_eval: batch {size}", "peers.score", options, tolerance=1e-3))
    timings = take_turns(with_other_version(sides), scratch, 3)
    yield compared("score", timings["loopjax"], fastest(timings, "lm_eval"))


def prepare(scratch: Path, data: Path) -> Iterator[Row]:
    for name, share in (("whole.jsonl", 1), ("tenth.jsonl", 0.1)):
        write_documents(data / TEXT, scratch / name, share)
    whole = {"file": "whole.jsonl", "source": GPT2}
    sides = [
        Side("loopjax", "corpus.prepare", whole),
        Side("tokenizers", "corpus.encode", whole),
        Side("tenth", "corpus.prepare", whole | {"file": "tenth.jsonl"}, tolerance=None),
    ]
    ours, peer, tenth = take_turns(sides, scratch, 3).values()
    growth = {"memory_over_tenth": ours.peak_bytes / tenth.peak_bytes}
    yield compared("prepare", ours, peer, time_over_tenth=ours.median / tenth.median, **growth)


WORKS: dict[str, Callable[[Path, Path], Iterator[Row]]] = {
    work.__name__: work
    for work in (
        train,
        train_bfloat16,
        train_low_memory,
        mealy,
        train_trm,
        generate_exit,
        score_exit,
        exit_trained,
        generate_looped,
        generate,
        speculate,
        score,
        prepare,
    )
}
NEEDED_FILES = {"exit_trained": TEXT, "speculate": TEXT, "score": ARC_EASY, "prepare": TEXT}
