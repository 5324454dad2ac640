"""Sliding windows and a rotary base for each layer, in passes without a decoder."""

import jax
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax.layers import kernels
from loopjax.layers.kernels import parallel_attention
from loopjax.model.cost import empty_cache
from loopjax.model.spec import RunSpec, Span
from loopjax.model.token_flops import forward_flops

pytestmark = pytest.mark.interpreted

LAYERS = {"prelude": 1, "blocks": 2, "coda": 1, "windows": (3, 2, 0)}
TOKENS = np.random.default_rng(0).integers(0, 11, (2, 12)).astype(np.int32)
LENGTH, WINDOW = 151, 40


def band(length, window):
    return np.tri(length, dtype=bool) & ~np.tri(length, k=-(window or length), dtype=bool)


def kernel_case(packed, head=8):
    rng = np.random.default_rng(0)
    inputs = [0.5 * rng.standard_normal((2, LENGTH, n, head), np.float32) for n in (4, 2, 2)]
    segments = (np.arange(LENGTH) > np.array([[70], [20]])).astype(np.int32) * packed
    mask = band(LENGTH, WINDOW) & (segments[:, :, None] == segments[:, None])
    return inputs, segments if packed else None, mask[:, None]


@pytest.mark.parametrize(
    "kernel", ["xla", "xla in parts", pytest.param("splash", marks=pytest.mark.slow)]
)
def test_a_kernel_equals_plain_attention_under_a_band_with_its_gradients(kernel, monkeypatch):
    if kernel == "xla in parts":
        monkeypatch.setattr(kernels, "MOST_BLOCK_SCORES", 10_000)
    inputs, segments, mask = kernel_case(packed=True)

    @jax.jit
    def both(*inputs):
        def ours(*x):
            return parallel_attention(*x, segments, kernel=kernel.split()[0], window=WINDOW)

        def plain(*x):
            return jax.nn.dot_product_attention(*x, mask=mask, scale=1.0)

        return [(y, pull(inputs[0])) for y, pull in (jax.vjp(f, *inputs) for f in (ours, plain))]

    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), *both(*inputs))


@pytest.mark.parametrize("packed", [False, True])
def test_cudnn_is_told_the_window(packed, pretending, monkeypatch):
    """JAX's plain form stands in for cuDNN's, and takes the same arguments."""
    inputs, segments, mask = kernel_case(packed, head=64)
    inputs, plain = [x.astype(jax.numpy.bfloat16) for x in inputs], jax.nn.dot_product_attention

    def stand_in(*arrays, implementation="cudnn", **told):
        assert implementation == "cudnn"
        return plain(*(x.astype(np.float32) for x in arrays), **told)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    with pretending("gpu"):
        ours = jax.jit(lambda *x: parallel_attention(*x, segments, window=WINDOW))(*inputs)
    expected = jax.jit(lambda *x: stand_in(*x, mask=mask, scale=1.0))(*inputs)
    np.testing.assert_allclose(ours, expected, atol=2e-5)


@pytest.mark.parametrize("sharing", ["none", "first"])
def test_each_layer_attends_within_its_own_window_and_segment(sharing, make_model):
    model = make_model(**LAYERS, groups=2, loops=2, cache_sharing=sharing)
    segments = (np.arange(12) > np.array([[7], [2]])).astype(np.int32)
    names = [f"{part}attention_map" for part in ("prelude/", "", "coda/")]
    found = model(TOKENS, segments=segments, capture=names).captured
    maps = [*found[names[0]], *found[names[1]][-1], *found[names[2]]]
    same = segments[:, :, None] == segments[:, None]
    for seen, window in zip(maps, (3, 2, 0, 3, 2, 0), strict=True):
        np.testing.assert_array_equal(seen[:, 0] > 0, band(12, window) & same)


def test_every_form_of_the_loop_reaches_back_as_far_as_its_windows_add_up_to(make_model):
    """Two loops of a window of 3 reach 4 tokens back."""
    model, plan = make_model(windows=(3,), loops=2), loopjax.Plan.fixed(2)
    first = make_model(windows=(3,), loops=2, cache_sharing="first")
    last = make_model(windows=(3,), loops=2, cache_sharing="last")
    rows = np.stack([TOKENS[0], np.where(np.arange(12) == 2, (TOKENS[0] + 1) % 11, TOKENS[0])])
    span = Span(last=np.full(rows.shape, 2), keeps_keys=True)
    forms = {
        "full": (model(rows).state, 4),
        "exit": (model(rows, readout="hidden_l2", threshold=0.0).state, 4),
        "span": (
            jax.jit(lambda m: m.forward({"inputs": rows}, RunSpec(plan, span)).state)(model),
            4,
        ),
        "first": (first(rows).state, 2),
        "last": (last(rows, prefix=12).state, 4),
    }
    for name, (state, reach) in forms.items():
        changed = abs(np.diff(state, axis=0)).max(-1)[0] > 1e-6
        assert np.flatnonzero(changed).tolist() == list(range(2, 3 + reach)), name


def test_each_layer_turns_by_its_own_base(make_model):
    """With no queries in one layer, the model is that of the other layer's base."""

    def logits(silent, **bases):
        model = make_model(blocks=2, loops=1, **bases)
        model.groups[0].blocks[silent].attention.query.kernel = nnx.Param(np.zeros((16, 16), "f"))
        return model(TOKENS).logits

    for silent, base in enumerate((500.0, 3.0)):
        ours, expected = logits(silent, rotary_bases=(3, 500)), logits(silent, rotary_base=base)
        np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_flops_and_cache_count_only_the_keys_within_each_window(make_model):
    config, length = make_model(**LAYERS | {"windows": (30, 20, 0)}).config, 100
    passes = [30, *[20, 0] * 3, 30]
    hidden = sum(band(length, 0).sum() - band(length, window).sum() for window in passes)
    spared = forward_flops(config.changed(windows=()), length, 3) - forward_flops(config, length, 3)
    assert spared == pytest.approx(4 * config.width * hidden / length, rel=0.02)
    cache = jax.eval_shape(lambda: empty_cache(config, 1, length, 3))
    held = sum(x.size for x in jax.tree.leaves(cache))
    assert held == 2 * config.width * sum(window or length for window in passes)


class Deaf(nnx.Module):
    def __init__(self, config, rngs):
        pass

    def __call__(self, x, context, cache):
        return x.cumsum(1), cache


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"visibility": "prefix"}, "need model.visibility='causal'"),
        ({"cell": "mor_token"}, "a sliding window cannot be applied"),
        ({"cell": "hrm_text"}, "Give one value for all layers"),
        ({"block": Deaf}, "Deaf ignores model.windows"),
        ({"rotary_bases": (10,), "rotary_base": 5.0}, "no effect with model.rotary_bases"),
    ],
)
def test_what_cannot_follow_a_window_is_refused(settings, message, make_model):
    with pytest.raises(loopjax.UserError, match=message):
        make_model(windows=(3, 0), **settings)(TOKENS)
