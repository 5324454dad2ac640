import functools
import re

import jax
import numpy as np
import pytest

import loopjax
from loopjax.layers.cache import LayerCache
from loopjax.layers.cached_attention import cached_attention
from loopjax.layers.context import WholeRow
from loopjax.layers.few_queries import attend_in_place
from loopjax.layers.kernels import parallel_attention
from loopjax.layers.matmul import float32_einsum
from loopjax.model.jaxpr_flops import count_flops

LENGTH = 150  # several query blocks, and not a whole number of splash tiles


def attention_case(visibility, packed, length, head=8):
    """The inputs, what `parallel_attention` is told, and the same as a mask."""
    rng, columns = np.random.default_rng(0), np.arange(length)
    q, k, v = (0.5 * rng.standard_normal((2, length, n, head), np.float32) for n in (4, 2, 2))
    # Padding must join no segment, whatever their numbers are.
    segments = -(columns > np.array([[70], [20]])).astype(np.int32) * packed
    last = {
        "causal": columns[None],
        "bidirectional": np.full((1, length), length - 1),
        "prefix": np.maximum(columns, np.array([[139], [40]])),
    }[visibility]
    mask = (segments[:, :, None] == segments[:, None]) & (columns <= last[..., None])
    reach = {"causal": None, "bidirectional": WholeRow(last), "prefix": last}[visibility]
    return (q, k, v), {"segments": segments if packed else None, "reach": reach}, mask[:, None]


def with_gradients(attend, inputs, **options):
    def run(*arrays):
        out, pull = jax.vjp(functools.partial(attend, **options), *arrays)
        return out, *pull(arrays[0])

    return jax.jit(run)(*inputs)


@pytest.mark.parametrize(
    ("kernel", "visibility", "packed"),
    [
        ("xla", "causal", True),
        ("splash", "causal", True),
        ("splash", "bidirectional", False),
        ("splash", "prefix", True),
        pytest.param("splash", "prefix", False, marks=pytest.mark.slow),
        pytest.param("splash", "bidirectional", True, marks=pytest.mark.slow),
    ],
)
def test_a_kernel_equals_jaxs_plain_attention_in_outputs_and_gradients(kernel, visibility, packed):
    inputs, seen, mask = attention_case(visibility, packed, LENGTH)
    ours = with_gradients(parallel_attention, inputs, kernel=kernel, **seen)
    plain = with_gradients(jax.nn.dot_product_attention, inputs, mask=mask, scale=1.0)
    for a, b in zip(ours, plain, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)


@pytest.mark.parametrize(
    ("visibility", "packed"),
    [("causal", True), ("bidirectional", False), ("bidirectional", True), ("prefix", True)],
)
def test_fused_kernels_lower_and_cudnn_is_told_what_each_token_sees(
    visibility, packed, lower, pretending, monkeypatch
):
    length = LENGTH + 1
    inputs, seen, mask = attention_case(visibility, packed, length, head=64)
    inputs = [x.astype(jax.numpy.bfloat16) for x in inputs]
    gradient = jax.grad(lambda *x: parallel_attention(*x, **seen).sum())
    for program in lower(jax.jit(gradient), *inputs):
        assert re.search(r"splash_mha_dq|fmha\w*SoftmaxBackward", program.text)

    # JAX's plain form stands in for cuDNN's, and takes the same arguments.
    plain = jax.nn.dot_product_attention

    def stand_in(*arrays, implementation, **told):
        return plain(*(x.astype(np.float32) for x in arrays), **told)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    with pretending("gpu"):
        ours = jax.jit(lambda *x: parallel_attention(*x, **seen))(*inputs)
    expected = jax.jit(lambda *x: stand_in(*x, implementation=None, mask=mask, scale=1.0))(*inputs)
    np.testing.assert_allclose(ours, expected, atol=2e-5)


@pytest.mark.parametrize("platform", ["tpu", "gpu"])
def test_a_bidirectional_kernel_counts_twice_the_flops_of_a_causal_one(platform, pretending):
    def flops(visibility):
        inputs, seen, _ = attention_case(visibility, False, 256, head=64)
        attend = jax.checkpoint(lambda *x: parallel_attention(*x, **seen).sum())
        with pretending(platform):
            traced = jax.make_jaxpr(jax.grad(attend, (0, 1, 2)))
            return count_flops(traced(*(x.astype(jax.numpy.bfloat16) for x in inputs)))

    assert flops("bidirectional") == pytest.approx(2 * flops("causal"), rel=0.01)


@pytest.mark.parametrize("last", [3, 63, 64, 140, LENGTH - 1])
def test_a_cache_read_in_blocks_gives_plain_attention_over_the_visible_keys(last):
    rng = np.random.default_rng(0)
    q = 4 * rng.standard_normal((2, 3, 4, 8), np.float32)
    k, v = rng.standard_normal((2, 2, 3, 2, LENGTH, 8), np.float32)
    columns = np.array([[0, 1, 2], [last - 2, last - 1, last]])
    # The second row sees nothing of the first blocks, as in a later document of a packed row.
    first = np.array([0, max(0, last - 20)])[:, None, None]
    visible = (first <= np.arange(LENGTH)) & (np.arange(LENGTH) <= columns[..., None])
    ours = jax.jit(cached_attention)(q, LayerCache(k, v), 1, visible)
    plain = jax.nn.dot_product_attention(
        q, k[:, 1].swapaxes(1, 2), v[:, 1].swapaxes(1, 2), mask=visible[:, None], scale=1.0
    )
    np.testing.assert_allclose(ours, plain, atol=2e-5)


@pytest.mark.parametrize("mapped", [False, True])
def test_each_token_reads_the_row_and_the_slot_that_it_is_given(mapped):
    rng = np.random.default_rng(0)
    q = 4 * rng.standard_normal((3, 1, 4, 48), np.float32)
    k, v = rng.standard_normal((2, 3, 2, 2, LENGTH, 48), np.float32)
    visible = np.arange(LENGTH) <= np.array([LENGTH - 1, 0, 70])[:, None, None]
    if mapped:
        rows, slots = np.arange(3), np.array([1, 0, 1])
        alone = q[:, None], LayerCache(k[:, None], v[:, None]), slots, visible[:, None]
        ours = jax.jit(jax.vmap(cached_attention))(*alone)[:, 0]
    else:
        rows, slots = np.array([2, 0, 2]), 1
        ours = jax.jit(cached_attention)(q, LayerCache(k, v), slots, visible, rows)
    k, v = (x[rows, slots].swapaxes(1, 2) for x in (k, v))
    plain = jax.nn.dot_product_attention(q, k, v, mask=visible[:, None], scale=1.0)
    np.testing.assert_allclose(ours, plain, atol=1e-4)


@pytest.mark.parametrize("position", [2, 4])
def test_a_lone_write_changes_one_place_or_past_the_end_none(position):
    empty, new = jax.numpy.zeros((1, 2, 1, 4, 3)), np.ones((1, 1, 1, 3), np.float32)
    written = LayerCache(empty, empty).write(1, np.array([[position]]), new, 2 * new)
    expected = np.zeros(empty.shape)
    expected[0, 1, 0, position : position + 1] = 1
    np.testing.assert_array_equal(written, [expected, 2 * expected])


@pytest.mark.parametrize(("rows", "heads", "kv_heads"), [(4, 4, 2), (1, 9, 3), (2, 2, 1)])
def test_a_fused_kernel_is_right_on_a_mesh_that_may_not_divide_its_rows_or_heads(
    rows, heads, kv_heads
):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((rows, 20, n, 8), np.float32) for n in (heads, *[kv_heads] * 2))

    def gradients(attend):
        return jax.jit(jax.grad(lambda *x: (attend(*x) * q).sum(), (0, 1, 2)))(q, k, v)

    plain = gradients(lambda *x: jax.nn.dot_product_attention(*x, scale=1.0, is_causal=True))
    with jax.set_mesh(loopjax.make_mesh((2, 1, 2))):
        ours = gradients(lambda *x: parallel_attention(*x, kernel="splash"))
    for a, b in zip(ours, plain, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-4)


@pytest.mark.parametrize(("length", "capacity"), [(1, 128), (3, 150)])
def test_a_gpus_form_of_decoding_gives_plain_attention(length, capacity):
    rng = np.random.default_rng(0)
    q = rng.standard_normal((2, length, 6, 8), np.float32)
    k, v = rng.standard_normal((2, 2, 3, 2, capacity, 8), np.float32)
    visible = np.arange(capacity) <= np.array([[[0]], [[70]]]) + np.arange(length)[:, None]
    ours = jax.jit(attend_in_place)(q.swapaxes(1, 2), LayerCache(k, v), 1, visible)
    plain = jax.nn.dot_product_attention(
        q, k[:, 1].swapaxes(1, 2), v[:, 1].swapaxes(1, 2), mask=visible[:, None], scale=1.0
    )
    np.testing.assert_allclose(ours.swapaxes(1, 2), plain, atol=2e-5)


def test_a_widened_product_has_float32_sums_and_the_usual_derivatives():
    a, b, t = jax.random.normal(jax.random.key(0), (3, 64, 64), "bfloat16")
    wide = [np.asarray(x, np.float32) for x in (a, b, t)]
    out, tangent = jax.jvp(lambda a: float32_einsum("ij,jk->ik", a, b), (a,), (t,))
    np.testing.assert_allclose(out, wide[0] @ wide[1], atol=1e-4)
    found = jax.vjp(lambda *x: float32_einsum("ij,jk->ik", *x), a, b)[1](wide[2])
    expected = wide[2] @ wide[1], wide[2] @ wide[1].T, wide[0].T @ wide[2]
    for ours, exact in zip((tangent, *found), expected, strict=True):
        np.testing.assert_allclose(np.asarray(ours, np.float32), exact, rtol=2**-7, atol=1e-3)
