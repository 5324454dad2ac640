"""Checksums of sharded arrays that do not depend on the mesh. Orbax keeps none for array data."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Shaped, UInt32

_ODD_MULTIPLIER = 0x45D9F3B


def checksums(tree: PyTree) -> dict[str, int]:
    """One for each array, under its path. A change to any one value always changes it."""
    # An array at a time: given the whole tree, the CPU compiler makes a second copy of it.
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): int(_checksum(values))
        for path, values in jax.tree.leaves_with_path(tree)
    }


@jax.jit
def _checksum(values: Shaped[Array, "..."]) -> UInt32[Array, ""]:
    words = values.view(f"uint{min(32, 8 * values.dtype.itemsize)}").astype(jnp.uint32)
    # Without this one-to-one mixing, opposite flips of the same bit in two values would cancel.
    words = (words ^ (words >> 16)) * _ODD_MULTIPLIER
    return (words ^ (words >> 16)).sum(dtype=jnp.uint32)
