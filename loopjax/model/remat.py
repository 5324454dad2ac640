"""What a loop keeps for its backward pass. Whatever it does not keep is computed again."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

BLOCK_INPUT, PRODUCT = "block_input", "product"

_named = jax.checkpoint_policies.save_only_these_names


def _is_cudnn_attention(primitive: Any, *operands: Any, **options: Any) -> bool:
    """What its backward pass needs cannot be named from outside, as splash attention's can."""
    return primitive.name.startswith("dot_product_attention_fwd")


def _keeping(policy: Callable[..., bool]) -> Callable[[Callable], Callable]:
    return functools.partial(jax.checkpoint, prevent_cse=False, policy=policy)


REMAT = {
    "none": None,
    "products": _keeping(
        jax.checkpoint_policies.save_from_both_policies(_named(PRODUCT), _is_cudnn_attention)
    ),
    "block": _keeping(_named(BLOCK_INPUT)),
    "loop": _keeping(_named()),
}


def kept(x: Array) -> Array:
    """Marks a result that `remat='products'` keeps, so that no weight is multiplied again."""
    return checkpoint_name(x, PRODUCT)
