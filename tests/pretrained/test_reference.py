"""Each looped family against the outputs of its authors' code, and its released sizes."""

import math

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import loopjax
from loopjax.model.parameters import named_parameters
from loopjax.pretrained.families import FAMILIES
from loopjax.training.config import parse_config
from loopjax.training.shortcut import draw_shortcut


def at_depths(model, ids, depths, suffix="", **options):
    plans = {n: loopjax.Plan.fixed(n, max(depths)) for n in depths}
    return {f"logits_loops_{n}{suffix}": model(ids, plan=plans[n], **options).logits for n in plans}


def ouro(model, ids, exit_threshold):
    found = at_depths(model, ids, (1, 2, 3, 4, 6))
    [gate] = model(ids, plan=loopjax.Plan.fixed(4, 6)).gate_logits
    distribution = loopjax.exit_distribution(gate)
    steps = np.asarray(loopjax.exit_loops(distribution, exit_threshold)) - 1
    by_depth = [found[f"logits_loops_{n}"] for n in (1, 2, 3, 4)]
    return found | {
        "gate_logits": gate,
        "exit_distribution": distribution,
        "exit_steps": steps,
        "logits_exit": np.choose(steps[..., None], by_depth),
    }


def huginn(model, ids, initial_state):
    depths = (1, 2, 4, 8)
    from_state = at_depths(model, ids, depths, "_from_state", state=initial_state)
    return at_depths(model, ids, depths) | from_state


def adaptive_memory(model, ids):
    output = model(ids)
    return at_depths(model, ids, (1, 2, 3, 4)) | {
        "logits": output.logits,
        "halt_probs": jax.nn.sigmoid(output.gate_logits),
        "expected_steps": loopjax.exit_distribution(output.gate_logits) @ np.arange(1, 5),
    }


def loopformer(model, ids, schedule, targets):
    """Through the configured objective, with a key for which it draws the stored schedule."""
    objective = parse_config(loopjax.load_config("loopformer:paper")).make_objective()
    keys = jax.random.split(jax.random.key(0), 2000)
    drawn = jax.vmap(lambda key: draw_shortcut(key, 8, 8, objective.sampler).step_size)(keys)
    key = keys[np.flatnonzero((np.asarray(drawn)[:, :3] == schedule).all(1))[0]]
    batch = {"inputs": ids, "targets": targets, "weights": np.ones(ids.shape, np.float32)}

    def loss(model):
        terms = objective(model, batch | {"plan": loopjax.Plan.fixed(8)}, key)
        means = {name: total / weight for name, (total, weight) in terms.items() if "loss" in name}
        means["loss_total"] = means.pop("loss")
        return means["loss_total"], means

    gradient, losses = jax.jit(jax.grad(loss, has_aux=True))(model)
    gradient = named_parameters(gradient)
    stored = {t.key: t for t in FAMILIES["loopformer"].layout(model.config, gradient)}
    keys = (
        "gpt.transformer.wte.weight",
        "gpt.transformer.h.blocks.0.attn.c_attn.weight",
        "gpt.dt_embedder.mlp.0.weight",
    )
    return {
        **at_depths(model, ids, (1, 2, 3, 4, 8, 12)),
        "logits_schedule": model(ids, plan=loopjax.Plan.from_schedule(schedule, 12)).logits,
        **losses,
        **{f"grad.{key}": stored[key].join(gradient) for key in keys},
    }


@pytest.mark.parametrize(
    ("outputs", "inputs"),
    [
        (ouro, ["exit_threshold"]),
        (huginn, ["initial_state"]),
        (adaptive_memory, []),
        (loopformer, ["schedule", "targets"]),
    ],
)
def test_every_expected_tensor_is_matched(outputs, inputs, reference, record_property):
    folder = reference / outputs.__name__
    expected = load_file(folder / "expected.safetensors")
    found = outputs(loopjax.load(folder), *(expected.pop(key) for key in ("input_ids", *inputs)))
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


def test_huginn_has_the_size_that_its_shapes_add_up_to(release, record_property):
    d, f = 5280, 17920
    block = 4 * d * d + 3 * d * f + 4 * d + 2 * d
    count = size(release("huginn").config | HUGINN)
    record_property("parameters", count)
    assert count == 65536 * d + 8 * block + 2 * d * d + d
