import jax
import numpy as np
import pytest

from loopjax.config.depth import DepthConfig
from loopjax.training.depth import draw_plan

pytestmark = pytest.mark.interpreted

DRAWS = 4000


def drawn(loops, **options):
    def one(key):
        plan, clipped = draw_plan(DepthConfig(**options), loops, key)
        kept = plan.active if plan.keeps_gradient is None else plan.active & plan.keeps_gradient
        return plan.loops, kept.sum(), clipped

    return jax.device_get(jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(0), DRAWS)))


@pytest.mark.parametrize(
    ("options", "depths"),
    [
        ({"kind": "uniform", "min_loops": 2}, [2, 3, 4]),
        ({"kind": "jitter", "jitter": 2, "extra": 1}, [5, 6, 7]),
    ],
)
def test_depth_is_uniform_over_its_range(options, depths):
    values, counts = np.unique(drawn(4, **options)[0], return_counts=True)
    assert values.tolist() == depths
    np.testing.assert_allclose(counts / DRAWS, 1 / len(depths), atol=0.03)


def test_log_normal_poisson_matches_numpy_and_reports_clipping():
    depth, kept, clipped = drawn(32, kind="poisson", max_loops=64, gradient_loops=8)
    rng = np.random.default_rng(0)
    expected = rng.poisson(rng.lognormal(np.log(32) - 0.125, 0.5, 100_000)) + 1
    assert depth.mean() == pytest.approx(np.minimum(expected, 64).mean(), abs=0.8)
    assert clipped.mean() == pytest.approx((expected > 64).mean(), abs=0.015)
    np.testing.assert_array_equal(kept, np.minimum(depth, 8))


def test_random_exit_draws_the_progressive_exits_but_keeps_all_gradient():
    depth, kept, _ = drawn(4, kind="progressive")
    matched, matched_kept, _ = drawn(4, kind="random_exit")
    np.testing.assert_array_equal(matched, depth)
    np.testing.assert_array_equal(matched_kept, depth)
    for n in range(4):
        for k in range(1, 4 - n + 1):
            share = ((depth == n + k) & (kept == k)).mean()
            assert share == pytest.approx(1 / 4 / (4 - n), abs=0.025)


def test_the_depth_rises_as_in_retrofitted_recurrence():
    config, key = DepthConfig(ramp_steps=100), jax.random.key(0)
    steps = np.array([0, 1, 19, 50, 75, 99, 100, 5000])
    found = jax.vmap(lambda step: draw_plan(config, 32, key, step=step)[0].loops)(steps)
    assert found.tolist() == [1, 1, 4, 10, 16, 29, 32, 32]
