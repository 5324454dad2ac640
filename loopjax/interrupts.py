"""Makes Ctrl-C end a command even while it compiles or waits for a device.

Python runs a signal's handler only between its own instructions, and these can take minutes.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

STATUS = 130
GRACE_SECONDS = 1.0

# Set while training, where the first Ctrl-C finishes the step and saves it.
deferring = threading.Event()
_heard = threading.Event()


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """For the command line alone: it may end the process."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield  # as under nohup, which ignores it
        return
    signals, writer = socket.socketpair()
    writer.setblocking(False)
    before = signal.set_wakeup_fd(descriptor := writer.detach())
    signal.signal(signal.SIGINT, _interrupt)
    threading.Thread(target=_watch, args=(signals,), daemon=True).start()
    yield
    # After an error the process is ending, and may still have to be cut short.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.set_wakeup_fd(before)
    socket.close(descriptor)


def leave() -> NoReturn:
    """Without waiting for a program that is still running, as an ordinary exit would."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(STATUS)


def _interrupt(number: int, frame: object) -> None:
    _heard.set()
    raise KeyboardInterrupt


def _watch(signals: socket.socket) -> None:
    count = 0
    while number := signals.recv(1):
        if number[0] == signal.SIGINT:
            count += 1
            if count > 1 or not deferring.is_set():
                time.sleep(GRACE_SECONDS)
                if count > 1 or not _heard.is_set():
                    os._exit(STATUS)
    signals.close()
