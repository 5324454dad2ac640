"""What depth costs `lm:tiny`: compile time, memory, and a step with truncated gradient."""

import itertools
import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from loopjax.training.step import Learner
from loopjax_experiments.speed.abstract import lower_step, make_learner
from loopjax_experiments.speed.steps import timed_steps

REPEATS = 3


def learner_of(overrides: Mapping[str, Any]) -> Learner:
    return make_learner("lm:tiny", {"model.vocab_size": 257, **overrides}, jax.devices()[:1])


def compile_cost(loops: int) -> tuple[float, float]:
    """Seconds to trace and compile a step, and its working memory in hidden states."""
    jax.clear_caches()
    learner, began = learner_of({"model.loops": loops}), time.perf_counter()
    memory: Any = lower_step(learner).compile().memory_analysis()
    seconds, model = time.perf_counter() - began, learner.config.transformer
    assert model
    state_bytes = 4 * learner.config.train.batch_size * model.context * model.width
    return seconds, memory.temp_size_in_bytes / state_bytes


def step_seconds(overrides: Mapping[str, Any]) -> float:
    steps = itertools.islice(timed_steps(learner_of(overrides)), 2 * REPEATS)
    return float(np.median([seconds for seconds, _ in steps]))


def main() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}; medians")
    compile_cost(2)  # pays for the imports
    for loops in (4, 64):
        seconds, states = np.median([compile_cost(loops) for _ in range(REPEATS)], axis=0)
        print(f"{loops} loops: compiles in {seconds:.2f} s, works in {states:.1f} hidden states")
    whole = step_seconds({"model.loops": 32})
    truncated = step_seconds({"model.loops": 32, "depth.gradient_loops": 4})
    print(f"32 loops: {whole * 1e3:.0f} ms a step")
    print(f"gradient on the last 4: {truncated * 1e3:.0f} ms ({truncated / whole:.2f} of it)")


if __name__ == "__main__":
    main()
