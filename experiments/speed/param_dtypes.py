"""SmolLM2-135M's memory and decoding speed, with its weights held in each type."""

import multiprocessing
import resource
import statistics
import time

import jax

import loopjax
from loopjax.model.dtypes import PARAM_DTYPES

MODEL = "HuggingFaceTB/SmolLM2-135M"
ROUNDS, NEW_TOKENS, BATCHES = 5, 32, (1, 16)


def measured(param_dtype: str) -> str:
    model = loopjax.load(MODEL, param_dtype=param_dtype)
    speeds = []
    for rows in BATCHES:
        prompts, seconds = [[100 + row, 200, 300, 400] for row in range(rows)], []
        for _ in range(1 + ROUNDS):
            start = time.perf_counter()
            loopjax.generate(model, prompts, NEW_TOKENS, stop_tokens=[])
            seconds.append(time.perf_counter() - start)
        speeds.append(f"{rows * NEW_TOKENS / statistics.median(seconds[1:]):.0f} at batch {rows}")
    weights = sum(x.nbytes for x in jax.tree.leaves(model)) / 1e6
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return f"weights {weights:.0f} MB; host's peak {peak:,.0f} MB; tokens/s {', '.join(speeds)}"


def main() -> None:
    print(f"jax {jax.__version__}; medians of {ROUNDS} rounds")
    for param_dtype in PARAM_DTYPES:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # Each has a peak of its own.
            print(f"{param_dtype}: {pool.apply(measured, (param_dtype,))}", flush=True)


if __name__ == "__main__":
    main()
