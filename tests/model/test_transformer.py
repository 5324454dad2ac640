import jax
import jax.numpy as jnp
import numpy as np
import pytest

from loopjax import Freeze, Plan, Trace, UserError
from loopjax.layers.parameters import named_parameters
from loopjax.model import chunks, network
from loopjax.model.token_flops import forward_flops

pytestmark = pytest.mark.interpreted

SHAPES = {
    "plain": {"positions": "learned"},
    "injected": {"injection": "add", "loop_norm": True, "positions": "none", "tie_head": False},
    "everything": {
        "prelude": 1,
        "groups": 2,
        "coda": 1,
        "heads": 4,
        "kv_heads": 2,
        "ffn": "swiglu",
        "injection": "adapter",
        "remat": "block",
    },
}


def unrolled_logits(p, config, tokens, loops):
    """The model's equations in plain Python loops, sharing no code with it."""
    length, head = tokens.shape[1], config.head_width

    def norm(x, name):
        return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + config.norm_eps) * p[f"{name}.gain"]

    def turned(x):
        if config.positions != "rotary":
            return x
        angles = np.arange(length)[:, None, None] / 10000 ** (np.arange(0, head, 2) / head)
        z = (x[..., : head // 2] + 1j * x[..., head // 2 :]) * np.exp(1j * angles)
        return jnp.concatenate([z.real, z.imag], -1)

    def block(x, name):
        def times(x, part):
            return x @ p[f"{name}.{part}.kernel"]

        h = norm(x, f"{name}.attention_norm")
        q, k, v = (
            times(h, f"attention.{part}").reshape(len(x), length, -1, head)
            for part in ("query", "key", "value")
        )
        k, v = (jnp.repeat(y, config.heads // config.key_heads, 2) for y in (turned(k), v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", turned(q), k) / head**0.5
        weights = jax.nn.softmax(jnp.where(np.tri(length) > 0, scores, -np.inf))
        x += times(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape), "attention.out")
        h = norm(x, f"{name}.ffn_norm")
        if config.ffn == "swiglu":
            return x + times(jax.nn.silu(times(h, "ffn.gate")) * times(h, "ffn.up"), "ffn.down")
        return x + times(jax.nn.gelu(times(h, "ffn.up"), approximate=False), "ffn.down")

    x = p["embedding"][tokens]
    if config.positions == "learned":
        x += p["position_embedding"][:length]
    for index in range(config.prelude):
        x = block(x, f"prelude.{index}")
    for group in range(config.groups):
        source, x = x, x if config.injection == "none" else 0 * x
        for _ in range(loops):
            if config.injection == "add":
                x += source
            if config.injection == "adapter":
                x = jnp.concatenate([x, source], -1) @ p[f"groups.{group}.adapter.kernel"]
            x = block(x, f"groups.{group}.blocks.0")
            x = norm(x, "final_norm") if config.loop_norm else x
    for index in range(config.coda):
        x = block(x, f"coda.{index}")
    x = x if config.loop_norm else norm(x, "final_norm")
    return x @ (p["embedding"].T if config.tie_head else p["head.kernel"])


def mean_loss(logits, targets):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1).mean()


@pytest.mark.parametrize("shape", SHAPES)
def test_scan_equals_an_unrolled_model_in_outputs_and_gradients(make_model, tokens, shape):
    model = make_model(**SHAPES[shape])
    batch = {"inputs": tokens, "targets": tokens[:, ::-1]}

    def scanned(model):
        state = model.run(batch, Plan.fixed(2, 3)).state
        return model.losses(state, batch).mean(), model.read(state, batch)

    def unrolled(parameters):
        logits = unrolled_logits(parameters, model.config, tokens, 2)
        return mean_loss(logits, batch["targets"]), logits

    gradients, logits = jax.jit(jax.grad(scanned, has_aux=True))(model)
    expected, expected_logits = jax.jit(jax.grad(unrolled, has_aux=True))(named_parameters(model))
    np.testing.assert_allclose(logits, expected_logits, atol=2e-5)
    for name, gradient in named_parameters(gradients).items():
        assert np.abs(gradient).max() > 0, name
        np.testing.assert_allclose(gradient, expected[name], atol=2e-5, err_msg=name)


def test_a_masked_document_reads_as_if_it_were_alone(make_model, tokens):
    model = make_model()
    packed = model(tokens, segments=np.repeat([[0] * 3 + [1] * 5], 2, 0)).logits
    np.testing.assert_allclose(packed[:, 3:], model(tokens[:, 3:]).logits, atol=1e-5)


@pytest.mark.compiled
def test_new_depths_and_edits_compile_nothing_and_match_one_observed_pass(make_model, tokens):
    model = make_model(loops=6, **SHAPES["injected"])
    states = model(tokens, observe=Trace()).observed
    model(tokens, loops=1), model(tokens, loops=1, edit=Freeze(1))
    programs = network._compiled_output._cache_size()
    for loops in (1, 2, 3, 4):
        np.testing.assert_allclose(model(tokens, loops=loops).state, states[loops - 1], atol=1e-5)
        frozen = model(tokens, loops=4, edit=Freeze(loops)).state
        np.testing.assert_allclose(frozen, states[loops - 1], atol=1e-5)
    assert network._compiled_output._cache_size() == programs


def test_the_first_state_is_zero_unless_drawn_or_given(make_model, tokens):
    model = make_model(injection="add", state_std=1.0)
    zero = model(tokens).logits
    np.testing.assert_allclose(model(tokens, state=np.zeros((2, 8, 16))).logits, zero, atol=1e-6)
    assert not np.allclose(model(tokens, key=jax.random.key(0)).logits, zero, atol=1e-3)


def test_chunked_cross_entropy_is_exact(make_model, tokens, monkeypatch):
    monkeypatch.setattr(chunks, "LOGITS_PER_CHUNK", 30)
    model, batch = make_model(), {"inputs": tokens, "targets": tokens[:, ::-1]}
    state = np.random.default_rng(0).standard_normal((2, 8, 16)).astype(np.float32)
    chunked = jax.jit(jax.value_and_grad(lambda x: model.losses(x, batch).mean()))(state)
    whole = jax.jit(jax.value_and_grad(lambda x: mean_loss(model.read(x, batch), batch["targets"])))
    for ours, theirs in zip(chunked, whole(state), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize(
    ("platform", "rows", "shards", "positions"),
    [
        ("cpu", 8, 1, 64),
        ("gpu", 1, 1, 4096),
        ("gpu", 8, 1, 512),
        ("gpu", 8, 4, 2048),
        ("tpu", 8, 4, 1024),
    ],
)
def test_a_chunk_follows_the_device_and_its_rows(pretending, platform, rows, shards, positions):
    seen, x = [], jax.ShapeDtypeStruct((rows, 4096), jnp.float32)
    mesh = jax.sharding.AbstractMesh((shards,), ("data",), (jax.sharding.AxisType.Auto,))
    with pretending(platform), jax.sharding.use_abstract_mesh(mesh):
        jax.eval_shape(lambda x: chunks.in_chunks(lambda x: seen.append(x.shape) or x, 49152, x), x)
    assert seen == [(rows, positions)]


@pytest.mark.compiled
def test_a_head_that_is_cast_once_sums_its_gradient_in_float32(make_model, pretending, monkeypatch):
    """Its 512 chunks are alike, and a sum in bfloat16 would stop growing at 256 of them."""
    monkeypatch.setitem(chunks.LOGITS_PER_DEVICE, "gpu", 1)
    model = make_model(dtype="bfloat16")
    features = np.random.default_rng(0).standard_normal((1, 1, 16), np.float32)

    def gradient(length):
        inputs = features.repeat(length, 1), np.ones((1, length), np.int32)
        return jax.jit(jax.grad(lambda model: model.feature_losses(*inputs).sum()))(model)

    one = gradient(1)
    with pretending("gpu"):
        many = gradient(512)
    assert any(np.any(x) for x in jax.tree.leaves(one))
    for ours, each in zip(jax.tree.leaves(many), jax.tree.leaves(one), strict=True):
        np.testing.assert_allclose(ours / 512, each, rtol=2**-6, atol=1e-6)


@pytest.mark.compiled
def test_bfloat16_gradients_are_summed_in_float32(make_model, tokens):
    def gradient(dtype):
        model = make_model(dtype=dtype, **SHAPES["injected"])
        batch = {"inputs": tokens, "targets": tokens}

        def loss(model):
            observe = Trace(lambda state: model.losses(state, batch).mean())
            return model.run(batch, Plan.fixed(512), observe=observe).observed.sum()

        return named_parameters(jax.jit(jax.grad(loss))(model))["groups.0.blocks.0.ffn.up.kernel"]

    # A bfloat16 sum of 512 like terms would stall at half its value.
    exact, rounded = gradient("float32"), gradient("bfloat16")
    assert rounded.dtype == jnp.float32
    assert 0 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.05


def test_counted_flops_match_the_compilers_count_of_an_unrolled_model(make_model, tokens):
    model = make_model(**SHAPES["everything"] | {"width": 256, "vocab_size": 512})
    lowered = jax.jit(lambda p: unrolled_logits(p, model.config, tokens, 3)).lower(
        named_parameters(model)
    )
    counted = tokens.size * forward_flops(model.config, tokens.shape[1], 3)
    assert counted == pytest.approx(lowered.cost_analysis()["flops"], rel=0.03)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([[1, 11]], {}, "ids 0 to 10"),
        ([[1.0, 2.0]], {}, "integers"),
        ([1, 2], {}, r"\[batch, length\]"),
        ([[1] * 17], {}, "16 learned positions"),
        ([[1]], {"loops": 0}, "from 1"),
        ([[1]], {"loops": 3, "schedule": [0.5, 0.5]}, "disagrees"),
    ],
)
def test_a_call_without_meaning_is_refused(make_model, inputs, options, message):
    with pytest.raises(UserError, match=message):
        make_model(positions="learned")(inputs, **options)
