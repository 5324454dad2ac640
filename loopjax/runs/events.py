"""TensorBoard's event files.

tensorboardX's own writer is not used: once its thread has died of a full disk, it blocks for ever.
"""

import socket
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import scalar

from loopjax.runs.logs import open_log


class EventLog:
    def __init__(self, folder: Path, step: int) -> None:
        """Has TensorBoard drop what earlier files hold from `step` on."""
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}"
        self._log, restart = open_log(folder / name), SessionLog(status=SessionLog.START)
        self._log.append(
            _record(file_version="brain.Event:2") + _record(step=step, session_log=restart)
        )

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._log.append(b"".join(_record(step=step, summary=scalar(*v)) for v in values.items()))

    def flush(self) -> None:
        self._log.flush()


def _record(**fields: Any) -> bytes:
    """A TFRecord: the length and then the content, each with its checksum."""
    content = Event(wall_time=time.time(), **fields).SerializeToString()
    parts = struct.pack("<Q", len(content)), content
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
