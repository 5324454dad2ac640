"""The four checks. Each compares the model with itself, run in another way."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from loopjax.analysis.checks.subject import Subject, batch_for
from loopjax.errors import UserError, listing
from loopjax.layers.block import NoCache
from loopjax.layers.parameters import named_parameters, with_parameters
from loopjax.model.cost import empty_cache
from loopjax.model.dtypes import reconfigured
from loopjax.model.network import Batch, Network
from loopjax.model.spec import RunSpec, objective_batch
from loopjax.model.transformer import LoopedTransformer
from loopjax.recurrence.plan import Plan
from loopjax.training.objectives.terms import (
    Objective,
    Terms,
    call_objective,
    first_carry,
    require_side_terms,
    run,
    with_side_losses,
)

# As shares of the largest logit. Unseen tokens change no bit; another order of sums changes a few.
SAME_PROGRAM, ROUNDING = 1e-6, 1e-4
MOST_CUTS = 12


class Finding(NamedTuple):
    # None where the check does not apply.
    passed: bool | None
    detail: str


def causality(subject: Subject) -> Finding:
    if skipped := _not_causal(subject.model):
        return skipped
    model, batch, plan = subject.model, subject.batch, subject.plan
    whole, length = _outputs(model, batch, plan), batch["inputs"].shape[1]
    cuts = np.linspace(max(1, _prefix(model, batch)), length - 1, MOST_CUTS).astype(int)
    for cut in np.unique(cuts[cuts < length]):
        inputs = np.array(batch["inputs"])
        inputs[:, cut:] = (inputs[:, cut:] + 1) % model.config.vocab_size  # type: ignore[attr-defined]
        pair = whole, _outputs(model, {**batch, "inputs": inputs}, plan)
        change = _change(*jax.tree.map(lambda x, cut=cut: x[:, :cut], pair))
        if not change <= SAME_PROGRAM:
            return Finding(
                False,
                f"Tokens from position {cut} on change an earlier logit or exit gate, by "
                f"{change:.2g} of the largest. Look for a mean, norm or top-k over positions.",
            )
    return Finding(True, "No later token changes an earlier logit.")


def cache(subject: Subject) -> Finding:
    if skipped := _not_causal(subject.model):
        return skipped
    model, batch, plan = subject.model, subject.batch, subject.plan
    start = max(batch["inputs"].shape[1] // 3, _prefix(model, batch), 1)
    unpacked = {name: x for name, x in batch.items() if name not in ("segments", "positions")}
    try:
        full = _as_generated(model, unpacked, plan, start)
        decoded = _decoded(model, unpacked, plan, start)
    except NoCache:
        return Finding(
            None, "Your own attention layer keeps no KV cache, so the model cannot generate."
        )
    except UserError as refusal:
        return Finding(False, str(refusal))
    if (change := _change(full, decoded)) <= ROUNDING:
        return Finding(True, "Cached decoding equals the full pass.")
    return Finding(
        False,
        f"Cached decoding differs from the full pass, by {change:.2g} of the largest logit. Only "
        "loopjax.Attention may mix tokens, and it must be given its block's context and cache.",
    )


def rows(subject: Subject) -> Finding:
    model, batch, plan = subject.model, subject.batch, subject.plan
    # The first row comes last, and its companions are other ones.
    inputs = np.array(batch["inputs"])[::-1].copy()
    inputs[:-1] = np.roll(inputs[0], 1, axis=0)
    other = {name: x[::-1] if np.ndim(x) else x for name, x in batch.items()} | {"inputs": inputs}
    first = jax.tree.map(lambda x: x[0], _outputs(model, batch, plan))
    last = jax.tree.map(lambda x: x[-1], _outputs(model, other, plan))
    if (change := _change(first, last)) <= ROUNDING:
        return Finding(True, "No row depends on the others in its batch.")
    return Finding(
        False,
        f"A row's logits depend on its batch, by {change:.2g} of the largest. Look for a mean or "
        "a norm over the batch.",
    )


def gradients(subject: Subject) -> Finding:
    model, batch, plan, objective, trained = subject
    if isinstance(model, LoopedTransformer) and model.config.cache_budget:
        model = reconfigured(model, cache_sharing="none")
    batch = batch_for(objective, batch)
    moves = jax.device_get(_gradient_sizes(model, batch, plan, objective or _everything, trained))
    for fault, names in (
        ("have a gradient that is not finite", [n for n in trained if not np.isfinite(moves[n])]),
        ("get no gradient", [n for n in trained if moves[n] == 0]),
    ):
        if names:
            return Finding(False, f"These parameters {fault}: {listing(names)}.")
    return Finding(True, f"All {len(trained)} trained parameters get a gradient.")


CHECKS = {check.__name__: check for check in (causality, cache, rows, gradients)}


def _not_causal(model: Network) -> Finding | None:
    if not isinstance(model, LoopedTransformer):
        return Finding(None, "A network of your own has no order of tokens, and no cache.")
    if model.config.visibility == "bidirectional":
        return Finding(None, "Under bidirectional visibility, every token sees all others.")
    return None


def _prefix(model: Any, batch: Batch) -> int:
    return int(np.max(batch.get("prefix", 0))) if model.config.visibility == "prefix" else 0


def _change(a: PyTree, b: PyTree) -> float:
    """NaN if either is not finite."""
    pairs = zip(*jax.device_get((jax.tree.leaves(a), jax.tree.leaves(b))), strict=True)
    return float(np.max([np.abs(x - y).max() / max(np.abs(x).max(), 1e-30) for x, y in pairs]))


@jax.jit
def _outputs(model: Network, batch: Batch, plan: Plan) -> tuple[Array, Array | None]:
    """Logits and gate logits, by row and position."""
    output = model.output(batch, plan, None, None)
    return output.logits, jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), output.gate_logits)


def _as_generated(model: Any, batch: Batch, plan: Plan, start: int) -> Array:
    """Under the last loop's cache, logits depend on where the prompt ends."""
    if model.config.cache_sharing == "last":
        batch = objective_batch(
            batch, RunSpec(plan, prompt_lengths=jnp.full(len(batch["inputs"]), start))
        )
    return _outputs(model, batch, plan)[0]


@functools.partial(jax.jit, static_argnames="start")
def _decoded(
    model: LoopedTransformer, batch: Batch, plan: Plan, start: int
) -> Float[Array, "batch length *outputs"]:
    """A prefill of `start` tokens, and then one token at a time."""
    inputs, (count, length) = batch["inputs"], batch["inputs"].shape[:2]
    empty = empty_cache(model.config, count, length, plan.max_loops)
    first = model.forward({**batch, "inputs": inputs[:, :start]}, RunSpec(plan), empty)
    model = model.prepared(plan)

    def feed(held: Any, at: Array) -> tuple[Any, Array]:
        token = {"inputs": inputs[:, at][:, None], "positions": jnp.full((count, 1), at)}
        output = model.forward(token, RunSpec(plan, continues=True), held)
        return output.cache, output.features[:, 0]

    later = jax.lax.scan(feed, first.cache, jnp.arange(start, length))[1].swapaxes(0, 1)
    return model.head_output(jnp.concatenate([first.features, later], 1))


def _gradient_sizes(
    model: Network, batch: Batch, plan: Plan, objective: Objective, trained: list[str]
) -> Mapping[str, Array]:
    def loss(moving: dict[str, Array], every: dict[str, Array]) -> Array:
        network, keys = with_parameters(model, every | moving), jax.random.split(key, count)
        given = objective_batch(batch, RunSpec(plan, keys=keys, causal_routing=False))
        teacher = None
        if "teacher" in inspect.signature(objective).parameters:
            teacher = jax.tree.map(lambda x: jax.lax.stop_gradient(1.1 * x), network)
        carry = first_carry(objective, network, given)
        terms, _ = call_objective(objective, network, given, key, carry, teacher)
        require_side_terms(network, given, terms)
        return with_side_losses(terms)["loss"].total

    @jax.jit
    def sizes(every: dict[str, Array]) -> dict[str, Array]:
        found = jax.grad(loss)({name: every[name] for name in trained}, every)
        return {name: jnp.abs(x).sum() for name, x in found.items()}

    key, count = jax.random.key(0), len(batch["inputs"])
    return sizes(named_parameters(model))


def _everything(model: Network, batch: Batch, key: Array) -> Terms:
    """With no objective to go by, a parameter is in use if any output depends on it."""
    output, weights = run(model, batch, batch["plan"]), batch["weights"]
    gates = 0 if output.gate_logits is None else output.gate_logits.sum()
    total = (model.losses(output.state, batch) * weights).sum() + gates
    return {"loss": (total, weights.sum()), **output.side_terms(weights)}
