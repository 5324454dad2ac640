"""One HTTP request from its arrival to its end: its body, its places in the queue, and its job."""

import asyncio
from collections.abc import AsyncIterator
from typing import TypeVar

import fastapi

from loopjax.serving.bodies import Body
from loopjax.serving.choices import Choice, Update
from loopjax.serving.errors import ApiError, refusal
from loopjax.serving.worker import Job, Worker

MOST_BODY_BYTES = 4 * 2**20
BODY_SECONDS = 30

AnyBody = TypeVar("AnyBody", bound=Body)


class Places:
    """A choice holds one from its request's arrival until its reply is sent or given up."""

    def __init__(self, count: int) -> None:
        self.count, self.taken = count, 0


class Visit:
    """For the event loop's thread alone. `close` gives back all that it holds."""

    def __init__(self, request: fastapi.Request, places: Places, worker: Worker) -> None:
        self._request, self._places, self._worker = request, places, worker
        self._held = 0
        self._job: Job | None = None
        self._watcher: asyncio.Task | None = None
        self._events = asyncio.Queue[Update | ApiError]()

    def hold(self, count: int) -> None:
        """That many places in all."""
        places = self._places
        if count > places.count:
            message = f"This server has room for {places.count} choices at once. Ask for fewer."
            raise refusal("n", message)
        if places.taken - self._held + count > places.count:
            raise ApiError(429, "The server's queue is full. Try again shortly.", "queue_full")
        places.taken += count - self._held
        self._held = count

    async def read(self, kind: type[AnyBody]) -> AnyBody:
        _require_small(int(self._request.headers.get("content-length", 0)))
        self.hold(1)  # A body takes memory too.
        data = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for part in self._request.stream():
                    data += part
                    _require_small(len(data))
        except TimeoutError:
            message = f"The body did not arrive within {BODY_SECONDS} seconds."
            raise ApiError(408, message, "body_timeout") from None
        return kind.parsed(bytes(data))

    def start(self, choices: list[Choice], streams: bool) -> None:
        loop, events = asyncio.get_running_loop(), self._events
        job = Job(choices, streams, lambda x: loop.call_soon_threadsafe(events.put_nowait, x))
        self._worker.submit(job)
        self._job, self._watcher = job, asyncio.create_task(self._watch())

    async def updates(self) -> AsyncIterator[Update]:
        """Until every choice has ended."""
        assert self._job is not None
        unfinished = len(self._job.choices)
        while unfinished:
            event = await self._events.get()
            if isinstance(event, ApiError):  # One may go to many jobs, so it gathers no traceback.
                raise ApiError(event.status, str(event), event.code)
            unfinished -= event.finish_reason is not None
            yield event

    def close(self) -> None:
        self._places.taken -= self._held
        if self._job is not None and self._watcher is not None:
            self._watcher.cancel()
            self._worker.abandon(self._job)

    async def _watch(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._events.put_nowait(client_left())


def client_left() -> ApiError:
    return ApiError(499, "The client has closed the connection.")


def _require_small(size: int) -> None:
    if size > MOST_BODY_BYTES:
        message = f"A body may have at most {MOST_BODY_BYTES:,} bytes."
        raise ApiError(413, message, "body_too_large")
