"""Has a stranger's template rendered in another process, which `chat_worker.py` runs.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or filling
memory, and only a process can be stopped in the middle of either.
"""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loopjax.errors import UserError

MOST_SECONDS = 5.0
MOST_BYTES = 1 << 30
# A template may write this many characters, and ten for each that it is given.
MOST_OWN_CHARACTERS = 1 << 20

_REMEDY = "Check the messages, or put a corrected chat_template.jinja in the model's folder."

_lock = threading.Lock()
# Kept between calls, since a benchmark renders thousands. A forked process starts its own.
_workers: dict[int, subprocess.Popen[bytes]] = {}


def render(template: str, variables: Mapping[str, Any]) -> str:
    try:
        given = json.dumps(variables)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"A chat may hold only text, numbers, lists and dicts ({error}).") from None
    request = [template, given, MOST_SECONDS, MOST_OWN_CHARACTERS + 10 * len(given)]
    with _lock:
        line = _exchange(json.dumps(request).encode() + b"\n")
    if not line.endswith(b"\n"):
        raise UserError(f"The chat template did not finish in {MOST_SECONDS:g} seconds. {_REMEDY}")
    text, fault = json.loads(line)
    if fault:
        raise UserError(f"The chat template failed: {fault!r}. {_REMEDY}")
    return text


def _exchange(request: bytes) -> bytes:
    worker, line = _workers.get(os.getpid()), b""
    try:
        if worker is None or worker.poll() is not None:
            worker = _start()
        assert worker.stdin and worker.stdout
        with contextlib.suppress(BrokenPipeError):
            worker.stdin.write(request)
            worker.stdin.flush()
        line = worker.stdout.readline()
    finally:
        if not line.endswith(b"\n"):  # Also after Ctrl-C, or its answer would go to the next call.
            _stop()
    return line


def _start() -> subprocess.Popen[bytes]:
    _stop()
    # -P keeps the script's folder off the import path, and a new session keeps Ctrl-C from it.
    script = Path(__file__).with_name("chat_worker.py")
    command = [sys.executable, "-P", str(script), str(MOST_BYTES)]
    pipe = subprocess.PIPE
    worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
    _workers[os.getpid()] = worker
    assert worker.stdout
    if not worker.stdout.readline():
        raise UserError("Chat templates need Jinja, which did not start. Run: pip install jinja2")
    return worker


@atexit.register
def _stop() -> None:
    if worker := _workers.pop(os.getpid(), None):
        with contextlib.suppress(BrokenPipeError), worker:
            worker.kill()
