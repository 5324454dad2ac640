"""Files that only grow. Any failure to write is raised to the caller, as an `OSError`."""

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from loopjax.storage.paths import in_bucket

# Cloud Storage takes one write a second to an object, and each of ours sends the whole file.
LEAST_GAP_SECONDS = 1.0
USUAL_GAP_SECONDS = 5.0


class DiskLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, data: bytes) -> None:
        self._write(data, durable=False)

    def flush(self) -> None:
        self._write(b"", durable=True)

    def _write(self, data: bytes, durable: bool) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(data)
                if durable:
                    os.fsync(file.fileno())
        except OSError as error:  # A failed write does not say which file it was.
            raise OSError(error.errno, error.strerror, str(self.path)) from None


class BucketLog:
    """An object cannot be appended to, so it is kept in memory and replaced now and then."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._content = bytearray(path.read_bytes() if path.exists() else b"")
        self._stored, self._stored_at = len(self._content), time.monotonic()
        self._upload: Future[None] | None = None

    def append(self, data: bytes) -> None:
        self._content += data
        if self._upload and self._upload.done():
            self._await_upload()
        if not self._upload and time.monotonic() >= self._stored_at + USUAL_GAP_SECONDS:
            background = ThreadPoolExecutor(1)  # Training does not wait for it.
            self._upload = background.submit(self._store, bytes(self._content))
            background.shutdown(wait=False)

    def flush(self) -> None:
        self._await_upload()
        if self._stored < len(self._content):
            time.sleep(max(0, self._stored_at + LEAST_GAP_SECONDS - time.monotonic()))
            self._store(bytes(self._content))

    def _await_upload(self) -> None:
        upload, self._upload = self._upload, None
        if upload:
            upload.result()

    def _store(self, content: bytes) -> None:
        self.path.write_bytes(content)
        self._stored, self._stored_at = len(content), time.monotonic()


def open_log(path: Path) -> DiskLog | BucketLog:
    """After `flush`, all that was appended outlives the process and the machine."""
    path.parent.mkdir(exist_ok=True)
    return BucketLog(path) if in_bucket(path) else DiskLog(path)
