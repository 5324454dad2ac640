"""TRM (Jolicoeur-Martineau 2025) and HRM (Wang et al. 2025): an answer and a latent state.

One iteration is what the papers call a segment. It ends with a head that says whether to halt.
"""

from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from loopjax.errors import require
from loopjax.families.trm.mixer import MixerBlock
from loopjax.layers.linear import Hidden, Linear
from loopjax.layers.parameters import Buffer
from loopjax.model.cell import Cell, make_blocks
from loopjax.model.config import ModelConfig
from loopjax.model.iteration import Iteration

FIRST_HALT_LOGIT = -5.0


class States(NamedTuple):
    """The papers' y and z."""

    answer: Hidden
    latent: Hidden


def require_small_counts(config: ModelConfig, options: Iterable[str]) -> None:
    for name in options:
        require(
            type(value := config.options[name]) is int and 1 <= value <= 64,
            f"model.options.{name} must be a whole number from 1 to 64, not {value!r}.",
        )


class TinyRecursive(Cell):
    """Each cycle updates the latent state `latent_steps` times, and then the answer once."""

    default_options: ClassVar = {"cycles": 3, "latent_steps": 6}
    halts_by_row = True

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        require_small_counts(config, self.default_options)
        super().__init__(config, rngs)
        first = jax.random.truncated_normal(rngs.params(), -2, 2, (2, config.width))
        self.first_answer, self.first_latent = Buffer(first[0]), Buffer(first[1])
        self.halt = Linear(config, config.width, 2, rngs, scale=0.0, role="readout")
        self.halt.bias = nnx.data(nnx.Param(jnp.full(2, FIRST_HALT_LOGIT, jnp.float32)))

    def start(self, source: Hidden, keys: PRNGKeyArray | None) -> States:
        vectors = self.first_answer[...], self.first_latent[...]
        return States(*(jnp.broadcast_to(x, source.shape).astype(source.dtype) for x in vectors))

    def __call__(self, state: States, step: Iteration) -> States:
        (answer, latent), options = state, self.config.options
        for cycle in range(options.cycles):
            for update in range(options.latent_steps):
                if (cycle, update) == (options.cycles - 1, self.first_with_gradient(self.config)):
                    answer, latent = jax.lax.stop_gradient((answer, latent))
                latent = self.run_blocks(latent + answer + step.source, step)
            answer = self.run_blocks(answer + latent, step, self.answer_stack)
        state = States(answer, latent)
        for name, logit in zip(("halt", "continue"), self.halt_logits(state).T, strict=True):
            step.report(f"{name}_logit", logit)
        return state

    @property
    def answer_stack(self) -> Iterable:
        return self.blocks

    @classmethod
    def first_with_gradient(cls, config: ModelConfig) -> int:
        """Among the last cycle's updates of the latent state."""
        return 0

    @classmethod
    def gradient_share(cls, config: ModelConfig) -> float:
        options = config.options
        answer = options.get("answer_blocks", config.blocks) / config.blocks
        cycle = options.latent_steps + answer
        return (cycle - cls.first_with_gradient(config)) / (options.cycles * cycle)

    def read(self, state: States) -> Hidden:
        return state.answer

    def with_noise(self, state: States, keys: PRNGKeyArray, deviation: float) -> States:
        return state._replace(latent=super().with_noise(state.latent, keys, deviation))

    def halt_logits(self, state: States) -> Float[Array, "batch 2"]:
        """Of halting and of going on."""
        return self.halt(state.answer[:, 0]).astype(jnp.float32)

    def gate_logit(
        self, state: States, iteration: Int[Array, ""], loops: Int[Array, ""]
    ) -> Float[Array, "batch length"]:
        halt, go_on = self.halt_logits(state).T
        return jnp.broadcast_to((halt - self.compares * go_on)[:, None], state.answer.shape[:2])

    # Whether it halts when that looks better than going on, and not when its logit is positive.
    compares: ClassVar[bool] = False


class Hierarchical(TinyRecursive):
    """The answer has blocks of its own, and only the last update of each state has a gradient."""

    default_options: ClassVar = {"cycles": 2, "latent_steps": 2, "answer_blocks": 4}
    compares = True

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.answer_blocks = make_blocks(config, config.options.answer_blocks, rngs, looped=True)

    @property
    def answer_stack(self) -> Iterable:
        return self.answer_blocks

    @classmethod
    def first_with_gradient(cls, config: ModelConfig) -> int:
        return config.options.latent_steps - 1


CELLS = {"trm": TinyRecursive, "hrm": Hierarchical}
BLOCKS = {"mixer": MixerBlock}
