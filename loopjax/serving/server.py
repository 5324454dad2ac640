"""Starts a server in threads of its own, and stops it."""

import atexit
import contextlib
import importlib
import logging
import os
import socket
import threading
from collections.abc import Sequence
from typing import Any, Self

import jax

from loopjax.errors import UserError, require
from loopjax.evaluation.evaluate import loaded
from loopjax.generation.language_model import language_model
from loopjax.generation.settings import SettingsLike
from loopjax.limits import require_counts
from loopjax.model.network import Network
from loopjax.model.weights_mesh import without_mesh
from loopjax.serving.access import Access
from loopjax.serving.served import Served
from loopjax.serving.worker import Worker

# How long a server that is stopping waits for clients to take their last replies.
CLOSING_SECONDS = 5

log = logging.getLogger("loopjax")


class Server:
    """What `serve` returns. It answers until it is closed, or its `with` block or process ends.

    Attributes:
        url: The base URL for an OpenAI client.
        name: The model's name in requests.
    """

    def __init__(self, app: Any, worker: Worker, listener: socket.socket, name: str) -> None:
        import uvicorn

        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        self.name, self._worker = name, worker
        config = uvicorn.Config(
            app,
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # A path is a stranger's text, and may hold a key.
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=CLOSING_SECONDS,
        )
        self._http = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._http.run, args=([listener],), name="loopjax-http", daemon=True
        )
        self._thread.start()
        atexit.register(self.close)  # Python cannot end cleanly in the middle of a step.

    def wait(self) -> None:
        """Returns once another thread has closed the server. Ctrl-C interrupts it."""
        while self._thread.is_alive():
            self._thread.join(0.2)

    def close(self) -> None:
        """Ends the requests that are running with an error, and frees the port."""
        atexit.unregister(self.close)
        self._worker.stop()
        self._http.should_exit = True
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


@without_mesh()
def serve(
    model: Network | str | os.PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    name: str | None = None,
    batch_size: int | None = None,
    max_queue: int = 256,
    max_length: int | None = None,
    max_loops: int | None = None,
    readouts: Sequence[str] | None = None,
    dtype: Any = None,
    param_dtype: Any = None,
    generation_config: SettingsLike = True,
) -> Server:
    """Answers OpenAI's completion and chat requests in the background. It needs the extra `serve`.

    Args:
        model: A language model, or anything that `load` reads.
        host, port: The IP address and the port to listen on. Port 0 takes any free one.
        api_key: What each request must bear, by default the variable `LOOPJAX_API_KEY`. Any address
            but loopback needs one.
        name: The model's name in requests. By default it is the last part of the model's path, or
            `loopjax` for a model that is already loaded.
        batch_size: Choices that are decoded at a time. By default it follows the devices' memory.
        max_queue: How many more may wait. Further requests get the status 429.
        max_length, max_loops: As for `Engine`.
        readouts: The names of those that a request may choose. By default they are `gate` and
            `entropy`, where the model has them.
        dtype, param_dtype: As for `load`.
        generation_config: As for `generate`. A request's own parameters come before it.

    Returns:
        The running server. It has the `url` for a client, the model's `name`, `wait()` and
        `close()`, and closes at the end of a `with` block.
    """
    access = checked_access(host, port, api_key)
    require_counts(0, max_queue=max_queue)
    require(jax.process_count() == 1, "A server runs on one host. Start one on each.")
    from loopjax.serving.app import make_app

    if name is None:
        name = public_name(model) if isinstance(model, str | os.PathLike) else "loopjax"
    with contextlib.ExitStack() as on_failure:
        listener = on_failure.enter_context(access.listen())
        network = language_model(loaded(model, None, None, dtype, param_dtype))
        served = Served.checked(network, name, max_length, max_loops, readouts, generation_config)
        worker = Worker(served, batch_size)
        on_failure.callback(worker.stop)
        server = Server(make_app(served, worker, access, max_queue), worker, listener, name)
        on_failure.pop_all()
    keyed = "with an API key" if access.key else "with no API key"
    log.info("Serving '%s' at %s, %s, %d at a time.", name, server.url, keyed, worker.batch_size)
    return server


def checked_access(host: str, port: int, api_key: str | None) -> Access:
    """All that can be refused before a model is loaded."""
    try:
        for module in ("fastapi", "uvicorn"):
            importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"Serving needs the extra `serve`, which installs fastapi and uvicorn ({error}). "
            'Run `pip install ".[serve]"` in your checkout.'
        ) from None
    return Access.checked(host, port, api_key)


def public_name(source: str | os.PathLike) -> str:
    """Clients see it, so it is no path."""
    return os.path.basename(os.path.abspath(source))
