"""The settings of the one model class. Its layers and the families declare their own keys."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from loopjax.errors import UserError, require
from loopjax.layers.attention_keys import AttentionKeys
from loopjax.layers.block import BlockKeys
from loopjax.limits import MOST_BLOCKS, MOST_POSITIONS
from loopjax.model.mechanism import Gate, Injection, Mechanism
from loopjax.model.options import code_named, declared_options, shipped, with_defaults
from loopjax.registry import registered
from loopjax.settings import Loops, Unread, build

# These choose how the work is done, and not what it computes.
EXECUTION = ("dtype", "narrow_stream", "attention", "remat")
Blocks = Annotated[int, Field(ge=0, le=MOST_BLOCKS)]
Positions = Annotated[int, Field(ge=0, le=MOST_POSITIONS)]


@dataclasses.dataclass(frozen=True)
class ModelConfig(*registered("keys", "KEYS").values(), BlockKeys):  # type: ignore[misc]
    """An embedding, `prelude` blocks, `groups` loops of `blocks` blocks, `coda` blocks and a head.

    A key that nothing would read is refused.

    Args:
        vocab_size: With 0, it follows the tokenizer or the task.
        context: The default training length, and the limit of generation, scoring and learned
            positions.
        prelude, coda: The blocks that run once before the loop, and once after it.
        groups, blocks: The number of loops, one after another, and the blocks in each.
        loops: The trained depth.
        cell: The rule of one iteration: a shipped name, or your subclass of `loopjax.Cell`.
        block: What the loop, prelude and coda are made of: a shipped name, or your own class.
        options: The keys that the cell or the block declares, set as `model.options.NAME`.
        cache_sharing: Whether an iteration reads its own keys and values, the first iteration's, or
            those of one of N slots that the iterations take in turn. With `last`, a prompt reads
            its own, and each later token reads those of the last iteration.
        value_tables: The distinct layers that add a vector for each token's id to their values.
            True means every other one, the last included.
        loop_norm, coda_norm: Whether the final norm is also applied after each iteration, or before
            the coda.
        injection: How the loop's input enters each iteration. It is added (`add`), or joined to the
            state by a matrix (`adapter`), or added as the state decays (`decay`). `orthogonal` is
            `decay` with the state's part along the input removed first. With any of these, the
            state starts at zero. `unit_sum` adds the two at a length of 1 each, and its state
            starts as the input.
        state_std: If this is above 0, training draws the first state with this deviation.
        gate: `linear` and `mlp` give an exit logit after each iteration. `router` also returns the
            sum of the states, weighted by the chance of stopping at each.
        embedding_scale, tie_head: What multiplies the embeddings, and whether the head shares them.
        embedding_std: The deviation of the first embeddings.
        logit_scale: If set, each logit has a learned factor. That is a weight which starts at this
            value and is divided by it, so a smaller value learns faster.
        outputs: The shape of the logits, if they are not over the vocabulary.
        softmax: `stablemax` makes probabilities proportional to 1 + v for a logit v from 0, and to
            1 / (1 - v) below. Losses, readouts and sampling follow it. A call's `logits` are v.
        registers: Positions in front of each row, which have a state but no token and no logits.
            They need bidirectional attention, and states and edits count them as positions.
        identifiers, identifier_width: The number and the size of the learned vectors that a row's
            registers can start from. The size is `width` by default, and the rest starts at zero.
        residual_init: Weights that write to the stream start smaller by sqrt(2n), where n counts
            block passes. With `blocks` or `loop_norm` it counts distinct blocks. With `zero` they
            start at zero.
        narrow_stream: Whether the loop's blocks hand on the residual stream in `dtype`, and not in
            float32. In bfloat16 that moves half the bytes, and rounds each sum.
        remat: What the backward pass keeps: one state for each iteration (`loop`), one for each
            `block`, the results of matmuls with weights (`products`), or everything (`none`).
            Unless you set it, the trainer chooses.
    """

    vocab_size: Positions = 0
    context: Annotated[Positions, Field(ge=1)] = 256
    _: dataclasses.KW_ONLY
    prelude: Blocks = 0
    groups: Annotated[Blocks, Field(ge=1)] = 1
    blocks: Annotated[Blocks, Field(ge=1)] = 2
    coda: Blocks = 0
    loops: Loops = 4
    cell: Callable | str | None = None
    block: Callable | str | None = None
    options: Any = None
    cache_sharing: Literal["none", "first", "last"] | int = "none"
    value_tables: bool | tuple[int, ...] = False
    loop_norm: bool = False
    coda_norm: bool = False
    injection: str = "none"
    state_std: NonNegativeFloat = 0.0
    gate: str = "none"
    embedding_scale: float = 1.0
    embedding_std: NonNegativeFloat = 0.02
    tie_head: bool = True
    logit_scale: Annotated[float | None, Field(gt=0)] = None
    outputs: tuple[Annotated[Positions, Field(ge=1)], ...] = ()
    softmax: Literal["softmax", "stablemax"] = "softmax"
    registers: Annotated[NonNegativeInt, Field(le=2**16)] = 0
    identifiers: Positions = 0
    identifier_width: Annotated[int | None, Field(ge=1, le=2**16)] = None
    residual_init: Literal["passes", "blocks", "zero"] = "passes"
    narrow_stream: bool = False
    remat: Literal["loop", "block", "products", "none"] = "loop"

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        # For settings that no user has just chosen: those that nothing would read are dropped.
        unread = _unread(values)
        return build(cls, "model", {key: x for key, x in values.items() if key not in unread})

    def changed(self, **changes: Any) -> Self:
        """A copy with these keys set, and without those that nothing would then read."""
        return self.of(vars(self) | changes)

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        is_own = callable(values["model.cell"]) or callable(values["model.block"])
        if not (is_own and values["model.applies_to"] == "shipped"):  # Stored code may read any.
            yield from super().unread(values)
        cell, block = (code_named(key, values[f"model.{key}"]) for key in ("cell", "block"))
        declared = {f"model.options.{name}" for name in declared_options(cell, block)}
        options = {key for key in values if key.startswith("model.options.")}
        yield options - declared, "on this cell and block"
        if cell:
            yield (
                ["model.injection"],
                "with model.cell, which reads the loop's input as step.source",
            )
        injects = (
            getattr(cell, "own_injection", None) if cell else values["model.injection"] != "none"
        )
        if not injects:
            yield ["model.state_std"], "without injection, as the state starts as the loop's input"
        if not values["model.registers"]:
            yield ["model.identifier_width"], "without model.registers"
        if values["model.loop_norm"] and not values["model.coda"]:
            yield ["model.coda_norm"], "with model.loop_norm and no coda"
        if not getattr(block, "attends", True):
            names = AttentionKeys.__annotations__.keys() - {"visibility"} | {"value_tables"}
            yield [f"model.{name}" for name in names], "on a block that has no attention"
        yield [f"model.{name}" for name in getattr(block, "unread_keys", ())], "on this block"

    def check(self) -> None:
        object.__setattr__(self, "options", with_defaults(self.options, self.declared_options))
        for key, reason in _unread(vars(self)).items():
            if getattr(self, key) != getattr(ModelConfig, key):
                raise UserError(f"model.{key} has no effect {reason}. Leave it out.")
        super().check()
        self._check_loop()
        self._check_whole_rows()
        require(not (self.outputs and self.tie_head), "model.outputs needs model.tie_head=False.")
        require(
            (blocks := self.block_passes(1)) <= MOST_BLOCKS,
            f"The model has {blocks:,} distinct blocks, past the limit of {MOST_BLOCKS:,}. Lower "
            "model.groups or model.blocks.",
        )
        tables = self.layers_with_value_tables
        require(
            len(set(tables)) == len(tables) and all(0 <= layer < blocks for layer in tables),
            "model.value_tables must be True, or a list of distinct layer numbers from 0 to "
            f"{blocks - 1}, not {tables}.",
        )

    def _check_loop(self) -> None:
        budget, causal = self.cache_budget, self.visibility == "causal"
        require(
            budget is None or (budget >= 1 and causal),
            f"model.cache_sharing={budget} cannot be used. The number must be at least 1, and the "
            "model must have model.visibility='causal', because this kind of sharing runs the "
            "tokens one after another. Change those keys, or leave out model.cache_sharing.",
        )
        require(
            self.norm_placement != "post" or not (self.loop_norm or self.coda_norm),
            "With model.norm_placement='post' no norm comes after the blocks, so model.loop_norm "
            "and model.coda_norm cannot be used. Set both to False.",
        )
        require(
            self.cache_sharing != "last" or self.visibility != "bidirectional",
            "model.cache_sharing='last' applies only to tokens that are generated after a "
            "prompt. A model with model.visibility='bidirectional' generates none, so leave out "
            "model.cache_sharing.",
        )
        require(
            not (self.routes and any(self.windows)),
            "In a cell that routes its tokens, a token sees only the other tokens that the router "
            "chose, so a sliding window cannot be applied. Leave out model.windows.",
        )
        has_own_or_first = self.cache_sharing in ("none", "first")
        require(
            not self.routes or (self.groups == 1 and causal and has_own_or_first),
            "A cell that routes its tokens needs model.groups=1, causal visibility, and "
            "model.cache_sharing 'none' or 'first'.",
        )
        for mechanism in self.mechanisms:
            mechanism.check(self)

    def _check_whole_rows(self) -> None:
        require(
            not self.halts_by_row
            or (self.visibility, self.cache_sharing) == ("bidirectional", "none"),
            "This model must see the whole sequence at once, because its registers, its cell or "
            "its block need that. Set model.visibility='bidirectional', and leave out "
            "model.cache_sharing.",
        )
        require(
            self.attends or self.positions != "rotary",
            "This block has no attention for rotary positions to act on. Set model.positions to "
            "'none' or 'learned'.",
        )
        require(
            not self.identifiers or self.identifier_size <= self.registers * self.width,
            "Each identifier's vector is stored in the model's registers. The vector has "
            f"{self.identifier_size} numbers, but model.registers={self.registers} gives room for "
            f"only {self.registers * self.width}. Raise model.registers.",
        )

    @property
    def cell_type(self) -> Any:
        return code_named("cell", self.cell)

    @property
    def block_type(self) -> Any:
        return code_named("block", self.block)

    @property
    def own_code(self) -> bool:
        return callable(self.block) or callable(self.cell)

    @property
    def declared_options(self) -> dict[str, Any]:
        return declared_options(self.cell_type, self.block_type)

    @property
    def injection_mechanism(self) -> Injection | None:
        if self.injection == "none":
            return getattr(self.cell_type, "own_injection", None)
        return shipped("injection", "INJECTIONS", self.injection)

    @property
    def gate_mechanism(self) -> Gate | None:
        return None if self.gate == "none" else shipped("gate", "GATES", self.gate)

    @property
    def mechanisms(self) -> list[Mechanism]:
        """Those that its cells hold, in the order in which their weights are drawn."""
        by_key = registered("cell", "MECHANISMS")
        asked = [by_key[key] for key in by_key if getattr(self, key) != getattr(ModelConfig, key)]
        every = self.injection_mechanism, *asked, self.gate_mechanism
        return [mechanism for mechanism in dict.fromkeys(every) if mechanism]

    @property
    def has_gate(self) -> bool:
        return self.gate != "none" or bool(self.cell and self.cell_type.has_gate())

    @property
    def attends(self) -> bool:
        return getattr(self.block_type, "attends", True)

    @property
    def has_fixed_length(self) -> bool:
        """Whether its blocks have weights for each position."""
        return getattr(self.block_type, "has_fixed_length", False)

    @property
    def halts_by_row(self) -> bool:
        """Whether a row's positions can only leave the loop together."""
        by_cell = getattr(self.cell_type, "halts_by_row", False)
        return bool(self.registers or self.has_fixed_length or by_cell)

    @property
    def routes(self) -> bool:
        """Whether the cell itself chooses which tokens take each iteration."""
        return getattr(self.cell_type, "routes", False)

    @property
    def mixes_states(self) -> bool:
        """Whether a loop ends in the sum of its states, weighted by the gate."""
        parts = self.cell_type, self.gate_mechanism
        return any(getattr(part, "mixes_states", False) for part in parts)

    @property
    def reads_schedule(self) -> bool:
        """Whether the sizes of its steps, and not just their number, change what it computes."""
        by_cell = getattr(self.cell_type, "reads_schedule", False)
        return by_cell or any(mechanism.reads_schedule(self) for mechanism in self.mechanisms)

    @property
    def depth_limit(self) -> str | None:
        """What it has only for its trained loops, if it cannot run more."""
        limits = (mechanism.depth_limit for mechanism in self.mechanisms)
        return "routers" if self.routes else next(filter(None, limits), None)

    @property
    def every_state_answers(self) -> bool:
        """Whether the head can read the state after any iteration."""
        return self.groups == 1 and not (self.reads_schedule or self.mixes_states)

    @property
    def shares_prefix(self) -> bool:
        """Whether a short run is the start of a long one, so that one pass gives every depth."""
        return self.every_state_answers and self.cache_budget is None

    @property
    def resumes(self) -> bool:
        """Whether a pass that starts from another's last state is the rest of that pass."""
        counts = any(mechanism.counts_iterations for mechanism in self.mechanisms)
        are_alike = not (counts or self.routes or self.lora_loops)
        return self.shares_prefix and self.reads_own_keys and are_alike

    @property
    def reads_own_keys(self) -> bool:
        """Whether each iteration does, among tokens that are read together."""
        return self.cache_sharing in ("none", "last")

    @property
    def cache_budget(self) -> int | None:
        """The slots that iterations take in turn, if they do."""
        return self.cache_sharing if isinstance(self.cache_sharing, int) else None

    @property
    def layers_with_value_tables(self) -> tuple[int, ...]:
        layers = int(self.block_passes(1))
        if self.value_tables is True:
            return tuple(range((layers - 1) % 2, layers, 2))
        return self.value_tables or ()

    @property
    def identifier_size(self) -> int:
        return self.identifier_width or self.width

    @property
    def classes(self) -> int:
        """The logits of one position."""
        return math.prod(self.outputs or (self.vocab_size,))

    @property
    def residual_scale(self) -> float:
        """Shrinks the first weights that write to the stream, by how many writes a pass makes."""
        if self.residual_init == "zero":
            return 0.0
        if self.norm_placement == "post":  # The stream cannot grow.
            return 1.0
        parts = self.block_type, *self.mechanisms
        if any(getattr(part, "sizes_updates", False) for part in parts):
            return 1.0
        each_once = self.loop_norm or self.residual_init == "blocks"
        return (2 * self.block_passes(1 if each_once else self.loops)) ** -0.5

    @property
    def plain_settings(self) -> dict[str, Any]:
        """Changes that leave nothing in the loop but the blocks, and run those once."""
        kept = declared_options(None, self.block_type)
        options = {name: value for name, value in self.options.items() if name in kept}
        without_cell = {"cell": None, "options": options} if self.cell else {}
        unshared = {} if self.cache_sharing == "none" else {"cache_sharing": "none"}
        return plain_loop() | {"state_std": 0.0} | without_cell | unshared

    def layer_share(self, is_looped: bool) -> float:
        # Reported losses are summed over a stack's blocks, but averaged over the groups.
        return (self.groups if is_looped else 1) / self.block_passes(1)

    def block_passes(self, loops: float) -> float:
        return self.prelude + self.groups * self.blocks * loops + self.coda


def plain_loop() -> dict[str, Any]:
    """What a loop applies besides its blocks, at the values that apply nothing."""
    switches = "injection", "gate", *registered("cell", "MECHANISMS"), "loop_norm", "coda_norm"
    return {"loops": 1, "groups": 1} | {key: getattr(ModelConfig, key) for key in switches}


def _unread(settings: Mapping[str, Any]) -> dict[str, str]:
    """The keys that nothing would read, each with the reason."""
    defaults = {field.name: field.default for field in dataclasses.fields(ModelConfig)}
    values = {f"model.{key}": value for key, value in {**defaults, **settings}.items()}
    findings = ModelConfig.unread(values)
    return {key.removeprefix("model."): reason for keys, reason in findings for key in keys}
