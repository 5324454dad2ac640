"""Objectives: `(model, batch, key) -> {name: (sum, weight)}`, with the trained one named `loss`.

Returning sums rather than means keeps gradients exact over micro-batches and devices. The trainer
adds two entries to the batch: `plan`, this step's depth, and `keys`, one for each example. `key`
is the same for all examples.
"""

from collections.abc import Callable, Mapping

from jaxtyping import Array, Float, PRNGKeyArray

from loopjax.model.network import Batch, Network

Scalar = Float[Array, ""]
Terms = Mapping[str, tuple[Scalar, Scalar]]
Objective = Callable[[Network, Batch, PRNGKeyArray], Terms]
