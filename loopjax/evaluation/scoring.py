"""Log-probabilities of continuations at several depths, computed over the model's mesh."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, compress, islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int, PyTree
from tqdm import tqdm

from loopjax.device_memory import explaining_memory, held_bytes, require_memory
from loopjax.errors import require
from loopjax.evaluation.benchmarks import Request
from loopjax.evaluation.benchmarks.metrics import ByRequest, Estimate, ratio
from loopjax.evaluation.windows import PackedRow, Window, encode_requests, fitted, pack
from loopjax.generation.language_model import language_model, tokenizer_of, window_length
from loopjax.generation.policy import asked_plan
from loopjax.generation.prompting import as_trained
from loopjax.halting.readouts import Exit, Readout
from loopjax.layers.linear import Hidden
from loopjax.limits import require_counts
from loopjax.model.by_depth import read_by_depth
from loopjax.model.chunks import in_chunks
from loopjax.model.cross_entropy import cross_entropy
from loopjax.model.dtypes import dtypes_of
from loopjax.model.network import Batch, Network
from loopjax.model.readout_scores import take_columns, trace_readouts
from loopjax.model.spec import RunSpec
from loopjax.model.transformer import LoopedTransformer
from loopjax.model.weights_mesh import without_mesh
from loopjax.parallel.batch_size import free_bytes, scoring_row_bytes, scoring_rows
from loopjax.parallel.batches import place_batch
from loopjax.parallel.mesh import row_shards
from loopjax.parallel.placement import bucket, mesh_of, whole_shards
from loopjax.recurrence.plan import Plan

TOKENS_PER_SHARD = 2048
NARROWEST_ROW = 128
LESS_MEMORY = "Lower --batch-size, --max-length or --loops, or add --param-dtype bfloat16."

# A log-probability in nats, then 1 if greedy decoding would choose another token and 0 if not.
Slots = Float[Array, "batch width 2"]
# Those two for each slot, then the exit depth of each column or the readouts' scores of each slot.
Passes = Float[Array, "_depths batch width channels"]
# Each is a list of places.
Groups = Sequence[Sequence[int]]


class Spent(NamedTuple):
    """The summed exit depths of some tokens, and how many tokens they are."""

    depth: Float[np.ndarray, "depths count"]
    tokens: Float[np.ndarray, "depths count"]


class Scores(NamedTuple):
    log_probability: Float[np.ndarray, "depths count"]
    is_greedy: Bool[np.ndarray, "depths count"]
    # With an exit, by the name of a metric: of all inputs, and of those that are scored.
    spent: Mapping[str, Spent] = {}
    # Of requests: whether each was too long to be read whole.
    are_cut: Sequence[bool] = ()

    def by_request(self, at: int, requests: Sequence[Request]) -> ByRequest:
        pairs = zip(self.log_probability[at].tolist(), self.is_greedy[at].tolist(), strict=True)
        return dict(zip(requests, pairs, strict=True))

    def mean_depths(self, at: int, items: Groups | None = None) -> dict[str, Estimate]:
        """At depth number `at`. The error takes `items` of several scores as independent."""
        means = {}
        for name, spent in self.spent.items():
            depth, tokens = (_summed(x, items) if items else x for x in spent)
            means[name] = ratio(depth[at], tokens[at])
        return means


class Scorer:
    """Scores at each of `loops`, by default the trained depth, with `max_length` inputs at most.

    A `schedule` sets the one depth and the sizes of its steps. `batch_size` counts packed rows.
    Scores that are not finite are an error, or if it is `lenient`, are noted in `not_finite`.
    """

    @without_mesh()
    def __init__(
        self,
        model: Network,
        loops: int | Sequence[int] | None,
        max_length: int | None = None,
        exit: Exit | None = None,
        schedule: Sequence[float] | None = None,
        batch_size: int | None = None,
        lenient: bool = False,
    ) -> None:
        self.lenient, self.not_finite = lenient, set[int]()
        require_counts(1, batch_size=1 if batch_size is None else batch_size)
        self.model, self.exit, self.batch_size = language_model(model), exit, batch_size
        if exit:
            self.model.check_readout(exit.readout)
        self.tokenizer, self.mesh = tokenizer_of(self.model), mesh_of(self.model)
        self.length = window_length(self.model, max_length)
        self.plan, self._schedule = None, schedule
        if schedule is not None:
            self.plan = asked_plan(self.model, loops, schedule)
            loops = self.plan.max_loops
        self.depths = depths_of(self.model, loops)
        # Under the last loop's cache a context is a prompt, and what follows is read as generated.
        self._follows_prompts = self.model.config.cache_sharing == "last"
        self._runs_each_depth = bool(exit or self.plan or self._follows_prompts)
        self.model.check({"inputs": np.zeros((1, 1), np.int32)}, self.depths[-1])

    @property
    def settings(self) -> dict[str, Any]:
        """What a result records, since its figures depend on these too."""
        return dtypes_of(self.model) | {"max_length": self.length}

    def decoding(self, loops: int) -> dict[str, Any]:
        """The arguments with which `generate` runs the model as this does."""
        asked: dict[str, Any] = {"schedule": self._schedule} if self.plan else {"loops": loops}
        if exit := self.exit:
            threshold = np.asarray(exit.threshold).item()
            asked |= {"readout": exit.readout, "threshold": threshold, "delay": exit.delay}
        return asked | {"batch_size": self.batch_size}

    @property
    def _keeps_keys(self) -> bool:
        return self.exit is not None or self._follows_prompts

    def default_rows(self, width: int) -> int:
        free, exits = free_bytes(self.model, self.mesh), self._keeps_keys
        return scoring_rows(self.model.config, self.mesh, free, width, TOKENS_PER_SHARD, exits)

    def requests(self, requests: Sequence[Request], name: str) -> Scores:
        windows, are_cut = self.windows_of(requests)
        return self.sums(windows, name)._replace(are_cut=are_cut)

    def windows_of(self, requests: Sequence[Request]) -> tuple[list[list[Window]], list[bool]]:
        """Each request's windows, and whether it is too long to be read whole."""
        wholes = encode_requests(self.tokenizer, list(map(self._as_trained, requests)))
        are_cut = [len(whole.tokens) > self.length + 1 for whole in wholes]
        return [fitted(whole, self.length) for whole in wholes], are_cut

    def _as_trained(self, request: Request) -> Request:
        if isinstance(chat := as_trained(self.model, request.context), str):
            return request
        # The template sets the answer apart, so the space that did so goes.
        answer = request.continuation.removeprefix(" ") or request.continuation
        return Request(self.tokenizer.render_chat(chat), answer)

    @explaining_memory(LESS_MEMORY)
    def sums(self, groups: Sequence[Sequence[Window]], name: str) -> Scores:
        """A score for each group of windows. Equal windows are scored once, so they tie exactly."""
        windows, numbers = _distinct(groups)
        shape = len(self.depths), len(windows)
        log_probability, misses = np.zeros((2, *shape))
        inputs, scored = (Spent(*np.zeros((2, *shape))) for _ in range(2))
        for index, row, values in self._each_window(windows, name, self._score):
            if not self._runs_each_depth:
                values = values[np.subtract(self.depths, 1)]
            nats, is_missed, *exits = np.moveaxis(values, -1, 0)
            log_probability[:, index] = nats[:, row.windows[index]].sum(1, dtype=np.float64)
            misses[:, index] = is_missed[:, row.windows[index]].sum(1)
            if self.exit:
                depths = exits[0][:, row.columns[index]]
                for spent, own in ((inputs, depths), (scored, depths[:, -windows[index].scored :])):
                    spent.depth[:, index], spent.tokens[:, index] = own.sum(1), own.shape[1]
        self._require_finite(log_probability, self.depths, name)
        kinds = {"mean_depth": inputs, "mean_scored_depth": scored} if self.exit else {}
        return Scores(
            _summed(log_probability, numbers),
            _summed(misses, numbers) == 0,
            {kind: Spent(*(_summed(x, numbers) for x in spent)) for kind, spent in kinds.items()},
        )

    def record(
        self, groups: Sequence[Sequence[Window]], name: str, readouts: Sequence[Readout]
    ) -> list[Float[np.ndarray, "loops _scored 2+readouts"]]:
        """Each scored token's `Slots` and readouts after every loop, with no token exiting."""
        require(
            not self._follows_prompts,
            "With cache_sharing='last', each token's output depends on the loop at which earlier "
            "tokens exited, so one run cannot predict the results of every exit threshold. Load "
            "the model with cache_sharing='none'.",
        )
        windows, numbers = _distinct(groups)
        plan = Plan.fixed(self.depths[-1])

        def run(batch: Batch, count: int) -> list[Passes]:
            return [_record(self.model, batch, count, plan, tuple(readouts))]

        found = {
            index: values[:, row.windows[index]]
            for index, row, values in self._each_window(windows, name, run)
        }
        for values in found.values():
            self._require_finite(values[..., 0], range(1, plan.max_loops + 1), name)
        empty = np.zeros((plan.max_loops, 0, 2 + len(readouts)), np.float32)
        return [np.concatenate([empty, *(found[index] for index in own)], 1) for own in numbers]

    def _require_finite(
        self, scores: Float[np.ndarray, "depths count"], depths: Sequence[int], name: str
    ) -> None:
        self.not_finite |= set(compress(depths, ~np.isfinite(scores).all(1)))
        require(
            self.lenient or not self.not_finite,
            f"The model's scores on {name} are not finite at {min(self.not_finite, default=0)} "
            "loop(s). Its weights are damaged, or its state overflows: try fewer loops, or an "
            "earlier checkpoint.",
        )

    def _each_window(
        self, windows: list[Window], name: str, run: Callable[[Batch, int], list[Passes]]
    ) -> Iterator[tuple[int, PackedRow, Float[np.ndarray, "depths width channels"]]]:
        """Each window's number, its row, and what `run` gave for that row."""
        if not windows:
            return
        with tqdm(desc=name, total=len(windows), leave=False, disable=None) as progress:

            def collect(rows: list[PackedRow], passes: list[Passes]) -> Iterator:
                values = np.concatenate(jax.device_get(passes))
                for number, row in enumerate(rows):
                    yield from ((index, row, values[:, number]) for index in row.windows)
                    progress.update(len(row.windows))

            # Reading a batch late lets the host pack the next one while the devices work.
            running = []
            for rows in self._batches(windows):
                running.append((rows, self._start(rows, run)))
                if len(running) > 1:
                    yield from collect(*running.pop(0))
            for last in running:
                yield from collect(*last)

    def _batches(self, windows: list[Window]) -> Iterator[list[PackedRow]]:
        # A user's code may mix tokens without attention, where no mask keeps windows apart.
        share = not self.model.config.own_code and self.model.config.visibility == "causal"
        share = share and not self._follows_prompts
        longest = max(len(window.tokens) - 1 for window in windows)
        width = min(bucket(max(longest * (2 if share else 1), NARROWEST_ROW)), self.length)
        size = whole_shards(self.mesh, self.batch_size or self.default_rows(width))
        # One pass keeps two numbers for each slot after every loop, until the host has read them.
        row = scoring_row_bytes(self.model.config, self.mesh, width, self._keeps_keys)
        row += 8 * width * self.depths[-1]
        needed = size // row_shards(self.mesh) * row + held_bytes(self.model)
        require_memory(needed, self.mesh, f"scoring {size} x {width:,} tokens", LESS_MEMORY)
        rows = pack(windows, width, share)
        while batch := list(islice(rows, size)):
            yield batch + [PackedRow(width)] * (size - len(batch))

    def _start(
        self, rows: list[PackedRow], run: Callable[[Batch, int], list[Passes]]
    ) -> list[Passes]:
        arrays = [row.arrays() for row in rows]
        batch = {name: np.stack([row[name] for row in arrays]) for name in arrays[0]}
        if all(row.is_chain for row in rows):
            del batch["ends"]  # With no mask, attention can use a fused kernel.
        self.model.check({"inputs": np.maximum(batch["inputs"], batch["targets"])}, None)
        with jax.set_mesh(self.mesh):
            return run(place_batch(batch, self.mesh), max(len(row.slots) for row in rows))

    def _score(self, batch: Batch, count: int) -> list[Passes]:
        deepest = self.depths[-1]
        if self._runs_each_depth:
            plans = (self.plan or Plan.fixed(depth, deepest) for depth in self.depths)
            return [score_plan(self.model, batch, count, plan, self.exit) for plan in plans]
        wanted = np.isin(np.arange(1, deepest + 1), self.depths)
        return [score_depths(self.model, batch, count, wanted)]


def _distinct(groups: Sequence[Sequence[Window]]) -> tuple[list[Window], Groups]:
    """The windows without repeats, and each group's numbers among them."""
    known: dict[tuple[bytes, int], tuple[int, Window]] = {}
    numbers = [
        [known.setdefault((w.tokens.tobytes(), w.scored), (len(known), w))[0] for w in group]
        for group in groups
    ]
    return [window for _, window in known.values()], numbers


def _summed(
    values: Float[np.ndarray, "depths count"], groups: Groups
) -> Float[np.ndarray, "depths groups"]:
    places = np.fromiter(chain.from_iterable(groups), int)
    owners = np.repeat(np.arange(len(groups)), np.fromiter(map(len, groups), int))
    return np.stack([np.bincount(owners, own[places], len(groups)) for own in values])


def _mask(batch: Batch) -> Bool[Array, "batch length keys"] | None:
    if "ends" not in batch:
        return None
    columns = jnp.arange(batch["ends"].shape[1])
    return columns[:, None] < batch["ends"][:, None]


@jax.jit
def score_depths(
    model: LoopedTransformer, batch: Batch, count: Int[Array, ""], wanted: Bool[Array, " depths"]
) -> Passes:
    """The first `count` slots at each depth that is `wanted`."""
    spec = RunSpec(Plan.fixed(len(wanted)), mask=_mask(batch))

    def read(state: PyTree) -> Slots:
        return _read(model, model.features(state, batch, spec), batch, count)

    slots, _ = read_by_depth(model, batch, len(wanted), read, wanted, mask=spec.mask)
    return jax.lax.with_sharding_constraint(slots, PartitionSpec())  # for any host to read


@jax.jit
def score_plan(
    model: LoopedTransformer, batch: Batch, count: Int[Array, ""], plan: Plan, exit: Exit | None
) -> Passes:
    prompts = batch["prefix"] if model.config.cache_sharing == "last" else None
    spec = RunSpec(plan, exit, mask=_mask(batch), live=batch["live"], prompt_lengths=prompts)
    output = model.forward(batch, spec)
    depths = [] if output.exit_loops is None else [output.exit_loops.mean(0)[..., None]]
    slots = _read(model, output.features, batch, count)
    slots = jnp.concatenate([slots, *depths], axis=-1)[None]
    return jax.lax.with_sharding_constraint(slots, PartitionSpec())


@functools.partial(jax.jit, static_argnames="readouts")
def _record(
    model: LoopedTransformer,
    batch: Batch,
    count: Int[Array, ""],
    plan: Plan,
    readouts: tuple[Readout, ...],
) -> Passes:
    spec = RunSpec(plan, mask=_mask(batch))
    read = functools.partial(_read, model, batch=batch, count=count)
    values = trace_readouts(model, readouts, batch, spec, batch["columns"], read)
    return jax.lax.with_sharding_constraint(values, PartitionSpec())


def _read(model: LoopedTransformer, features: Hidden, batch: Batch, count: Int[Array, ""]) -> Slots:
    model = model.for_chunks()

    def read(features: Hidden, targets: Int[Array, "batch chunk"]) -> Slots:
        logits = model.logits(features)
        return jnp.stack([-cross_entropy(logits, targets), logits.argmax(-1) != targets], -1)

    scored = take_columns(features, batch["columns"])
    return in_chunks(read, model.config.classes, scored, batch["targets"], count=count)


def depths_of(model: LoopedTransformer, loops: int | Sequence[int] | None) -> list[int]:
    depths = np.ravel(model.loops if loops is None else loops).tolist()
    require(depths, "loops is empty. Name a depth, or leave it out for the trained one.")
    for depth in depths:
        require_counts(1, loops=depth)
    return sorted(set(depths))


def describe_settings(settings: Mapping[str, Any]) -> str:
    windows = f", in windows of up to {n:,} tokens" if (n := settings.get("max_length")) else ""
    return f"Computed in {settings['dtype']}, from weights in {settings['param_dtype']}{windows}."
