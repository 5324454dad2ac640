"""Lets several processes work through one study's folder.

A process claims each run that it works on. It holds the whole folder only to write the results.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from loopjax.storage.leases import InUse
from loopjax.storage.paths import locked, owning, require_not_a_file

# Apart from the lock of `owning`, which `train` takes for itself.
CLAIM, TURN = ".claim.lock", ".study.lock"


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Waits for the study's other processes. Any other command in the folder is refused."""
    require_not_a_file(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / TURN), owning(folder):
        yield


@contextlib.contextmanager
def claiming(run: Path, waits: bool) -> Iterator[bool]:
    """Whether the run is now this process's. A claim ends with its process, however that ends."""
    run.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locked(run / CLAIM, blocking=waits))
        except InUse:
            is_claimed = False
        else:
            is_claimed = True
        yield is_claimed
