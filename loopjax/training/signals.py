"""Turns Ctrl-C and SIGTERM, on any host, into a request that all stop after the same step."""

import signal
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from loopjax import interrupts
from loopjax.parallel import hosts


class StopRequest:
    """A context manager. A caught signal takes effect on leaving; a second Ctrl-C, at once."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.caught = 0
        self.previous: dict[int, Any] = {}
        self._vote: Any = 0
        self._greatest = jax.jit(jnp.max, out_shardings=NamedSharding(mesh, PartitionSpec()))

    def agreed(self) -> bool:
        """Called once a step. Hosts read their vote a step late, so the devices never wait."""
        if not self.mesh.is_multi_process:
            return bool(self.caught)
        layout = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        own = np.full(1, self.caught, np.int32)
        votes = jax.make_array_from_callback((self.mesh.size,), layout, lambda index: own)
        earlier, self._vote = self._vote, self._greatest(votes)
        return bool(np.asarray(earlier))

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self.previous[number] = signal.signal(number, self._catch)
            interrupts.deferring.set()
        return self

    def _catch(self, number: int, frame: object) -> None:
        self.caught = number
        # A scheduler and a wrapper script may each send SIGTERM, which must not end the save.
        self._restore(signal.SIGINT)

    def _restore(self, number: int) -> None:
        signal.signal(number, self.previous[number] or signal.SIG_DFL)

    def __exit__(self, kind: object, *rest: object) -> None:
        try:
            caught = max(hosts.exchange(int(self.caught))) if kind is None else 0
        finally:
            interrupts.deferring.clear()
            for number in self.previous:
                self._restore(number)
        if caught:
            raise KeyboardInterrupt if caught == signal.SIGINT else SystemExit(0)
