"""What a network answers after each loop, and when each answer settles."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from loopjax.errors import require
from loopjax.model.network import Network
from loopjax.model.weights_mesh import moved_to, on_mesh_of
from loopjax.recurrence.loop import Edit
from loopjax.recurrence.observers import Trace, as_pytree
from loopjax.recurrence.plan import Plan


def answers_by_loop(
    model: Network, inputs: ArrayLike, loops: int, edit: Edit | None = None
) -> Int[np.ndarray, "loops batch *positions"]:
    """The likeliest class after each iteration of one run. Logits are never stacked.

    In a model of several loops, these are the iterations of the last.

    Args:
        model: Any network.
        inputs: A batch of its inputs, such as token ids.
        loops: How many iterations to run.
        edit: An intervention on the state, such as `Freeze`.
    """
    with on_mesh_of(model) as mesh:
        inputs, edit = moved_to(mesh, (inputs, as_pytree(edit)))
        batch, plan = {"inputs": jnp.asarray(inputs)}, Plan.fixed(loops)
        model.check(batch, loops)
        return np.asarray(_answers(model, batch, plan, edit))


@jax.jit
def _answers(model: Network, batch: dict, plan: Plan, edit: Edit | None) -> Array:
    read = functools.partial(model.read, batch=batch)
    return model.run(batch, plan, edit, Trace(lambda state: read(state).argmax(-1))).observed


def arrival_loops(answers: Int[ArrayLike, "loops *positions"]) -> Int[np.ndarray, "*positions"]:
    """The last loop, from 1, at which each answer changes. It takes the whole run to know.

    Args:
        answers: As `answers_by_loop` gives them.
    """
    answers = np.asarray(answers)
    require(answers.ndim >= 1 and len(answers), "arrival_loops needs one row for each loop.")
    unsettled = np.logical_or.accumulate((answers != answers[-1])[::-1])
    return 1 + unsettled.sum(0)


def frontier_loops(
    accuracy: Float[ArrayLike, "loops positions"], threshold: float = 0.9
) -> Int[np.ndarray, " positions"]:
    """The first loop, from 1, at which each position reaches `threshold`; 0 if none does.

    Args:
        accuracy: Of each position after each loop.
        threshold: The accuracy at which a position counts as solved.
    """
    reached = np.asarray(accuracy) >= threshold
    return np.where(reached.any(0), 1 + reached.argmax(0), 0)
