"""Keeps the decoder's rows busy: a row that has finished takes the next request that is waiting."""

import dataclasses
import math
import operator
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from loopjax.device_memory import explaining_memory, held_bytes, require_memory
from loopjax.errors import require
from loopjax.generation.batching import (
    Prefilled,
    as_prompts,
    cache_capacity,
    prompt_width,
    read_ahead,
    read_prompts,
)
from loopjax.generation.contrast import require_first_logits
from loopjax.generation.decoding import (
    Until,
    add_first_tokens,
    admit,
    catch_up,
    clear_row,
    decode_at_own_depths,
    decode_in_lockstep,
    empty_state,
)
from loopjax.generation.depth import Depth
from loopjax.generation.depth_batching import can_mix_depths, nothing_in_loop
from loopjax.generation.draft_lengths import LONGEST, DraftLengths, Tally
from loopjax.generation.hooks import checked_carry, first_states
from loopjax.generation.language_model import language_model, window_length
from loopjax.generation.lockstep import REDRAFTED
from loopjax.generation.options import checked_options
from loopjax.generation.policy import with_policy
from loopjax.generation.prompting import Prompt
from loopjax.generation.request import FinishReason, Request
from loopjax.generation.rules import rules_of
from loopjax.generation.sampling import Sampler
from loopjax.generation.settings import SettingsLike, rule_fields
from loopjax.generation.state import DecodeSettings, DecodeState
from loopjax.halting.readouts import ReadoutLike, find_readout
from loopjax.limits import require_counts
from loopjax.model.dtypes import with_dtypes
from loopjax.model.network import Network
from loopjax.model.readout_scores import own_exit
from loopjax.model.transformer import LoopedTransformer
from loopjax.model.weights_mesh import without_mesh
from loopjax.parallel.batch_size import decoding_row_bytes, decoding_rows, free_bytes
from loopjax.parallel.hosts import greatest
from loopjax.parallel.mesh import row_shards
from loopjax.parallel.placement import mesh_of, whole_shards
from loopjax.recurrence.loop import Edit, Observer
from loopjax.recurrence.observers import as_pytree
from loopjax.recurrence.plan import Plan

LESS_MEMORY = "Lower --loops, --max-new-tokens or the batch, or add --param-dtype bfloat16."
# The decoder is left for the host once this share of its rows has finished.
REFILL_SHARE = 1 / 16
# A stream is read no more often than this, since each visit to the host leaves the device idle.
STREAM_SECONDS = 0.05
# A very short call says little of how many rounds fit that time.
MOST_GROWTH = 16
UNTIL_DONE = 2**30


class Engine:
    """Decodes requests that arrive at any time, each with its own sampling, depth and readout.

    `submit` adds one, and `step` decodes for a moment. No output depends on the other requests.
    Call it from one thread, and on several hosts make the same calls on each.

    Args:
        model: A language model.
        batch_size: Requests at a time. By default it follows the devices' memory.
        max_length: The most tokens in a prompt and its output together. By default it is the
            model's context, up to 4,096.
        max_loops: The greatest depth that a request may have, by default the trained one.
        readouts: Those that a request may choose from.
        contrasts: Whether a request may have a `contrast`, for which the coda needs a second cache.
        alternatives: The most that a request may ask for of the likeliest tokens at each place.
        speculate, lookahead, edit, observe, generation_config: As for `generate`. They hold for
            every request.
    """

    @without_mesh()
    def __init__(
        self,
        model: Network,
        *,
        batch_size: int | None = None,
        max_length: int | None = None,
        max_loops: int | None = None,
        readouts: Sequence[ReadoutLike] = (),
        contrasts: bool = False,
        alternatives: int = 0,
        speculate: int | None = None,
        lookahead: int | None = None,
        edit: Edit | None = None,
        observe: Observer | None = None,
        generation_config: SettingsLike = True,
    ) -> None:
        model = language_model(model)
        weights = jax.tree.leaves(model)  # Once, since a model is slow to flatten.
        self._mesh = mesh = mesh_of(weights)
        self._weight_bytes = held_bytes(weights)
        self.max_length = window_length(model, max_length)
        self._capacity = cache_capacity(model, self.max_length)
        self._generation_config = generation_config

        max_loops = model.loops if max_loops is None else max_loops
        require_counts(1, max_loops=max_loops, batch_size=1 if batch_size is None else batch_size)
        model.check({"inputs": np.zeros((1, 1), np.int32)}, max_loops)
        require(
            isinstance(contrasts, bool),
            f"contrasts must be True or False, not {contrasts!r}. Pass the contrast's weight to "
            "Engine.submit.",
        )
        if contrasts:
            require_first_logits(model.config)
        require_counts(0, alternatives=alternatives)
        require(
            alternatives <= model.config.vocab_size,
            f"alternatives={alternatives} is more than the size of the model's vocabulary. Lower "
            "it.",
        )
        settings = DecodeSettings(
            model,
            max_loops,
            _readouts(model, readouts),
            rules_of(rule_fields(model, generation_config), model.config.vocab_size),
            _draft_plan(speculate, lookahead, max_loops),
            edit=as_pytree(edit),
            observe=as_pytree(observe),
            contrasts=contrasts,
            alternatives=alternatives,
        )
        if speculate is not None:
            require(
                not settings.reads_whole_prompts,
                "With cache_sharing='last' each token needs the last loop of the token before it, "
                "so no draft can be checked in one pass. Leave out speculate, or use "
                "cache_sharing='none'.",
            )
            ahead = math.ceil((lookahead or LONGEST) / REDRAFTED) * REDRAFTED
            settings = dataclasses.replace(settings, ahead=ahead)
        self.draft_lengths = None if speculate is None else DraftLengths(lookahead)
        self._observed_bytes = 0  # Of one token.
        if edit is not None or observe is not None:
            require(
                not settings.readouts,
                "A run whose tokens leave the loop early, by a readout or by a router, takes no "
                "edit or observer. Leave those out.",
            )
            carry = checked_carry(model, Plan.fixed(max_loops), edit, observe)
            self._observed_bytes = held_bytes(carry)
        self._settings = settings
        if batch_size is None:
            free, caches = free_bytes(weights, mesh), (settings.held_loops, settings.reads_logits)
            batch_size = decoding_rows(settings.held_config, mesh, free, self._capacity, *caches)
        self.batch_size = whole_shards(mesh, batch_size)

        # A request waits, then has its prompt read, and then takes a row.
        self._waiting: deque[Request] = deque()
        self._read: deque[Prefilled] = deque()
        self._rows: dict[int, Request] = {}
        self._state: DecodeState | None = None
        self._tainted: list[int] = []
        self._last_rounds, self._last_seconds, self._turn = 1, math.inf, 0
        self._has_stopped_drafting = False

    @property
    def unfinished(self) -> int:
        """How many requests are waiting or running."""
        return len(self._waiting) + len(self._read) + len(self._rows)

    @without_mesh()
    def submit(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        *,
        loops: int | None = None,
        schedule: Sequence[float] | None = None,
        readout: ReadoutLike | None = None,
        threshold: float | None = None,
        delay: int | None = None,
        contrast: float | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_tokens: Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        state: PyTree = None,
        warm_start: bool = False,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        alternatives: int = 0,
    ) -> Request:
        """Adds a request for one prompt, with the options of `generate`. It decodes nothing.

        A sampled request needs a `seed`. The same prompt and seed give the same output. With
        `alternatives`, it also keeps that many of the likeliest tokens at each place.
        """
        model = self._settings.model
        loops, *exit = with_policy(None, (loops, readout, threshold, delay), schedule)
        options = checked_options(
            model,
            self._generation_config,
            Depth.checked(model, loops, schedule, *exit),
            max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            stop_tokens=stop_tokens,
            stop=stop,
            enable_thinking=enable_thinking,
            think_end_token=think_end_token,
            chat_template_args=chat_template_args,
            warm_start=warm_start,
            contrast=contrast,
            alternatives=alternatives,
        )
        require(
            seed is not None or not options.sampling.temperature,
            "A sampled request needs a seed. Give each sample of a prompt a different seed.",
        )
        request = Request(model, prompt, options, *first_states(model, state, 1))
        if max_new_tokens is None:
            room = max(1, self.max_length - len(request.prompt))
            request.max_new_tokens = min(request.max_new_tokens, room)
        request.check(model, "The prompt", self.max_length, "the engine's max_length")
        self.enqueue(request)
        return request

    def enqueue(self, request: Request) -> None:
        """`submit`, for a request that has been built and checked."""
        settings, depth = self._settings, request.options.depth
        require(
            depth.loops <= settings.max_loops,
            f"The request has {depth.loops} loops, and the engine has room for "
            f"{settings.max_loops}. Ask for fewer, or raise the engine's max_loops.",
        )
        require(
            depth.readout is None or depth.readout in settings.readouts,
            "The engine was not made for this readout. Add it to the engine's readouts.",
        )
        require(
            settings.contrasts or not request.options.contrast,
            "The engine was not made for a contrast. Make it with contrasts=True.",
        )
        require(
            request.options.alternatives <= settings.alternatives,
            f"The engine keeps {settings.alternatives} alternatives. Ask for no more, or raise the "
            "engine's alternatives.",
        )
        if settings.draft_plan is not None:
            _require_shallower(settings.draft_plan.max_loops, depth.loops)
            require(
                not request.options.warm_start,
                "With warm_start each token needs the state of the token before it, so no draft "
                "can be checked in one pass. Leave out speculate or warm_start.",
            )
        self._waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Ends a request where it stands, and frees its row. One that has finished is left so."""
        if request.finished:
            return
        before = self.unfinished
        self._waiting = deque(each for each in self._waiting if each is not request)
        self._read = deque(each for each in self._read if each.request is not request)
        self._rows = {row: each for row, each in self._rows.items() if each is not request}
        require(self.unfinished < before, "This request was submitted to another engine.")
        request.finish_reason = "cancelled"

    @without_mesh()
    def use_weights(self, model: Network) -> None:
        """Decodes from now on with the weights of a model of the same config. Nothing compiles."""
        require(
            not (self._rows or self._read),
            "Requests are running, and their caches come from the present weights. Call step until "
            "they have finished, or cancel them.",
        )
        old = self._settings.model
        new = with_dtypes(language_model(model), old.config.dtype)
        require(new.config == old.config, "This model has another config. Make a new Engine.")
        present, structure = jax.tree.flatten(old)
        model = jax.tree.unflatten(structure, map(_placed_like, jax.tree.leaves(new), present))
        self._settings = dataclasses.replace(self._settings, model=model)

    @explaining_memory(LESS_MEMORY)
    def step(self, seconds: float | None = STREAM_SECONDS) -> list[Request]:
        """Gives free rows to waiting requests, decodes, and returns those that grew or finished.

        It decodes for about `seconds`, or with None until rows are free for waiting requests or
        all have finished. That is faster, but stop strings are then found late. With `speculate`
        it may return sooner.
        """
        require(
            seconds is None or 0 <= seconds < math.inf,
            f"seconds must be 0 or more, not {seconds!r}.",
        )
        with jax.set_mesh(self._mesh):
            running = len(self._rows)
            self._fill_rows()
            if not self._rows:
                return []
            if self._settings.reads_whole_prompts and len(self._rows) > running:
                sampler, limits = self._sampler(self._rows), self._limits(self._rows)
                self._state = add_first_tokens(self._settings, sampler, self._state, limits)
            if self.draft_lengths is None:
                self._decode_plainly(seconds)
            else:
                self._speculate(self.draft_lengths, seconds)
        return self._collect()

    def _decode_plainly(self, seconds: float | None) -> None:
        rounds, began = self._rounds_for(seconds), time.perf_counter()
        tally, _ = self._decode(rounds)
        jax.block_until_ready(self._state)
        if seconds is not None:  # Rows may have finished in fewer rounds than were allowed.
            self._last_rounds = max(1, int(tally.rounds))
            self._last_seconds = time.perf_counter() - began

    def _speculate(self, lengths: DraftLengths, seconds: float | None) -> None:
        length, rounds = lengths.choose(seconds)
        if lengths.is_timing:  # Reading prompts is no part of a round's time.
            jax.block_until_ready(self._state)
        resumes = length and self._has_stopped_drafting
        self._has_stopped_drafting = not length
        if resumes and self._state and self._state.draft_cache:
            began = time.perf_counter()
            self._state = catch_up(self._settings, self._state)
            lengths.charge(self._seconds_since(began))
        began = time.perf_counter()
        tally, served = self._decode(rounds, length)
        # Where depths take turns, a round for all the rows takes several of these.
        spent = self._seconds_since(began) * len(self._rows) / served
        lengths.note(length, spent, Tally(*map(int, jax.device_get(tally))))

    def _seconds_since(self, began: float) -> float:
        """Until the devices are done, and the same on all hosts, so that they choose alike."""
        jax.block_until_ready(self._state)
        return greatest(self._mesh, time.perf_counter() - began)

    def _rounds_for(self, seconds: float | None) -> int:
        if seconds is None:
            return UNTIL_DONE
        if self._mesh.is_multi_process:  # Hosts must make the same calls, and their clocks differ.
            return 1
        growth = min(seconds / self._last_seconds, MOST_GROWTH)
        return int(np.clip(self._last_rounds * growth, 1, self._capacity))

    def _fill_rows(self) -> None:
        settings, waiting, rows = self._settings, self._waiting, self.batch_size
        capacity, shards = self._capacity, row_shards(self._mesh)
        if waiting and self._state is None:
            self.require_memory(prompt_width(waiting, capacity))
        is_idle = not (self._rows or self._read)
        fill_most = rows // 2 < whole_shards(self._mesh, len(waiting)) <= rows
        if is_idle and fill_most and len({request.options.depth for request in waiting}) == 1:
            self._state = None  # The prompts are read straight into new rows, in place of these.
            self._state = read_prompts(settings, list(waiting), rows, capacity)
            self._rows = dict(enumerate(waiting))
            waiting.clear()
        for row in range(rows):
            if row in self._rows or not (waiting or self._read):
                continue
            if self._state is None:
                prompts = as_prompts(settings, [waiting[0]], rows, capacity)
                self._state = empty_state(settings, prompts, capacity)
            if not self._read:
                self._read.extend(read_ahead(settings, waiting, rows, capacity, shards))
            if row in self._tainted:
                self._state = clear_row(self._state, row)
            read = self._read.popleft()
            self._state = admit(self._state, row, read.state, read.row)
            self._rows[row] = read.request

    def require_memory(self, width: int) -> None:
        # Refuses rows that would not fit while they all read prompts of this width.
        settings, mesh, rows, capacity = self._settings, self._mesh, self.batch_size, self._capacity
        caches = settings.held_loops, settings.reads_logits
        row_bytes = decoding_row_bytes(settings.held_config, mesh, capacity, *caches, width)
        needed = rows // row_shards(mesh) * row_bytes + self._weight_bytes
        needed += rows * capacity * self._observed_bytes
        require_memory(needed, mesh, f"decoding {rows} x {capacity:,} tokens", LESS_MEMORY)

    def _decode(self, rounds: int, lookahead: int = 0) -> tuple[Tally, int]:
        """What was done, and for how many rows."""
        state, served = self._state, self._rows
        contrasts = any(request.options.contrast for request in served.values())
        settings = dataclasses.replace(self._settings, lookahead=lookahead, contrasts=contrasts)
        assert state is not None
        depths = list(dict.fromkeys(request.options.depth for request in served.values()))
        differ = len(depths) > 1 or (depths[0].readout is not None and self.batch_size > 1)
        mixes = differ and can_mix_depths(settings)
        if not mixes:  # The depths take turns.
            self._turn += 1
            depth = depths[self._turn % len(depths)]
            served = {row: each for row, each in served.items() if each.options.depth == depth}

        refill = max(1, int(REFILL_SHARE * self.batch_size))
        busy = max(0, len(served) - refill) if self._waiting or self._read else 0
        until = Until(self._limits(served), rounds, busy)  # type: ignore[arg-type]
        sampler = self._sampler(served)
        if mixes:
            state = state._replace(in_loop=state.in_loop or nothing_in_loop(settings, state))
            self._state, tally = decode_at_own_depths(settings, sampler, state, until)
        else:  # A token that was part of the way through the loop starts again.
            plan, state = depth.plan(settings.max_loops), state._replace(in_loop=None)
            self._state, tally = decode_in_lockstep(
                settings, sampler, plan, depth.exit, state, until
            )
        return tally, len(served)

    def _limits(self, served: Mapping[int, Request]) -> np.ndarray:
        limits = np.zeros(self.batch_size, np.int32)
        limits[list(served)] = [request.limit for request in served.values()]
        return limits

    def _sampler(self, served: Mapping[int, Request]) -> Sampler:
        samplings = (request.options.sampling for request in served.values())
        return Sampler.serving(samplings, self._settings.model.config.vocab_size)

    def _collect(self) -> list[Request]:
        state = self._state
        assert state is not None
        # Copies, since a view would keep the next call from reusing these buffers.
        tokens, lengths = np.array(state.tokens), np.array(state.lengths)
        stopped, failed = np.array(state.stopped), np.array(state.failed)
        self._tainted = np.flatnonzero(np.array(state.tainted)).tolist()
        records = state.record._replace(observed=None)
        if not any(request.options.alternatives for request in self._rows.values()):
            records = records._replace(alternatives=None)  # They are most of the record.
        records = jax.tree.map(np.array, records)
        changed = []
        for row, request in list(self._rows.items()):
            reason: FinishReason | None = "length" if lengths[row] >= request.limit else None
            if stopped[row]:
                reason = "not_finite" if failed[row] else "stop"
            written, count = tokens[row, : lengths[row] - failed[row]], len(request.tokens)
            request.take(written, jax.tree.map(operator.itemgetter(row), records), reason)
            if request.finished:
                del self._rows[row]
                request.observed = _of_new_tokens(state.record.observed, row, request)
            if request.finished or len(request.tokens) > count:
                changed.append(request)
        return changed


def _placed_like(new: jax.Array, old: jax.Array) -> jax.Array:
    """Another type or layout would compile again, as would binding to a device what was free."""
    new = new.astype(old.dtype)
    return jax.device_put(new, old.sharding) if old.committed else jax.device_put(np.asarray(new))


def _of_new_tokens(rows: PyTree, row: int, request: Request) -> PyTree:
    start, count = len(request.prompt), len(request.tokens)
    return jax.tree.map(lambda x: np.asarray(x[row])[start : start + count].copy(), rows)


def _readouts(model: LoopedTransformer, asked: Sequence[ReadoutLike]) -> tuple:
    require(
        isinstance(asked, list | tuple), f"readouts is a list, such as ['entropy'], not {asked!r}."
    )
    readouts = [find_readout(readout) for readout in asked]
    for readout in readouts:
        model.check_readout(readout)
    if router := own_exit(model.config):
        readouts.append(router.readout)
    return tuple(dict.fromkeys(readouts))


def _draft_plan(speculate: int | None, lookahead: int | None, loops: int) -> Plan | None:
    if speculate is None:
        require(
            lookahead is None,
            "lookahead has no effect without speculate. Set speculate to the number of loops for "
            "drafts, or leave lookahead out.",
        )
        return None
    require_counts(1, speculate=speculate, lookahead=1 if lookahead is None else lookahead)
    _require_shallower(speculate, loops)
    return Depth(speculate).plan(speculate)


def _require_shallower(speculate: int, loops: int) -> None:
    require(
        speculate < loops,
        f"speculate={speculate} is the draft's depth, and must be less than the {loops} loop(s) "
        "that verify it. Lower it, raise loops, or leave it out.",
    )
