"""What the trainer and the analyses need of any looped network."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from loopjax.errors import UserError, require
from loopjax.halting.readouts import Readout, ReadoutLike, make_exit
from loopjax.model.config import ModelConfig
from loopjax.model.cross_entropy import cross_entropy
from loopjax.model.output import Output
from loopjax.model.spec import Batch, RunSpec, spec_of
from loopjax.model.weights_mesh import moved_to, on_mesh_of
from loopjax.recurrence.loop import Edit, Observer, Outcome
from loopjax.recurrence.observers import as_pytree, require_loops_named
from loopjax.recurrence.plan import Plan, resolve_plan


class Network(nnx.Module):
    """Subclass this, set `loops` to the trained depth, and write `run` and `read`.

    A batch is a dict with `inputs`, and for a loss `targets` and `weights`.
    """

    loops: int
    # Set on a trained or loaded language model.
    tokenizer: Any = None
    # Set on one that came with a generation_config.json, or was trained from one that did.
    generation_config: Any = None
    # Likewise, where its config.json names Python files for `transformers`.
    remote_code: Any = None
    # Set on a trained or loaded ARC model: which task each identifier stands for.
    arc_tasks: Any = None
    # A teacher is given its student's batch, and runs as it would alone.
    is_teacher: bool = False

    def run(
        self, batch: Batch, plan: Plan, edit: Edit | None = None, observe: Observer | None = None
    ) -> Outcome:
        """Makes the first state and hands it to `loopjax.loop`."""
        raise NotImplementedError

    def read(self, state: PyTree, batch: Batch) -> Float[Array, "batch *positions classes"]:
        """Float32 logits from the state after any iteration."""
        raise NotImplementedError

    @property
    def shares_prefix(self) -> bool:
        """Whether a short run is the start of a long one, so that one pass gives every depth."""
        return True

    def losses(self, state: PyTree, batch: Batch) -> Float[Array, "batch *positions"]:
        """Cross-entropy in nats at each position, summed over its targets if it has several."""
        losses = cross_entropy(self.read(state, batch), batch["targets"])
        return losses.reshape(*batch["weights"].shape, -1).sum(-1)

    def check(self, batch: Batch, loops: int | None) -> None:
        """Raises UserError for a call that has no meaning. Traced values go unchecked."""

    def check_readout(self, readout: Readout) -> None:
        """Raises UserError if the network cannot stop by `readout`."""
        raise UserError(
            "Readouts need loopjax's own transformer. A network of your own can stop early with "
            "loopjax.loop(..., until=...)."
        )

    def forward(self, batch: Batch, spec: RunSpec) -> Output:
        """A pass without its logits."""
        return Output.of(self.run(batch, spec.plan, spec.edit, spec.observe))

    def with_logits(self, output: Output, batch: Batch) -> Output:
        return dataclasses.replace(output, logits=self.read(output.state, batch))

    def output(
        self, batch: Batch, plan: Plan, edit: Edit | None = None, observe: Observer | None = None
    ) -> Output:
        """What a call gives, for an objective. Return its `side_terms(weights)` with your own."""
        spec = spec_of(batch, plan).but(edit=edit, observe=observe)
        return self.with_logits(self.forward(batch, spec), batch)

    def __call__(
        self,
        inputs: ArrayLike | Sequence,
        *,
        loops: int | None = None,
        schedule: Sequence[float] | None = None,
        plan: Plan | None = None,
        edit: Edit | None = None,
        observe: Observer | None = None,
        key: PRNGKeyArray | None = None,
        state: PyTree = None,
        segments: Int[ArrayLike, "batch length"] | None = None,
        positions: Int[ArrayLike, "batch length"] | None = None,
        readout: ReadoutLike | None = None,
        threshold: float | None = None,
        delay: int = 0,
        decide_at: Int[ArrayLike, "#batch"] | None = None,
        prefix: Int[ArrayLike, "#batch"] | None = None,
        identifiers: Int[ArrayLike, " batch"] | None = None,
        causal_routing: bool = True,
        capture: str | Sequence[str] = (),
    ) -> Output:
        """The compiled forward pass, at the trained depth unless told another.

        Args:
            inputs: Token ids as [batch, length], embeddings as [batch, length, width], or what a
                network of your own reads.
            loops: The depth.
            schedule: Step sizes that sum to 1, one for each iteration.
            plan: A `Plan`, such as `Plan.until_converged`, in place of those two.
            edit: Changes the state after each iteration, as `Swap` does.
            observe: Chooses what is kept of each iteration, as `Trace` does.
            key: Draws the first state, in a model that starts from noise, and turns on dropout.
            state: Gives the first state.
            segments: Tokens attend only within their own segment.
            positions: Each token's position, if not its column.
            readout: A rule by which each token leaves the loop, such as "entropy".
            threshold: What the readout's score must reach.
            delay: How many loops after that the token leaves.
            decide_at: One position in each row, whose readout stops the whole row.
            prefix: Under prefix visibility, how many tokens open each row and see one another.
                Under `cache_sharing="last"`, how many are the prompt, which by default is all.
            identifiers: In a model that has them, the learned vector that opens each row.
            causal_routing: With False, a cell that routes its tokens does so as in training, where
                later tokens may change earlier logits.
            capture: The names of values to keep from every loop and layer, such as
                "attention_map".
        """
        config = getattr(self, "config", None)
        capture = (capture,) if isinstance(capture, str) else tuple(capture)
        require(
            isinstance(config, ModelConfig) or not capture,
            "capture needs loopjax's own transformer. In a network of your own, use an observer.",
        )
        with on_mesh_of(self) as mesh:
            inputs = _as_array(inputs)
            given = {"inputs": inputs, "state": state, "segments": segments, "positions": positions}
            batch = {name: value for name, value in given.items() if value is not None}
            if identifiers is not None:
                has = getattr(config, "identifiers", 0)
                require(has, "identifiers has no effect: this model has none.")
                batch["identifiers"] = _as_array(identifiers)
            require_loops_named(
                config.groups if isinstance(config, ModelConfig) else None, edit, observe
            )
            hooks = as_pytree(edit), as_pytree(observe)
            batch, plan, key, (edit, observe) = moved_to(mesh, (batch, plan, key, hooks))
            if plan is None:  # Spare iterations would show in what is observed.
                spare = observe is None and not capture
                plan, loops = resolve_plan(self.loops, loops, schedule, spare)
            else:
                require(
                    loops is None and schedule is None,
                    "A plan already sets the loops, so it cannot be combined with loops= or "
                    "schedule=. Leave out plan=, or leave out those two.",
                )
                loops = None if isinstance(plan.loops, jax.core.Tracer) else int(plan.loops)
            self.check(batch, loops)
            if exit := make_exit(readout, threshold, delay):
                self.check_readout(exit.readout)
            if decide_at is not None:
                require(exit, "decide_at has no effect without a readout.")
                columns = deciding_positions(decide_at, *inputs.shape[:2])
                exit = dataclasses.replace(exit, decide_at=columns)  # type: ignore[type-var, arg-type]
            if not causal_routing:
                require(
                    getattr(config, "routes", False),
                    "causal_routing=False has no effect: this model has no router of tokens.",
                )
                require(
                    not (exit or self.is_teacher),
                    "causal_routing=False cannot be used here. Routing is always causal when "
                    "tokens exit early or when the model is a teacher. Leave out "
                    "causal_routing=False.",
                )
            prompts = None
            if prefix is not None:
                batch["prefix"] = _prefix_lengths(self, prefix, *inputs.shape[:2])
                if getattr(config, "cache_sharing", None) == "last":
                    prompts = batch["prefix"]
            if key is not None:
                require(
                    not isinstance(key, int),
                    "key must be a JAX random key, not an integer. Make one with "
                    "jax.random.key(0).",
                )
                batch["keys"] = jax.random.split(key, len(inputs))
            # A network of one's own finds `state` and `keys` in its batch.
            spec = RunSpec(plan, exit, edit, observe, batch.get("state"), keys=batch.get("keys"))
            spec = spec.but(capture=capture, causal_routing=causal_routing, prompt_lengths=prompts)
            return _compiled_output(self, batch, spec).up_to(loops)


def _as_array(given: ArrayLike | Sequence) -> Any:
    return given if isinstance(given, jax.Array) else np.asarray(given)


def hand_on(source: Network, derived: Network) -> None:
    """Gives a network that is made from another all that goes with the weights."""
    derived.tokenizer, derived.generation_config = source.tokenizer, source.generation_config
    derived.remote_code, derived.arc_tasks = source.remote_code, source.arc_tasks


def as_teacher(network: Network) -> Network:
    copy = jax.tree.map(lambda x: x, network)
    copy.is_teacher = True
    return copy


def _prefix_lengths(network: Any, given: ArrayLike, rows: int, length: int) -> Int[Array, " rows"]:
    config = getattr(network, "config", None)
    require(
        getattr(config, "visibility", None) == "prefix"
        or getattr(config, "cache_sharing", None) == "last",
        "prefix has no effect unless model.visibility is 'prefix', or cache_sharing is 'last'.",
    )
    counts = given if isinstance(given, jax.core.Tracer) else np.asarray(given)
    require(
        counts.shape in ((), (rows,))
        and np.issubdtype(counts.dtype, np.integer)
        and (isinstance(counts, jax.core.Tracer) or 0 <= counts.min() <= counts.max() <= length),
        f"prefix must be a count of tokens from 0 to {length}, or one for each of the {rows} rows.",
    )
    return jnp.broadcast_to(counts, rows)


def deciding_positions(given: ArrayLike, rows: int, length: int) -> Int[np.ndarray, " rows"]:
    """One for each row, counted from the start."""
    at = np.asarray(given)
    require(
        at.shape in ((), (rows,))
        and np.issubdtype(at.dtype, np.integer)
        and -length <= at.min() <= at.max() < length,
        f"decide_at must be one position, or one for each of the {rows} rows, within the "
        f"length of {length}.",
    )
    return np.broadcast_to(at % length, rows).astype(np.int32)


@jax.jit
def _compiled_output(network: Network, batch: Batch, spec: RunSpec) -> Output:
    output = network.with_logits(network.forward(batch, spec), batch)
    return dataclasses.replace(output, features=None)  # type: ignore[arg-type]
