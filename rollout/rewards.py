"""Runs reward functions that have TRL's signature."""

from __future__ import annotations

import asyncio
import inspect
import logging
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

from rollout.errors import InputError, RewardError
from rollout.types import Task, Trajectory

RewardFunction: TypeAlias = Callable[..., Any]

RESERVED_COLUMNS = ("prompts", "completions", "completion_ids")

logger = logging.getLogger(__name__)


class Rewards:
    """Each function is called once a group, as `f(prompts=, completions=, completion_ids=, **columns)`.

    Every argument is a list with an entry per trajectory, and so is the result. None means "does not apply".
    """

    def __init__(
        self, functions: RewardFunction | Sequence[RewardFunction] | None, weights: Sequence[float] | None = None
    ) -> None:
        listed = [functions] if callable(functions) else list(functions or ())
        self._weights = [1.0] * len(listed) if weights is None else list(weights)
        if not all(map(callable, listed)):
            raise InputError(f"reward functions must be callable: {listed!r:.200}")
        if len(self._weights) != len(listed) or not all(map(math.isfinite, self._weights)):
            raise InputError(f"{len(listed)} reward functions need as many finite weights, not {self._weights}")
        self._functions: dict[str, RewardFunction] = {}
        for index, function in enumerate(listed):
            name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
            self._functions[f"{name}_{index}" if name in self._functions else name] = function

    def submit(self, task: Task, group: list[Trajectory]) -> Future[list[Trajectory]]:
        """The scored group. Plain functions run on this thread. The future never holds an exception."""
        future: Future[list[Trajectory]] = Future()
        future.set_result(self._score(task, group))
        return future

    def _score(self, task: Task, group: list[Trajectory]) -> list[Trajectory]:
        """The group with its rewards. If a function fails, the group gets an error and no reward."""
        if not self._functions:
            return group
        scores = {}
        for name, function in self._functions.items():
            try:
                scores[name] = _call(function, task, group)
            except Exception as error:
                cause = f"reward {name} failed: {type(error).__name__}: {error}"
                logger.warning("task %s: %s", group[0].task_id, cause)
                return [replace(trajectory, error=cause) for trajectory in group]
        scored = []
        for trajectory, values in zip(group, zip(*scores.values(), strict=True), strict=True):
            terms = [weight * value for weight, value in zip(self._weights, values, strict=True) if value is not None]
            rewards = dict(zip(scores, values, strict=True))
            scored.append(replace(trajectory, reward=sum(terms) if terms else None, rewards=rewards))
        return scored


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all async rewards: their clients are bound to a loop, and the caller may be inside another."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def _call(function: RewardFunction, task: Task, group: list[Trajectory]) -> list[float | None]:
    chat = not isinstance(task.prompt, str) and hasattr(task.prompt[0], "keys")
    values = function(
        prompts=[deepcopy(task.prompt) for _ in group],
        completions=[[{"role": "assistant", "content": t.text}] if chat else t.text for t in group],
        completion_ids=[trajectory.completion_ids.tolist() for trajectory in group],
        **{
            name: [deepcopy(value) if isinstance(value, list | dict | set) else value for _ in group]
            for name, value in task.columns.items()
        },
    )
    if inspect.iscoroutine(values):
        values = asyncio.run_coroutine_threadsafe(values, _event_loop()).result()
    if isinstance(values, str | dict) or not hasattr(values, "__len__") or len(values) != len(group):
        raise RewardError(f"it must return a list of {len(group)} numbers, not {values!r:.80}")
    if any(isinstance(value, str) or (value is not None and not math.isfinite(value)) for value in values):
        raise RewardError(f"it returned something other than finite numbers: {values!r:.80}")
    return [None if value is None else float(value) for value in values]
