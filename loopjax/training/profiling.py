"""A profiler trace of chosen training steps, for XProf, TensorBoard or Perfetto."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
from jaxtyping import PyTree

log = logging.getLogger("loopjax")


class Profiler(contextlib.ExitStack):
    """Traces the steps from the least of `steps` to the greatest, or as many as are run."""

    def __init__(self, steps: tuple[int, ...], folder: Path) -> None:
        super().__init__()
        self.steps = range(min(steps), max(steps) + 1) if steps else range(0)
        self.folder, self.tracing = folder, False

    def before(self, step: int, state: PyTree) -> None:
        if self.tracing != (step in self.steps):
            jax.block_until_ready(state)  # The devices run behind the host.
            self.tracing = not self.tracing
            if self.tracing:
                self.enter_context(_trace(self.folder))
            else:
                self.close()


@contextlib.contextmanager
def _trace(folder: Path) -> Iterator[None]:
    """By way of a disk, since `folder` may be in a bucket."""
    with tempfile.TemporaryDirectory() as scratch:
        with jax.profiler.trace(scratch):
            yield
        for file in filter(Path.is_file, Path(scratch).rglob("*")):
            copy = folder / file.relative_to(scratch).as_posix()
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(file.read_bytes())
    log.info("Wrote a profile to %s.", folder / "plugins" / "profile")
