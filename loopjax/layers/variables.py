"""Lets a user's module draw random numbers and change its variables, as it would outside a loop.

Flax does both by changing a module in place, which a scan forbids and a checkpoint forgets. So a
model holds no random streams, and each call runs on a copy that is given them and then read back.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from loopjax.errors import UserError, require
from loopjax.layers.parameters import buffers, trainable
from loopjax.layers.scope import Change, Records, Scope

Module = TypeVar("Module")
# The metadata under which a buffer knows its name in the model.
NAME = "saved_as"


@dataclasses.dataclass(frozen=True)
class NoKeyOutsideTraining:
    """Stands where a module kept `nnx.Rngs`, or one stream of them."""

    is_stream: bool

    def __call__(self) -> None:
        raise UserError(
            "A block or cell drew a random number in a call that has no key. Draw only where "
            "context.rngs is not None, or give the call a key."
        )

    def __getattr__(self, stream: str) -> Any:
        if stream.startswith("_"):
            raise AttributeError(stream)
        return lambda *arguments, **options: self()


def adopt(model: nnx.Module) -> None:
    """Takes the random streams out of a new model, and tells each buffer its name."""
    for module, name, value in list(_attributes(model)):
        if isinstance(value, nnx.Rngs | nnx.RngStream):
            is_stream = isinstance(value, nnx.RngStream)
            setattr(module, name, nnx.static(NoKeyOutsideTraining(is_stream)))
    for name, variable in buffers(model).items():
        variable.set_metadata(NAME, name)


@contextmanager
def working_copy(module: Module, scope: Scope) -> Iterator[Module]:
    """The copy draws from the scope's key, and the changes to its buffers become records."""
    if not isinstance(module, nnx.Module):
        yield module
        return
    copy = jax.tree.map(lambda x: x, module)
    before = {name: variable.get_raw_value() for name, variable in buffers(copy).items()}
    weights = trainable(copy)
    if (rngs := scope.rngs) is None:
        copy.eval()
    else:
        _seed(copy, rngs)
    yield copy

    for name, value in trainable(copy).items():
        require(
            weights.get(name, value) is value,
            f"{type(module).__name__} assigns to {name}, which would be lost. Keep what changes "
            "in a loopjax.Buffer, and assign to its [...].",
        )
    for name, variable in buffers(copy).items():
        is_saved = name in before and NAME in variable.get_metadata()
        change = change_to(variable, before[name]) if is_saved else None
        if change is not None and scope.rows is not None:
            changes = {variable.get_metadata(NAME): Change(change, jnp.ones(()))}
            scope.records += Records(changes=changes)


def change_to(variable: nnx.Variable, before: Array) -> Float[Array, "*shape"] | None:
    """None if nothing has been assigned to it."""
    if variable.get_raw_value() is before:
        return None
    # Float32 cannot tell a large count from the next.
    kind = jnp.int32 if jnp.issubdtype(variable.dtype, jnp.integer) else jnp.float32
    return jax.lax.stop_gradient(jnp.float32(kind(variable[...]) - kind(before)))


def _seed(copy: nnx.Module, rngs: nnx.Rngs) -> None:
    """A block within a cell has the cell's streams already, and now gets its own."""
    for module, name, value in list(_attributes(copy)):
        if isinstance(value, NoKeyOutsideTraining | nnx.Rngs | nnx.RngStream):
            is_stream = isinstance(value, nnx.RngStream) or value == NoKeyOutsideTraining(True)
            fresh = nnx.Rngs(rngs())
            setattr(module, name, nnx.data(fresh.default if is_stream else fresh))


def _attributes(root: nnx.Module) -> Iterator[tuple[nnx.Module, str, Any]]:
    for _, module in nnx.iter_modules(root):
        for name, value in vars(module).items():
            yield module, name, value
