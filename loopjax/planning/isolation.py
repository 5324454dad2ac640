"""Calls a function in a fresh process that is set up to stay off the network.

libtpu reads its environment once, as it loads, and JAX chooses its platforms once. The caller may
be past both, and may want its own accelerator afterwards.
"""

import contextlib
import logging
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from loopjax.config.names import USER_MODULES
from loopjax.errors import UserError
from loopjax.parallel.offline import OFFLINE_ENVIRONMENT

ENVIRONMENT = OFFLINE_ENVIRONMENT | {
    "HF_HUB_OFFLINE": "1",
    # The caller may hold libtpu's lock, which guards chips that compiling never opens.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    # The cache may be in a bucket, and a program for absent devices cannot be loaded from it.
    "JAX_ENABLE_COMPILATION_CACHE": "false",
}

log = logging.getLogger("loopjax")


def call_offline(function: Callable, *arguments: Any) -> Any:
    """`function(*arguments)`. All that it prints goes to this process's standard error."""
    with tempfile.TemporaryDirectory() as folder:
        request, reply = Path(folder, "request"), Path(folder, "reply")
        request.write_bytes(_pickled((function, arguments, log.getEffectiveLevel())))
        with subprocess.Popen(
            [sys.executable, "-u", "-P", "-m", __name__, request, reply],
            env=os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as child:
            try:
                sys.stderr.writelines(child.stdout or ())
            except BaseException:
                child.kill()
                raise
        if not reply.exists():
            raise ChildProcessError(
                f"The process that compiles ended with status {child.returncode}. "
                + ("It may have run out of memory." if child.returncode == -9 else "See above.")
            )
        outcome = pickle.loads(reply.read_bytes())
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _pickled(value: Any) -> bytes:
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith(USER_MODULES):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps(value)
        except (pickle.PicklingError, TypeError) as error:
            raise UserError(
                f"The config cannot be sent to the process that compiles ({error}). "
                "Put it in a file, and name that: path/to/file.py."
            ) from None


def _answer(request: Path, reply: Path) -> None:
    function, arguments, level = pickle.loads(request.read_bytes())
    log.setLevel(level)
    try:
        outcome = function(*arguments)
    except (UserError, OSError) as error:
        outcome = error
    reply.write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _answer(*map(Path, sys.argv[1:]))
