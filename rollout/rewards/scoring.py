"""Scores a group with several reward functions, and fails only the trajectories that have to fail."""

from __future__ import annotations

import inspect
import logging
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from rollout.columns import spelled
from rollout.errors import InputError
from rollout.redaction import describe, redacted
from rollout.rewards.calling import Caller, Failure, outcome, start
from rollout.types import Task, Trajectory, is_count

RewardFunction: TypeAlias = Callable[..., Any]
_Score: TypeAlias = float | Failure | None

RESERVED_COLUMNS = ("prompts", "completions", "completion_ids")
DEFAULT_TIMEOUT = 60.0
MAX_REWARD = 1e30  # in size; a trainer's float32 holds it, and no mean or variance overflows
_GEOMETRY = ("width", "height", "frame")  # a grounding task may get these columns when it is prepared

logger = logging.getLogger(__name__)


class Rewards:
    """Each function is called with a group, as `f(prompts=, completions=, completion_ids=, **columns)`.

    Every argument is a list with an entry per trajectory, and so is the result. None means "does not apply".
    A call may take `timeout` seconds. With `threads`, that many calls of plain functions run beside the sampling.
    """

    def __init__(
        self,
        functions: RewardFunction | Sequence[RewardFunction] | None,
        weights: Sequence[float] | None = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        threads: int = 0,
    ) -> None:
        listed = [functions] if callable(functions) else list(functions or ())
        self._weights = [1.0] * len(listed) if weights is None else list(weights)
        if not all(map(callable, listed)):
            raise InputError(f"reward functions must be callable: {listed!r:.200}")
        if len(self._weights) != len(listed) or not all(map(math.isfinite, self._weights)):
            raise InputError(f"{len(listed)} reward functions need as many finite weights, not {self._weights}")
        if not (timeout is None or timeout > 0) or not is_count(threads, 0):
            raise InputError(f"timeout must be above 0 or None, and threads from 0, not {timeout!r} and {threads!r}")
        self._timeout, self._caller = timeout or math.inf, Caller(threads)
        self._functions: dict[str, _Function] = {}
        for index, function in enumerate(listed):
            name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
            self._functions[f"{name}_{index}" if name in self._functions else name] = _Function(function)

    def check(self, tasks: Sequence[Task]) -> None:
        """Raises if a function cannot be called with the columns of any of these tasks."""
        if tasks and (taken := set(RESERVED_COLUMNS).intersection(*(task.columns for task in tasks))):
            raise InputError(f"a column may not be called {min(taken)!r}; `columns` renames it")
        for name, function in self._functions.items():
            if tasks and all(map(function.mismatch, tasks)):
                given = ", ".join([*RESERVED_COLUMNS, *tasks[0].columns])
                raise InputError(
                    f"the reward {name} cannot be called: {function.mismatch(tasks[0])}. It gets {given:.300}; "
                    "`columns` renames a column, and **kwargs takes those that a function does not use"
                )

    def submit(self, task: Task, group: list[Trajectory]) -> Future[list[Trajectory]]:
        """The scored group. The future never holds an exception. Any thread may call this."""
        scores = [start(self._scores(function, task, group)) for function in self._functions.values()]
        return start(self._scored(group, scores))

    async def _scores(self, function: _Function, task: Task, group: list[Trajectory]) -> list[_Score]:
        """If the call fails, each completion is tried alone to find the culprits, and the rest are scored together.

        A function may compare the completions with each other, so a score from a call of one is never used.
        """

        async def call(members: list[Trajectory], seconds: float = self._timeout) -> Any:
            try:
                bound = function.bound(task, members)
            except Exception as error:
                return Failure(f"its columns cannot be copied: {describe(error)}")
            return await self._caller.call(bound, seconds)

        values = await call(group)
        if not isinstance(values, Failure) or len(group) == 1:
            return _checked(values, len(group))
        seconds = self._timeout / len(group) if values.hung else self._timeout
        alone = [await call([trajectory], seconds) for trajectory in group]
        rest = [trajectory for trajectory, tried in zip(group, alone, strict=True) if not isinstance(tried, Failure)]
        scores = iter(_checked(await call(rest), len(rest)) if rest else ())
        if values.hung:  # its cause names the whole timeout, and not one completion's share
            alone = [values if isinstance(tried, Failure) and tried.hung else tried for tried in alone]
        return [tried if isinstance(tried, Failure) else next(scores) for tried in alone]

    async def _scored(self, group: list[Trajectory], futures: list[Future[list[_Score]]]) -> list[Trajectory]:
        if not futures:
            return group
        by_function = [await outcome(future) for future in futures]
        scored = [self._with_scores(t, scores) for t, *scores in zip(group, *by_function, strict=True)]
        for cause in dict.fromkeys(new.error for old, new in zip(group, scored, strict=True) if new.error != old.error):
            logger.warning("task %s: %s", group[0].task_id, cause)
        return scored

    def _with_scores(self, trajectory: Trajectory, scores: Sequence[_Score]) -> Trajectory:
        named = list(zip(self._functions, scores, strict=True))
        rewards = {name: score for name, score in named if not isinstance(score, Failure)}
        if causes := [f"reward {name} failed: {score.cause}" for name, score in named if isinstance(score, Failure)]:
            return replace(trajectory, reward=None, rewards=rewards, error="; ".join(causes))
        terms = [w * value for w, value in zip(self._weights, rewards.values(), strict=True) if value is not None]
        if not abs(sum(terms)) <= MAX_REWARD:
            return replace(trajectory, reward=None, rewards=rewards, error=f"the weighted sum is beyond {MAX_REWARD:g}")
        return replace(trajectory, reward=sum(terms) if terms else None, rewards=rewards)


class _Function:
    def __init__(self, function: RewardFunction) -> None:
        self._function = function
        try:
            self._signature = inspect.signature(function)
        except ValueError:  # some compiled functions have none
            self._signature = inspect.signature(lambda **_: None)
        self._names = [name for name in self._signature.parameters if name not in RESERVED_COLUMNS]

    def mismatch(self, task: Task) -> str | None:
        later = [name for name in _GEOMETRY if name in self._names and "boxes" in task.columns]
        try:
            self._signature.bind(**{**dict.fromkeys((*RESERVED_COLUMNS, *later)), **self._named(task.columns)})
        except TypeError as error:
            return str(error)
        return None

    def bound(self, task: Task, group: list[Trajectory]) -> Callable[[], Any]:
        """Each call gets copies, so that a function that changes its arguments harms no other."""
        chat = not isinstance(task.prompt, str) and hasattr(task.prompt[0], "keys")
        episodes = {}
        if all("messages" in t.info for t in group):
            episodes["messages"] = [deepcopy(t.info["messages"]) for t in group]
        columns = {name: [_copy(value) for _ in group] for name, value in self._named(task.columns).items()}
        return partial(
            self._function,
            prompts=[_copy(task.prompt) for _ in group],
            completions=[[{"role": "assistant", "content": t.text}] if chat else t.text for t in group],
            completion_ids=[trajectory.completion_ids.tolist() for trajectory in group],
            **episodes | columns,
        )

    def _named(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """The columns. One that a parameter names in another letter case takes the parameter's name."""
        renames = {spelled(name, columns): name for name in self._names if name not in columns}
        return {renames.get(name, name): value for name, value in columns.items()}


def _copy(value: Any) -> Any:
    return deepcopy(value) if isinstance(value, list | tuple | dict | set) else value


def _checked(values: Any, count: int) -> list[_Score]:
    if isinstance(values, Failure):
        return [values] * count
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, Sequence) or isinstance(listed, str | bytes) or len(listed) != count:
        return [Failure(f"it must return a list of {count} numbers, not {_shown(values)}")] * count
    return list(map(_number, listed))


def _number(value: Any) -> _Score:
    try:
        if value is None or (math.isfinite(value) and abs(float(value)) <= MAX_REWARD):
            return None if value is None else float(value)
    except Exception:  # each array library has its own error for what is no single number
        pass
    return Failure(f"it returned {_shown(value)}, which is not a finite number within ±{MAX_REWARD:g}")


def _shown(value: Any) -> str:
    """`reprlib` copes with a `__repr__` that raises."""
    return reprlib.repr(redacted(value) if isinstance(value, str) else value)
