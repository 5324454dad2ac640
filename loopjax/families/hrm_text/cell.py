"""HRM-Text (arXiv 2605.20613): HRM's two stacks as a language model. An iteration is one cycle."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from loopjax.families.trm.cell import States, require_small_counts
from loopjax.layers.linear import Hidden
from loopjax.layers.parameters import Buffer
from loopjax.model.cell import Cell, make_blocks
from loopjax.model.config import ModelConfig
from loopjax.model.iteration import Iteration
from loopjax.recurrence.plan import Plan

# In training, gradients reach two passes of a stack at first, and more over this share of the run.
FIRST_GRADIENT_PASSES, RAMP = 2, 0.2


class HierarchicalText(Cell):
    """The answer state starts as the loop's input, and is the only way by which that enters."""

    default_options: ClassVar = {"latent_steps": 3, "gradient_passes": 5}
    # The run's depth, in a copy that serves one plan.
    _loops: Int[Array, ""] | None = None

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        require_small_counts(config, self.default_options)
        super().__init__(config, rngs)
        self.answer_blocks = make_blocks(config, config.blocks, rngs, looped=True)
        first = jax.random.truncated_normal(rngs.params(), -2, 2, (config.width,))
        self.first_latent = Buffer(first)

    def start(self, source: Hidden, keys: PRNGKeyArray | None) -> States:
        latent = jnp.broadcast_to(self.first_latent[...], source.shape)
        return States(source, latent.astype(source.dtype))

    def __call__(self, state: States, step: Iteration) -> States:
        (answer, latent), keeps = state, self._keep_gradients(step)
        for keep in keeps[:-1]:
            latent = _gradient_if(keep, self.run_blocks(latent + answer, step))
        answer = _gradient_if(keeps[-1], self.run_blocks(answer + latent, step, self.answer_blocks))
        return States(answer, latent)

    def read(self, state: States) -> Hidden:
        return state.answer

    def prepare(self, plan: Plan) -> None:
        self._loops = nnx.data(plan.loops)

    def _keep_gradients(self, step: Iteration) -> list[Bool[Array, ""] | None]:
        """For each pass of this cycle. The answer's last ones come first, then the latent's."""
        steps, most = self.config.options.latent_steps, self.config.options.gradient_passes
        if (progress := step.context.progress) is None or self._loops is None:
            return [None] * (steps + 1)
        first = min(most, FIRST_GRADIENT_PASSES)
        passes: Int[Array, ""] = first + ((most - first) * jnp.minimum(progress / RAMP, 1)).astype(
            int
        )
        answers, later = jnp.clip(passes - 1, 1, self._loops), self._loops - step.number
        latents = ((later + 1) * steps - update <= passes - answers for update in range(steps))
        return [*latents, later < answers]


def _gradient_if(keep: Bool[Array, ""] | None, x: Hidden) -> Hidden:
    return x if keep is None else jnp.where(keep, x, jax.lax.stop_gradient(x))


CELLS = {"hrm_text": HierarchicalText}
