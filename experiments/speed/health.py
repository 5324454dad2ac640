"""What the norms by loop and by parameter add to a step of `lm:tiny`."""

import time
from typing import Any

import jax
import numpy as np

from loopjax.parallel.batches import place_batch
from loopjax.training.health import Health
from loopjax.training.step import Learner
from loopjax_experiments.speed.depth import learner_of
from loopjax_experiments.speed.steps import WARM_UP, random_text

ROUNDS = 200


def _without_norms(learner: Learner) -> Any:
    """The compiler drops whatever only the unreturned metrics need."""

    def step(*arguments: Any) -> Any:
        state, terms = learner.step(*arguments)
        return state, {"loss": terms["loss"]}

    return jax.jit(step, donate_argnums=0)


def step_seconds(learner: Learner) -> dict[str, np.ndarray]:
    """The sides take turns in a random order. `again` is `without`, and so shows the noise."""
    steps = {"with": learner.step} | {n: _without_norms(learner) for n in ("without", "again")}
    sizes = {name: learner.abstract_state.parameters[name].size for name in learner.trained}
    health, order = Health(sizes, most_skips=ROUNDS), np.random.default_rng(0)
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    with jax.set_mesh(learner.mesh):
        state, batch = learner.first_state(), place_batch(random_text(learner.config), learner.mesh)
        for index in range(WARM_UP + ROUNDS):
            for name in order.permutation(list(steps)):
                began = time.perf_counter()
                state, terms = jax.block_until_ready(steps[name](state, batch, np.int32(0)))
                terms = jax.device_get(terms)
                if name == "with":
                    health.read(index, terms)
                seconds[name].append(time.perf_counter() - began)
    return {name: np.array(own[WARM_UP:]) for name, own in seconds.items()}


def main() -> None:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}; medians of {ROUNDS} rounds")
    seconds = step_seconds(learner_of({}))
    print(f"without the norms: {np.median(seconds['without']) * 1e3:.1f} ms a step")
    for name, words in (("with", "with the norms"), ("again", "without them again")):
        print(f"{words}: {np.median(seconds[name] / seconds['without']) - 1:+.1%}")


if __name__ == "__main__":
    main()
