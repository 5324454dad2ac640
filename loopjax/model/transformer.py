"""The one model: embedding, prelude, G loops of a cell, coda, head."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from loopjax.errors import UserError, require
from loopjax.families.memory.cell import gate_openings
from loopjax.families.mor.capacity import not_padding
from loopjax.halting.readouts import Readout
from loopjax.layers.attention import rotary_table
from loopjax.layers.block import make_blocks, run_blocks
from loopjax.layers.cache import Cache, LoopCaches, StackCache
from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden, Linear, normal
from loopjax.layers.matmul import matmul
from loopjax.layers.norms import stream_norm
from loopjax.layers.remat import REMAT_ONCE
from loopjax.layers.value_tables import add_value_tables
from loopjax.model.by_position import by_position
from loopjax.model.cells import cell_class
from loopjax.model.chunks import in_chunks
from loopjax.model.config import ModelConfig
from loopjax.model.controls import Batch, Controls, controls_of
from loopjax.model.exit_loop import exit_loop
from loopjax.model.full_loop import full_loop
from loopjax.model.iteration import GATE_LOGIT
from loopjax.model.network import Network, Output, cross_entropy
from loopjax.model.readout_scores import refusal
from loopjax.model.registers import check_whole_rows, first_registers, with_registers
from loopjax.recurrence.loop import Edit, Observer, Outcome, first_carry
from loopjax.recurrence.observers import choose
from loopjax.recurrence.plan import Plan


class Pass(NamedTuple):
    outcome: Outcome
    cache: Cache
    side: dict[str, Float[Array, "groups batch length loops"]]
    exit_loops: Int[Array, "groups batch length"] | None


class LoopedTransformer(Network):
    """A batch has `inputs`: ids [batch, length], or [batch, length, parts] to sum embeddings.

    It may add `positions` and `segments`, `identifiers`, and under prefix visibility a `prefix`:
    the column at which the prompt ends, for each row or for each token.

    Args:
        config: The sizes and options.
        rngs: Draws the first weights.
    """

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        require(config.vocab_size > 0, "model.vocab_size must be set: no tokenizer supplies it.")
        self.config, self.loops, cell = config, config.loops, cell_class(config)
        width, std = config.width, config.embedding_std
        self.embedding = normal(
            rngs, (config.vocab_size, width), std, ("vocab", "embed"), "vectors"
        )
        self.position_embedding = (
            normal(rngs, (config.registers + config.context, width), std, role="vectors")
            if config.positions == "learned"
            else None
        )
        table = config.identifiers, config.identifier_size
        self.identifier_vectors = (
            nnx.Param(jnp.zeros(table), role="rows") if config.identifiers else None
        )
        self.prelude = make_blocks(config, config.prelude, rngs, looped=False)
        self.groups = nnx.List([cell(config, rngs) for _ in range(config.groups)])
        require(
            hasattr(self.groups[0], "config"),
            f"{cell.__name__}.__init__ must call super().__init__(config, rngs).",
        )
        self.coda = make_blocks(config, config.coda, rngs, looped=False)
        if config.value_tables:
            looped = (block for group in self.groups for block in group.blocks)
            add_value_tables([*self.prelude, *looped, *self.coda], config, rngs)
        for name, weights in cell.shared(config, rngs).items():
            setattr(self, name, weights)
        self.final_norm: Any = None if config.norm_placement == "post" else stream_norm(config)
        self.head = (
            None
            if config.tie_head
            else Linear(
                config, width, config.classes, rngs, axes=("embed", "vocab"), role="readout"
            )
        )

    def forward(
        self,
        batch: Batch,
        plan: Plan,
        controls: Controls,
        edit: Edit | None = None,
        observe: Observer | None = None,
        cache: Cache | None = None,
    ) -> Pass:
        """From the tokens to the last loop's state. `finish` and `logits` go on from there."""
        if self.is_teacher:  # These say how its student is trained.
            controls = dataclasses.replace(controls, stops=None, waits=None, hindsight=False)
        context = self.context(batch, controls)
        cache = cache or Cache(None, (None,) * len(self.groups), None)
        x, prelude = self.begin(batch["inputs"], context, cache.prelude, batch.get("identifiers"))

        state = self.groups[0].start(x, controls.keys)
        if controls.state is not None:
            given = jax.tree.map(lambda like, x: jnp.asarray(x, like.dtype), state, controls.state)
            state = given if controls.restarts is None else choose(controls.restarts, state, given)
        outcome = Outcome(state, first_carry(observe, state, plan), first_carry(edit, state, plan))
        loops, probe = [], cache.probe
        for index, cell in enumerate(self.groups):
            if index:
                x = self.groups[index - 1].read(outcome.state)
                outcome = outcome._replace(state=cell.start(x, None))
            run = self._loop(index, plan, controls, edit, observe)
            loops.append(run(outcome, x, context, LoopCaches(cache.groups[index], probe)))
            outcome, probe = loops[-1].outcome, loops[-1].caches.probe

        cache = Cache(prelude, tuple(each.caches.blocks for each in loops), cache.coda, probe)
        records = ((each.side, each.exit_loops) for each in loops)
        first = self.config.registers
        return Pass(outcome, cache, *jax.tree.map(lambda *x: jnp.stack(x)[:, :, first:], *records))

    def begin(
        self,
        tokens: Int[Array, "batch length *parts"],
        context: Context,
        cache: StackCache,
        identifiers: Int[Array, " batch"] | None = None,
    ) -> tuple[Hidden, StackCache]:
        """The embedding and the prelude."""
        x = self.embedding[...][tokens].astype(jnp.float32)
        x = x.sum(2) if x.ndim == 4 else x
        if self.config.registers:
            table = None if self.identifier_vectors is None else self.identifier_vectors[...]
            x = jnp.concatenate([first_registers(self.config, table, identifiers, len(x)), x], 1)
        x *= self.config.embedding_scale
        if self.position_embedding is not None:
            x += self.position_embedding[...][context.positions]
        return run_blocks(self.prelude, x, context, cache, self.config.remat)

    def finish(self, x: Hidden, context: Context, cache: StackCache) -> tuple[Hidden, StackCache]:
        """The coda and the final norm."""
        config = self.config
        if config.loop_norm and not config.coda:
            return x, cache
        x = self.final_norm(x) if config.coda_norm else x
        x, cache = run_blocks(self.coda, x, context, cache, config.remat)
        x = x[:, config.registers :]
        return x if self.final_norm is None else self.final_norm(x), cache

    def logits(self, features: Float[Array, "*rows width"]) -> Float[Array, "*rows classes"]:
        """Those whose softmax is the model's distribution."""
        x = self.head_output(features)
        if self.config.softmax == "stablemax":  # Prieto et al. 2025
            return jnp.log1p(jnp.where(x >= 0, x, 0)) - jnp.log1p(jnp.where(x >= 0, 0, -x))
        return x

    def head_output(self, features: Float[Array, "*rows width"]) -> Float[Array, "*rows classes"]:
        dtype = self.config.dtype
        if self.head is None:
            return matmul("...d,vd->...v", features, self.embedding[...], dtype, exact=True)
        logits = matmul("...d,dv->...v", features, self.head.kernel[...], dtype, exact=True)
        return logits.reshape(*logits.shape[:-1], *(self.config.outputs or (-1,)))

    def context(self, batch: Batch, controls: Controls | None = None) -> Context:
        config, controls = self.config, controls or controls_of(batch)
        tokens = batch["inputs"]
        columns = jnp.arange(config.registers + tokens.shape[1])[None]
        positions, reach = jnp.asarray(batch.get("positions", columns)), None
        if config.visibility == "bidirectional":
            reach = jnp.full_like(columns, columns.size - 1)
        elif config.visibility == "prefix" and "prefix" in batch:
            reach = jnp.maximum(columns, jnp.reshape(batch["prefix"], (len(tokens), -1)) - 1)
        rotary = rotary_table(config, positions) if config.positions == "rotary" else None
        live, examples = controls.live, None
        if config.routes and controls.hindsight and not controls.running_text:
            examples = batch.get("segments")
            if live is None and "weights" in batch:
                live = not_padding(batch)
        return Context(
            positions,
            rotary,
            batch.get("segments"),
            controls.mask,
            reach,
            live=live,
            examples=examples,
            tokens=jnp.asarray(tokens) if config.value_tables else None,
            progress=controls.progress,
            hindsight=controls.hindsight,
            continues=controls.continues,
        )

    def _loop(
        self, index: int, plan: Plan, controls: Controls, edit: Any, observe: Any
    ) -> functools.partial:
        """The form of loop that the controls and the cache policy call for."""
        if stops := controls.stops:
            stops = dataclasses.replace(stops, after=with_registers(self.config, stops.after))
        run = functools.partial(full_loop, self, index, plan, stops, controls.waits, edit, observe)
        if controls.exit:
            run = functools.partial(exit_loop, self, index, plan, controls)
        if self.config.cache_budget is None:
            return run
        require(
            all(each is None for each in (edit, observe, controls.stops, controls.decide_at)),
            f"With cache_sharing={self.config.cache_budget}, tokens run one after another, so "
            "no edit, observer or diagnosis can see a whole state. Leave cache_sharing out.",
        )
        return functools.partial(by_position, run, self, index, plan)

    @property
    def shares_prefix(self) -> bool:
        return self.config.shares_prefix

    def run(
        self, batch: Batch, plan: Plan, edit: Edit | None = None, observe: Observer | None = None
    ) -> Outcome:
        return self.forward(batch, plan, controls_of(batch), edit, observe).outcome

    def features(self, state: PyTree, batch: Batch) -> Hidden:
        """What the head reads: the state after the coda and the final norm."""
        return self.finish(self.groups[-1].read(state), self.context(batch), None)[0]

    def read(self, state: PyTree, batch: Batch) -> Float[Array, "batch length *outputs"]:
        return self.head_output(self.features(state, batch))

    def output(
        self, batch: Batch, plan: Plan, edit: Edit | None, observe: Observer | None
    ) -> Output:
        outcome, _, side, depths = self.forward(batch, plan, controls_of(batch), edit, observe)
        named = side.get(GATE_LOGIT), depths, gate_openings(side, plan.loops)
        return Output(self.read(outcome.state, batch), *outcome, *named, side, plan.loops)

    def losses(self, state: PyTree, batch: Batch) -> Float[Array, "batch length"]:
        return self.feature_losses(self.features(state, batch), batch["targets"])

    def feature_losses(
        self, features: Hidden, targets: Int[Array, "batch length *outputs"]
    ) -> Float[Array, "batch length"]:
        def losses(features: Hidden, targets: Array) -> Float[Array, "batch chunk"]:
            each = cross_entropy(self.logits(features), targets)
            return each.reshape(*each.shape[:2], -1).sum(-1)

        remat = REMAT_ONCE[self.config.remat] or jax.checkpoint
        return in_chunks(losses, self.config.classes, features, targets, remat=remat)

    def extend(
        self, batch: Batch, plan: Plan, cache: Cache, controls: Controls
    ) -> tuple[Hidden, Cache, Int[Array, "groups batch length"] | None]:
        """Features of new tokens, the cache with their keys and values, and any exit depths.

        They start the cache, unless `controls.continues`: then they have `positions` in it.
        """
        outcome, cache, _, depths = self.forward(batch, plan, controls, cache=cache)
        x = self.groups[-1].read(outcome.state)
        features, coda = self.finish(x, self.context(batch, controls), cache.coda)
        return features, cache._replace(coda=coda), depths

    def check_readout(self, readout: Readout) -> None:
        if reason := refusal(self.config, readout):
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
            not config.depth_limit or (loops or 0) <= config.loops,
            f"This model has {config.depth_limit} for {config.loops} loops, so it cannot run "
            f"{loops}.",
        )
        require(
            not config.value_tables or (tokens.ndim == 2 and not config.registers),
            "model.value_tables needs one token at each position, and no registers.",
        )
        check_whole_rows(config, batch)
        if not isinstance(tokens, jax.core.Tracer):
            values = np.asarray(tokens)
            require(
                values.min() >= 0 and values.max() < config.vocab_size,
                f"Token ids run from {values.min()} to {values.max()}, "
                f"but the vocabulary has ids 0 to {config.vocab_size - 1}.",
            )
