"""What an environment is, and a ready one made of Python functions."""

from __future__ import annotations

import asyncio
import inspect
import json
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from rollout.constraints import Constraint, ToolCalls
from rollout.constraints.tools import ToolFormat
from rollout.errors import InputError
from rollout.redaction import describe
from rollout.threads import start_thread
from rollout.types import Task

_RUNNING: set[asyncio.Task[str]] = set()  # an event loop holds its tasks only weakly


@dataclass(frozen=True)
class Step:
    """What the model sees next, and what it may do besides giving the task's final answer."""

    observation: str = ""
    action: Constraint | None = None  # None leaves only the answer
    may_answer: bool = True  # if not, the answer is offered only when the budget has no room for an action
    reward: float | None = None  # an episode's are added up
    done: bool = False  # ends the episode without a further turn

    def __post_init__(self) -> None:
        if not isinstance(self.observation, str) or not isinstance(self.action, Constraint | None):
            raise InputError("a Step's observation is a string, and its action a constraint or None")
        if self.reward is not None and not (isinstance(self.reward, Real) and math.isfinite(self.reward)):
            raise InputError(f"a Step's reward is a finite number or None, not {self.reward!r:.80}")


@dataclass(frozen=True)
class Reply:
    """One turn of the model, without its thinking."""

    text: str
    calls: Sequence[dict[str, Any]]  # {"name": ..., "arguments": ...}, where the action was ToolCalls
    final: bool  # it is the final answer, so only the next Step's reward counts


class Environment(Protocol):
    """One episode's world. Its methods may be async, and so may an optional `close()`."""

    def reset(self, task: Task) -> Step | Awaitable[Step]:
        """An observation is added to the task's prompt as a user's message."""

    def step(self, reply: Reply) -> Step | Awaitable[Step]: ...


class ToolEnvironment:
    """Typed functions as tools, one call a turn. It has no state of its own, so all episodes can share one.

    A result that is no string goes back as JSON. So that the model can react, an error or a time-out goes back too.
    """

    def __init__(
        self, tools: Iterable[Callable[..., Any]], *, timeout: float = 30.0, format: ToolFormat = "hermes"
    ) -> None:
        if not isinstance(tools, Iterable) or not all(map(callable, tools := list(tools))):
            raise InputError(f"tools are a list of functions, not {tools!r:.80}")
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise InputError(f"timeout is a number of seconds above 0, not {timeout!r}")
        self._action, self._timeout, self.format = ToolCalls(tools, choice="auto", format=format), timeout, format
        self._tools = {name: _from_json(tool) for name, tool in zip(self._action.names, tools, strict=True)}

    async def reset(self, task: Task) -> Step:
        return Step(action=self._action)

    async def step(self, reply: Reply) -> Step:
        if reply.final:
            return Step()
        name = reply.calls[0]["name"]
        # A task of its own, so that a time-out waits neither for its clean-up nor for a tool that will not stop.
        _RUNNING.add(running := asyncio.create_task(self._result(name, reply.calls[0]["arguments"])))
        running.add_done_callback(_RUNNING.discard)
        try:
            done, _ = await asyncio.wait([running], timeout=self._timeout)
        finally:
            running.cancel()
        text = running.result() if done else f"Error: {name} timed out after {self._timeout:g} s"
        return Step(text, self._action)

    async def _result(self, name: str, arguments: Any) -> str:
        try:
            result = await call(self._tools[name], arguments)
            return result if isinstance(result, str) else json.dumps(_plain(result), ensure_ascii=False)
        except Exception as error:
            return f"Error: {describe(error)}"


def _plain(value: Any) -> Any:
    """As JSON values. Arrays and tensors have `tolist`, and what has no structure becomes its text."""
    return to_jsonable_python(value, fallback=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))


def _from_json(tool: Any) -> Callable[[Any], Any]:
    """The tool as a function of its JSON arguments, which become the types that it names."""
    run = TypeAdapter(tool).validate_python

    async def run_async(arguments: Any) -> Any:
        return await run(arguments)

    return run_async if inspect.iscoroutinefunction(tool) else run


async def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Awaits a function of either kind. A plain one gets a thread."""
    try:
        result = function(*arguments) if inspect.iscoroutinefunction(function) else await _threaded(function, arguments)
        return await result if inspect.isawaitable(result) else result
    except (SystemExit, asyncio.CancelledError) as error:  # neither may end the episode's task
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError(describe(error)) from error


async def _threaded(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    def run() -> Any:
        try:
            return function(*arguments)
        except BaseException as error:  # asyncio cannot carry SystemExit or StopIteration to the caller
            if isinstance(error, Exception) and not isinstance(error, StopIteration):
                raise
            raise RuntimeError(describe(error)) from error

    _, future = start_thread(run, "environment")
    return await asyncio.wrap_future(future)
