"""Each looped family against the outputs of its authors' code, and its released sizes."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax.pretrained.families import FAMILIES
from loopjax_experiments.speed.reference import OUTPUTS, reference_outputs


@pytest.mark.parametrize("name", OUTPUTS)
def test_every_expected_tensor_is_matched(name, reference, record_property):
    found, expected = reference_outputs(reference / name)
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert found[key].shape == value.shape, key
        np.testing.assert_allclose(found[key], value, rtol=0, atol=1e-4, err_msg=key)
    record_property("largest_error", max(float(abs(found[k] - expected[k]).max()) for k in found))


OURO = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "intermediate_size": 5632,
    "vocab_size": 49152,
}
HUGINN = {
    "n_layers_in_recurrent_block": 4,
    "n_layers_in_coda": 2,
    "n_embd": 5280,
    "n_heads": 55,
    "intermediate_size": 17920,
    "vocab_size": 65536,
}
ADAPTIVE = {
    "n_layer": 12,
    "n_embd": 768,
    "n_head_q": 12,
    "n_head_kv": 12,
    "intermediate_size": 2048,
    "vocab_size": 50304,
    "num_local_slots": 0,
    "num_global_slots": 0,
}
MEMORY = {"num_local_slots": 1024, "num_global_slots": 512}


def size(fields):
    config = FAMILIES[fields["model_type"]].read(fields)
    shapes = jax.eval_shape(lambda: loopjax.LoopedTransformer(config, nnx.Rngs(0)))
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes))


@pytest.mark.parametrize(
    ("name", "fields", "published", "digits"),
    [
        ("ouro", OURO | {"num_hidden_layers": 24}, 1_434_652_673, 0),
        ("ouro", OURO | {"num_hidden_layers": 48}, 2_667_974_657, 0),
        ("adaptive_memory", ADAPTIVE, 162e6, -6),
        ("adaptive_memory", ADAPTIVE | MEMORY, 210e6, -6),
        ("adaptive_memory", ADAPTIVE | {"n_layer": 36}, 332e6, -6),
    ],
)
def test_released_sizes(name, fields, published, digits, release, record_property):
    count = size(release(name).config | fields)
    record_property("parameters", count)
    assert round(count, digits) == published


def test_loopformer_defaults_to_its_released_size():
    assert size({"model_type": "loopformer"}) == 278_169_600


@pytest.mark.parametrize(
    ("fields", "loops"),
    [
        ({"n_layer": 1}, 24),
        ({"n_layer": 2, "bos_token_id": 0, "transformers_version": "4.57.0"}, 12),
        ({}, 8),
        ({"n_layer": 2, "n_embd": 64}, 8),
        ({"n_layer": 2, "bos_token_id": None}, 8),  # as 703d8b1 exported a model of 8 loops
    ],
)
def test_a_loopformer_release_runs_at_its_own_depth_also_after_an_export(fields, loops):
    family = FAMILIES["loopformer"]
    config = family.read(fields)
    assert config.loops == loops and family.fits(config)
    assert family.read(family.fields(config) | {"bos_token_id": None}).loops == loops
    assert not family.fits(dataclasses.replace(config, loops=5))


def test_huginn_has_the_size_that_its_shapes_add_up_to(release, record_property):
    d, f = 5280, 17920
    block = 4 * d * d + 3 * d * f + 4 * d + 2 * d
    count = size(release("huginn").config | HUGINN)
    record_property("parameters", count)
    assert count == 65536 * d + 8 * block + 2 * d * d + d
