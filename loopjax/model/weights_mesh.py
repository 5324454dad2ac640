"""A model runs on the mesh that holds its weights, whatever mesh its caller has set."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree


def holding_mesh(tree: PyTree) -> Mesh | None:
    """None for traced arrays, and for those that were never put on a mesh."""
    leaf: Any = next(iter(jax.tree.leaves(tree)), None)
    sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    mesh = sharding.mesh if isinstance(sharding, NamedSharding) else None
    return mesh if isinstance(mesh, Mesh) else None


@contextlib.contextmanager
def on_mesh_of(model: PyTree) -> Iterator[Mesh | None]:
    """Gives the mesh that it set. Weights on no mesh are left to go where JAX sends them."""
    mesh = holding_mesh(model)
    with contextlib.ExitStack() as stack:
        try:
            if mesh is not None:
                stack.enter_context(jax.set_mesh(mesh))
        except ValueError:  # Under the caller's own jit or grad, which chooses the devices.
            mesh = None
        yield mesh


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """Decorates an entry point: under a caller's mesh, every array it made would be bound there."""
    with jax.set_mesh(None):
        yield


def moved_to(mesh: Mesh | None, arguments: PyTree) -> PyTree:
    """Arrays that lie on another mesh are copied to every device of this one."""

    def move(x: Any) -> Any:
        if mesh is None or holding_mesh(x) in (None, mesh):
            return x
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map(move, arguments)
