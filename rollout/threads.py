"""Threads and event loops for code that may hang or exit. None of them keeps the process alive."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cache
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Overdue(BaseException):
    """Raised inside a function that is past its deadline. `except Exception` does not swallow it."""


def start_thread(function: Callable[[], T], name: str) -> tuple[threading.Thread, Future[T]]:
    """Calls the function on a new thread, and not on one from a pool that hung calls could fill."""
    future: Future[T] = Future()

    def work() -> None:
        with suppress(InvalidStateError, Overdue):  # the caller has given up
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread, future


class LoopThread:
    """An event loop on a thread of its own. It runs until `close`, whatever its tasks raise."""

    def __init__(self, name: str, make: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop) -> None:
        self.loop, self.closed = make(), False
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self.thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def close(self) -> None:
        self.closed = True
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()

    def _serve(self) -> None:
        while not self.closed:
            with suppress(SystemExit, KeyboardInterrupt, Overdue):  # asyncio lets these out of a task
                self.loop.run_forever()


class PerProcess(Generic[T]):
    """Makes its value at the first call, and again after a fork, which no thread survives."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self.forget()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.forget)

    def __call__(self) -> T:
        with self._lock:  # `cache` alone lets two threads each make one
            return self._made()

    def forget(self) -> None:
        self._lock, self._made = threading.Lock(), cache(self._make)
