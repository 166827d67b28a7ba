"""Drives a backend on a thread of its own, so that requests from many callers share its batches."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any, Generic, Self, TypeAlias, TypeVar

from rollout.backends import Backend, Finished, Request, Sample, Session, Take
from rollout.errors import RolloutError

PAUSE = 0.01  # the most seconds that a step waits for results, during which it sees no new request or update

Pending: TypeAlias = Future[list[Sample]]
Call = TypeVar("Call")


def settle(future: Future[Any], outcome: Any) -> None:
    """Gives a future its result or its exception, unless it has been cancelled."""
    with suppress(InvalidStateError):
        (future.set_exception if isinstance(outcome, BaseException) else future.set_result)(outcome)


def see_through(update: Future[None]) -> None:
    """Waits for a weight update. It would go on after Ctrl-C, so that takes effect only once the update is over."""
    try:
        update.result()
    except KeyboardInterrupt:
        wait([update])
        raise


class SamplingLoop:
    """Thread-safe. It queues all that it is given, so its callers bound what they submit.

    If the backend fails, the requests under way get its error, and the others go on.
    """

    def __init__(self, backend: Backend, snapshot: bool = False) -> None:
        self._backend, self.snapshot = backend, snapshot
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Request, Pending]] = deque()
        self._running: dict[Request, Pending] = {}
        self._updates: deque[tuple[Mapping[str, Any] | None, int, Future[None]]] = deque()
        self._stopped: BaseException | None = None
        opened: Future[None] = Future()
        self._thread = threading.Thread(target=self._serve, args=(opened,), name="sampling", daemon=True)
        self._thread.start()
        opened.result()

    def submit(self, request: Request) -> Pending:
        """Cancelling the future stops the work. Its callbacks run on the loop's thread, so they must be quick."""
        future: Pending = Future()
        self._post(self._waiting, (request, future))
        return future

    def update_weights(self, state_dict: Mapping[str, Any] | None, version: int) -> None:
        """Lands between two steps. Returns when the weights have been copied."""
        done: Future[None] = Future()
        self._post(self._updates, (state_dict, version, done))
        see_through(done)

    def close(self) -> None:
        """Unfinished requests get an error."""
        with self._changed:
            self._stopped = self._stopped or RolloutError("background sampling has been stopped")
            self._changed.notify()
        self._thread.join()

    def _post(self, queue: deque[Any], item: tuple[Any, ...]) -> None:
        with self._changed:
            if self._stopped:
                settle(item[-1], self._stopped)
            else:
                queue.append(item)
                self._changed.notify()

    def _serve(self, opened: Future[None]) -> None:
        try:
            with self._backend.session(self.snapshot) as session:
                opened.set_result(None)
                while self._has_work():
                    self._turn(session)
        except BaseException as error:
            with self._changed:
                self._stopped = error
        for future in (opened, *self._running.values(), *(item[-1] for item in (*self._waiting, *self._updates))):
            settle(future, self._stopped)  # type: ignore[arg-type]

    def _has_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._running or self._waiting or self._updates or self._stopped)
            return not self._stopped

    def _turn(self, session: Session) -> None:
        for request in [request for request, future in self._running.items() if future.cancelled()]:
            session.cancel(request)
            del self._running[request]
        while self._updates:
            state_dict, version, done = self._updates.popleft()
            try:
                session.interrupt()
                self._backend.update_weights(state_dict, version)
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)
        try:
            for request, samples in session.step(self._take):
                settle(self._running.pop(request), samples)
        except Exception as error:
            if not self._running:
                raise
            for request, future in self._running.items():
                session.cancel(request)
                settle(future, error)
            self._running.clear()

    def _take(self) -> Request | None:
        while self._waiting:
            request, future = self._waiting.popleft()
            if not future.cancelled():
                self._running[request] = future
                return request
        return None


class RemoteSession(Session, Generic[Call]):
    """Its requests run elsewhere, so leaving its `with` block has to cancel them."""

    def __init__(self) -> None:
        self._calls: dict[Request, Call] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for request in list(self._calls):
            self.cancel(request)

    def interrupt(self) -> None:
        """Whatever runs the requests interrupts them."""


class LoopSession(RemoteSession[Pending]):
    """A session whose requests run on a loop, beside those of other callers."""

    def __init__(self, submit: Callable[[Request], Pending], max_samples: int = 1024) -> None:
        super().__init__()
        self._submit, self._room = submit, max_samples

    def step(self, take: Take) -> list[Finished]:
        while self._room > 0 and (request := take()) is not None:
            self._calls[request] = self._submit(request)
            self._room -= len(request.seeds)
        wait(self._calls.values(), PAUSE, FIRST_COMPLETED)
        done = [(request, self._pop(request)) for request, future in list(self._calls.items()) if future.done()]
        return [(request, future.exception() or future.result()) for request, future in done]

    def cancel(self, request: Request) -> None:
        if request in self._calls:
            self._pop(request).cancel()

    def _pop(self, request: Request) -> Pending:
        self._room += len(request.seeds)
        return self._calls.pop(request)
