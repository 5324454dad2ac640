"""Adapters on a block of one's own."""

import dataclasses
import fnmatch

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax.config.init import InitConfig
from loopjax.layers.parameters import named_parameters, skeleton_of, with_parameters
from loopjax.pretrained.regrouping import regrouped_parameters, regrouped_settings

pytestmark = pytest.mark.interpreted

WIDTH, TOKENS = 8, np.array([[1, 2, 3]])


class Own(nnx.Module):
    def __init__(self, config, rngs):
        self.mix = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.heads = nnx.LinearGeneral(WIDTH, (2, 4), use_bias=False, rngs=rngs)
        self.bare = nnx.Param(jnp.zeros((WIDTH, WIDTH)))
        self.experts = nnx.List([nnx.Param(jnp.zeros((3, WIDTH, WIDTH)))])
        self.table = nnx.Embed(4, WIDTH, rngs=rngs)

    def __call__(self, x, context, cache):
        y = jnp.tanh(self.heads(self.mix(x)).reshape(x.shape) @ self.bare[...])
        return x + jnp.tanh(jnp.einsum("btd,edh->beth", y, self.experts[0][...])).sum(1), cache


def configured(**keys):
    return loopjax.ModelConfig(**{"vocab_size": 4, "width": WIDTH, "heads": 2, "block": Own} | keys)


def drawn(config):
    skeleton, random = skeleton_of(loopjax.LoopedTransformer, config), np.random.default_rng(0)
    shapes = named_parameters(skeleton)
    return {name: random.normal(0, 0.3, x.shape).astype("f") for name, x in shapes.items()}


def logits(config, values):
    return with_parameters(skeleton_of(loopjax.LoopedTransformer, config), values)(TOKENS).logits


def test_adapters_start_as_no_change_and_match_the_recipes_pattern():
    plain = drawn(configured(blocks=1))
    model = loopjax.LoopedTransformer(configured(blocks=1, lora_rank=2), nnx.Rngs(0))
    added = {name: x for name, x in named_parameters(model).items() if name not in plain}
    assert fnmatch.filter(named_parameters(model), "*.lora_*") == list(added)
    assert sum(x.size for x in added.values()) == 6 * 2 * (WIDTH + WIDTH)
    assert all(x.any() == name.endswith("lora_a") for name, x in added.items())


def test_a_shared_adapter_acts_as_its_product_added_to_the_matrix_in_every_stack():
    config = configured(prelude=1, blocks=1, loops=2, lora_rank=2)
    values = drawn(config)
    merged = dict(values)
    for first in fnmatch.filter(values, "*.lora_a"):
        name = first.removesuffix(".lora_a").replace(".lora_own", "")
        change = values[first] @ values[first.replace("lora_a", "lora_b")]
        merged[name] = values[name] + change.reshape(values[name].shape)
    plain = configured(prelude=1, blocks=1, loops=2)
    np.testing.assert_allclose(logits(config, values), logits(plain, merged), atol=1e-5)


def test_folding_at_full_rank_keeps_the_model_through_each_iterations_adapters():
    source, init = configured(blocks=2, loops=1), InitConfig("source", fold=2, rank=WIDTH)
    folded, old = dataclasses.replace(regrouped_settings(source, init), loops=2), drawn(source)
    new = regrouped_parameters(old, source, init, drawn(folded))
    np.testing.assert_allclose(logits(folded, new), logits(source, old), atol=1e-5)


def test_what_is_no_matrix_is_refused_by_name():
    class Scaling(Own):
        def __init__(self, config, rngs):
            self.scaling = nnx.Einsum("bted,edh->bte", (2, 4, 3), rngs=rngs)

    with pytest.raises(loopjax.UserError, match=r"cannot adapt scaling\.kernel of Scaling"):
        drawn(configured(block=Scaling, lora_rank=2))


def test_a_shipped_layer_has_its_own_adapter_and_no_second():
    names = drawn(configured(block=None, blocks=1, lora_rank=2, lora_loops=2))
    assert len(fnmatch.filter(names, "*.lora_a")) == len(fnmatch.filter(names, "*.kernel"))
    assert not fnmatch.filter(names, "*.lora_own.*")
