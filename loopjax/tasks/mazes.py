"""Perfect mazes from a random depth-first search. The target is the one path from start to goal."""

import random

import numpy as np
from jaxtyping import Float, Int, Shaped

from loopjax.errors import require
from loopjax.tasks.held_out import Codes, codes_of

# Walls are black and corridors white.
START, GOAL = (0, 1, 0), (1, 0, 0)

Pixel = tuple[int, int]


def draw_maze(
    draws: random.Random, size: int
) -> tuple[Float[np.ndarray, "size+2 size+2 3"], Int[np.ndarray, "size+2 size+2"]]:
    """A maze inside a border of wall, and its path. Rooms lie at the odd coordinates."""
    require(size >= 3 and size % 2, f"A maze's size must be odd and at least 3, not {size}.")
    rooms = [(row, column) for row in range(1, size + 1, 2) for column in range(1, size + 1, 2)]
    root, unvisited = draws.choice(rooms), set(rooms)
    unvisited.remove(root)
    # Each open pixel, with all the pixels between it and the root.
    routes: dict[Pixel, set[Pixel]] = {root: {root}}
    stack = [root]
    while stack:
        row, column = stack[-1]
        near = [(row + 2, column), (row - 2, column), (row, column + 2), (row, column - 2)]
        if choices := [room for room in near if room in unvisited]:
            room = draws.choice(choices)
            door = ((row + room[0]) // 2, (column + room[1]) // 2)
            routes[door] = routes[row, column] | {door}
            routes[room] = routes[door] | {room}
            unvisited.remove(room)
            stack.append(room)
        else:
            stack.pop()

    start, goal = draws.sample(rooms, 2)
    fork = max(routes[start] & routes[goal], key=lambda pixel: len(routes[pixel]))
    image, path = np.zeros((size + 2, size + 2, 3), np.float32), np.zeros((size + 2,) * 2, np.int32)
    image[tuple(zip(*routes, strict=True))] = 1
    image[start], image[goal] = START, GOAL
    path[tuple(zip(*(routes[start] ^ routes[goal]), fork, strict=True))] = 1
    return image, path


def maze_codes(mazes: Shaped[np.ndarray, "mazes side side *colours"]) -> Codes:
    """The same for a maze and its turns and flips."""
    turned = (np.rot90(x, n, (1, 2)) for x in (mazes, mazes.swapaxes(1, 2)) for n in range(4))
    return np.min([codes_of(each) for each in turned], 0)
