"""Calls a user's function, plain or async, and gives up on it at a deadline.

A coroutine given to `start` runs on the caller's thread until it first has to wait, and from then on in the
supervisor, an event loop that runs no user's code and so is never blocked.
"""

from __future__ import annotations

import asyncio
import ctypes
import inspect
import math
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

from rollout.redaction import describe
from rollout.threads import LoopThread, Overdue, PerProcess, start_thread

T = TypeVar("T")

_TICK = 0.05  # seconds between looks at the main thread's deadline
_MAX_THREADS = 4096  # far above asyncio's own limit, since a wait for a thread counts against a call's timeout
_GRACE = 1.0  # seconds that an interrupted function has to clean up, before it is interrupted again


class Failure(NamedTuple):
    cause: str
    hung: bool = False


def start(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        future: Future[T] = Future()
        future.set_result(finished.value)
        return future
    return _supervisor().submit(coroutine)


async def outcome(future: Future[T]) -> T:
    if future.done():
        return future.result()
    await _move_to_supervisor()
    return await asyncio.wrap_future(future)


class Caller:
    """With `threads`, plain functions run on that many other threads. Otherwise they run one at a time: on the main
    thread if that is the caller, since only there can a library set an alarm, and else on another."""

    def __init__(self, threads: int) -> None:
        self._inline = not threads and hasattr(signal, "setitimer")
        self._slots = asyncio.Semaphore(threads or 1)

    async def call(self, function: Callable[[], Any], seconds: float) -> Any:
        """The function's result, or a Failure."""
        try:
            if inspect.iscoroutinefunction(function):
                value = _guarded(function, Exception)
            elif self._inline and threading.current_thread() is threading.main_thread():
                value = _alarm().run(function, seconds)
            else:
                await _move_to_supervisor()
                async with self._slots, asyncio.timeout(seconds):
                    value = await _in_thread(partial(_guarded, function, BaseException))
            return await _awaited(value, seconds) if inspect.isawaitable(value) else value
        except TimeoutError:
            return Failure(f"it did not return within {seconds:.3g} s", hung=True)


def _failure(error: BaseException) -> Failure:
    return Failure(describe(error))


def _guarded(function: Callable[[], Any], caught: Any) -> Any:
    try:
        return function()
    except caught as error:
        return _failure(error)


class _Alarm:
    """Interrupts the main thread with SIGVTALRM, which leaves SIGALRM to the function.

    A thread sends it to a function that waits. One that computes may hold the GIL, as a regex that backtracks does,
    so a timer of CPU time sends it too.
    """

    def __init__(self) -> None:
        self._deadline, self._running = math.inf, threading.Event()
        signal.signal(signal.SIGVTALRM, self._ring)
        threading.Thread(target=self._watch, args=[threading.get_ident()], name="reward alarm", daemon=True).start()

    def run(self, function: Callable[[], Any], seconds: float) -> Any:
        outer, deadline = self._deadline, time.monotonic() + seconds
        timer = signal.setitimer(signal.ITIMER_VIRTUAL, min(seconds, 1e6), _TICK)
        self._running.set()
        try:
            self._deadline = deadline
            value = function()
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a model's program may call sys.exit
            value = error
        finally:
            rang, self._deadline = self._deadline != deadline, outer
            signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        if rang:  # even if the function caught the interruption, and made up a score
            raise TimeoutError
        return _failure(value) if isinstance(value, BaseException) else value

    def _ring(self, *_: object) -> None:
        if time.monotonic() >= self._deadline:
            self._deadline = time.monotonic() + _GRACE
            raise Overdue

    def _watch(self, main: int) -> None:
        while self._running.wait():
            self._running.clear()
            time.sleep(_TICK)
            while self._deadline < math.inf:
                if time.monotonic() >= self._deadline:
                    signal.pthread_kill(main, signal.SIGVTALRM)
                time.sleep(_TICK)


async def _in_thread(function: Callable[[], T]) -> T:
    thread, future = start_thread(function, "reward")
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        _interrupt(thread)
        raise


def _interrupt(thread: threading.Thread) -> None:
    """Ends a loop in Python code, which would compete for the GIL for ever. A thread that waits is left to wait."""
    if thread.ident and thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(Overdue))


class _Loop(asyncio.SelectorEventLoop):
    """Its `asyncio.to_thread` calls start at once, and are interrupted when they are cancelled."""

    def __init__(self) -> None:
        super().__init__()
        self._slots = asyncio.Semaphore(_MAX_THREADS)

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        async def threaded() -> Any:
            async with self._slots:
                return await _in_thread(partial(func, *args))

        return super().run_in_executor(executor, func, *args) if executor else self.create_task(threaded())


async def _awaited(value: Awaitable[Any], seconds: float) -> Any:
    async def guarded() -> Any:
        try:
            return await value
        except BaseException as error:
            return _failure(error)

    await _move_to_supervisor()
    users = _users_loop()
    try:
        return await asyncio.wait_for(outcome(users.submit(guarded())), seconds)
    except TimeoutError:
        answered = threading.Event()
        users.loop.call_soon_threadsafe(answered.set)
        await asyncio.sleep(min(seconds, _GRACE))
        if not answered.is_set() and users is _users_loop():  # a function blocks it, so later calls get another
            _users_loop.forget()
            _interrupt(users.thread)
        raise


_move_to_supervisor = partial(asyncio.sleep, 0)  # a bare yield, which needs no running loop
_alarm = PerProcess(_Alarm)
_supervisor = PerProcess(partial(LoopThread, "reward supervisor"))
# One loop for all async rewards: their clients are bound to a loop, and the caller may be inside another.
_users_loop = PerProcess(partial(LoopThread, "async rewards", _Loop))
