"""The rule of one iteration."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from loopjax.errors import require
from loopjax.layers.block import Block, holds_shipped_block
from loopjax.layers.experts import Experts
from loopjax.layers.linear import Hidden
from loopjax.layers.lora import add_adapters
from loopjax.layers.parameters import parts_by_name
from loopjax.model.config import ModelConfig
from loopjax.model.iteration import Iteration
from loopjax.model.mechanism import Injection, Weights
from loopjax.recurrence.plan import Plan


def _within_mechanisms(run_blocks: Callable[..., Hidden]) -> Callable[..., Hidden]:
    """Mechanisms act before the blocks and the loop's norm after, once for an outermost call."""

    @functools.wraps(run_blocks)
    def wrapped(cell: "Cell", x: Hidden, step: Iteration, *args: Any, **kwargs: Any) -> Hidden:
        if step.is_open:
            return run_blocks(cell, x, step, *args, **kwargs)
        return step.close(run_blocks(cell, step.open(x), step, *args, **kwargs))

    return wrapped


class Cell(nnx.Module):
    """One loop's weights, and how its state starts, advances and is read.

    Subclass it, and name the class in `model.cell`. As it stands, the state starts as the loop's
    input and goes through the blocks. A state is any pytree of arrays that begin [batch, length].

    Args:
        config: The model's settings. The cell's own keys are in `config.options`.
        rngs: Draws the first weights.
    """

    # The cell's own config keys, which are set as `model.options.NAME`.
    default_options: ClassVar[Mapping[str, Any]] = {}
    # Whether it reads `step.tick`, so that a short run is not the start of a long one.
    reads_schedule: ClassVar[bool] = False
    # Whether the loop ends in the sum of its states, weighted by the gate, and not in the last.
    mixes_states: ClassVar[bool] = False
    # Whether its gate speaks for a whole row, so that no token can leave alone.
    halts_by_row: ClassVar[bool] = False
    # Whether it runs its blocks on tokens of its own choice, and its gate says when each leaves.
    routes: ClassVar[bool] = False
    # Whether its loss depends on the batch as a whole, so that the trainer must not split that.
    couples_rows: ClassVar[bool] = False
    # One that it always has, in place of `model.injection`.
    own_injection: ClassVar[Injection | None] = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # It may be the class's own, or come from a mixin that is no cell.
        cls.run_blocks = _within_mechanisms(cls.run_blocks)  # type: ignore[method-assign]

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.blocks = make_blocks(config, config.blocks, rngs, looped=True)

    def start(self, source: Hidden, keys: PRNGKeyArray | None) -> PyTree:
        """The first state, from the loop's input and, if the call has them, a key for each row."""
        injection = self.config.injection_mechanism
        return source if injection is None else injection.start(self, source, keys)

    def __call__(self, state: PyTree, step: Iteration) -> PyTree:
        """The state after one more iteration."""
        injection = self.config.injection_mechanism
        x = state if injection is None else injection(self, state, step.source)
        return self.run_blocks(x, step)

    def read(self, state: PyTree) -> Hidden:
        """What the next loop, the coda and the readouts see of a state."""
        return state

    def with_noise(self, state: PyTree, keys: PRNGKeyArray, deviation: float) -> PyTree:
        """The state with normal noise, from a key for each row, by which a puzzle's samples differ.

        As it stands, every array of floats gets it. A cell of several states may pass on only one.
        """

        def noisy(index: int, x: Array) -> Array:
            if not jnp.issubdtype(x.dtype, jnp.floating):
                return x
            draw = jax.vmap(lambda k: jax.random.normal(jax.random.fold_in(k, index), x.shape[1:]))
            return (x + deviation * draw(keys)).astype(x.dtype)

        arrays, structure = jax.tree.flatten(state)
        return jax.tree.unflatten(structure, [noisy(index, x) for index, x in enumerate(arrays)])

    def gate_logit(
        self, state: PyTree, iteration: Int[Array, ""], loops: Int[Array, ""]
    ) -> Float[Array, "batch length"] | None:
        """The logit of stopping after `iteration` of `loops`, in a cell that has an exit gate."""
        gate = self.config.gate_mechanism
        return None if gate is None else gate(self, self.read(state), iteration, loops)

    @_within_mechanisms
    def run_blocks(self, x: Hidden, step: Iteration, blocks: Iterable | None = None) -> Hidden:
        """`x` through the cell's blocks, or through others. Call it as often as you like."""
        for block in self.blocks if blocks is None else blocks:
            x = step.apply(block, x)
        return x

    def prepare(self, plan: Plan) -> None:
        """Called on a copy that will run `plan` alone, to compute ahead what it can."""

    @classmethod
    def shared(cls, config: ModelConfig, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        """Weights that all of a model's loops share. They become attributes of `step.model`."""
        return {}

    @classmethod
    def remembered(cls, config: ModelConfig) -> Mapping[str, Any]:
        """The name and the type of each number that it keeps in the cache, by `step.remember`."""
        return {}

    @classmethod
    def gradient_share(cls, config: ModelConfig) -> float:
        """The share of an iteration's FLOPs that the backward pass goes through."""
        return 1.0

    @classmethod
    def mean_depth(cls, config: ModelConfig, loops: float) -> float:
        """How many of `loops` iterations a token is expected to take."""
        return loops

    @classmethod
    def has_gate(cls) -> bool:
        return cls.gate_logit is not Cell.gate_logit


def cell_class(config: ModelConfig) -> type[Cell]:
    return config.cell_type or Cell


def make_cell(config: ModelConfig, rngs: nnx.Rngs) -> Cell:
    """`model.cell`, or else the plain cell, with the weights of each mechanism that it holds."""
    kind = cell_class(config)
    require(
        isinstance(kind, type) and issubclass(kind, Cell),
        f"model.cell must be a subclass of loopjax.Cell, not {kind!r}.",
    )
    require(
        config.gate == "none" or not kind.has_gate(),
        f"{kind.__name__} has a gate of its own. Set model.gate to 'none'.",
    )
    cell = kind(config, rngs)
    require(
        hasattr(cell, "config"),
        f"{kind.__name__}.__init__ must call super().__init__(config, rngs).",
    )
    _complete_those_made_by_hand(cell, config, rngs)
    for mechanism in config.mechanisms:
        for name, weights in mechanism.weights(config, rngs).items():
            require(
                not hasattr(cell, name),
                f"Your cell already has a part named '{name}', and the config needs that name "
                "for a part that it adds. Rename yours.",
            )
            setattr(cell, name, weights)
    return cell


def make_shared(config: ModelConfig, rngs: nnx.Rngs) -> Weights:
    """The weights that all of a model's loops share, by name."""
    shared: Weights = {**cell_class(config).shared(config, rngs)}
    _complete_those_made_by_hand(nnx.Dict(shared), config, rngs)
    for mechanism in config.mechanisms:
        shared |= mechanism.shared_weights(config, rngs)
    return shared


def make_blocks(config: ModelConfig, count: int, rngs: nnx.Rngs, *, looped: bool) -> nnx.List:
    kind = config.block_type or Block
    blocks = (kind(config, rngs) for _ in range(count))
    return _complete(blocks, config, rngs, looped, adapts=looped or config.lora_blocks == "all")


def _complete(
    blocks: Iterable, config: ModelConfig, rngs: nnx.Rngs, looped: bool, adapts: bool
) -> nnx.List:
    """Gives new blocks what the config adds to each."""
    completed = []
    for block in blocks:
        require(
            not config.experts or parts_by_name(block, Experts),
            f"{type(block).__name__} ignores model.experts. Keep the feed-forward layer of "
            "loopjax.Block, or give it a loopjax.Experts.",
        )
        if looped and (config.applies_to == "all" or holds_shipped_block(block)):
            for mechanism in config.mechanisms:
                mechanism.join_block(block, config, rngs)
        block.is_complete = True
        completed.append(block)
    if config.lora_rank and adapts:
        for block in completed:
            add_adapters(block, config, rngs, looped)
    return nnx.List(completed)


def _complete_those_made_by_hand(holder: nnx.Module, config: ModelConfig, rngs: nnx.Rngs) -> None:
    """Only the outermost ones: a block of a user's may hold a shipped one."""
    if not callable(config.cell):
        return
    found: dict[tuple, nnx.Module] = {}
    for path, module in nnx.iter_modules(holder):
        if isinstance(module, Block) or type(module) is config.block_type:
            found[path] = module
    outermost = [
        x for path, x in found.items() if not any(path[:n] in found for n in range(len(path)))
    ]
    new = [block for block in outermost if not hasattr(block, "is_complete")]
    _complete(new, config, rngs, looped=True, adapts=config.applies_to == "all")


def prepared(cell: Cell, plan: Plan) -> Cell:
    """A copy that serves one plan."""
    copy = jax.tree.map(lambda x: x, cell)
    copy.prepare(plan)
    for mechanism in cell.config.mechanisms:
        mechanism.prepare(copy, plan)
    return copy
