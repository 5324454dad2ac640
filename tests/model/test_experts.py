"""A layer of experts and LOOM's loop, against plain NumPy that takes one token at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax

import loopjax
from loopjax.families.loom.objective import Segmented
from loopjax.layers.context import Context
from loopjax.layers.dispatch import Routes, through_experts
from loopjax.layers.parameters import named_parameters, with_parameters
from loopjax.model.spec import RunSpec, Training
from loopjax.model.token_flops import forward_flops
from loopjax.pretrained.unrolling import unrolled

pytestmark = pytest.mark.interpreted

EXPERTS = {"experts": 5, "ffn_width": 12, "ffn": "swiglu"}
LOOM = EXPERTS | {"cell": "loom", "block": "loom", "blocks": 2, "residual_scaling": 0.5}
LOOM |= {"router": "sigmoid", "loop_routers": True, "shared_experts": 2, "balance_rate": 0.01}


def plain_experts(layer, x, loop=0):
    config, w = layer.config, jax.device_get(named_parameters(layer))

    def linear(name, token, *expert):
        kernel = w[f"{name}.kernel"][expert]
        if f"{name}.lora_a" in w:
            kernel = kernel + w[f"{name}.lora_a"][expert] @ w[f"{name}.lora_b"][expert]
        return token @ kernel + (w[f"{name}.bias"][expert] if f"{name}.bias" in w else 0)

    def swiglu(name, token, *expert):
        gate, up = (linear(f"{name}.{part}", token, *expert) for part in ("gate", "up"))
        return linear(f"{name}.down", gate * expit(gate) * up, *expert)

    def of_token(token):
        logits = linear("routers", token, loop) if layer.routers else linear("router", token)
        scores = softmax(logits) if config.router == "softmax" else expit(logits)
        chosen = np.argsort(-(scores + w.get("router_bias", 0)))[: config.experts_per_token]
        total = scores[chosen].sum() if config.router_normalises else 1
        routed = sum(scores[e] / total * swiglu("experts", token, e) for e in chosen)
        return routed + (swiglu("shared", token) if config.shared_experts else 0)

    return np.apply_along_axis(of_token, -1, np.asarray(x))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"experts_per_token": 1, "router_normalises": False, "bias": True},
        {"router": "sigmoid", "shared_experts": 2, "balance_rate": 0.01, "experts_per_token": 3},
        {"lora_rank": 2, "experts_per_token": 5},
    ],
)
def test_each_token_gets_the_weighted_sum_of_its_experts(options, make_model):
    layer = make_model(**EXPERTS | options).groups[0].blocks[0].ffn
    x = np.random.default_rng(0).normal(size=(3, 40, 16)).astype(np.float32)
    found = jax.jit(lambda layer, x: layer(x, Context(jnp.arange(40)[None])))(layer, x)
    np.testing.assert_allclose(found, plain_experts(layer, x), atol=1e-4)


@settings(max_examples=12)
@given(st.sampled_from([1, 7, 200]), st.sampled_from([0.01, 1.0]), st.integers(0, 99))
def test_no_token_is_dropped_however_uneven_the_routes(length, evenness, seed):
    rng = np.random.default_rng(seed)
    experts = rng.choice(6, (1, length, 2), p=rng.dirichlet([evenness] * 6))
    x, weights = rng.normal(size=(1, length, 4)), rng.uniform(size=experts.shape)

    def times_number(tiles, owner):
        return tiles * (owner[:, None, None] + 1)

    found = jax.jit(lambda *given: through_experts(times_number, *given, 6))(
        x, Routes(experts, weights)
    )
    np.testing.assert_allclose(found, x * (weights * (experts + 1)).sum(-1)[..., None], atol=1e-5)


def test_the_gradient_is_that_of_running_every_expert_on_every_token(make_model):
    layer = make_model(**EXPERTS).groups[0].blocks[0].ffn
    x = np.random.default_rng(0).normal(size=(2, 40, 16)).astype(np.float32)

    def dense(layer, x):
        w = named_parameters(layer)
        scores = jax.nn.softmax(x @ w["router.kernel"])
        scores = jnp.where(scores >= jnp.sort(scores)[..., -2:-1], scores, 0)
        gate, up = (
            jnp.einsum("bld,edh->bleh", x, w[f"experts.{n}.kernel"]) for n in ("gate", "up")
        )
        each = jnp.einsum("bleh,ehd->bled", jax.nn.silu(gate) * up, w["experts.down.kernel"])
        return (each * scores[..., None]).sum(2) / scores.sum(-1, keepdims=True)

    def gradients(run):
        return jax.jit(jax.grad(lambda *given: jnp.sin(run(*given)).sum(), (0, 1)))(layer, x)

    ours = gradients(lambda layer, x: layer(x, Context(jnp.arange(40)[None])))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-4), ours, gradients(dense))


def test_looms_loop_follows_its_equations(make_model, tokens):
    model = make_model(**LOOM)
    blocks, context = model.groups[0].blocks, model.context({"inputs": tokens})
    attend = jax.jit(lambda block, x: block.attention(block.attention_norm(x), context, None)[0])
    x = embedded = np.asarray(model.embed(tokens))
    step, lasting, lasting_weight = 0.5 / (3 * 2**0.5), 0, 0
    for loop in (1, 2, 3):
        if loop > 1:
            share = 0.5 / (loop * 2**0.5)
            x = (1 - share) * x + share * embedded
        recent = recent_weight = 0
        for block in blocks:
            recent, recent_weight = recent / 2 + attend(block, x), recent_weight / 2 + 1
            lasting, lasting_weight = lasting / 2 + recent / recent_weight, lasting_weight / 2 + 1
            x = x + step * (recent / recent_weight + lasting / lasting_weight)
            x = x + step * block.ffn_post_norm(
                plain_experts(block.ffn, block.ffn_norm(x), loop - 1)
            )
    np.testing.assert_allclose(model(tokens).state[0], x, atol=1e-4)
    with pytest.raises(loopjax.UserError, match="routers"):
        model(tokens, loops=4)


def test_a_segments_loss_reaches_only_its_own_loops(make_model, tokens):
    model = make_model(**LOOM | {"blocks": 1, "loops": 4})
    batch = {"inputs": tokens, "targets": tokens, "weights": np.ones(tokens.shape, np.float32)}
    name = "groups.0.blocks.0.ffn.routers.kernel"

    @jax.jit(static_argnums=(1, 2))
    @jax.value_and_grad
    def loss(routers, segment_loops, loops):
        own = with_parameters(model, named_parameters(model) | {name: routers})
        given = batch | {"plan": loopjax.Plan.fixed(loops)}
        if segment_loops:
            return Segmented(segment_loops)(own, given, None)["loss"][0]
        return own.losses(own.run(given, given["plan"]).state, given).sum()

    routers = named_parameters(model)[name]
    (both, gradient), (first, early), (last, late) = (
        loss(routers, *each) for each in ((2, 4), (0, 2), (0, 4))
    )
    np.testing.assert_allclose(both, (first + last) / 2, rtol=1e-5)
    np.testing.assert_allclose(2 * gradient, [*early[:2], *late[2:]], atol=1e-5)
    assert abs(late[:2]).max() > 1e-3


@pytest.mark.parametrize("cell", [{}, {"cell": "parcae"}], ids=["plain", "traced"])
def test_flops_are_those_of_the_tokens_routed(cell):
    sizes = {"vocab_size": 11, "prelude": 1, "blocks": 1, "loops": 3, "width": 64} | cell
    sparse = loopjax.ModelConfig(**sizes, experts=16, shared_experts=1, ffn_width=32)
    dense = loopjax.ModelConfig(**sizes, ffn_width=3 * 32)
    routers = 4 * 2 * 64 * 16
    assert forward_flops(sparse, 256, 3) == forward_flops(dense, 256, 3) + routers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared_experts": 1}, "no effect without model.experts"),
        ({"loop_routers": True}, "no effect without model.experts"),
        ({"experts": 2, "experts_per_token": 3}, "at most model.experts"),
        ({"experts": 2, "experts_per_token": 1}, "could not learn"),
        ({"cell": "loom"}, "needs model.block='loom'"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, message, make_model):
    with pytest.raises(loopjax.UserError, match=message):
        make_model(**options)


class OwnLayer(loopjax.Block):
    ffn_type = staticmethod(lambda config, rngs: loopjax.FeedForward(config, rngs))


def test_a_block_that_would_ignore_its_experts_is_refused(make_model):
    with pytest.raises(loopjax.UserError, match=r"OwnLayer ignores model\.experts"):
        make_model(experts=4, block=OwnLayer)


@pytest.mark.parametrize(
    "design",
    [
        {"cell": "mor_expert"},
        {
            "cell": "trm",
            "block": "mixer",
            "positions": "none",
            "visibility": "bidirectional",
            "heads": 4,
        },
        {"groups": 2, "gate": "router", "step_scale": 0.0, "prelude": 1},
    ],
    ids=["routed_depth", "mixer", "layers_that_loop"],
)
def test_other_designs_take_experts_and_train_their_balance(design, make_model, tokens):
    model = make_model(**design, context=8, experts=4, balance_rate=0.01)
    spec = RunSpec(loopjax.Plan.fixed(3), training=Training(0.5), causal_routing=False)

    @jax.jit
    def terms(model):
        return model.forward({"inputs": tokens}, spec).side_terms(jnp.ones(tokens.shape))

    found = terms(model)
    biases = [name for name in named_parameters(model) if name.endswith("router_bias")]
    assert biases and all(abs(found[f"change/{name}"][0]).max() > 0 for name in biases)
    assert found["cell/loss"][0] > 0


def test_balance_is_a_mean_over_the_layers_of_every_part(make_model, tokens):
    """If every token takes every expert, each layer's imbalance is 1 and its spread is 3."""
    model = make_model(prelude=1, groups=2, blocks=2, coda=3, experts=3, experts_per_token=3)
    output = jax.jit(lambda m: m.forward({"inputs": tokens}, RunSpec(loopjax.Plan.fixed(3))))(model)
    means = {name: a / b for name, (a, b) in output.side_terms(np.ones(tokens.shape)).items()}
    parts = "cell/", "cell/prelude/", "cell/coda/"
    np.testing.assert_allclose([means[f"{x}expert_imbalance"] for x in parts], 1, rtol=1e-5)
    np.testing.assert_allclose(sum(means[f"{x}loss"] for x in parts), 0.01 * 3, rtol=1e-5)


def test_routers_adapters_and_step_scales_unroll_into_a_plain_model(make_model, tokens):
    qwen = {"qk_norm": True, "qk_norm_order": "before_rotary", "prelude": 1}
    added = {"loop_routers": True, "step_scale": 0.0, "lora_rank": 2, "lora_loops": 2}
    model = make_model(**EXPERTS | qwen | added)
    np.testing.assert_allclose(unrolled(model, 3)(tokens).logits, model(tokens).logits, atol=1e-4)
