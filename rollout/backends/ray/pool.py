"""Keeps the workers alive, and on the current weights."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollout.backends.loop import PAUSE
from rollout.backends.ray.shipping import pack_tensor
from rollout.backends.ray.worker import Description, Recipe, Worker
from rollout.errors import BackendError, RolloutError
from rollout.tensors import map_tensors
from rollout.types import Sampling

Ref: TypeAlias = Any  # a ray.ObjectRef

_CLOSING = 10  # seconds that a worker gets to stop its engine
_ACTOR: Any = ray.remote(Worker)

logger = logging.getLogger(__name__)


def finished(refs: Collection[Ref], timeout: float = 0) -> set[Ref]:
    """Those that are done, once all are or the time is up."""
    return set(ray.wait(list(refs), num_returns=len(refs), timeout=timeout)[0]) if refs else set()


def outcome(ref: Ref) -> Any:
    """A finished call's result, or its exception."""
    try:
        return ray.get(ref)
    except RayTaskError as error:
        return error.cause
    except RayError as error:
        return error


def is_refusal(result: object) -> bool:
    """Whether a worker turned down its input, and is itself sound."""
    return isinstance(result, RolloutError) and not isinstance(result, BackendError)


@dataclass(eq=False)
class Member:
    """One life of one worker."""

    index: int
    actor: Any
    life: Ref
    loading: Ref | None  # the call that brings it to some version; it serves only when there is none
    deadline: float  # for that call
    failed_starts: int  # in a row, of the lives before
    lost: str | None = None  # why it was replaced


class Pool:
    """One thread drives it. The workers' resources stay reserved while they are being replaced."""

    def __init__(
        self, recipe: Recipe, workers: int, cpus: float, gpus: float, max_retries: int, timeout: float
    ) -> None:
        self.version, self.max_retries, self._timeout = 0, max_retries, timeout
        self.members: list[Member] = []
        self._recipe: Ref = ray.put(recipe)
        self._weights: Ref | None = None  # the last update, for the workers that start later
        self._driver, self._closed, self._last_loss = ray.get_runtime_context().get_worker_id(), False, ""
        self._workers, self._cpus, self._gpus = workers, cpus, gpus
        self._reservation = ray.util.placement_group([{"CPU": cpus, "GPU": gpus}] * workers)

    @property
    def is_connected(self) -> bool:
        """Any call to Ray after its owner has shut it down would start a new one, with Ray's own defaults."""
        return not self._closed and ray.is_initialized() and ray.get_runtime_context().get_worker_id() == self._driver

    def start(self, resource_timeout: float) -> Description:
        """A failure here is one of the set-up, so it is not retried."""
        if not self._reservation.wait(resource_timeout):
            total, free = ray.cluster_resources(), ray.available_resources()
            has = " and ".join(
                f"{total.get(kind, 0):g} {kind}s ({free.get(kind, 0):g} free)" for kind in ("CPU", "GPU")
            )
            raise BackendError(
                f"Ray found no room for {self._workers} workers with cpus_per_worker={self._cpus:g} and "
                f"gpus_per_worker={self._gpus:g} in resource_timeout={resource_timeout:g} s; it has {has}"
            )
        self.members = [self._launch(index, 0) for index in range(self._workers)]
        starts = [member.loading for member in self.members]
        for _ in starts:
            done, starts = ray.wait(starts, timeout=self._timeout)
            self._checked(outcome(done[0]) if done else TimeoutError(f"not ready after timeout={self._timeout} s"))
        return self._checked(outcome(self.members[0].actor.describe.remote()))

    def tend(self) -> list[Member]:
        """Replaces the dead, and brings the new up to date. Returns those that can serve."""
        self._check_open()
        done = finished(self.events())
        for member in self.members:
            if member.life in done:
                self.replace(member, outcome(member.life))
            elif member.loading in done:
                if isinstance(version := outcome(member.loading), BaseException):
                    self.replace(member, version)
                elif version == self.version:
                    member.loading, member.failed_starts = None, 0
                else:
                    member.loading = member.actor.update.remote(self._weights, self.version)
                    member.deadline = time.monotonic() + self._timeout
            elif member.loading and time.monotonic() > member.deadline:
                self.replace(member, TimeoutError(f"not ready after timeout={self._timeout} s"))
        return [member for member in self.members if not member.loading]

    def events(self) -> list[Ref]:
        """The calls whose end gives `tend` something to do."""
        return [ref for member in self.members for ref in (member.life, member.loading) if ref]

    def check_sampling(self, sampling: Sampling) -> None:
        """Asks whichever worker answers first. Any thread may call this."""
        self._check_open()
        calls = [member.actor.check_sampling.remote(sampling) for member in self.members]
        for answer in filter(is_refusal, map(outcome, ray.wait(calls, timeout=self._timeout)[0])):
            raise answer

    def check_hope(self) -> None:
        """Raises if no worker comes back. They still go on trying."""
        if all(member.failed_starts > self.max_retries for member in self.members):
            for member in self.members:
                member.failed_starts = 0
            raise BackendError(f"all workers are down, and fail to start again: {self._last_loss}")

    def replace(self, member: Member, cause: BaseException) -> None:
        if member.lost is None:
            member.lost = self._last_loss = f"{type(cause).__name__}: {cause}"
            logger.warning("worker %d is being replaced: %s", member.index, member.lost)
            ray.kill(member.actor)
            self.members[member.index] = self._launch(member.index, member.failed_starts + bool(member.loading))

    def update(self, state_dict: Mapping[str, Any], version: int) -> None:
        """The workers are alike, so either all refuse the weights or none does. One that fails is replaced."""
        self.tend()
        weights = ray.put(map_tensors(state_dict, pack_tensor))
        for _ in range(self.max_retries + 1):
            while not (serving := self.tend()):
                self.check_hope()
                ray.wait(self.events(), timeout=PAUSE)
            calls = {member.actor.update.remote(weights, version): member for member in serving}
            try:
                done = finished(calls, self._timeout)
            except BaseException as interruption:  # nobody knows which version they hold now
                for member in serving:
                    self.replace(member, interruption)
                raise
            late = TimeoutError(f"no answer to an update in timeout={self._timeout} s")
            results = {member: outcome(ref) if ref in done else late for ref, member in calls.items()}
            failures = {member: error for member, error in results.items() if isinstance(error, BaseException)}
            if taken := len(failures) < len(results):
                self._weights, self.version = weights, version
            for member, error in failures.items():
                if taken or not is_refusal(error):
                    self.replace(member, error)
            if taken:
                return
            if refusal := next(filter(is_refusal, failures.values()), None):
                raise refusal
        raise BackendError(f"no worker took the update in {self.max_retries + 1} tries: {self._last_loss}")

    def close(self) -> None:
        if self.is_connected:
            started = [m for m in self.members if not m.loading or finished([m.loading])]
            finished([member.actor.close.remote() for member in started], _CLOSING)
            for member in self.members:
                ray.kill(member.actor)
            finished([member.life for member in self.members], _CLOSING)
            ray.util.remove_placement_group(self._reservation)
        self._closed, self._weights, self._recipe = True, None, None

    def _check_open(self) -> None:
        if not self.is_connected:
            raise BackendError("the workers have been closed, or Ray has been shut down")

    def _launch(self, index: int, failed_starts: int) -> Member:
        place = PlacementGroupSchedulingStrategy(self._reservation, index)
        # Past Ray's default of 1,000 calls under way, an update would wait behind the requests.
        actor = _ACTOR.options(
            num_cpus=self._cpus, num_gpus=self._gpus, scheduling_strategy=place, max_concurrency=10**6
        ).remote()
        life, start = actor.live.remote(), actor.start.remote(self._recipe, self._weights, self.version)
        return Member(index, actor, life, start, time.monotonic() + self._timeout, failed_starts)

    @staticmethod
    def _checked(result: Any) -> Any:
        if isinstance(result, RolloutError):
            raise result
        if isinstance(result, BaseException):
            raise BackendError(f"a worker failed to start: {type(result).__name__}: {result}") from result
        return result
