"""The sizes and options of the one model class."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

from loopjax.errors import require
from loopjax.limits import MOST_BLOCKS
from loopjax.model.parts import ShippedCell, resolve, with_defaults
from loopjax.settings import Settings

# These choose how the work is done, and not what it computes.
EXECUTION = ("dtype", "attention", "remat")

# What a loop applies besides its blocks, at the values that apply nothing.
PLAIN = {
    "loops": 1,
    "groups": 1,
    "injection": "none",
    "modulation": "none",
    "gate": "none",
    "step_scale": None,
    "local_slots": 0,
    "global_slots": 0,
    "loop_norm": False,
    "coda_norm": False,
}


@dataclasses.dataclass(frozen=True)
class ModelConfig(Settings):
    """An embedding, `prelude` blocks, `groups` loops of `blocks` blocks, `coda` blocks and a head.

    Args:
        vocab_size: With 0, it follows the tokenizer or the task.
        context: The default training length, and the limit of generation, scoring and learned
            positions.
        width, heads: The size of the residual stream, and the number of query heads.
        kv_heads: By default there are as many as `heads`. Fewer give grouped queries.
        head_size, ffn_width: By default these are `width / heads` and 4 times `width`.
        prelude, coda: The blocks that run once before the loop, and once after it.
        groups, blocks: The number of loops, one after another, and the blocks in each.
        loops: The trained depth.
        cell: The rule of one iteration: a shipped name, or your subclass of `loopjax.Cell`.
        block: `mixer` mixes positions with a feed-forward layer. You may also give your own class.
        options: The keys that the cell or the block declares, set as `model.options.NAME`.
        visibility: Which other tokens a token attends to.
        cache_sharing: Whether an iteration reads its own keys and values, the first iteration's, or
            those of one of N slots that the iterations take in turn.
        positions: How a token knows its place.
        rotary_base, rotary_pairs: The base of the rotary frequencies, and which channels form a
            pair.
        rotary_scaling: Llama 3's scaling, as (factor, low, high, original context). A pair that
            turns fewer than `low` times in the original context is slowed by `factor`, one that
            turns more than `high` times is unchanged, and those between are blended.
        ffn: The activation of the feed-forward layer.
        bias, qk_bias: Whether all of a block's linear maps have biases, or only the queries and
            keys.
        attention_bias: Biases in attention alone: on queries, keys and values as in Qwen2, or on
            its output too.
        attention_gate: Whether a sigmoid gate multiplies attention's output.
        qk_norm, qk_norm_gains, qk_norm_eps: An RMS norm on each head's queries and keys. Its eps is
            `norm_eps` by default.
        qk_norm_order: Qwen3 has that norm before the rotation.
        value_tables: The distinct layers that add a vector for each token's id to their values.
            True means every other one, the last included.
        norm, norm_eps, norm_gains: The norms of the residual stream. Without gains, they have no
            weights.
        norm_placement: `sandwich` also normalises each update, and `sandwich_sum` each sum. `post`
            normalises the sums alone, and has no final norm.
        loop_norm, coda_norm: Whether the final norm is also applied after each iteration, or before
            the coda.
        injection: How the loop's input enters each iteration. It is added, or joined to the state
            by a matrix (`adapter`), or added as the state decays, as in Parcae. With any of these,
            the state starts at zero.
        adapter_bias: Whether the adapter has a bias.
        state_std: If this is above 0, training draws the first state with this deviation.
        embedding_scale, tie_head: What multiplies the embeddings, and whether the head shares them.
        outputs: The shape of the logits, if they are not over the vocabulary.
        softmax: `stablemax` makes probabilities proportional to 1 + v for a logit v from 0, and to
            1 / (1 - v) below. Losses, readouts and sampling follow it. A call's `logits` are v.
        registers: Positions in front of each row, which have a state but no token and no logits.
            They need bidirectional attention, and states and edits count them as positions.
        identifiers, identifier_width: The number and the size of the learned vectors that a row's
            registers can start from. The size is `width` by default, and the rest starts at zero.
        modulation: Scales and gates each looped block by its time and step size, as in LoopFormer,
            or by the index of its iteration.
        modulation_init: With `zero`, a modulated block starts as the identity.
        modulation_scale: Multiplies the time, size or index before its sinusoids.
        gate: `linear` and `mlp` give an exit logit after each iteration. `router` also returns the
            sum of the states, weighted by the chance of stopping at each.
        step_scale: The first value, before a softplus, of a learned scale for each iteration's
            updates.
        local_slots, global_slots: The size of each loop's memory bank, and of the one that all
            share.
        memory_gate, memory_gate_bias, memory_norm_eps: The gates and norms through which they are
            read.
        lora_rank: The rank of an adapter on every matrix of the blocks.
        lora_loops: The first N iterations each have adapters of their own, with offsets to gains
            and biases, and later ones use the last. With 0, all share one set.
        lora_blocks: With `loop`, the prelude and the coda have no adapters.
        lora_layers: With `shipped`, a block of your own has adapters only in loopjax's layers, such
            as `Attention`.
        init_std, embedding_std: The deviation of the first weights. For a matrix it is 1 /
            sqrt(inputs) by default.
        residual_init: Weights that write to the stream start smaller by sqrt(2n), where n counts
            block passes. With `blocks` or `loop_norm` it counts distinct blocks. With `zero` they
            start at zero.
        dtype: The type of matmuls. `auto` is bfloat16 on TPUs and on NVIDIA GPUs from Ampere on,
            and otherwise float32.
        attention: The kernel. `auto` takes `splash` on a TPU and `cudnn` on a GPU where it can.
        remat: What the backward pass keeps: one state for each iteration (`loop`), one for each
            `block`, the results of matmuls with weights (`products`), or everything (`none`).
            Unless you set it, the trainer chooses.
    """

    section = "model"

    vocab_size: int = 0
    context: int = 256
    width: int = 128
    heads: int = 4
    kv_heads: int | None = None
    head_size: int | None = None
    ffn_width: int | None = None

    prelude: int = 0
    groups: int = 1
    blocks: int = 2
    coda: int = 0
    loops: int = 4
    block: Callable | Literal["mixer"] | None = None

    positions: Literal["rotary", "learned", "none"] = "rotary"
    rotary_base: float = 10000.0
    rotary_pairs: Literal["halves", "adjacent"] = "halves"
    ffn: Literal["gelu", "gelu_tanh", "relu", "half_relu_squared", "swiglu"] = "gelu"
    bias: bool = False
    qk_bias: bool = False
    qk_norm: bool = False

    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-6
    norm_placement: Literal["pre", "sandwich", "sandwich_sum", "post"] = "pre"
    loop_norm: bool = False
    coda_norm: bool = False

    injection: Literal["none", "add", "adapter", "decay"] = "none"
    adapter_bias: bool = False
    state_std: float = 0.0
    embedding_scale: float = 1.0
    tie_head: bool = True
    outputs: tuple[int, ...] = ()

    modulation: Literal["none", "time_and_step", "iteration"] = "none"
    gate: Literal["none", "linear", "mlp", "router"] = "none"
    step_scale: float | None = None
    local_slots: int = 0
    global_slots: int = 0
    memory_gate_bias: float = 0.0
    memory_norm_eps: float = 1e-5

    init_std: float | None = None
    embedding_std: float = 0.02
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    attention: Literal["auto", "xla", "splash", "cudnn"] = "auto"
    remat: Literal["loop", "block", "products", "none"] = "loop"

    modulation_init: Literal["normal", "zero"] = "normal"
    residual_init: Literal["passes", "blocks", "zero"] = "passes"
    memory_gate: Literal["vector", "scalar"] = "vector"
    rotary_scaling: tuple[float, ...] = ()
    attention_bias: Literal["none", "qkv", "all"] = "none"
    qk_norm_order: Literal["after_rotary", "before_rotary"] = "after_rotary"
    cell: Callable | ShippedCell | None = None
    options: Any = None
    visibility: Literal["causal", "bidirectional", "prefix"] = "causal"
    cache_sharing: Literal["none", "first"] | int = "none"
    modulation_scale: float = 1.0
    lora_rank: int = 0
    lora_loops: int = 0
    lora_blocks: Literal["all", "loop"] = "all"
    lora_layers: Literal["all", "shipped"] = "all"
    norm_gains: bool = True
    softmax: Literal["softmax", "stablemax"] = "softmax"
    registers: int = 0
    identifiers: int = 0
    identifier_width: int | None = None
    attention_gate: bool = False
    qk_norm_gains: bool = True
    qk_norm_eps: float | None = None
    value_tables: bool | tuple[int, ...] = False

    def check(self) -> None:
        object.__setattr__(self, "options", with_defaults(self.options, self.declared_options))
        self._check_attention()
        self._check_registers()
        require(
            self.norm_placement != "post"
            or not (self.loop_norm or self.coda_norm or self.modulation != "none"),
            "With model.norm_placement='post' no norm comes before a layer or after the blocks, "
            "and loop_norm, coda_norm and modulation each need one.",
        )
        require(
            self.cell is None or self.injection == "none",
            "The cell in model.cell makes its own use of the loop's input, which is step.source. "
            "Set model.injection to 'none'.",
        )
        self.at_least(1, "context", "width", "heads", "kv_heads", "head_size", "ffn_width")
        self.at_least(1, "groups", "blocks", "loops")
        self.at_least(0, "vocab_size", "prelude", "coda", "local_slots", "global_slots")
        self.at_least(0, "state_std", "norm_eps", "init_std", "embedding_std", "modulation_scale")
        self.at_least(1, "rotary_base")
        self.at_least(0, "lora_rank", "lora_loops")
        require(
            self.lora_rank or (self.lora_loops, self.lora_blocks) == (0, "all"),
            "model.lora_loops and model.lora_blocks have no effect without model.lora_rank.",
        )
        require(
            (blocks := self.block_passes(1)) <= MOST_BLOCKS,
            f"The model has {blocks:,} distinct blocks, past the limit of {MOST_BLOCKS:,}. Lower "
            "model.groups or model.blocks.",
        )
        require(
            self.head_size or self.width % self.heads == 0,
            f"model.heads ({self.heads}) must divide model.width ({self.width}), "
            "unless model.head_size is set.",
        )
        require(
            self.heads % self.key_heads == 0,
            f"model.kv_heads ({self.kv_heads}) must divide model.heads ({self.heads}).",
        )
        require(
            self.positions != "rotary" or self.head_width % 2 == 0,
            f"Rotary positions need an even head size, not {self.head_width}: "
            "change model.width, model.heads or model.head_size.",
        )
        require(not (self.outputs and self.tie_head), "model.outputs needs model.tie_head=False.")
        require(
            not self.state_std or self.injection != "none" or hasattr(self.cell_type, "inject"),
            "model.state_std needs model.injection: without it the state starts as the input.",
        )
        self.at_least(0, "qk_norm_eps")
        for key in () if self.qk_norm else ("qk_norm_order", "qk_norm_gains", "qk_norm_eps"):
            is_unset = getattr(self, key) == getattr(ModelConfig, key)
            require(is_unset, f"model.{key} needs model.qk_norm=True.")
        tables = self.layers_with_value_tables
        require(
            len(set(tables)) == len(tables) and all(0 <= layer < blocks for layer in tables),
            f"model.value_tables is True, or distinct layers from 0 to {blocks - 1}, not {tables}.",
        )
        require(
            not self.routes
            or (self.groups, self.visibility, self.cache_budget) == (1, "causal", None),
            "A cell that routes its tokens needs model.groups=1, causal visibility, and "
            "model.cache_sharing 'none' or 'first'.",
        )
        if scaling := self.rotary_scaling:
            require(self.positions == "rotary", "model.rotary_scaling needs rotary positions.")
            require(
                len(scaling) == 4 and min(scaling) > 0 and scaling[1] < scaling[2],
                "model.rotary_scaling is four positive numbers (factor, low, high, original "
                f"context) with low below high, such as (8, 1, 4, 8192), and not {scaling}.",
            )

    def _check_attention(self) -> None:
        budget, causal = self.cache_budget, self.visibility == "causal"
        require(
            budget is None or (budget >= 1 and causal),
            f"model.cache_sharing={budget} must be at least 1, and needs causal visibility: "
            "tokens then run one after another.",
        )
        require(
            causal or self.attention in ("auto", "xla"),
            f"model.attention='{self.attention}' is a causal kernel. Use 'auto'.",
        )

    def _check_registers(self) -> None:
        self.at_least(0, "registers", "identifiers")
        self.at_least(1, "identifier_width")
        require(
            not self.halts_by_row
            or (self.visibility, self.cache_sharing) == ("bidirectional", "none"),
            "Registers, the mixer block, TRM and HRM work on whole rows. They need "
            "model.visibility='bidirectional', and have no model.cache_sharing.",
        )
        require(
            self.block != "mixer" or (self.positions != "rotary" and self.modulation == "none"),
            "model.block='mixer' has no attention to turn, and no modulation. Set model.positions "
            "and model.modulation to 'none'.",
        )
        require(
            not self.identifiers or self.identifier_size <= self.registers * self.width,
            f"An identifier's {self.identifier_size} numbers do not fit in model.registers="
            f"{self.registers}. Raise that.",
        )
        require(
            self.identifier_width is None or self.registers,
            "model.identifier_width has no effect without model.registers.",
        )

    @property
    def cell_type(self) -> Any:
        return resolve(self.cell)

    @property
    def block_type(self) -> Any:
        return resolve(self.block)

    @property
    def own_code(self) -> bool:
        return callable(self.block) or callable(self.cell)

    @property
    def halts_by_row(self) -> bool:
        """Whether a row's positions can only leave the loop together."""
        by_cell = getattr(self.cell_type, "halts_by_row", False)
        return bool(self.registers or self.block == "mixer" or by_cell)

    @property
    def routes(self) -> bool:
        """Whether the cell itself chooses which tokens take each iteration."""
        return getattr(self.cell_type, "routes", False)

    @property
    def depth_limit(self) -> str | None:
        """What it has only for its trained loops, if it cannot run more."""
        return "routers" if self.routes else None if self.step_scale is None else "step scales"

    @property
    def matrix_sides(self) -> list[int]:
        """For each matrix of a shipped block, the side that is not the width."""
        heads = [self.heads] * (2 + self.attention_gate) + [self.key_heads] * 2
        ffn = [self.hidden_width] * (3 if self.ffn == "swiglu" else 2)
        return [count * self.head_width for count in heads] + ffn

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
    def norms_sum(self) -> bool:
        return self.norm_placement in ("sandwich_sum", "post")

    @property
    def declared_options(self) -> dict[str, Any]:
        classes = self.block_type, self.cell_type
        block, cell = (getattr(code, "default_options", {}) for code in classes)
        return {**block, **cell}

    @property
    def cache_budget(self) -> int | None:
        """The slots that iterations take in turn, if they do."""
        return self.cache_sharing if isinstance(self.cache_sharing, int) else None

    @property
    def classes(self) -> int:
        """The logits of one position."""
        return math.prod(self.outputs or (self.vocab_size,))

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def hidden_width(self) -> int:
        return self.ffn_width or 4 * self.width

    @property
    def memory_gate_width(self) -> int:
        return self.width if self.memory_gate == "vector" else 1

    @property
    def reads_schedule(self) -> bool:
        """Whether the sizes of its steps, and not just their number, change what it computes."""
        by_cell = getattr(self.cell_type, "reads_schedule", False)
        return self.modulation == "time_and_step" or by_cell

    @property
    def every_state_answers(self) -> bool:
        """Whether the head can read the state after any iteration."""
        mixes = self.gate == "router" or getattr(self.cell_type, "mixes_states", False)
        return self.groups == 1 and not self.reads_schedule and not mixes

    @property
    def shares_prefix(self) -> bool:
        """Whether a short run is the start of a long one, so that one pass gives every depth."""
        return self.every_state_answers and self.cache_budget is None

    @property
    def resumes(self) -> bool:
        """Whether a pass that starts from another's last state is the rest of that pass."""
        counts = self.modulation != "none" or self.depth_limit or self.lora_loops
        return self.shares_prefix and self.cache_sharing == "none" and not counts

    @property
    def plain_settings(self) -> dict[str, Any]:
        """Changes that leave nothing in the loop but the blocks, and run those once."""
        kept = getattr(self.block_type, "default_options", {})
        options = {name: value for name, value in self.options.items() if name in kept}
        without_cell = {"cell": None, "options": options} if self.cell else {}
        unshared = {} if self.cache_sharing == "none" else {"cache_sharing": "none"}
        return PLAIN | {"state_std": 0.0} | without_cell | unshared

    def block_passes(self, loops: float) -> float:
        return self.prelude + self.groups * self.blocks * loops + self.coda
