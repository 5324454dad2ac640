"""The log-probabilities of a prompt's own tokens, which `echo` asks for, from one plain pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from loopjax.generation.batching import prompt_width
from loopjax.generation.request import Request
from loopjax.generation.state import Alternatives
from loopjax.halting.readouts import Exit
from loopjax.layers.linear import Hidden
from loopjax.model.chunks import in_chunks
from loopjax.model.network import Batch
from loopjax.model.spec import RunSpec
from loopjax.model.transformer import LoopedTransformer
from loopjax.parallel.batches import place_batch
from loopjax.parallel.placement import mesh_of, whole_shards
from loopjax.recurrence.plan import Plan
from loopjax.serving.bodies import MOST_LOGPROBS
from loopjax.serving.errors import not_finite
from loopjax.serving.served import Served

Scores = tuple[Float[Array, "batch width"], Alternatives]


def score_prompt(served: Served, request: Request) -> tuple[list[float], list[dict[int, float]]]:
    """Each token's log-probability and alternatives, from the second token on."""
    mesh, depth, count = mesh_of(served.model), request.options.depth, len(request.prompt) - 1
    shape = whole_shards(mesh, 1), prompt_width([request], served.max_length)
    inputs, targets = np.zeros((2, *shape), np.int32)
    inputs[:, :count], targets[:, :count] = request.prompt[:-1], request.prompt[1:]
    live = np.broadcast_to(np.arange(shape[1]) < count, shape)
    with jax.set_mesh(mesh):
        batch = place_batch({"inputs": inputs, "targets": targets, "live": live}, mesh)
        plan, kept = depth.plan(served.max_loops), min(MOST_LOGPROBS, served.alternatives)
        scores = _scores(served.model, batch, plan, depth.exit, kept)

    own, best = jax.tree.map(lambda x: np.asarray(x)[0, :count], scores)
    if not (np.isfinite(own).all() and np.isfinite(best.log_probs).all()):
        raise not_finite()
    ids, log_probs = (each[:, : request.options.alternatives].tolist() for each in best)
    return own.tolist(), [
        dict(zip(*pair, strict=True)) for pair in zip(ids, log_probs, strict=True)
    ]


@functools.partial(jax.jit, static_argnames="kept")
def _scores(
    model: LoopedTransformer, batch: Batch, plan: Plan, exit: Exit | None, kept: int
) -> Scores:
    output = model.forward({"inputs": batch["inputs"]}, RunSpec(plan, exit, live=batch["live"]))
    model = model.for_chunks()

    def read(features: Hidden, targets: Int[Array, "batch chunk"]) -> Scores:
        # Both come from one array, since clients find a greedy token by comparing them.
        log_probs = jax.nn.log_softmax(model.logits(features))
        best, tokens = jax.lax.top_k(log_probs, kept)
        own = jnp.take_along_axis(log_probs, targets[..., None], axis=-1)[..., 0]
        return own, Alternatives(tokens, best)

    return in_chunks(read, model.config.classes, output.features, batch["targets"])
