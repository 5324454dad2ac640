"""The one thread that calls the engine. Jobs come and go between its steps."""

import dataclasses
import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from loopjax.generation.engine import STREAM_SECONDS
from loopjax.generation.request import Request
from loopjax.serving.bodies import Completion
from loopjax.serving.choices import Choice, Update
from loopjax.serving.errors import ApiError, internal_error, not_finite
from loopjax.serving.prompt_scores import score_prompt
from loopjax.serving.served import Served

log = logging.getLogger("loopjax")

# In seconds: the pause that ends a burst of requests, and the most that its first one waits.
BURST_GAP, LONGEST_BURST = 0.01, 0.1
# While no client streams, the engine is left alone this long, since each visit to it takes time.
QUIET_SECONDS = 0.25


@dataclasses.dataclass(eq=False)
class Job:
    """One HTTP request. `deliver` is called in the worker's thread, and must not wait."""

    choices: list[Choice]
    streams: bool
    deliver: Callable[[Update | ApiError], object]


class Worker:
    def __init__(self, served: Served, batch_size: int | None) -> None:
        self._served, self._engine = served, served.make_engine(batch_size)
        self.batch_size = self._engine.batch_size
        self._warm_up()

        # Other threads touch only these, and only under the condition's lock.
        self._changed = threading.Condition()
        self._arrived: list[Job] = []
        self._abandoned: list[Job] = []
        self._is_stopping = False

        # Every choice that has not ended. One with an echo goes to the engine after that is sent.
        self._open: dict[Request, tuple[Job, Choice]] = {}
        self._echoes: deque[Request] = deque()
        self._thread = threading.Thread(target=self._run, name="loopjax-engine", daemon=True)
        self._thread.start()

    @property
    def unfinished(self) -> int:
        """The choices that the engine holds, or is about to."""
        return self._engine.unfinished + len(self._echoes)

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._is_stopping:
                raise _stopping()
            self._arrived.append(job)
            self._changed.notify()

    def abandon(self, job: Job) -> None:
        """Frees whatever the job still holds."""
        with self._changed:
            if job in self._arrived:
                self._arrived.remove(job)
            else:
                self._abandoned.append(job)
                self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify()
        self._thread.join()

    def _warm_up(self) -> None:
        """What cannot run at all, or would not fit with the longest prompts, fails at the start."""
        engine = self._engine
        engine.require_memory(engine.max_length)
        body = Completion.model_validate({"prompt": [0], "max_tokens": 1})
        [request] = self._served.requests(body)
        engine.enqueue(request)
        while engine.unfinished:
            engine.step()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._has_work)
                self._gather()
                arrived, self._arrived = self._arrived, []
                abandoned, self._abandoned = self._abandoned, []
                is_stopping = self._is_stopping
            for job in arrived:
                self._open |= {choice.request: (job, choice) for choice in job.choices}
            if is_stopping:
                self._fail_all(_stopping())
                return
            try:
                self._turn(arrived, abandoned)
            except Exception:
                log.exception("Decoding failed. The requests that were running get an error.")
                self._fail_all(internal_error())
                # A call that failed may have used up the arrays of the old one.
                self._engine = self._served.make_engine(self.batch_size)

    def _gather(self) -> None:
        """An idle engine reads prompts that come together in one pass, so it waits for a burst."""
        until = time.monotonic() + LONGEST_BURST
        while self._arrived and not self._open and time.monotonic() < until:
            is_full = sum(len(job.choices) for job in self._arrived) >= self.batch_size
            if is_full or not self._changed.wait(BURST_GAP):
                return

    def _has_work(self) -> bool:
        return bool(self._open or self._arrived or self._abandoned or self._is_stopping)

    def _turn(self, arrived: list[Job], abandoned: list[Job]) -> None:
        for job in abandoned:
            self._drop(job)
        for choice in (choice for job in arrived for choice in job.choices):
            if choice.echoes:
                self._echoes.append(choice.request)
            else:
                self._begin(choice.request)
        # Echoes and decoding take turns, so that neither holds up the other for long.
        until = time.monotonic() + STREAM_SECONDS
        while self._echoes:
            self._echo(self._echoes[0])
            if time.monotonic() > until:
                break
        is_awaited = self._echoes or any(job.streams for job, _ in self._open.values())
        for request in self._engine.step(STREAM_SECONDS if is_awaited else QUIET_SECONDS):
            if request in self._open:  # Another choice of its job may have failed.
                self._report(request)

    def _echo(self, request: Request) -> None:
        job, choice = self._open[request]
        try:
            scores = score_prompt(self._served, request) if choice.has_scores else ()
        except ApiError as error:
            self._fail(job, error)
            return
        job.deliver(choice.echo(*scores))
        self._echoes.remove(request)
        self._begin(request)

    def _begin(self, request: Request) -> None:
        if request.max_new_tokens:
            self._engine.enqueue(request)
        else:
            request.finish_reason = "length"
            self._report(request)

    def _report(self, request: Request) -> None:
        job, choice = self._open[request]
        if request.finish_reason == "not_finite":
            self._fail(job, not_finite())
        elif request.finished:
            job.deliver(choice.update())
            del self._open[request]
        elif job.streams:
            job.deliver(choice.update())

    def _fail(self, job: Job, error: ApiError) -> None:
        job.deliver(error)
        self._drop(job)

    def _drop(self, job: Job) -> None:
        for request in (choice.request for choice in job.choices):
            if request in self._echoes:
                self._echoes.remove(request)
            elif request in self._open:
                self._engine.cancel(request)
            self._open.pop(request, None)

    def _fail_all(self, error: ApiError) -> None:
        for job in {job for job, _ in self._open.values()}:
            job.deliver(error)
        self._open.clear()
        self._echoes.clear()


def _stopping() -> ApiError:
    return ApiError(503, "The server is stopping.", "stopping")
