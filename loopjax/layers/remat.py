"""What a loop keeps for its backward pass. Whatever it does not keep is computed again."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

BLOCK_INPUT, PRODUCT = "block_input", "product"

_named = jax.checkpoint_policies.save_only_these_names
_with_a_weight = jax.checkpoint_policies.dots_with_no_batch_dims_saveable


def _is_cudnn_attention(primitive: Any, *operands: Any, **options: Any) -> bool:
    """What its backward pass needs cannot be named from outside, as splash attention's can."""
    return primitive.name.startswith("dot_product_attention_fwd")


def _keeping(policy: Callable[..., bool]) -> Callable[[Callable], Callable]:
    return functools.partial(jax.checkpoint, prevent_cse=False, policy=policy)


def _is_kept(primitive: Any, *operands: Any, **options: Any) -> bool:
    """A user's code marks nothing, so any product with a weight counts too."""
    policies = _named(PRODUCT), _with_a_weight, _is_cudnn_attention
    return any(policy(primitive, *operands, **options) for policy in policies)


keeping_products = functools.partial(jax.checkpoint, policy=_is_kept)
REMAT = {
    "none": None,
    "products": _keeping(_is_kept),
    "block": _keeping(_named(BLOCK_INPUT)),
    "loop": _keeping(_named()),
}
# The same, for what runs once: a block of the prelude or the coda, or a chunk of the head.
REMAT_ONCE: dict[str, Callable | None] = {
    "none": None,
    "products": keeping_products,
    "block": jax.checkpoint,
    "loop": jax.checkpoint,
}


def kept(x: Array) -> Array:
    """Marks a result that `remat='products'` keeps, so that no weight is multiplied again."""
    return checkpoint_name(x, PRODUCT)
