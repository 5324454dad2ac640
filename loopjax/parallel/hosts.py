"""What the hosts of a run tell each other. With one host, nothing is sent.

Every host must make the same calls in the same order.
"""

import contextlib
import functools
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from loopjax.errors import UserError, require
from loopjax.layers.parameters import Parameters, named_parameters, with_parameters
from loopjax.model.network import Network
from loopjax.model.weights_mesh import holding_mesh
from loopjax.parallel.cores import are_cores
from loopjax.parallel.mesh import MeshShape, make_mesh, row_shards

# The first host may spend days preparing a corpus. A dead one is found by its heartbeat instead.
PATIENCE_MS = 20 * 24 * 3600 * 1000

_exchanges = itertools.count()


def is_first() -> bool:
    """Whether this is the host that prepares data and writes logs."""
    return jax.process_index() == 0


def exchange(value: Any = None) -> list[Any]:
    """Each host's JSON value, in their order, once all have come here."""
    if jax.process_count() == 1:
        return [value]
    # The coordinator's store has no public name, but a collective would time out on a long wait.
    from jax._src.distributed import global_state

    client, key = global_state.client, f"loopjax/{next(_exchanges)}"
    if client is None:
        raise UserError("There are several hosts: call loopjax.join_hosts() before any use of JAX.")
    client.key_value_set(f"{key}/{jax.process_index()}", json.dumps(value))
    client.wait_at_barrier(key, PATIENCE_MS)
    sent = dict(client.key_value_dir_get(key))
    return [json.loads(sent[f"{key}/{host}"]) for host in range(jax.process_count())]


def greatest(mesh: Mesh, value: float) -> float:
    """The greatest of the hosts' values. It goes through the devices, so it may be asked often."""
    if not mesh.is_multi_process:
        return value
    layout, own = NamedSharding(mesh, PartitionSpec(mesh.axis_names)), np.full(1, value, np.float32)
    values = jax.make_array_from_callback((mesh.size,), layout, lambda index: own)
    with jax.set_mesh(mesh):
        return float(values.max())


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Hosts leave this at the same time, and all with an error if any of them met one."""
    try:
        yield
    except (UserError, OSError) as error:
        exchange(str(error))
        raise
    for host, message in enumerate(exchange()):
        require(message is None, f"On host {host}: {message}")


def require_same(values: Mapping[str, Any], remedy: str) -> None:
    first, *others = exchange(values)
    for host, other in enumerate(others, 1):
        for key in first | other:
            require(
                first.get(key) == other.get(key),
                f"{key} is {first.get(key)!r} on host 0 and {other.get(key)!r} on host {host}. "
                + remedy,
            )


def require_every_device(shape: tuple[int, ...]) -> None:
    require(
        jax.process_count() == 1 or math.prod(shape) == jax.device_count(),
        f"On several hosts a mesh must use all {jax.device_count()} devices, and "
        f"{' x '.join(map(str, shape))} does not. Leave its sizes unset.",
    )


@functools.cache
def own_mesh(mesh: Mesh) -> Mesh:
    """A mesh of this host's devices, which divides every batch that `mesh` does."""
    if are_cores(mesh):
        return make_mesh(MeshShape())
    if not mesh.is_multi_process:
        return mesh
    shards = row_shards(mesh)
    return make_mesh(
        MeshShape(data=math.gcd(shards, jax.local_device_count())), jax.local_devices()
    )


def own_copy(model: Network) -> Network:
    """The model, whole on this host, so that code written for one host can use it."""
    mesh = holding_mesh(model)
    if mesh is None or own_mesh(mesh) == mesh:
        return model
    parameters = named_parameters(model)
    with jax.set_mesh(mesh):
        whole = {name: x.addressable_data(0) for name, x in _replicated(parameters).items()}
    with jax.set_mesh(own := own_mesh(mesh)):
        return with_parameters(model, jax.device_put(whole, NamedSharding(own, PartitionSpec())))


@jax.jit
def _replicated(parameters: Parameters) -> Parameters:
    return jax.lax.with_sharding_constraint(parameters, PartitionSpec())
