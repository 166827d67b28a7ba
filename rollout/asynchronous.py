"""Keeps sampling while the trainer steps, and hands out only groups that are fresh enough."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rollout import recording
from rollout.backends import Request
from rollout.backends.loop import Pending
from rollout.errors import InputError, RolloutError
from rollout.hashing import stable_hash
from rollout.manager import RolloutManager
from rollout.preparing import Prepared
from rollout.types import Result, Sampling, Task, is_count


@dataclass(frozen=True)
class AsyncStats:
    delivered: int  # groups, and refused tasks
    dropped: int  # groups that were too old when their turn came
    dropped_tokens: int
    running: int
    ready: int


class AsyncRollouts:
    """An iterator of Results, in the order in which they finish. Use it in a `with` block, from one thread.

    No token that it hands out is more than `max_staleness` versions behind the manager. An older group is dropped
    and its task sampled again, so each task is delivered once, and slow ones are not trained on less.

    At most `max_pending` groups are running or waiting, so sampling pauses when the consumer does.
    """

    def __init__(
        self,
        manager: RolloutManager,
        tasks: Iterable[Task],
        group_size: int = 1,
        seed: int | None = None,
        *,
        max_staleness: int = 1,
        max_pending: int = 32,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> None:
        if not is_count(max_staleness, 0) or not is_count(max_pending):
            raise InputError("max_staleness must be a whole number from 0, and max_pending one from 1")
        self._manager, self._max_staleness, self._max_pending = manager, max_staleness, max_pending
        self._tasks = manager.preparer.prepare(tasks, group_size, seed, Sampling(temperature, top_k, top_p))
        self._changed = threading.Condition()
        self._running: dict[Request, Pending] = {}
        self._ready: deque[Prepared] = deque()
        self._held: list[Prepared] = []  # by a call of `take` that has not returned
        self._delivered = self._dropped = self._dropped_tokens = 0
        self._failure: BaseException | None = RolloutError("use AsyncRollouts in a `with` block")
        self._exit = ExitStack()

    def __enter__(self) -> AsyncRollouts:
        with ExitStack() as stack:
            self._scorer = stack.enter_context(ThreadPoolExecutor(1, "scoring"))
            self._loop = stack.enter_context(self._manager.background())
            stack.callback(self._stop)
            self._failure = None
            self._fill()
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def __iter__(self) -> AsyncRollouts:
        return self

    def __next__(self) -> Result:
        if not (results := self.take(1)):
            raise StopIteration
        return results[0]

    def take(self, count: int) -> list[Result]:
        """Waits for `count` results, all fresh enough as it returns. There are fewer only at the end of the tasks."""
        if not is_count(count):
            raise InputError(f"count must be a whole number from 1, not {count!r}")
        while True:
            self._fill()
            with self._changed:
                if len(self._held) < count:
                    self._changed.wait_for(lambda: self._ready or self._failure or not self._running)
                while self._ready and len(self._held) < count:
                    self._held.append(self._ready.popleft())
                if self._failure and len(self._held) < count:
                    raise self._failure
            self._held = [item for item in self._held if self._is_fresh(item)]
            self._fill()
            with self._changed:
                if len(self._held) >= count or not (self._running or self._ready):
                    break
        taken, self._held = self._held[:count], self._held[count:]
        self._delivered += len(taken)
        return [recording.record(self._manager.trie, item.result) for item in taken]

    @property
    def stats(self) -> AsyncStats:
        with self._changed:
            counts = (len(self._running), len(self._ready) + len(self._held))
            return AsyncStats(self._delivered, self._dropped, self._dropped_tokens, *counts)

    def _is_fresh(self, item: Prepared) -> bool:
        """If not, the task is sampled again, with other seeds."""
        result, request = item
        oldest = min((t.oldest_version for t in result.group), default=self._manager.version)
        if request is None or self._manager.version - oldest <= self._max_staleness:
            return True
        self._dropped += 1
        self._dropped_tokens += sum(len(t.completion_ids) for t in result.group)
        self._start(replace(result, group=[]), replace(request, seeds=tuple(map(stable_hash, request.seeds))))
        return False

    def _fill(self) -> None:
        while not self._failure and len(self._running) + len(self._ready) < self._max_pending:
            if (item := next(self._tasks, None)) is None:
                break
            if item.request is None:
                self._ready.append(item)
            else:
                self._start(item.result, item.request)

    def _start(self, result: Result, request: Request) -> None:
        with self._changed:
            future = self._running[request] = self._loop.submit(request)
        future.add_done_callback(lambda _: self._scorer.submit(self._score, result, request, future))

    def _score(self, result: Result, request: Request, sampled: Pending) -> None:
        try:
            if not self._failure:
                scored = self._manager.score(result, request, sampled.result())
                scored.add_done_callback(partial(self._finish, result, request))
        except BaseException as error:
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify()

    def _finish(self, result: Result, request: Request, scored: Future[Any]) -> None:
        with self._changed:
            self._ready.append(Prepared(replace(result, group=scored.result()), request))
            del self._running[request]
            self._changed.notify()

    def _stop(self) -> None:
        with self._changed:
            self._failure, futures = RolloutError("these rollouts have been closed"), list(self._running.values())
        for future in futures:
            future.cancel()
