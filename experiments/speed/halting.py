"""The time that early exit saves, beside the FLOPs that it saves, in scoring and in generation."""

import timeit
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

import loopjax
from loopjax.model.token_flops import forward_flops

# Its blocks dominate its cost. Its weights are random, and so its gate spreads the exits widely.
CONFIG = loopjax.ModelConfig(
    vocab_size=257,
    context=512,
    width=512,
    heads=8,
    blocks=2,
    loops=8,
    loop_norm=True,
    gate="linear",
)
HALF = CONFIG.loops / 2
REPEATS, NEW_TOKENS = 5, 64

# Runs with a rule, and gives the exit depths.
Job = Callable[[dict[str, Any]], np.ndarray]


def scoring(model: loopjax.Network, rows: int, length: int, **options: int) -> Job:
    tokens = np.random.default_rng(0).integers(0, 256, (rows, length))

    def job(rule: dict[str, Any]) -> np.ndarray:
        output = jax.block_until_ready(model(tokens, **(rule and rule | options)))
        return np.asarray(output.exit_loops)

    return job


def generation(model: loopjax.Network) -> Job:
    def job(rule: dict[str, Any]) -> np.ndarray:
        options = {"temperature": 2.0, "stop_tokens": (), "return_depths": True, **rule}
        return np.array(loopjax.generate(model, [[1]], NEW_TOKENS, **options)[0].depths)

    return job


def gate_at_half_depth(job: Job, loops: int) -> dict[str, Any]:
    low, high = 0.0, 1.0
    for _ in range(7):
        rule = {"readout": "gate", "threshold": 1 - (1 - (middle := (low + high) / 2)) ** 2}
        low, high = (middle, high) if np.mean(job(rule)) < loops / 2 else (low, middle)
    return rule


def compare(name: str, job: Job, length: int) -> None:
    fixed = [{"readout": "fixed", "threshold": depth} for depth in (CONFIG.loops, HALF)]
    rules: list[dict] = [{}, *fixed, gate_at_half_depth(job, CONFIG.loops)]
    depths = [job(rule) for rule in rules]  # and compiles
    # Taking turns spreads any drift of the machine over all the rules.
    times = [[timeit.timeit(lambda r=r: job(r), number=1) for r in rules] for _ in range(REPEATS)]  # type: ignore[misc]
    full, unused, *others = np.median(times, axis=0)
    print(f"{name}: {full * 1e3:.0f} ms with no exit, {unused * 1e3:.0f} with one never taken")
    for rule, exits, seconds in zip(rules[2:], depths[2:], others, strict=True):
        work = forward_flops(CONFIG, length, exits.mean())
        flops_saved = 1 - work / forward_flops(CONFIG, length, CONFIG.loops)
        time_saved = 1 - seconds / full
        print(
            f"    {rule['readout']}: depth {exits.mean():.2f} ({exits.min():.0f} to "
            f"{exits.max():.0f}), {full / seconds:.2f}x faster, saves {time_saved:.1%} of the time "
            f"and {flops_saved:.1%} of the FLOPs: {time_saved / flops_saved:.2f}",
            flush=True,
        )


def main() -> None:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}; medians of {REPEATS}")
    model = loopjax.LoopedTransformer(CONFIG, nnx.Rngs(0))
    for rows in (64, 256):
        compare(f"{rows} rows of 32 tokens, rows exit", scoring(model, rows, 32, decide_at=-1), 32)
    compare("32 rows of 256 tokens, tokens exit", scoring(model, 32, 256), 256)
    compare(f"one stream of {NEW_TOKENS} new tokens", generation(model), NEW_TOKENS)


if __name__ == "__main__":
    main()
