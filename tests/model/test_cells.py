import pickle
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax.model.cost import empty_cache
from loopjax.model.token_flops import forward_flops

pytestmark = pytest.mark.interpreted


class Twice(loopjax.Cell):
    """Runs its blocks twice, through a matrix of its own, and has its own gate."""

    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.mix = nnx.Linear(config.width, config.width, use_bias=False, rngs=rngs)

    def __call__(self, state, step):
        return self.run_blocks(self.mix(self.run_blocks(state, step)), step)

    def gate_logit(self, state, iteration, loops):
        return state[..., 0]


class Reporting(loopjax.Block):
    default_options: ClassVar = {"size": 2.0}

    def __call__(self, x, context, cache):
        size = self.attention.config.options.size
        return *super().__call__(x, context, cache), {"loss": size * context.iteration}


def test_a_cell_that_runs_its_blocks_twice_has_twice_the_cache_and_the_flops(make_model, tokens):
    model, plain = make_model(cell=Twice), make_model()
    assert len(empty_cache(model.config, 1, 8, 3).groups[0].layers) == 2 * model.config.blocks
    own = 3 * 2 * model.config.width**2
    assert forward_flops(model.config, 8, 3) == forward_flops(plain.config, 8, 6) + own
    assert loopjax.check(model)
    exits = model(tokens, readout="gate", threshold=0.5).exit_loops[0]
    first = model(tokens, loops=1).state[..., 0] >= 0
    np.testing.assert_array_equal(exits == 1, first)


def test_a_block_takes_a_key_and_returns_a_loss(make_model, tokens):
    model = make_model(block=Reporting, blocks=2, loops=3, options={"size": 0.5})
    output = model(tokens)
    np.testing.assert_array_equal(output.side["loss"][0, 0, 0], [1, 2, 3])
    assert output.side_terms(jnp.ones(tokens.shape))["cell/loss"] == (2 * tokens.size, tokens.size)


@pytest.mark.slow
def test_a_papers_mechanisms_join_a_users_cell_and_it_still_pickles(make_model, tokens):
    model = make_model(cell=Twice, loop_norm=True, modulation="iteration", local_slots=2)
    assert isinstance(model.groups[0], Twice) and loopjax.check(model)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model))(tokens).state, model(tokens).state
    )


class Growing(loopjax.Cell):
    def __call__(self, state, step):
        return state, state


class Timed(loopjax.Cell):
    def __call__(self, state, step):
        return state * step.tick.step_size


class Clashing(loopjax.Cell):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.gate = nnx.Param(jnp.zeros(()))


class Forgetful(loopjax.Cell):
    def __init__(self, config, rngs):
        pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cell": Growing}, "returns the shapes that `start` made"),
        ({"cell": Timed}, "reads_schedule = True"),
        ({"cell": Clashing, "gate": "linear"}, "part named 'gate'"),
        ({"cell": Forgetful}, "must call super"),
        ({"cell": Twice, "gate": "linear"}, "gate of its own"),
        ({"cell": Twice, "injection": "add"}, "step.source"),
        ({"cell": loopjax.Block}, "subclass of loopjax.Cell"),
        ({"options": {"size": 1}}, "default_options"),
        ({"block": Reporting, "options": {"sise": 1}}, "model.options.size"),
        ({"block": Reporting, "options": {"size": "big"}}, "must be a number"),
    ],
)
def test_a_mistake_in_a_cell_is_named(tokens, settings, message):
    def run():
        config = loopjax.ModelConfig(vocab_size=99, width=8, heads=1, blocks=1, **settings)
        return loopjax.LoopedTransformer(config, nnx.Rngs(0))(tokens)

    with pytest.raises(loopjax.UserError, match=message):
        jax.eval_shape(run)
