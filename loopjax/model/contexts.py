"""What a pass tells its blocks, from its batch and its spec."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from loopjax.halting.readouts import Exit
from loopjax.layers.context import Context, Reach, WholeRow
from loopjax.layers.rotary import rotary_table
from loopjax.layers.scope import Scope
from loopjax.model.config import ModelConfig
from loopjax.model.layer_kinds import window_starts
from loopjax.model.padding import not_padding
from loopjax.model.spec import Batch, RunSpec, Training
from loopjax.recurrence.plan import Plan

# The parts of a model, each of which draws random numbers of its own.
PRELUDE, CODA, FIRST_LOOP = 1, 2, 3
# Keeps those numbers apart from the first state, and from whatever an objective draws.
STREAM = 33


def context_of(model: Any, batch: Batch, spec: RunSpec) -> Context:
    config, tokens = model.config, batch["inputs"]
    columns = jnp.arange(config.registers + tokens.shape[1])[None]
    positions = jnp.asarray(batch.get("positions", columns))
    reach: Reach = None
    if config.visibility == "bidirectional":
        reach = WholeRow(jnp.full_like(columns, columns.size - 1))
    elif config.visibility == "prefix" and "prefix" in batch:
        reach = jnp.maximum(columns, jnp.reshape(batch["prefix"], (len(tokens), -1)) - 1)
    rotary = None
    if config.positions == "rotary":
        rotary = rotary_table(config, config.head_width, positions)

    live, examples = spec.live, None
    is_running_text = spec.training is not None and spec.training.running_text
    may_route = config.routes or (config.keeps_records and config.visibility != "bidirectional")
    if may_route and not spec.causal_routing and not is_running_text:
        examples = batch.get("segments")
        if live is None and "weights" in batch:
            live = not_padding(batch)
    return Context(
        positions,
        rotary,
        batch.get("segments"),
        spec.mask,
        reach,
        live=live,
        examples=examples,
        tokens=jnp.asarray(tokens) if config.value_tables else None,
        progress=spec.training.progress if spec.training else None,
        window_starts=window_starts(config, spec.mask),
        causal_routing=spec.causal_routing,
        continues=spec.continues,
        scope=_scope(model, (len(tokens), columns.size), spec),
    )


def within(context: Context, part: int) -> Context:
    """For one part of the model, with records of its own."""
    return dataclasses.replace(context, scope=context.scope.inner(part))


def _scope(model: Any, rows: tuple[int, int], spec: RunSpec) -> Scope:
    config, scope = model.config, Scope(rows)
    scope.wanted = frozenset(
        name.removeprefix("prelude/").removeprefix("coda/") for name in spec.capture
    )
    if not config.own_code:
        return scope
    is_parallel = config.cache_budget is None and spec.prompt_lengths is None
    is_whole_pass = is_parallel and not isinstance(spec.depth, Exit)
    if spec.keys is not None and is_whole_pass and not model.is_teacher:
        # One key for the batch, whose numbers do not depend on how the rows are sharded.
        scope.key = jax.random.fold_in(spec.keys[0], STREAM)
    return scope


@functools.lru_cache(256)
def names_of_fixed_size(model_class: Any, config: ModelConfig) -> set[str]:
    """The side values of a user's code that are not one for each row or position.

    A number for each of 8 experts looks like one for each of 8 rows. Two dry runs tell them apart.
    """
    names: set[str] = set()

    def dry_run(rows: int, length: int) -> None:
        model = model_class(config.changed(attention="xla", cache_sharing="none"), nnx.Rngs(0))
        batch = {"inputs": jnp.zeros((rows, length), int)}
        keys = jax.random.split(jax.random.key(0), rows)
        spec = RunSpec(Plan.fixed(1), keys=keys, training=Training(jnp.zeros(())))
        output = model.forward(batch, spec, context=context_of(model, batch, spec))
        names.update(output.in_loops.whole)
        names.update(name.partition("/")[2] for name in output.outside.whole)

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jax.eval_shape(lambda: dry_run(2, config.context))
        try:
            jax.eval_shape(lambda: dry_run(3, 2 * config.context))
        except (TypeError, ValueError):  # It has weights for each position.
            jax.eval_shape(lambda: dry_run(3, config.context))
    return names
