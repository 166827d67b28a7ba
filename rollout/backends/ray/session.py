"""Spreads requests over the workers, and sends those of a lost worker out again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import ray
from cachetools import LRUCache

from rollout.backends import Finished, Request, Take
from rollout.backends.loop import PAUSE, RemoteSession
from rollout.backends.ray.pool import Member, Pool, Ref, finished, is_refusal, outcome
from rollout.errors import BackendError
from rollout.hashing import buckets

MAX_EPISODES = 100_000  # whose worker is remembered; an older one is routed afresh, and only loses its cached prefix


class Router:
    def __init__(self, workers: int, choices: int) -> None:
        self._workers, self._choices = workers, choices
        self._homes: LRUCache[str, int] = LRUCache(MAX_EPISODES)

    def pick(self, request: Request, loads: Mapping[int, int]) -> int:
        """One of the workers in `loads`, which are those that can serve."""
        worker = self._homes.get(request.route, -1)
        if worker not in loads:
            candidates = [index for index in buckets(request.route, self._workers, self._choices) if index in loads]
            worker = min(candidates or loads, key=loads.__getitem__)
        if request.continues:
            self._homes[request.route] = worker
        return worker


@dataclass
class _Call:
    member: Member
    ref: Ref


class RaySession(RemoteSession[_Call | None]):
    """A request has one call, or None while it waits. Only that call's result is read, so it is delivered once."""

    def __init__(self, pool: Pool, choices: int, room: int) -> None:
        """`room` is the number of samples under way for each worker."""
        super().__init__()
        self._pool, self._room, self._router = pool, room, Router(len(pool.members), choices)
        self._losses: Counter[Request] = Counter()

    def step(self, take: Take) -> list[Finished]:
        serving = self._pool.tend()
        self._recall()
        under_way = sum(len(request.seeds) for request in self._calls)
        while under_way < self._room * max(len(serving), 1) and (request := take()) is not None:
            self._calls[request] = None
            under_way += len(request.seeds)
        if not self._calls:
            return []
        if serving:
            self._send(serving)
        else:
            self._pool.check_hope()
        return self._collect()

    def cancel(self, request: Request) -> None:
        self._losses.pop(request, None)
        if (call := self._calls.pop(request, None)) and not call.member.lost and self._pool.is_connected:
            ray.cancel(call.ref)

    def _recall(self) -> None:
        """A lost worker's results are dropped even if they have come: it may have taken an update that then failed."""
        lost = {request: call.member.lost for request, call in self._calls.items() if call and call.member.lost}
        self._calls.update(dict.fromkeys(lost))
        self._losses.update(lost.keys())
        if spent := [request for request in lost if self._losses[request] > self._pool.max_retries]:
            tasks = ", ".join(request.route for request in spent[:5]) + (", ..." if len(spent) > 5 else "")
            raise BackendError(
                f"task {tasks}: the worker was lost in each of {self._losses[spent[0]]} tries, "
                f"last with {lost[spent[0]]}"
            )

    def _send(self, serving: list[Member]) -> None:
        loads = {member.index: 0 for member in serving}
        for request, call in self._calls.items():
            if call:
                loads[call.member.index] += len(request.seeds)
        for request in [request for request, call in self._calls.items() if call is None]:
            member = self._pool.members[self._router.pick(request, loads)]
            self._calls[request] = _Call(member, member.actor.sample.remote(replace(request, on_tokens=None)))
            loads[member.index] += len(request.seeds)

    def _collect(self) -> list[Finished]:
        calls = {request: call for request, call in self._calls.items() if call}
        refs = [call.ref for call in calls.values()]
        if not ray.wait(refs + self._pool.events(), timeout=PAUSE)[0]:
            return []
        done, results = finished(refs), []
        for request, call in calls.items():
            if call.ref not in done:
                continue
            result = outcome(call.ref)
            if isinstance(result, BaseException) and not is_refusal(result):  # a CUDA error outlasts its request
                self._pool.replace(call.member, result)
            else:
                results.append((request, result))
        for request, _ in results:
            del self._calls[request], self._losses[request]
        return results
