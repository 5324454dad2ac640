"""Each looped family against the outputs of its authors' code, and its released sizes."""

import dataclasses
import json
import math

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import loopjax
from loopjax.families.loopformer.checkpoint import LoopFormer
from loopjax.pretrained.loading import model_settings
from loopjax.pretrained.mapping import mapping_that
from loopjax_experiments.speed.reference import OUTPUTS, reference_outputs

# XLA runs each family here. Those with stored gradients would take it three times as long.
WITH_GRADIENTS = ("loopformer", "trm", "trm_mlp")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.interpreted) if n in WITH_GRADIENTS else n for n in OUTPUTS],
)
def test_every_expected_tensor_is_matched(name, reference, record_property):
    found, expected = reference_outputs(reference / name)
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert found[key].shape == value.shape, key
        np.testing.assert_allclose(found[key], value, rtol=0, atol=1e-4, err_msg=key)
    record_property("largest_error", max(float(abs(found[k] - expected[k]).max()) for k in found))


@pytest.mark.parametrize("name", ["trm", "trm_mlp", "hrm"])
def test_a_recursive_model_is_exported_as_it_was_stored(name, reference, tmp_path):
    loopjax.export(reference / name, tmp_path)
    ours, theirs = (load_file(path / "model.safetensors") for path in (tmp_path, reference / name))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    assert model_settings(tmp_path) == model_settings(reference / name)


def rms(x, eps):
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps)


def test_trm_follows_its_equations_at_other_sizes_and_without_the_compilers_prefix(tmp_path):
    sizes = {"hidden_size": 8, "seq_len": 5, "puzzle_emb_len": 2, "puzzle_emb_ndim": 12}
    sizes |= {"vocab_size": 7, "num_puzzle_identifiers": 3, "num_heads": 1, "expansion": 50}
    recipe = {"H_cycles": 2, "L_cycles": 1, "L_layers": 1, "halt_max_steps": 1, "mlp_t": True}
    fields = {"model_type": "trm", "rms_norm_eps": 0.3, **sizes, **recipe}
    shapes = {"embed_tokens.embedding_weight": (7, 8), "lm_head.weight": (7, 8), "H_init": (8,)}
    shapes |= {"L_init": (8,), "puzzle_emb.weights": (3, 12)}
    shapes |= {"q_head.weight": (2, 8), "q_head.bias": (2,)}
    for name, outer, inner in (("mlp", 8, 512), ("mlp_t", 7, 256)):
        shapes[f"L_level.layers.0.{name}.gate_up_proj.weight"] = 2 * inner, outer
        shapes[f"L_level.layers.0.{name}.down_proj.weight"] = outer, inner
    rng = np.random.default_rng(0)
    w = {key: rng.normal(size=shape) / shape[-1] ** 0.5 for key, shape in shapes.items()}
    save_file({f"model.inner.{k}": x for k, x in w.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(fields))

    def f(u):
        for name in ("mlp_t", "mlp"):
            gate, up = np.split(u.T @ w[f"L_level.layers.0.{name}.gate_up_proj.weight"].T, 2, -1)
            hidden = gate / (1 + np.exp(-gate)) * up
            u = rms(u.T + hidden @ w[f"L_level.layers.0.{name}.down_proj.weight"].T, 0.3)
        return u

    prefix, ids = np.pad(w["puzzle_emb.weights"][2], (0, 4)).reshape(2, 8), [1, 6, 0, 3, 3]
    x = 8**0.5 * np.concatenate([prefix, w["embed_tokens.embedding_weight"][ids]])
    y, z = w["H_init"], w["L_init"]
    for _ in range(2):
        y = f(y + (z := f(z + y + x)))
    ours = loopjax.load(tmp_path)([ids], identifiers=[2]).logits[0]
    np.testing.assert_allclose(ours, y[2:] @ w["lm_head.weight"].T, atol=1e-4)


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
    config = mapping_that(lambda mapping: mapping.describes(fields)).read(fields)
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
    family = LoopFormer()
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
