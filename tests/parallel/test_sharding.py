import jax.numpy as jnp
import pytest
from flax import nnx

import loopjax
from loopjax.config.run import parse_config
from loopjax.layers.parameters import skeleton_of
from loopjax.parallel.sharding import laid_out
from loopjax.training.step import Learner

COLUMNS, ROWS, USUAL = ("fsdp", "tensor"), ("tensor", "fsdp"), (None, "fsdp")


def specs(shapes):
    return {name.removeprefix("groups.0.blocks.0."): x.sharding.spec for name, x in shapes.items()}


def holding(*shape, **declared):
    def make(rngs):
        return nnx.Dict(up=nnx.Dict(kernel=nnx.Param(jnp.zeros(shape), **declared)))

    return laid_out(skeleton_of(make), loopjax.make_mesh((1, 2, 4)))["up.kernel"].sharding.spec


@pytest.mark.parametrize(
    ("shape", "axes", "expected"),
    [
        ((8, 8), None, USUAL),
        ((3, 8, 8), None, (None, None, "fsdp")),
        ((8,), None, ()),
        ((8,), ("ffn",), ("tensor",)),
        ((8, 8), ("ffn", "embed"), ROWS),
        ((8, 6), ("embed", "ffn"), ("fsdp", None)),
        ((8, 8), ("embed", "embed"), ("fsdp", None)),
        ((4, 8, 8), ("embed", "heads"), (None, *COLUMNS)),
    ],
)
def test_a_users_parameter_is_split_as_it_declares(shape, axes, expected):
    assert tuple(holding(*shape, axes=axes)) == expected


@pytest.mark.parametrize("axes", [("embd", None), ("embed", "ffn", "heads"), "ffn", ("fsdp", None)])
def test_axes_that_are_unknown_or_too_many_are_refused(axes):
    with pytest.raises(loopjax.UserError, match=r"parameter up\.kernel"):
        holding(8, 8, axes=axes)


def test_the_optimizer_and_the_average_lie_as_their_parameters_do():
    settings = {"model.tie_head": False, "model.lora_rank": 2, "model.vocab_size": 256}
    config = loopjax.load_config("lm:smoke", settings | {"optimizer.average_decay": 0.9})
    learner = Learner(parse_config(config), loopjax.make_mesh((1, 2, 2)))
    state, loaded = learner.abstract_state, laid_out(learner.skeleton, learner.mesh)
    found = specs(state.parameters)
    assert found == specs(state.average) == specs(state.optimizer[1][0].nu) == specs(loaded)
    expected = {
        **dict.fromkeys(("attention.key.kernel", "ffn.up.kernel", "head.kernel"), COLUMNS),
        **dict.fromkeys(("attention.out.kernel", "ffn.down.kernel", "embedding"), ROWS),
        "ffn.up.lora_b": USUAL,
        "ffn_norm.gain": (),
    }
    assert {name: tuple(found[name]) for name in expected} == expected
