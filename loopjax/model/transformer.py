"""The one model: embedding, prelude, G loops of a cell, coda, head."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from loopjax import backend
from loopjax.errors import UserError, require
from loopjax.halting.readouts import Exit, Readout
from loopjax.layers.block import apply_block
from loopjax.layers.cache import StackCache
from loopjax.layers.context import Context
from loopjax.layers.linear import Hidden, Linear, normal
from loopjax.layers.matmul import already_cast, matmul
from loopjax.layers.norms import stream_norm
from loopjax.layers.remat import REMAT_ONCE, keeping_products
from loopjax.layers.value_tables import ValueTable
from loopjax.layers.variables import adopt
from loopjax.model.after_prompt import after_prompt
from loopjax.model.by_position import by_position
from loopjax.model.cache import Cache, LoopCache
from loopjax.model.cell import make_blocks, make_cell, make_shared, prepared
from loopjax.model.chunks import in_chunks
from loopjax.model.config import ModelConfig
from loopjax.model.contexts import (
    CODA,
    FIRST_LOOP,
    PRELUDE,
    context_of,
    names_of_fixed_size,
    within,
)
from loopjax.model.converged_loop import converged_loop
from loopjax.model.cross_entropy import cross_entropy
from loopjax.model.exit_loop import exit_loop
from loopjax.model.full_loop import full_loop
from loopjax.model.inputs import are_embeddings, check_batch
from loopjax.model.layer_kinds import for_block, number_layers
from loopjax.model.network import Network
from loopjax.model.output import Output
from loopjax.model.readout_scores import refusal
from loopjax.model.records import of_loops, of_stack, require_captured
from loopjax.model.registers import first_registers, with_registers
from loopjax.model.spec import Batch, RunSpec, Span, spec_of
from loopjax.model.unwound import with_rings_unwound
from loopjax.recurrence.fixed_point import worst_of
from loopjax.recurrence.loop import Edit, Observer, Outcome, first_carry
from loopjax.recurrence.observers import choose
from loopjax.recurrence.plan import Plan


class LoopedTransformer(Network):
    """A batch has `inputs`: ids [batch, length], or [batch, length, parts] to sum embeddings.

    Floats of [batch, length, width] take the place of the ids' embeddings. A batch may add
    `positions` and `segments`, `identifiers`, and under prefix visibility a `prefix`:
    the column at which the prompt ends, for each row or for each token.

    Args:
        config: The sizes and options.
        rngs: Draws the first weights.
    """

    # Only the copy that `for_chunks` makes has one.
    cast_head: Float[Array, "_ _"] | None = None
    logit_scale: nnx.Param | None = None

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        require(config.vocab_size > 0, "model.vocab_size must be set: no tokenizer supplies it.")
        self.config, self.loops = config, config.loops
        width, std = config.width, config.embedding_std
        axes = "vocab", "embed"
        self.embedding = normal(rngs, (config.vocab_size, width), std, axes, "vectors")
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
        self.groups = nnx.List([make_cell(config, rngs) for _ in range(config.groups)])
        self.coda = make_blocks(config, config.coda, rngs, looped=False)
        self._add_value_tables(rngs)
        if config.windows or config.rotary_bases:
            number_layers(self)
        for name, weights in make_shared(config, rngs).items():
            setattr(self, name, weights)
        self.final_norm: Any = None if config.norm_placement == "post" else stream_norm(config)
        head = functools.partial(Linear, axes=("embed", "vocab"), role="readout")
        self.head = None if config.tie_head else head(config, width, config.classes, rngs)
        if config.logit_scale:
            first = jnp.full(config.classes, config.logit_scale, jnp.float32)
            self.logit_scale = nnx.data(nnx.Param(first))
        if config.keeps_records:
            adopt(self)

    def _add_value_tables(self, rngs: nnx.Rngs) -> None:
        config = self.config
        looped = (block for group in self.groups for block in group.blocks)
        blocks = [*self.prelude, *looped, *self.coda] if config.value_tables else []
        for layer in config.layers_with_value_tables:
            require(
                hasattr(getattr(blocks[layer], "attention", None), "value_table"),
                "model.value_tables needs blocks that hold a loopjax.Attention as `attention`.",
            )
            table = ValueTable(config, config.vocab_size, config.embedding_std, rngs)
            blocks[layer].attention.value_table = nnx.data(table)

    def embed(self, tokens: Int[ArrayLike, "batch length *parts"]) -> Hidden:
        """The tokens' embeddings, which a call takes in place of them.

        Args:
            tokens: Ids as [batch, length].
        """
        x = self.embedding[jnp.asarray(tokens)].astype(jnp.float32)
        return x.sum(2) if x.ndim == 4 else x

    def forward(
        self,
        batch: Batch,
        spec: RunSpec,
        cache: Cache | None = None,
        context: Context | None = None,
    ) -> Output:
        """All but the logits. With a cache, the tokens start it, unless `spec.continues`."""
        context = context or self.context(batch, spec)
        output = self._through_loops(batch, spec, context, cache)
        context = within(context, CODA)
        x = self.groups[-1].read(output.state)
        features, coda = self.finish(x, context, output.cache.coda)
        outside = output.outside + of_stack("coda", context.scope.records, self.config)
        cache = cache and output.cache._replace(coda=coda)
        output = dataclasses.replace(output, features=features, cache=cache, outside=outside)
        require_captured(spec.capture, output.captured, context.scope.offered)
        return output

    def _through_loops(
        self, batch: Batch, spec: RunSpec, context: Context, cache: Cache | None
    ) -> Output:
        """From the tokens to the last loop's state."""
        spec = self._own_spec(spec)
        cache = cache or Cache(None, (LoopCache(),) * len(self.groups), None)
        first = within(context, PRELUDE)
        x, prelude = self.begin(batch["inputs"], first, cache.prelude, batch.get("identifiers"))
        state = self.first_state(x, spec)
        carries = (first_carry(hook, state, spec.plan) for hook in (spec.observe, spec.edit))
        outcome, loops = Outcome(state, *carries), []
        for index, cell in enumerate(self.groups):
            if index:
                x = self.groups[index - 1].read(outcome.state)
                outcome = outcome._replace(state=cell.start(x, None))
            told = within(context, FIRST_LOOP + index)
            run = self._loop(spec, x.shape[1])
            loops.append(run(self, index, spec, outcome, x, told, cache.groups[index]))
            outcome = Outcome(loops[-1].state, loops[-1].observed, loops[-1].edited)
        depths = jax.tree.map(lambda *x: jnp.stack(x), *(each.exit_loops for each in loops))
        return dataclasses.replace(
            loops[-1],
            cache=Cache(prelude, tuple(each.cache for each in loops), cache.coda),
            exit_loops=depths,
            loops=1 if spec.plan.seeks_fixed_point else spec.plan.loops,
            convergence=worst_of([each.convergence for each in loops if each.convergence]),
            in_loops=of_loops([each.in_loops for each in loops], self.config),
            outside=of_stack("prelude", first.scope.records, self.config),
        )

    def first_state(self, source: Hidden, spec: RunSpec) -> PyTree:
        state = self.groups[0].start(source, spec.keys)
        if spec.state is None:
            return state
        given = jax.tree.map(lambda like, x: jnp.asarray(x, like.dtype), state, spec.state)
        wanted, shapes = (jax.tree.map(jnp.shape, each) for each in (state, given))
        require(wanted == shapes, f"state must have the shapes {wanted}, and not {shapes}.")
        return given if spec.restarts is None else choose(spec.restarts, state, given)

    def begin(
        self,
        inputs: Int[Array, "batch length *parts"] | Hidden,
        context: Context,
        cache: StackCache,
        identifiers: Int[Array, " batch"] | None = None,
    ) -> tuple[Hidden, StackCache]:
        """The embedding and the prelude."""
        x = jnp.float32(inputs) if are_embeddings(inputs) else self.embed(inputs)
        if self.config.registers:
            table = None if self.identifier_vectors is None else self.identifier_vectors[...]
            x = jnp.concatenate([first_registers(self.config, table, identifiers, len(x)), x], 1)
        x *= self.config.embedding_scale
        if self.position_embedding is not None:
            x += self.position_embedding[...][context.positions]
        return self._run_once(self.prelude, x, context, cache)

    def finish(self, x: Hidden, context: Context, cache: StackCache) -> tuple[Hidden, StackCache]:
        """The coda and the final norm."""
        config = self.config
        if config.loop_norm and not config.coda:
            return x[:, config.registers :], cache
        x = self.final_norm(x) if config.coda_norm else x
        x, cache = self._run_once(self.coda, x, context, cache)
        x = x[:, config.registers :]
        return x if self.final_norm is None else self.final_norm(x), cache

    def _run_once(
        self, blocks: nnx.List, x: Hidden, context: Context, cache: StackCache
    ) -> tuple[Hidden, StackCache]:
        written, remat = [], REMAT_ONCE[self.config.remat]
        for index, block in enumerate(blocks):
            told = for_block(self.config, context, block)
            x, layer = apply_block(block, x, told, cache and cache[index], remat)
            written.append(layer)
        return x, None if cache is None else tuple(written)

    def logits(self, features: Float[Array, "*rows width"]) -> Float[Array, "*rows classes"]:
        """Those whose softmax is the model's distribution."""
        x = self.head_output(features)
        if self.config.softmax == "stablemax":  # Prieto et al. 2025
            return jnp.log1p(jnp.where(x >= 0, x, 0)) - jnp.log1p(jnp.where(x >= 0, 0, -x))
        return x

    def head_output(self, features: Float[Array, "*rows width"]) -> Float[Array, "*rows classes"]:
        dtype, weights = self.config.dtype, self._head_weights()
        if self.cast_head is not None:
            # Casting back tells `matmul` the type in which to sum gradients. XLA removes that cast.
            weights = already_cast(weights, self.cast_head).astype(weights.dtype)
        product = "...d,vd->...v" if self.head is None else "...d,dv->...v"
        logits = matmul(product, features, weights, dtype, exact=True)
        if self.logit_scale is not None and self.config.logit_scale:
            logits *= self.logit_scale[...] / self.config.logit_scale
        return logits.reshape(*logits.shape[:-1], *(self.config.outputs or (-1,)))

    def for_chunks(self) -> "LoopedTransformer":
        """On an accelerator, a copy whose head is cast now, and not again for each chunk."""
        if backend.platform() == "cpu":
            return self
        copy, weights = jax.tree.map(lambda x: x, self), jax.lax.stop_gradient(self._head_weights())
        copy.cast_head = nnx.data(weights.astype(backend.compute_dtype(self.config.dtype)))
        return copy

    def _head_weights(self) -> Float[Array, "_ _"]:
        return (self.embedding if self.head is None else self.head.kernel)[...]

    def context(self, batch: Batch, spec: RunSpec | None = None) -> Context:
        config, spec = self.config, self._own_spec(spec or spec_of(batch))
        context = context_of(self, batch, spec)
        if config.own_code:
            of_fixed_size = functools.partial(names_of_fixed_size, LoopedTransformer, config)
            context.scope.follows_rows = lambda name: name not in of_fixed_size()
        return context

    def _own_spec(self, spec: RunSpec) -> RunSpec:
        depth = spec.depth
        if self.is_teacher:  # It is given the spec by which its student is trained.
            return spec.but(depth=None if isinstance(depth, Span) else depth, causal_routing=True)
        if isinstance(depth, Span) and depth.last is not None:
            depth = dataclasses.replace(depth, last=with_registers(self.config, depth.last))
        return spec.but(depth=depth)

    def _loop(self, spec: RunSpec, length: int) -> Callable[..., Output]:
        """The form of loop that the spec and the cache policy call for."""
        sharing, follows_prompt = self.config.cache_sharing, spec.prompt_lengths is not None
        if spec.plan.seeks_fixed_point:
            require(
                not follows_prompt,
                "A loop that runs until it converges cannot use cache_sharing='last'. Run it for "
                "a fixed number of loops.",
            )
            return converged_loop
        looks_inside = spec.edit is not None or spec.observe is not None or spec.capture
        run, by_row = full_loop, isinstance(spec.depth, Span)
        if isinstance(spec.depth, Exit):
            require(
                not looks_inside,
                "A run with a readout takes no edit or observer and allows no capture. These need "
                "every token to run every loop, and a readout lets tokens exit early. Leave out "
                "either the readout, or edit, observe and capture.",
            )
            run, by_row = exit_loop, spec.depth.decide_at is not None
        are_new_tokens = sharing == "last" and spec.continues and length > 1
        if not (self.config.cache_budget or are_new_tokens or follows_prompt):
            reads_cache = run is exit_loop or sharing == "first"
            if reads_cache and any(self.config.windows) and not spec.continues:
                return functools.partial(with_rings_unwound, run)
            return run
        require(
            not (looks_inside or by_row),
            f"With cache_sharing={sharing!r}, tokens run one after another, so no "
            "edit, observer, capture or diagnosis can see a whole state. Leave cache_sharing out.",
        )
        return functools.partial(after_prompt if follows_prompt else by_position, run)

    def prepared(self, plan: Plan) -> "LoopedTransformer":
        """A copy for decoding under one plan, which computes once what all tokens share."""
        copy = jax.tree.map(lambda x: x, self)
        copy.groups = nnx.List([prepared(cell, plan) for cell in self.groups])
        return copy

    @property
    def shares_prefix(self) -> bool:
        return self.config.shares_prefix

    def run(
        self, batch: Batch, plan: Plan, edit: Edit | None = None, observe: Observer | None = None
    ) -> Outcome:
        spec = spec_of(batch, plan).but(edit=edit, observe=observe)
        output = self._through_loops(batch, spec, self.context(batch, spec), None)
        return Outcome(output.state, output.observed, output.edited, output.convergence)

    def features(self, state: PyTree, batch: Batch, spec: RunSpec | None = None) -> Hidden:
        """What the head reads: the state after the coda and the final norm."""
        context = within(self.context(batch, spec), CODA)
        return self.finish(self.groups[-1].read(state), context, None)[0]

    def read(self, state: PyTree, batch: Batch) -> Float[Array, "batch length *outputs"]:
        return self.head_output(self.features(state, batch))

    def with_logits(self, output: Output, batch: Batch) -> Output:
        return dataclasses.replace(output, logits=self.head_output(output.features))

    def losses(self, state: PyTree, batch: Batch) -> Float[Array, "batch length"]:
        return self.feature_losses(self.features(state, batch), batch["targets"])

    def feature_losses(
        self, features: Hidden, targets: Int[Array, "batch length *outputs"]
    ) -> Float[Array, "batch length"]:
        model, kind = self.for_chunks(), backend.compute_dtype(self.config.dtype)

        def losses(features: Hidden, targets: Array) -> Float[Array, "batch chunk"]:
            each = cross_entropy(model.logits(features), targets, keep_as=kind)
            return each.reshape(*each.shape[:2], -1).sum(-1)

        keeps = self.config.remat in ("products", "none")
        remat = keeping_products if keeps else jax.checkpoint
        classes = self.config.classes
        return in_chunks(losses, classes, features, targets, remat=remat, keeps_logits=keeps)

    def check_readout(self, readout: Readout) -> None:
        if reason := refusal(self.config, readout):
            raise UserError(reason)

    def check(self, batch: Batch, loops: int | None) -> None:
        check_batch(self.config, batch, loops)
