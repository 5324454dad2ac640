"""The recall network of Bansal et al. (2022): a network of one's own on the shared loop."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

import loopjax
from loopjax.model.network import Batch
from loopjax.recurrence.loop import Edit, Observer, Outcome, Tick
from loopjax_experiments.maze.convolution import Conv, Image

CHANNELS = 3


class RecallNetwork(loopjax.Network):
    """Each iteration sees the maze again, so the state need not remember it."""

    def __init__(self, rngs: nnx.Rngs, width: int = 128, loops: int = 30) -> None:
        conv = functools.partial(Conv, rngs=rngs)
        self.loops = loops
        self.project = conv(CHANNELS, width)
        self.recall = conv(width + CHANNELS, width)
        self.residual = nnx.List([conv(width, width) for _ in range(4)])
        self.head = nnx.List([conv(width, 32), conv(32, 8), conv(8, 2)])

    def run(
        self,
        batch: Batch,
        plan: loopjax.Plan,
        edit: Edit | None = None,
        observe: Observer | None = None,
    ) -> Outcome:
        maze = batch["inputs"]

        def step(state: Image, tick: Tick) -> Image:
            x = self.recall(jnp.concatenate([state, maze], axis=-1))
            for first, second in zip(self.residual[::2], self.residual[1::2], strict=True):
                x = jax.nn.relu(x + second(jax.nn.relu(first(x))))
            return x

        return loopjax.loop(step, jax.nn.relu(self.project(maze)), plan, edit, observe)

    def read(self, state: Image, batch: Batch) -> Float[Array, "batch rows columns 2"]:
        for conv in self.head[:-1]:
            state = jax.nn.relu(conv(state))
        return self.head[-1](state)
