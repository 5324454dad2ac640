"""The one model: embedding, prelude, G loops of L blocks, coda, head."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from loopjax.errors import UserError, require
from loopjax.halting.gates import take_share
from loopjax.halting.readouts import Readout
from loopjax.model.attention import rotary_table
from loopjax.model.block import Hidden, make_blocks, run_blocks
from loopjax.model.cache import Cache, StackCache
from loopjax.model.config import ModelConfig
from loopjax.model.context import Context
from loopjax.model.group import Group
from loopjax.model.halting import run_until_exit
from loopjax.model.layers import Linear, normal, stream_norm
from loopjax.model.matmul import product
from loopjax.model.memory import SharedMemory
from loopjax.model.network import Batch, Network, Output, cross_entropy, in_chunks
from loopjax.model.remat import REMAT
from loopjax.model.stops import Stops, no_keys_yet
from loopjax.recurrence.loop import At, Edit, Observer, Outcome, Tick, first_carry, loop
from loopjax.recurrence.observers import Fold, choose
from loopjax.recurrence.plan import Plan


class Pass(NamedTuple):
    outcome: Outcome
    gate_logits: Float[Array, "groups batch length loops"] | None
    exit_loops: Int[Array, "groups batch length"] | None
    cache: Cache
    memory_gates: dict[str, Float[Array, "groups batch length"]] | None


class GateRecord(NamedTuple):
    """What a loop keeps of its gate: the logits, and for a router the weighted sum of states."""

    logits: Float[Array, "loops batch length"]
    remaining: Float[Array, "batch length"]
    mixture: Hidden | None


class LoopedTransformer(Network):
    """A batch has `inputs`: ids [batch, length], or [batch, length, parts] to sum embeddings.

    It may add `positions`, `segments`, `mask`, a first `state`, or `keys` to draw one from.
    With an `exit`, tokens leave the loop: see `run_until_exit`. `stops` are `Stops`.
    """

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        require(config.vocab_size > 0, "model.vocab_size must be set: no tokenizer supplies it.")
        self.config, self.loops = config, config.loops
        self.embedding = normal(rngs, (config.vocab_size, config.width), config.embedding_std)
        self.position_embedding = (
            normal(rngs, (config.context, config.width), config.embedding_std)
            if config.positions == "learned"
            else None
        )
        self.prelude = make_blocks(config, config.prelude, rngs, looped=False)
        self.groups = nnx.List([Group(config, rngs) for _ in range(config.groups)])
        self.coda = make_blocks(config, config.coda, rngs, looped=False)
        has_memory = config.local_slots or config.global_slots
        self.memory = SharedMemory(config, rngs) if has_memory else None
        self.final_norm = stream_norm(config)
        classes = config.classes
        self.head = None if config.tie_head else Linear(config, config.width, classes, rngs)

    @property
    def shares_prefix(self) -> bool:
        return self.config.shares_prefix

    def run(
        self, batch: Batch, plan: Plan, edit: Edit | None = None, observe: Observer | None = None
    ) -> Outcome:
        return self._pass(batch, self._context(batch), plan, edit, observe).outcome

    def read(self, state: Hidden, batch: Batch) -> Float[Array, "batch length *outputs"]:
        return self.logits(self.features(state, batch))

    def output(
        self, batch: Batch, plan: Plan, edit: Edit | None, observe: Observer | None
    ) -> Output:
        outcome, gates, depths, _, opened = self._pass(
            batch, self._context(batch), plan, edit, observe
        )
        return Output(self.read(outcome.state, batch), *outcome, gates, depths, opened)

    def features(self, state: Hidden, batch: Batch) -> Hidden:
        """What the head reads: the state after the coda and the final norm."""
        return self.finish(state, self._context(batch), None)[0]

    def logits(self, features: Float[Array, "*rows width"]) -> Float[Array, "*rows classes"]:
        dtype = self.config.dtype
        if self.head is None:
            return product("...d,vd->...v", features, self.embedding[...], dtype, exact=True)
        logits = product("...d,dv->...v", features, self.head.kernel[...], dtype, exact=True)
        return logits.reshape(*logits.shape[:-1], *(self.config.outputs or (-1,)))

    def losses(self, state: Hidden, batch: Batch) -> Float[Array, "batch length"]:
        return self.feature_losses(self.features(state, batch), batch["targets"])

    def feature_losses(
        self, features: Hidden, targets: Int[Array, "batch length *outputs"]
    ) -> Float[Array, "batch length"]:
        def losses(features: Hidden, targets: Array) -> Float[Array, "batch chunk"]:
            each = cross_entropy(self.logits(features), targets)
            return each.reshape(*each.shape[:2], -1).sum(-1)

        return in_chunks(losses, self.config.vocab_size, features, targets)

    def extend(
        self, batch: Batch, plan: Plan, cache: Cache
    ) -> tuple[Hidden, Cache, Int[Array, "groups batch length"] | None]:
        """Features of new tokens, the cache with their keys and values, and any exit depths.

        With `positions` in the batch they follow what the cache holds; without, they start it.
        """
        context = self._context(batch, continues="positions" in batch)
        outcome, _, depths, cache, _ = self._pass(batch, context, plan, None, None, cache)
        features, coda = self.finish(outcome.state, context, cache.coda)
        return features, cache._replace(coda=coda), depths

    def iterate(
        self, index: int, x: Hidden, source: Hidden, tick: Tick, context: Context, cache: StackCache
    ) -> tuple[Hidden, StackCache]:
        """One iteration of loop number `index`."""
        x, cache = self.groups[index](x, source, tick, context, cache, self.memory)
        return self.final_norm(x) if self.config.loop_norm else x, cache

    def check_readout(self, readout: Readout) -> None:
        if reason := readout.refusal(self.config):
            raise UserError(reason)

    def check(self, batch: Batch, loops: int | None) -> None:
        config, tokens = self.config, batch["inputs"]
        require(
            tokens.ndim in (2, 3) and tokens.size and jnp.issubdtype(tokens.dtype, jnp.integer),
            f"Tokens must be integers of shape [batch, length], not {tokens.dtype}{tokens.shape}.",
        )
        require(
            config.positions != "learned" or tokens.shape[1] <= config.context,
            f"{tokens.shape[1]} tokens exceed the model's {config.context} learned positions.",
        )
        require(
            config.step_scale is None or (loops or 0) <= config.loops,
            f"This model has step scales for {config.loops} loops, so it cannot run {loops}.",
        )
        if not isinstance(tokens, jax.core.Tracer):
            values = np.asarray(tokens)
            require(
                values.min() >= 0 and values.max() < config.vocab_size,
                f"Token ids run from {values.min()} to {values.max()}, "
                f"but the vocabulary has ids 0 to {config.vocab_size - 1}.",
            )

    def _context(self, batch: Batch, continues: bool = False) -> Context:
        positions = jnp.asarray(batch.get("positions", np.arange(batch["inputs"].shape[1])[None]))
        seen = {name: batch.get(name) for name in ("segments", "mask")}
        return self.context_at(positions, continues=continues, **seen)

    def context_at(self, positions: Int[Array, "#batch length"], **fields: Any) -> Context:
        rotary = rotary_table(self.config, positions) if self.config.positions == "rotary" else None
        return Context(positions, rotary, **fields)

    def _embed(self, batch: Batch, context: Context) -> Hidden:
        x = self.embedding[...][batch["inputs"]].astype(jnp.float32)
        x = (x.sum(2) if x.ndim == 4 else x) * self.config.embedding_scale
        if self.position_embedding is None:
            return x
        return x + self.position_embedding[...][context.positions]

    def _first_state(self, batch: Batch, source: Hidden) -> Hidden:
        """The state that the first loop starts from. Later loops start from zero or their input."""
        if "state" in batch:
            return jnp.asarray(batch["state"], jnp.float32)
        if "keys" in batch and self.config.state_std:
            draw = functools.partial(jax.random.truncated_normal, lower=-3, upper=3)
            noise = jax.vmap(lambda key: draw(key, shape=source.shape[1:]))(batch["keys"])
            return self.config.state_std * noise
        return source if self.config.injection == "none" else jnp.zeros_like(source)

    def _pass(
        self,
        batch: Batch,
        context: Context,
        plan: Plan,
        edit: Edit | None,
        observe: Observer | None,
        cache: Cache | None = None,
    ) -> Pass:
        cache = cache or Cache(None, (None,) * len(self.groups), None)
        x, prelude = run_blocks(
            self.prelude,
            self._embed(batch, context),
            context,
            cache.prelude,
            remat=self.config.remat != "none",
        )
        outcome, stops = Outcome(x), batch.get("stops")
        gate_logits, openings, depths, group_caches, probe = [], [], [], [], cache.probe
        for index, group_cache in enumerate(cache.groups):
            source = outcome.state
            state = self._first_state(batch if index == 0 else {}, source)
            if index == 0:
                outcome = Outcome(
                    x, first_carry(observe, state, plan), first_carry(edit, state, plan)
                )
            if "exit" in batch:
                state, depth, (group_cache, probe) = run_until_exit(
                    self, index, source, state, batch, context, plan, (group_cache, probe)
                )
                outcome = Outcome(state)
                depths.append(depth)
            else:
                start = outcome._replace(state=state)
                outcome, logits, opened, group_cache = self._run_group(
                    index, source, start, context, plan, edit, observe, group_cache, stops
                )
                gate_logits += [] if logits is None else [logits]
                openings += [opened] if opened else []
            group_caches.append(group_cache)
        return Pass(
            outcome,
            jnp.moveaxis(jnp.stack(gate_logits), 1, -1) if gate_logits else None,
            jnp.stack(depths) if depths else None,
            Cache(prelude, tuple(group_caches), cache.coda, probe),
            jax.tree.map(lambda *each: jnp.stack(each), *openings) if openings else None,
        )

    def _run_group(
        self,
        index: int,
        source: Hidden,
        start: Outcome,
        context: Context,
        plan: Plan,
        edit: Edit | None,
        observe: Observer | None,
        cache: Any,
        stops: Stops | None,
    ) -> tuple[Outcome, Any, dict[str, Float[Array, "batch length"]], StackCache]:
        """One loop. The cache and the gates travel beside the state, unseen by the user's hooks."""
        group, routed = self.groups[index], self.config.gate == "router"
        if stops is not None and stops.exits:
            cache = no_keys_yet(self.config, *source.shape[:2])

        def step(state: tuple[Hidden, StackCache], tick: Tick) -> tuple[Hidden, StackCache]:
            if stops is None:
                return self.iterate(index, state[0], source, tick, context, state[1])
            running = tick.iteration <= stops.after
            told = dataclasses.replace(context, running=running)
            x, held = self.iterate(index, state[0], source, tick, told, state[1])
            return choose(running, x, state[0]), held

        def openings(x: Hidden) -> dict[str, Array]:
            return {} if group.memory is None else group.memory.openings(group.inject(x, source))

        def edit_state(carry: tuple, at: At, old: tuple, new: tuple) -> tuple[tuple, tuple]:
            edited, x = (carry[0], new[0]) if edit is None else edit(carry[0], at, old[0], new[0])
            opened = {n: carry[1][n] + gate / plan.loops for n, gate in openings(old[0]).items()}
            return (edited, opened), (x, new[1])

        def watch(carry: tuple[PyTree, Any], at: At, state: tuple) -> tuple[PyTree, Any]:
            (observed, record), x = carry, state[0]
            if record is not None:
                logit = group.gate_logit(x, at.iteration, plan.loops)
                weight, remaining = take_share(record.remaining, logit, at.iteration == plan.loops)
                mixture = record.mixture + weight[..., None] * x if routed else None
                record = GateRecord(
                    record.logits.at[at.iteration - 1].set(logit), remaining, mixture
                )
            return observed if observe is None else observe(observed, at, x), record

        record = None
        if group.gate is not None:
            rows = source.shape[:2]
            mixture = jnp.zeros_like(source) if routed else None
            record = GateRecord(jnp.zeros((plan.max_loops, *rows)), jnp.ones(rows), mixture)
        closed = jax.tree.map(jnp.zeros_like, jax.eval_shape(openings, source))
        (x, cache), (observed, record), (edited, opened) = loop(
            step,
            (start.state, cache),
            plan,
            Fold(edit_state, (start.edited, closed)),
            Fold(watch, (start.observed, record)),
            index=index,
            remat=REMAT[self.config.remat],
        )
        outcome = Outcome(record.mixture if routed else x, observed, edited)
        return outcome, record and record.logits, opened, cache

    def finish(self, x: Hidden, context: Context, cache: StackCache) -> tuple[Hidden, StackCache]:
        """The coda and the final norm."""
        config = self.config
        if config.loop_norm and not config.coda:
            return x, cache
        x = self.final_norm(x) if config.coda_norm else x
        x, cache = run_blocks(self.coda, x, context, cache, remat=config.remat != "none")
        return self.final_norm(x), cache
