"""loopjax's side of each comparison on a model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import loopjax
from loopjax.evaluation.benchmarks import Request
from loopjax.evaluation.scoring import Scorer
from loopjax.model.dtypes import with_dtypes
from loopjax.parallel import cores
from loopjax.parallel.batches import place_batch
from loopjax.parallel.chips import peak_flops
from loopjax.training.step import Learner
from loopjax.training.tuning import TunedStep, on_cores
from loopjax_experiments.speed.abstract import make_learner
from loopjax_experiments.speed.sides import Job

_compiling: list[float] = []


def _count_compiling(event: str, duration_secs: float, **_: Any) -> None:
    if event.endswith("backend_compile_duration"):  # Reading the cache counts too.
        _compiling.append(duration_secs)


jax.monitoring.register_event_duration_secs_listener(_count_compiling)


def usage() -> tuple[float, int | None]:
    """The seconds spent compiling, and an accelerator's peak memory."""
    return sum(_compiling), (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def describe_device(scratch: Path) -> Job:
    kind = jax.devices()[0].device_kind
    return lambda: {"platform": jax.default_backend(), "kind": kind, "peak_flops": peak_flops(kind)}


def _stored(scratch: Path, settings: Mapping[str, Any]) -> tuple[Learner, dict]:
    recipe = json.loads((scratch / "recipe.json").read_text())
    return make_learner(recipe["config"], recipe["overrides"] | settings, jax.devices()[:1]), recipe


def _weights(scratch: Path, learner: Learner) -> dict:
    return jax.device_put(dict(np.load(scratch / "weights.npz")), learner.shardings.parameters)


def train(scratch: Path, settings: Mapping[str, Any], writes_program: bool = False) -> Job:
    """To write its compiled program, the config must leave the tuner nothing to choose."""
    cores.make_devices()
    learner, recipe = _stored(scratch, settings)
    learner = on_cores(learner)
    weights = _weights(scratch, learner)
    batch, draws = dict(np.load(scratch / "batch.npz")), iter(recipe["draws"])
    with jax.set_mesh(learner.mesh):
        state = learner.first_state(weights)
        take_step: Any = TunedStep(learner, {})
        if learner.has_carry:
            carry = learner.first_carry(state, place_batch(batch, learner.mesh), np.int32(0))
            state = state._replace(carry=carry)
        if writes_program:
            lowered = learner.step.lower(state, place_batch(batch, learner.mesh), np.int32(0))
            take_step = lowered.compile()
            (scratch / "step.hlo").write_text(take_step.as_text())

    def step() -> list[float]:
        nonlocal state
        with jax.set_mesh(learner.mesh):
            placed, seed = place_batch(batch, learner.mesh), np.int32(next(draws)[0])
            state, terms = jax.block_until_ready(take_step(state, placed, seed))
        return [np.divide(*jax.device_get(terms[name])) for name in ("loss", "gradient_norm")]

    return step


def generate(
    scratch: Path,
    source: str | None,
    prompts: list[Any],
    new: int,
    streams: bool = False,
    **options: Any,
) -> Job:
    """From the stored weights, from a run in the scratch folder, or from a hub name."""
    options["on_output"] = (lambda index, so_far: None) if streams else None
    if source is None:
        learner, _ = _stored(scratch, {})
        model = learner.network(_weights(scratch, learner))
        model = with_dtypes(model, None, options.pop("param_dtype", None))
    else:
        model = loopjax.load(scratch / source if (scratch / source).exists() else source)
    return lambda: loopjax.generate(model, prompts, new, stop_tokens=(), **options)


def score(scratch: Path, source: str) -> Job:
    scorer = Scorer(loopjax.load(source), None)
    requests = [Request(*pair) for pair in json.loads((scratch / "requests.json").read_text())]
    return lambda: scorer.requests(requests, "score").log_probability[0]


def multiply(scratch: Path, size: int, dtype: str) -> Job:
    square, product = jnp.ones((size, size), dtype), jax.jit(lambda a, b: a @ b)

    def job() -> None:
        product(square, square).block_until_ready()

    return job
