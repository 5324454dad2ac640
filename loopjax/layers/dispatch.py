"""Takes tokens to their experts and back. None is dropped, however unevenly they are routed.

Shapes must be known ahead, and loads are not. So each expert's tokens are packed into tiles of one
size, of which there is a known greatest number, and a tile is multiplied by its expert's matrices.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from loopjax import backend
from loopjax.backend import EXPERT_AXIS
from loopjax.layers.linear import Hidden

# Small tiles copy the weights often, and large ones are padded with many rows.
TILES_PER_EXPERT, LARGEST_TILE = 4, 512
# A device that holds some of the experts takes this many times its fair share of tokens in a round.
HEADROOM = 1.25
# Names a scope, with the share of its matmuls' rows that are expected to hold a token.
FILLED = "filled_share_"

Tiled = Float[Array, "tiles size _width"]
Owners = Int[Array, " tiles"]
# It holds the weights of this device's experts, and is called with tiles and their owners.
Stack = Callable[[Tiled, Owners], Tiled]


class Routes(NamedTuple):
    experts: Int[Array, "*tokens chosen"]
    weights: Float[Array, "*tokens chosen"]


class _Tiles(NamedTuple):
    owner: Owners
    token: Int[Array, "tiles size"]
    weight: Float[Array, "tiles size"]
    is_filled: Bool[Array, "tiles size"]


def through_experts(stack: Stack, x: Hidden, routes: Routes, experts: int) -> Hidden:
    """The weighted sum of each token's experts. A device sorts only the rows that it has."""
    mesh = jax.sharding.get_abstract_mesh()
    rows = backend.free_axes(*backend.BATCH_AXES) if backend.free_row_shards(len(x)) > 1 else ()
    shared_out = backend.free_axes(EXPERT_AXIS)
    splits_rows = EXPERT_AXIS in (*rows, *mesh.manual_axes)
    local = functools.partial(_on_device, experts=experts, splits_rows=splits_rows)
    if not (rows or shared_out):
        return local(stack, x, routes)
    by_row = PartitionSpec(rows or None)
    return jax.shard_map(
        local,
        in_specs=(PartitionSpec(shared_out or None), by_row, by_row),
        out_specs=by_row,
        axis_names=set(backend.free_axes(*backend.BATCH_AXES)),
        check_vma=False,
    )(stack, x, routes)


def _on_device(stack: Stack, x: Hidden, routes: Routes, experts: int, splits_rows: bool) -> Hidden:
    """Along the experts' axis, a device sees every token, and runs those that chose its own."""
    shards = jax.sharding.get_abstract_mesh().shape.get(EXPERT_AXIS, 1)
    if shards == 1:
        return _own_experts(stack, x, routes, experts, shards)
    if splits_rows:
        x, routes = jax.lax.all_gather((x, routes), EXPERT_AXIS, tiled=True)
    first = jax.lax.axis_index(EXPERT_AXIS) * (experts // shards)
    routes = routes._replace(experts=routes.experts - first)
    y = _own_experts(stack, x, routes, experts // shards, shards)
    if splits_rows:
        return jax.lax.psum_scatter(y, EXPERT_AXIS, tiled=True)
    return jax.lax.psum(y, EXPERT_AXIS)


def _own_experts(stack: Stack, x: Hidden, routes: Routes, count: int, shards: int) -> Hidden:
    """Routes to an expert outside 0 to `count` are left to other devices."""
    tokens, chosen = x.reshape(-1, x.shape[-1]), routes.experts.shape[-1]
    expected, most = len(tokens) * chosen / shards, len(tokens) * min(chosen, count)
    size = _tile_size(expected / count)

    def tiles_for(load: float) -> int:
        return min(math.ceil(load), (math.ceil(load) + count * (size - 1)) // size)

    def add(total: Array, tiles: _Tiles) -> Array:
        y = stack(tokens[tiles.token], tiles.owner) * tiles.weight[..., None]
        places = jnp.where(tiles.is_filled, tiles.token, len(tokens))
        return total.at[places].add(y, mode="drop")

    def add_if_any(total: Array, tiles: _Tiles) -> tuple[Array, None]:
        return jax.lax.cond(tiles.is_filled.any(), add, lambda total, _: total, total, tiles), None

    at_once = tiles_for(min(most, HEADROOM * expected))
    rounds = math.ceil(tiles_for(most) / at_once)
    tiles: Any = _tiled(routes, count, rounds * at_once, size)
    tiles = jax.tree.map(lambda x: x.reshape(rounds, at_once, *x.shape[1:]), tiles)
    with jax.named_scope(f"{FILLED}{expected / (at_once * size):.6f}"):
        total = add(jnp.zeros(tokens.shape, jnp.float32), jax.tree.map(lambda x: x[0], tiles))
    if rounds > 1:  # They run only if this device's experts are far more popular than others.
        later = jax.tree.map(lambda x: x[1:], tiles)
        with jax.named_scope(f"{FILLED}0.0"):
            total, _ = jax.lax.scan(jax.checkpoint(add_if_any), total, later)
    return total.reshape(x.shape)


def _tile_size(load: float) -> int:
    if backend.platform() == "tpu":  # Its ragged product needs no padding.
        return 1
    return min(LARGEST_TILE, 2 ** round(math.log2(max(1, load / TILES_PER_EXPERT))))


def _tiled(routes: Routes, count: int, tiles: int, size: int) -> _Tiles:
    """Expert after expert, each in as many tiles as its tokens need. The last tiles stay empty."""
    experts = routes.experts.ravel()
    experts = jnp.where((experts >= 0) & (experts < count), experts, count)
    order = jnp.argsort(experts)
    loads = (experts[:, None] == jnp.arange(count)).sum(0)
    needed = (loads + size - 1) // size
    tile, ends = jnp.arange(tiles), needed.cumsum()
    owner = jnp.minimum((ends <= tile[:, None]).sum(1), count - 1)
    # Which of its expert's tokens each row of a tile holds.
    turn = (tile - (ends - needed)[owner])[:, None] * size + jnp.arange(size)
    is_filled = turn < loads[owner, None]
    route = order[jnp.where(is_filled, (loads.cumsum() - loads)[owner, None] + turn, 0)]
    weight = jnp.where(is_filled, routes.weights.ravel()[route], 0)
    return _Tiles(owner, route // routes.experts.shape[-1], weight, is_filled)
