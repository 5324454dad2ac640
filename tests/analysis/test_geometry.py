import math

import jax
import numpy as np
import pytest
from scipy.spatial.distance import pdist
from scipy.stats import entropy, ortho_group

import loopjax

pytestmark = pytest.mark.interpreted

CLOUD, OTHER = np.random.default_rng(0).standard_normal((2, 12, 5)).astype(np.float32)
TURN = ortho_group.rvs(5, random_state=0)
LINE = np.arange(1.0, 7)[:, None] * [3, 4]


def polygon(sides):
    angles = 2 * np.pi * np.arange(sides) / sides
    return np.stack([np.cos(angles), np.sin(angles)], -1)


@pytest.mark.parametrize(
    ("function", "arguments", "answer"),
    [
        (loopjax.cka, (CLOUD, 7 * CLOUD @ TURN + 3), 1),
        (loopjax.cka, ([[1], [1], [-1], [-1]], [[1], [-1], [1], [-1]]), 0),
        (loopjax.cka, (CLOUD[:, :1], OTHER[:, :1]), np.corrcoef(CLOUD.T[0], OTHER.T[0])[0, 1] ** 2),
        (loopjax.cka, (polygon(8), polygon(8)[:, :1]), 0.5**0.5),
        (loopjax.cka, (CLOUD, np.full((12, 3), 0.1)), math.nan),
        (loopjax.curvature, (LINE,), 0),
        (loopjax.curvature, (polygon(6),), math.pi / 3),
        (loopjax.curvature, ([[0], [1], [0], [2]],), math.pi),
        (loopjax.curvature, ([[0, 0], [1, 0], [1, 1], [1, 1], [1, 1]],), math.pi / 2),
        (loopjax.curvature, (np.ones((4, 2)),), math.nan),
        (loopjax.anisotropy, (LINE,), 1),
        (loopjax.anisotropy, (np.diag([1, 2, 3]),), 0),
        (loopjax.anisotropy, (polygon(3),), -0.5),
        (loopjax.anisotropy, ([[1, 0], [0, 0], [1, 1]],), 0.5**0.5),
        (loopjax.anisotropy, (CLOUD,), 1 - pdist(CLOUD, "cosine").mean()),
        (loopjax.anisotropy, ([[1, 2], [0, 0]],), math.nan),
        (loopjax.entropy, (LINE,), 0),
        (loopjax.entropy, (TURN[:3],), math.log(3)),
        (loopjax.entropy, (polygon(7),), math.log(2)),
        (loopjax.entropy, (np.diag([1, 3]),), entropy([0.1, 0.9])),
        (loopjax.entropy, (np.zeros((3, 2)),), math.nan),
    ],
)
def test_known_answers(function, arguments, answer):
    found = jax.jit(function)(*map(np.asarray, arguments))
    np.testing.assert_allclose(found, answer, atol=1e-5)


def test_cka_is_the_alignment_of_centred_gram_matrices():
    centre = np.eye(12) - 1 / 12
    a, b = (centre @ x @ x.T @ centre for x in (CLOUD, OTHER[:, :3]))
    expected = (a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum())
    assert loopjax.cka(CLOUD, OTHER[:, :3]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["cka", "curvature", "anisotropy", "entropy"])
def test_leading_axes_are_separate_sets_and_scale_is_irrelevant(name):
    def function(x):
        return getattr(loopjax, name)(x, *[OTHER] * (name == "cka"))

    found = jax.jit(function)(np.stack([CLOUD, 1e30 * CLOUD, 1e-30 * CLOUD, OTHER]))
    alone = [float(jax.jit(function)(x)) for x in (CLOUD, OTHER)]
    np.testing.assert_allclose(found, np.repeat(alone, [3, 1]), atol=1e-5)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (loopjax.cka, (CLOUD, OTHER[:5]), "the same rows"),
        (loopjax.curvature, (CLOUD[:2],), "at least 3"),
        (loopjax.anisotropy, (CLOUD[:1],), "at least 2"),
        (loopjax.entropy, (CLOUD[0],), "vectors, width"),
    ],
)
def test_wrong_shapes_are_refused(function, arguments, message):
    with pytest.raises(loopjax.UserError, match=message):
        function(*arguments)
