"""Held-out machines and traces, each beside a source trace to swap a vector from."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from loopjax.tasks import mealy

SOURCE_CANDIDATES = 16


class Examples(NamedTuple):
    tokens: Int[Array, "examples header+length 4"]
    answers: Int[Array, "examples length 2"]
    states: Int[Array, " examples"]


class Pairs(NamedTuple):
    """A source has its base's machine, and its own start and actions up to the swapped position."""

    tokens: Int[Array, "examples header+length 4"]
    # The base's later actions, executed from the source's state.
    counterfactual: Int[Array, "examples length 2"]
    # Whether that changes the last answer; random machines often forget where they were.
    differs: Bool[Array, " examples"]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4, 6))
def draw_examples(
    states: tuple[int, ...],
    inputs: tuple[int, ...],
    machines: int,
    traces: int,
    length: int,
    position: Int[Array, ""],
    transitions: mealy.Transitions = "permutation",
) -> tuple[Examples, Pairs]:
    """Traces of twice `length` actions, and sources for their first `length` at `position`."""

    def example(machine: mealy.Machine, base: mealy.MachineTrace, key: PRNGKeyArray) -> tuple:
        keys = jax.random.split(key, 1 + SOURCE_CANDIDATES)  # the first drew the base
        answers = mealy.execute(machine, base)

        def source(key: PRNGKeyArray) -> Pairs:
            start, own = mealy.draw_trace(key, machine, length)
            actions = jnp.where(jnp.arange(length) < position, own, base.actions[:length])
            trace = mealy.MachineTrace(start, actions)
            executed = mealy.execute(machine, trace)
            differs = (executed[-1] != answers[length - 1]).any()
            return Pairs(mealy.encode(machine, trace), executed, differs)

        candidates = jax.vmap(source)(keys[1:])
        chosen = jax.tree.map(lambda x: x[candidates.differs.argmax()], candidates)
        return Examples(mealy.encode(machine, base), answers, machine.states), chosen

    held_out = mealy.held_out_examples(states, inputs, machines, traces, length, transitions)
    return jax.vmap(example)(*held_out)
