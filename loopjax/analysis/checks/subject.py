"""The model that is checked, and the examples and the loss that it is checked with."""

import fnmatch
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from loopjax.config.names import load_config
from loopjax.config.run import TEXT_TASKS, RunConfig, parse_config
from loopjax.errors import UserError, require
from loopjax.layers.parameters import named_parameters, trainable, with_parameters
from loopjax.model.config import ModelConfig
from loopjax.model.dtypes import reconfigured, with_dtypes
from loopjax.model.network import Batch, Network
from loopjax.model.transformer import LoopedTransformer
from loopjax.pretrained.files import names_a_model
from loopjax.pretrained.loading import load
from loopjax.recurrence.plan import Plan
from loopjax.tasks.preferences import REJECTED
from loopjax.tasks.rollouts import RolloutKeys
from loopjax.training.objectives import make_objective
from loopjax.training.objectives.dpo import Dpo
from loopjax.training.objectives.grpo import Grpo
from loopjax.training.rollouts import rollout_shapes
from loopjax.training.start import start_from

ROWS, LENGTH = 3, 12
# The most that a config keeps of each size. A user's code may rely on its sizes, so it keeps more.
SHIPPED = {"width": 16, "blocks": 1, "loops": 3, "context": LENGTH, "vocab_size": 32}
OWN = {"width": 256, "loops": 8}
ALWAYS = {"prelude": 1, "groups": 2, "coda": 1}
EXACT: dict[str, Any] = {"dtype": "float32", "attention": "xla", "remat": "none"}


class Subject(NamedTuple):
    model: Network
    batch: Batch
    plan: Plan
    # None where there is no config to name one.
    objective: Any
    trained: list[str]


def subject_of(source: Any, overrides: Mapping[str, Any], frozen: Sequence[str]) -> Subject:
    run, batch, truncated = None, None, None
    if isinstance(source, Network | ModelConfig) or names_a_model(source):
        require(not overrides, "A model has no config keys to set. Leave out the overrides.")
        model = load(source) if isinstance(source, str | os.PathLike) else source
    else:
        run = parse_config(load_config(source, overrides))
        if run.init.source:
            run = start_from(run, None)[0]
        run, batch = _with_task_batch(run)
        model = run.transformer or run.make_network(nnx.Rngs(0))
    if isinstance(model, ModelConfig):
        model = LoopedTransformer(_shrunk(model, batch), nnx.Rngs(0))
    if isinstance(model, LoopedTransformer):
        model = reconfigured(with_dtypes(model, param_dtype="float32"), **EXACT)
        batch = batch or _random_batch(model.config)
    if batch is None:
        raise UserError(
            "A network of your own can be checked only on examples of its task. Pass its config, "
            "and not the network itself."
        )

    loops = model.loops if isinstance(model, LoopedTransformer) else min(model.loops, 3)
    if run and run.depth.kind == "fixed" and (kept := run.depth.gradient_loops):
        trained_at = (run.transformer or model).loops + run.depth.extra
        truncated = max(1, min(kept, loops - 1)) if kept < trained_at else None
    every = trainable(model)
    floats = {name: x for name, x in every.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    only, still = (run.optimizer.only, run.optimizer.frozen) if run else ((), ())
    for pattern in frozen:
        require(fnmatch.filter(floats, pattern), f"frozen='{pattern}' matches no parameter.")
    trained = [n for n in floats if _in(n, only or ["*"]) and not _in(n, [*still, *frozen])]
    objective = run and make_objective(run.objective)
    plan = Plan.fixed(loops, gradient_loops=truncated)
    return Subject(_without_zeros(model, floats), batch, plan, objective, trained)


def _in(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _with_task_batch(run: RunConfig) -> tuple[RunConfig, Batch | None]:
    """Where a user's code may depend on its form. Shipped code takes any tokens."""
    shipped = run.transformer and not (run.transformer.own_code or run.transformer.halts_by_row)
    if run.task.kind in TEXT_TASKS or (shipped and isinstance(run.objective.kind, str)):
        return run, None
    batch = (task := run.make_task(ROWS)).batch(0)
    return run.sized_for(task), {
        name: np.asarray(x) for name, x in batch.items() if name != "loops"
    }


def _shrunk(config: ModelConfig, batch: Batch | None) -> ModelConfig:
    most = ALWAYS | (OWN if config.own_code or batch else SHIPPED)
    sizes: dict[str, Any] = {name: min(getattr(config, name), most[name]) for name in most}
    known = sizes.get("vocab_size", config.vocab_size)
    sizes["vocab_size"] = known or (int(batch["inputs"].max()) + 2 if batch else 32)
    if config.width >= most["width"]:
        grouped = config.key_heads < config.heads
        sizes |= {"heads": 2, "kv_heads": 1 if grouped else None}
        sizes |= {"head_size": None, "ffn_width": None}
    sizes["value_tables"] = bool(config.value_tables)
    if config.routes:  # It has options for each loop.
        del sizes["loops"]
    if config.step_scale is not None:  # Its first value may all but silence the blocks.
        sizes["step_scale"] = 0.0
    return config.changed(**sizes, **EXACT)


def _random_batch(config: ModelConfig) -> Batch:
    length = config.context if config.has_fixed_length else min(LENGTH, config.context)
    rng, shape = np.random.default_rng(0), (ROWS, length)
    *parts, classes = config.outputs or (config.vocab_size,)
    return {
        "inputs": rng.integers(0, config.vocab_size, shape, np.int32),
        "targets": rng.integers(0, classes, (*shape, *parts), np.int32),
        "weights": np.ones(shape, np.float32),
        **({"prefix": np.full(ROWS, shape[1] // 3)} if config.visibility == "prefix" else {}),
    }


def batch_for(objective: Any, batch: Batch) -> Batch:
    """With made-up rejected answers or rewards, if the objective reads those."""
    rows, length = batch["inputs"].shape[:2]
    if isinstance(objective, Dpo):
        chosen = {**batch, "segments": np.ones((rows, length), np.int32)}
        return chosen | {REJECTED + name: x[..., ::-1] for name, x in chosen.items()}
    if isinstance(objective, Grpo):
        shapes = rollout_shapes(RolloutKeys(), rows, length)
        return {**batch, **{name: np.ones(x.shape, x.dtype) for name, x in shapes.items()}}
    return batch


def _without_zeros(model: Network, floats: Mapping[str, jax.Array]) -> Network:
    """A weight that starts at zero would hide whatever lies behind it."""
    rng = np.random.default_rng(1)
    moved = {
        name: jnp.asarray(0.1 * rng.standard_normal(x.shape), x.dtype)
        for name, x in floats.items()
        if not np.any(x)
    }
    return with_parameters(model, named_parameters(model) | moved)
