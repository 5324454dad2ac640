"""A network's arrays under our own dotted names, which is how they are sharded and saved."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import jax
from flax import nnx
from jaxtyping import Array, Int

from loopjax.layers.int8 import Int8Matrix

Parameters = dict[str, Array]
Module = TypeVar("Module")

# A seed has a stream of keys for the first weights, and one for the steps of training.
INIT_STREAM, STEP_STREAM = 0, 1


# A parameter's logical axes, which parallel/sharding.py maps to those of the mesh.
Axes = tuple[str | None, ...]
# What a parameter is, for the optimizer and for LoRA.
Role = Literal[
    "matrix",  # A hidden matrix [inputs, outputs], or a stack of them.
    "vectors",  # Rows that are looked up or added, such as an embedding.
    "readout",  # A head.
    "rows",  # Vectors of which a batch uses so few that the others must not decay.
    "step_scale",
    "adapter",
]


class Buffer(nnx.Variable):
    """An array that has no gradient. It is sharded, saved and resumed with the weights.

    A block or a cell may assign to it in training. Every pass of a step sees the value that the
    step began with, and the step ends with the mean of what was assigned. Make one as
    `Buffer(first_value)`, with `axes=` if it has logical axes. With `step_size=`, each number
    moves by just that much in a step, in the direction of the mean.
    """


def _is_buffer(part: Any) -> bool:
    """Any variable that is no parameter, such as the statistics of `nnx.BatchNorm`."""
    return isinstance(part, nnx.Variable) and not isinstance(part, nnx.Param | nnx.RngState)


def skeleton_of(make: Callable[..., Module], *arguments: Any) -> Module:
    """What `make(*arguments, rngs)` would give, with shapes in place of arrays."""
    return jax.eval_shape(lambda: make(*arguments, nnx.Rngs(0)))


def _dotted(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def parameter_name(path: tuple) -> str:
    # Flax's wrapper around each array is not part of the name.
    return _dotted(path).removesuffix(".value")


def named_parameters(network: Any) -> Parameters:
    """Names look like `groups.0.blocks.1.attention.query.kernel`."""
    return {parameter_name(path): leaf for path, leaf in jax.tree.leaves_with_path(network)}


def parts_by_name(network: Any, kind: Any) -> dict[str, Any]:
    """Its outermost variables or layers of this kind."""
    parts = jax.tree.leaves_with_path(network, is_leaf=lambda x: isinstance(x, kind))
    return {_dotted(path): part for path, part in parts if isinstance(part, kind)}


def buffers(network: Any) -> dict[str, nnx.Variable]:
    parts = jax.tree.leaves_with_path(network, is_leaf=_is_buffer)
    return {parameter_name(path): part for path, part in parts if _is_buffer(part)}


def trainable(network: Any) -> Parameters:
    """`named_parameters`, without the buffers."""
    parts = jax.tree.leaves_with_path(network, is_leaf=_is_buffer)
    return {parameter_name(path): part for path, part in parts if not _is_buffer(part)}


def with_parameters(network: Module, parameters: Mapping[str, Any]) -> Module:
    """A copy of `network`, which may hold mere shapes, with every array taken from `parameters`."""
    return jax.tree.map_with_path(lambda path, _: parameters[parameter_name(path)], network)


def draw_parameters(
    make: Callable[[nnx.Rngs], Any], seed: int, layouts: Mapping[str, jax.sharding.Sharding]
) -> Parameters:
    """The first values of the parameters that have `layouts`, born sharded."""

    def draw(seed: Int[Array, ""]) -> Parameters:
        key = jax.random.fold_in(jax.random.key(seed), INIT_STREAM)
        every = named_parameters(make(nnx.Rngs(key)))
        return {name: every[name] for name in layouts}

    return jax.jit(draw, out_shardings=dict(layouts))(seed) if layouts else {}


def count_parameters(network: Any) -> int:
    """Of a network or its parameters, which may be mere shapes."""
    leaves = jax.tree.leaves(network, is_leaf=lambda x: isinstance(x, Int8Matrix))
    return sum(leaf.size for leaf in leaves)
