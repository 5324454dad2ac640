import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopjax.tasks.mazes import GOAL, START, draw_maze
from loopjax_experiments.maze.convolution import convolve, slide

pytestmark = pytest.mark.interpreted


@given(st.integers(0, 10**6), st.sampled_from([3, 5, 9, 13]))
def test_a_maze_is_a_tree_and_its_target_is_the_path_that_a_search_finds(seed, size):
    image, path = draw_maze(random.Random(seed), size)
    is_open = image.any(-1)
    edges = (is_open[1:] & is_open[:-1]).sum() + (is_open[:, 1:] & is_open[:, :-1]).sum()
    assert is_open[1::2, 1::2].all() and edges == is_open.sum() - 1

    start, goal = (tuple(np.argwhere((image == colour).all(-1))[0]) for colour in (START, GOAL))
    routes, queue = {start: [start]}, [start]
    for row, column in queue:
        for near in [(row + 1, column), (row - 1, column), (row, column + 1), (row, column - 1)]:
            if is_open[near] and near not in routes:
                routes[near] = [*routes[row, column], near]
                queue.append(near)
    assert len(routes) == is_open.sum()
    assert set(map(tuple, np.argwhere(path))) == set(routes[goal])


def test_the_convolution_has_the_gradients_that_jax_derives():
    draws = np.random.default_rng(0)
    x, kernel = (np.float32(draws.normal(size=shape)) for shape in ((2, 5, 7, 3), (3, 3, 3, 4)))

    def gradients(function):
        return jax.jit(jax.grad(lambda *given: jnp.sin(function(*given)).sum(), (0, 1)))(x, kernel)

    for ours, derived in zip(gradients(convolve), gradients(slide), strict=True):
        np.testing.assert_allclose(ours, derived, atol=1e-4)
