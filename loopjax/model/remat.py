"""What a loop keeps for its backward pass. Whatever it does not keep is computed again."""

import functools
from collections.abc import Callable

import jax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

BLOCK_INPUT, PRODUCT = "block_input", "product"


def _keeping(*names: str) -> Callable[[Callable], Callable]:
    policy = jax.checkpoint_policies.save_only_these_names(*names)
    return functools.partial(jax.checkpoint, prevent_cse=False, policy=policy)


REMAT = {
    "none": None,
    "products": _keeping(PRODUCT),
    "block": _keeping(BLOCK_INPUT),
    "loop": _keeping(),
}


def kept(x: Array) -> Array:
    """Marks a result that `remat='products'` keeps, so that no weight is multiplied again."""
    return checkpoint_name(x, PRODUCT)
