"""A lock on a folder in a bucket: an object that its holder keeps rewriting.

Every write names the generation that it replaces, so of two rivals only one succeeds. No two
clocks are compared: a rival counts on its own how long the generation has stayed the same.
"""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from typing import NamedTuple, Protocol, Self

from loopjax.errors import UserError, require

# Cloud Storage takes one write a second to an object.
RENEW_SECONDS = 5.0
POLL_SECONDS = 1.0
# A holder begins a write only this soon after a renewal. A rival waits longer by the 36 seconds
# for which gcsfs may go on retrying that write.
TRUST_SECONDS = 10.0
EXPIRY_SECONDS = 50.0

log = logging.getLogger("loopjax")

# Containers can share a host name and a process id.
_PROCESS = uuid.uuid4().hex
_held: list["Lease"] = []


class Versioned(Protocol):
    """What a lease needs of a `BucketPath`."""

    @property
    def name(self) -> str: ...
    @property
    def parent(self) -> os.PathLike: ...
    def __fspath__(self) -> str: ...
    def generation(self) -> int: ...
    def read_current(self) -> tuple[int, bytes]: ...
    def write_if(self, generation: int, data: bytes) -> int | None: ...
    def unlink_if(self, generation: int) -> None: ...


class Holder(NamedTuple):
    """What a lease's object holds."""

    name: str
    process: str
    lease: str


class InUse(UserError):
    """Another process holds a folder."""


def in_use(folder: os.PathLike, holder: str = "") -> InUse:
    who = f" ({holder})" if holder else ""
    return InUse(f"Another process is using {folder}{who}. Stop it, or name another folder.")


def require_held(path: os.PathLike) -> None:
    """Raises if this process took a lease on a folder above `path`, and has lost it."""
    for lease in _above(path):
        lease.confirm()


def _above(path: os.PathLike) -> list["Lease"]:
    return [lease for lease in tuple(_held) if str(path).startswith(f"{lease.file.parent}/")]


class Lease:
    """A context manager that holds the folder of `file`. A live holder is awaited or refused."""

    def __init__(self, file: Versioned, blocking: bool) -> None:
        self.file, self.blocking = file, blocking
        name = f"process {os.getpid()} on {socket.gethostname()}"
        self.holder = Holder(name, _PROCESS, uuid.uuid4().hex)
        # The process that it was taken from.
        self.taken_from: str | None = None
        self._generation, self._renewed_at, self._is_lost = 0, 0.0, False
        self._mutex, self._ended = threading.Lock(), threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        require_held(self.file)
        self._acquire()
        _held.append(self)
        self._renewer.start()
        return self

    def __exit__(self, *exception: object) -> None:
        _held.remove(self)
        self._ended.set()
        self._renewer.join()
        with contextlib.suppress(OSError):  # It then expires.
            self.file.unlink_if(self._generation)

    def confirm(self) -> None:
        with self._mutex:
            is_recent = time.monotonic() - self._renewed_at < TRUST_SECONDS
            if not is_recent or self.file.generation() != self._generation:
                self._renew()
        require(
            not self._is_lost,
            f"This command no longer holds the lock on {self.file.parent}, so it writes nothing "
            "more there. Another command took over while this one was paused or disconnected, or "
            f"{self.file.name} was deleted. If no other command is running, run this one again.",
        )

    def _acquire(self) -> None:
        # A process that has lost a folder writes nothing below it, so it is waited for only once.
        ousted = {lease.taken_from for lease in _above(self.file)}
        watched, since = None, 0.0
        while True:
            generation, holder = self._read()
            if holder and generation != watched:
                if watched is None:
                    log.info(
                        f"{self.file.parent} is held by {holder.name}. If that process has ended, "
                        f"this command will continue within {EXPIRY_SECONDS:.0f} seconds."
                    )
                elif not self.blocking:
                    raise in_use(self.file.parent, holder.name)
                since = time.monotonic()
            watched = generation
            if (
                holder
                and holder.process not in ousted
                and time.monotonic() < since + EXPIRY_SECONDS
            ):
                time.sleep(POLL_SECONDS)
            elif self._write(generation):
                self.taken_from = holder.process if holder else None
                return

    def _keep_renewing(self) -> None:
        while not self._ended.wait(RENEW_SECONDS):
            # An outage need not cost the lease, and `confirm` raises if it lasts until a write.
            with self._mutex, contextlib.suppress(OSError):
                self._renew()

    def _renew(self) -> None:
        try:
            self._is_lost = self._is_lost or not self._write(self._generation)
        except UserError:  # Something that is no lease has replaced it.
            self._is_lost = True

    def _write(self, generation: int) -> bool:
        """Replaces that generation with our own, unless another process was first."""
        content = json.dumps(self.holder._asdict()).encode()
        while True:
            asked_at = time.monotonic()
            if written := self.file.write_if(generation, content):
                self._generation, self._renewed_at = written, asked_at
                return True
            # When a reply is lost, gcsfs repeats the write, which then fails against itself.
            generation, holder = self._read()
            if holder != self.holder:
                return False

    def _read(self) -> tuple[int, Holder | None]:
        """The empty lock file of a folder that was copied from a disk has no holder."""
        generation, content = self.file.read_current()
        try:
            return generation, Holder(**json.loads(content)) if content else None
        except (ValueError, TypeError):
            raise UserError(
                f"The lock needs the path {self.file}, which holds a file that loopjax did not "
                "write. That file would be lost, so move it away."
            ) from None
