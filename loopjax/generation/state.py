"""What the decoder holds, and how a token is chosen and becomes part of its row.

A token is a function of its logits and of a key that belongs to its position. So neither
speculation nor a prompt's companions can change the output.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from loopjax.generation.contrast import contrasted
from loopjax.generation.depth import RowDepths
from loopjax.generation.rules import History, Rules
from loopjax.generation.sampling import Sampler, Sampling, log_chance
from loopjax.halting.early_exit import Tokens
from loopjax.halting.readouts import Readout
from loopjax.layers.linear import Hidden
from loopjax.model.cache import Cache
from loopjax.model.config import ModelConfig
from loopjax.model.transformer import LoopedTransformer
from loopjax.recurrence.loop import Edit, Observer
from loopjax.recurrence.observers import choose
from loopjax.recurrence.plan import Plan

Ids = Int[Array, "batch capacity"]
PerRow = Int[Array, " batch"]
Positions = Int[Array, "batch count"]


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DecodeSettings:
    """What all of an engine's requests share. `lookahead` is the tokens that a round drafts."""

    model: LoopedTransformer
    max_loops: int = _static(1)
    readouts: tuple[Readout, ...] = _static(())
    rules: Rules | None = None
    draft_plan: Plan | None = None
    lookahead: int = _static(0)
    edit: Edit | None = None
    observe: Observer | None = None
    # Whether a pass also gives the first loop's logits.
    contrasts: bool = _static(False)
    # The room that a layer with a window needs for tokens that are not yet final.
    ahead: int = _static(0)
    # How many of the likeliest tokens are kept at each place, while any request asks for some.
    alternatives: int = _static(0)

    @property
    def reads_whole_prompts(self) -> bool:
        """Whether a prompt's last token needs keys of the others that the cache does not keep."""
        return self.model.config.cache_sharing == "last"

    @property
    def reads_logits(self) -> bool:
        """Whether the coda may run after every iteration, and so has a slot for each."""
        return any(readout.reads_logits for readout in self.readouts)

    @property
    def cached_loops(self) -> list[int]:
        """A draft needs no cache if its iterations are the first ones of the full run."""
        if self.draft_plan is None or self.model.shares_prefix:
            return [self.max_loops]
        return [self.max_loops, self.draft_plan.max_loops]

    @property
    def held_loops(self) -> list[int]:
        """For an estimate of memory. The coda's second cache is within one of no loops."""
        return self.cached_loops + [0] * self.contrasts

    @property
    def held_config(self) -> ModelConfig:
        """For the same estimate. A prompt that is read through the cache cannot use its rings."""
        config = self.model.config
        is_unwound = self.readouts or config.cache_sharing == "first"
        windows = () if is_unwound else tuple(n and n + self.ahead for n in config.windows)
        return config if windows == config.windows else config.changed(windows=windows)


class RowSettings(NamedTuple):
    """Each row's own request. All are data, so that another request compiles nothing."""

    prompt_length: PerRow
    seed: UInt32[Array, "batch 2"]
    sampling: Sampling
    is_stop: Bool[Array, "batch vocab"]
    depth: RowDepths
    warm_start: Bool[Array, " batch"]
    contrast: Float[Array, " batch"]
    wants_alternatives: Bool[Array, " batch"]


class FirstState(NamedTuple):
    """Where each row's next token starts, unless it `restarts` from the cell's own first state."""

    state: PyTree  # [batch, 1, ...]
    restarts: Bool[Array, " batch"]

    def of_tokens(self, count: int) -> PyTree:
        return jax.tree.map(lambda x: jnp.repeat(x, count, axis=1), self.state)


class Alternatives(NamedTuple):
    """The likeliest tokens at each place, the best first."""

    tokens: Int[Array, "*places kept"]
    log_probs: Float[Array, "*places kept"]

    @classmethod
    def zeros(cls, *shape: int) -> "Alternatives":
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape))


class TokenRecord(NamedTuple):
    """How tokens were chosen. `Request` says what each field means."""

    depths: Float[Array, "batch count"]
    log_probs: Float[Array, "batch count"]
    sampling_log_probs: Float[Array, "batch count"]
    observed: PyTree = None
    alternatives: Alternatives | None = None


class PassResult(NamedTuple):
    """What a full pass leaves of each token, for choosing the next. Arrays begin [batch, count]."""

    features: Hidden
    # Those after the first loop, for a contrast.
    first_features: Hidden | None
    depths: Float[Array, "batch count"]
    state: PyTree
    observed: PyTree


class DecodeState(NamedTuple):
    """A row's first `lengths` tokens are final, and the caches are right for all but the last.

    Whatever lies beyond, such as padding or a refused draft, is overwritten before anything attends
    to it. Every array begins with [batch].
    """

    tokens: Ids
    lengths: PerRow
    stopped: Bool[Array, " batch"]
    # Whether a row stopped because its last token's logits were not finite.
    failed: Bool[Array, " batch"]
    # Whether any of its logits were not, idle or busy. A NaN in its cache would survive any mask.
    tainted: Bool[Array, " batch"]
    record: TokenRecord
    rows: RowSettings
    first: FirstState
    cache: Cache
    draft_cache: Cache | None = None
    # The rows' lengths when that cache was last written. It may lack their last two tokens.
    draft_lengths: PerRow | None = None
    # Under depth batching, each row's last token on its way through the loop.
    in_loop: Tokens | None = None
    # For a contrast, the coda's keys and values of the states after the first loop.
    contrast_cache: Cache | None = None
    # Of each prompt's last token, if that was read with the others. It must then not be fed again.
    prompt_end: PassResult | None = None

    def unfinished(self, limits: PerRow) -> Bool[Array, " batch"]:
        return ~self.stopped & (self.lengths < limits)


class Chosen(NamedTuple):
    tokens: Int[Array, "batch count"]
    finite: Bool[Array, "batch count"]
    log_probs: Float[Array, "batch count"]
    sampling_log_probs: Float[Array, "batch count"]
    alternatives: Alternatives | None = None


def choose_tokens(
    settings: DecodeSettings,
    sampler: Sampler,
    features: Hidden,
    state: DecodeState,
    limits: PerRow,
    positions: Positions,
    first_features: Hidden | None = None,
) -> Chosen:
    """What follows the tokens at `positions`. A contrast needs the first loop's features too."""

    def of_token(
        logits: Array, scores: Array, position: Array, row: RowSettings, tokens: Array, limit: Array
    ) -> Chosen:
        allowed = scores
        if settings.rules is not None:
            history = History(tokens, position + 1, row.prompt_length, limit)
            allowed = settings.rules(scores, history, row.is_stop)
        key = jax.random.fold_in(jax.random.wrap_key_data(row.seed, impl="threefry2x32"), position)
        token, sampling_log_prob = sampler(allowed, row.sampling, key)
        log_prob = log_chance(logits, token)
        return Chosen(token, jnp.isfinite(scores).all(), log_prob, sampling_log_prob)

    of_row = jax.vmap(of_token, in_axes=(0, 0, 0, None, None, None))
    scores = logits = settings.model.logits(features)
    if first_features is not None:
        first = settings.model.logits(first_features)
        scores = contrasted(logits, first, state.rows.contrast[:, None, None])
    chosen = jax.vmap(of_row)(logits, scores, positions, state.rows, state.tokens, limits)
    if not settings.alternatives:
        return chosen
    is_wanted = (state.rows.wants_alternatives & state.unfinished(limits)).any()
    alternatives = jax.lax.cond(
        is_wanted,
        lambda: _likeliest(logits, chosen, settings.alternatives),
        lambda: Alternatives.zeros(*positions.shape, settings.alternatives),
    )
    return chosen._replace(alternatives=alternatives)


def _likeliest(
    logits: Float[Array, "batch count vocab"], chosen: Chosen, kept: int
) -> Alternatives:
    """Measured from the chosen token, which so has the very same number among them."""
    best, tokens = jax.lax.top_k(logits, kept)
    own = jnp.take_along_axis(logits, chosen.tokens[..., None], axis=-1)
    return Alternatives(tokens, (best - own) + chosen.log_probs[..., None])


def append_tokens(
    state: DecodeState,
    chosen: Chosen,
    wanted: Bool[Array, "batch count"],
    depths: Float[Array, "batch count"],
    last_states: PyTree,
    observed: PyTree = None,
) -> DecodeState:
    """Adds each row's wanted tokens, up to the first that stops or differs from a guess."""
    targets = state.lengths[:, None] + jnp.arange(wanted.shape[1])
    stops = read_at(state.rows.is_stop, chosen.tokens) | ~chosen.finite
    breaks = stops | (chosen.tokens != read_at(state.tokens, targets))
    kept = (breaks.cumsum(1) == breaks) & wanted
    log_probs = chosen.log_probs, chosen.sampling_log_probs
    record = TokenRecord(depths, *log_probs, observed, chosen.alternatives)
    # A row with a warm start has no draft, so it adds one token at a time.
    warm = state.rows.warm_start & kept[:, 0]
    carried = choose(warm, jax.tree.map(lambda x: x[:, :1], last_states), state.first.state)
    return state._replace(
        tokens=write_at(state.tokens, targets, chosen.tokens),
        lengths=state.lengths + kept.sum(1),
        stopped=state.stopped | (kept & stops).any(1),
        failed=state.failed | (kept & ~chosen.finite).any(1),
        tainted=state.tainted | ~chosen.finite.all(1),
        record=jax.tree.map(lambda rows, new: write_at(rows, targets, new), state.record, record),
        first=FirstState(carried, state.first.restarts & ~warm),
    )


def read_at(rows: Array, positions: Positions) -> Array:
    return jnp.take_along_axis(rows, positions, axis=1, mode="clip")


def write_at(rows: Array, positions: Positions, values: Array) -> Array:
    return rows.at[jnp.arange(len(rows))[:, None], positions].set(values, mode="drop")
