import math

import jax
import jax.extend
import numpy as np
import pytest
from flax import nnx
from jax.interpreters.partial_eval import dce_jaxpr

import loopjax
from loopjax.config.run import parse_config
from loopjax.studies.definition import Design, find_study

CONFIGS = ["memory:smoke", "memory:smoke_scalar", "memory:paper", "loopformer:paper", "lm:base"]


def skeletons(name, derive):
    config = loopjax.load_config(name)
    config.model.vocab_size = config.model.vocab_size or 257
    runs = map(parse_config, (config, loopjax.load_config(config, derive(name))))
    return [jax.eval_shape(lambda run=run: run.make_network(nnx.Rngs(0))) for run in runs]


def products(jaxpr):
    """The multiplications in a traced program's matrix products, with scans counted in full."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (axes, _), _ = equation.params["dimension_numbers"]
            inner = math.prod(equation.invars[0].aval.shape[axis] for axis in axes)
            total += inner * math.prod(equation.outvars[0].aval.shape)
        inside = jax.extend.core.jaxprs_in_params(equation.params)
        total += equation.params.get("length", 1) * sum(map(products, inside))
    return total


@pytest.mark.parametrize("name", CONFIGS)
def test_parameters_match(name):
    looped, plain = skeletons(name, loopjax.same_parameters)
    sizes = [sum(math.prod(x.shape) for x in jax.tree.leaves(model)) for model in (looped, plain)]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)
    assert plain.config.block_passes(plain.loops) == looped.config.block_passes(1)


@pytest.mark.parametrize("name", ["memory:smoke_scalar", "memory:paper", "loopformer:paper"])
def test_flops_match_as_counted_in_the_traced_programs(name):
    looped, plain = skeletons(name, loopjax.same_flops)
    batch = {"inputs": np.zeros((1, min(64, looped.config.context)), np.int32)}

    def flops(model):
        plan = loopjax.Plan.fixed(model.loops)
        traced = jax.make_jaxpr(lambda m: m.output(batch, plan, None, None).logits)(model)
        return products(dce_jaxpr(traced.jaxpr, [True])[0])  # without what is only logged

    assert flops(plain) == pytest.approx(flops(looped), rel=0.02)
    assert plain.loops == 1
    assert plain.config.block_passes(1) == looped.config.block_passes(looped.loops)


def test_a_derived_condition_follows_the_users_overrides():
    study = loopjax.Study("memory:smoke", {"deep": loopjax.same_flops})
    assert Design(study, {"model.loops": 5}).run_config("deep", 0).model.blocks == 10
    assert Design(study, {"model.loops": 3}).run_config("deep", 0).model.blocks == 6
    with pytest.raises(loopjax.UserError, match="step_scale would have no effect"):
        Design(study, {"model.loops": 5, "model.step_scale": -1.0})


def test_extra_depth_is_matched_too():
    config = loopjax.load_config("lm:tiny", {"depth.extra": 4})
    assert loopjax.same_flops(config)["model.blocks"] == 8


def test_pretraining_baselines_keep_the_settings_that_older_folders_recorded():
    design = Design(find_study("pretrain:smoke"), {"depth.kind": "poisson", "depth.sigma": 0.3})
    assert design.run_config("one_loop", 0).depth.sigma == 0.3


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("maze:smoke", {}, "model.kind"),
        ("mealy:smoke", {}, "sets the depth"),
        ("finetune", {}, "init.source"),
    ],
)
def test_what_cannot_be_counted_is_refused(name, overrides, message):
    with pytest.raises(loopjax.UserError, match=message):
        loopjax.same_flops(loopjax.load_config(name, overrides))


def test_a_baseline_keeps_the_users_block_and_matches_it():
    config = loopjax.load_config("lm:smoke", {"model.block": loopjax.Block})
    overrides = loopjax.same_flops(config)
    assert overrides == loopjax.same_flops("lm:smoke")
    assert loopjax.load_config(config, overrides).model.block == config.model.block
