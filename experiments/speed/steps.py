"""Timing a language model's real training steps."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from loopjax.config.run import RunConfig
from loopjax.parallel.batches import place_batch
from loopjax.training.objectives.terms import Terms
from loopjax.training.step import Learner

WARM_UP = 2


def random_text(run: RunConfig) -> dict[str, Any]:
    model, length = run.text_model()
    shape = (run.train.batch_size, length + 1)
    tokens = np.random.default_rng(0).integers(0, model.vocab_size, shape, np.int32)
    weights = np.ones((len(tokens), length), np.float32)
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "weights": weights}


def timed_steps(learner: Learner) -> Iterator[tuple[float, Terms]]:
    """The seconds and the metrics of each step on random tokens, once warm, without end."""
    with jax.set_mesh(learner.mesh):
        state, batch = learner.first_state(), place_batch(random_text(learner.config), learner.mesh)
    while True:
        with jax.set_mesh(learner.mesh):
            began = time.perf_counter()
            state, terms = jax.block_until_ready(learner.step(state, batch, np.int32(0)))
            seconds = time.perf_counter() - began
        if int(state.step) > WARM_UP:
            yield seconds, terms
