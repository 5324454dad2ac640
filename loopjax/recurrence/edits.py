"""Interventions on a running loop. Every field is data, so a sweep over one compiles once.

Positions are the leading axes of the state: [batch, length] in a transformer, [batch, rows,
columns] in a convolutional network.
"""

import dataclasses

import jax
from jaxtyping import ArrayLike, Bool, Int, PyTree

from loopjax.recurrence.loop import At
from loopjax.recurrence.observers import Capture, choose, in_loop
from loopjax.recurrence.plan import Plan


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Swap:
    """After `iteration`, the positions marked in `where` take their vectors from `source`.

    Args:
        source: Another run's state.
        where: The positions that change.
        iteration: One for all, or one for each position.
        loop: Which of a model's loops, from 0. None means every one.
    """

    source: PyTree
    where: Bool[ArrayLike, "*positions"]
    iteration: Int[ArrayLike, "*#positions"]
    loop: int | None = None

    def __call__(self, carry: None, at: At, old: PyTree, new: PyTree) -> tuple[None, PyTree]:
        now = in_loop(at, self.loop) & (at.iteration == self.iteration)
        return carry, choose(now & self.where, self.source, new)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Reset:
    """After `iteration`, the marked positions return to their own vectors of iteration `to`.

    Args:
        where: The positions that change.
        iteration, to: One for all, or one for each position. Iteration 0 is the first state.
        loop: Which of a model's loops, from 0. None means every one.
    """

    where: Bool[ArrayLike, "*positions"]
    iteration: Int[ArrayLike, "*#positions"]
    to: Int[ArrayLike, "*#positions"]
    loop: int | None = None

    def init(self, state: PyTree, plan: Plan) -> PyTree:
        return state

    def __call__(self, carry: PyTree, at: At, old: PyTree, new: PyTree) -> tuple[PyTree, PyTree]:
        earlier = choose(at.iteration == 1, old, carry)  # each loop has its own iteration 0
        earlier = Capture(self.to)(earlier, at, new)
        return earlier, Swap(earlier, self.where, self.iteration, self.loop)(None, at, old, new)[1]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Freeze:
    """Each position marked in `where` (default: all) holds the vector it has after `iteration`.

    Its layers still run, so other positions read fresh keys and values of the held vector.

    Args:
        iteration: One for all, or one for each position.
        where: The positions that are held.
        loop: Which of a model's loops, from 0. None means every one.
    """

    iteration: Int[ArrayLike, "*#positions"]
    where: Bool[ArrayLike, "*#positions"] = True
    loop: int | None = None

    def __call__(self, carry: None, at: At, old: PyTree, new: PyTree) -> tuple[None, PyTree]:
        held = in_loop(at, self.loop) & (at.iteration > self.iteration)
        return carry, choose(held & self.where, old, new)
