"""Plays one episode: sample a turn, step the environment, and fit its observation into the budget."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Hashable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from rollout.agents.chat import ChatFormat, Message
from rollout.agents.environments import Environment, Reply, Step, call
from rollout.agents.history import Context, History
from rollout.agents.planning import Plan, Thinking
from rollout.agents.turns import split_thinking
from rollout.backends import Request
from rollout.backends.loop import Pending
from rollout.constraints import Constraint, ToolCalls
from rollout.errors import BackendError, InputError, RolloutError
from rollout.hashing import stable_hash
from rollout.manager import RolloutManager
from rollout.prompts import tools_of, valid_text
from rollout.redaction import describe
from rollout.types import Result, Task, Trajectory

CUT = "[cut]"  # ends an observation that was cut

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rules:
    """What all episodes of one call of an agent share."""

    manager: RolloutManager
    chat: ChatFormat
    plan: Callable[[Constraint | None, Constraint | None], Plan]  # for an action and an answer
    environment: Callable[[], Environment | Awaitable[Environment]]
    thinking: Thinking
    max_turns: int
    max_observation_tokens: int | None
    submit: Callable[[Request], Pending]
    length_limit: tuple[int, str]


def observation_message(action: Constraint | None, content: str, call_id: str = "call00000", name: str = "") -> Message:
    if isinstance(action, ToolCalls):
        return {"role": "tool", "content": content, "tool_call_id": call_id, "name": name}
    return {"role": "user", "content": content}


class Episode:
    """Number `sample` of a task's group. It takes its seed and its sampling from the task's `request`."""

    def __init__(self, rules: Rules, result: Result, request: Request, sample: int) -> None:
        self._rules, self._task_id, self._task = rules, result.task_id, result.task
        self._sample, self._seed, self._sampling = sample, request.seeds[sample], request.sampling
        self._history = History(rules.manager.trie, rules.chat, rules.manager.vocabulary)
        self._messages: list[Any] = deepcopy(list(self._task.prompt))  # for the record
        self._shown = list(self._messages)  # for the template, with each of the model's turns as it was written
        self._tools: dict[str, Any] = {}
        self._tokens, self._length = int(self._task.budget), 0  # left to spend, and in the latest sequence
        self._rewards: list[float] = []
        self._info: dict[str, Any] = {"cuts": [], "exhausted": None}

    async def play(self) -> list[Trajectory]:
        """Its forks, with the environment's reward or with an error. Raises if it fails before its first turn."""
        error = None
        try:
            try:
                await self._in_environment()
            except Exception as cause:
                if isinstance(cause, BackendError if self._history.turns else RolloutError):
                    raise
                if not self._history.turns:
                    raise InputError(f"the environment failed: {describe(cause)}") from cause
                error = f"the episode failed after {self._history.turns} turns: {describe(cause)}"
                logger.warning("task %s: %s", self._task_id, error)
            info = self._info | {"tokens": int(self._task.budget) - self._tokens}
            reward = float(sum(self._rewards)) if self._rewards and not error else None
            forks = self._history.trajectories(self._task_id, self._sample, info)
            return [replace(t, reward=reward, error=error) for t in forks]
        finally:
            self._history.release()

    async def _in_environment(self) -> None:
        made = asyncio.create_task(call(make := self._rules.environment))
        try:
            # A thread cannot be stopped, so what a plain constructor opens is waited for, and closed.
            await self._take_turns(await (made if inspect.iscoroutinefunction(make) else asyncio.shield(made)))
        finally:
            (environment,) = await asyncio.gather(made, return_exceptions=True)
            if close := getattr(environment, "close", None):
                try:
                    await call(close)
                except Exception as error:  # what was played and earned stands
                    logger.warning("task %s: the environment failed to close: %s", self._task_id, describe(error))

    async def _take_turns(self, environment: Environment) -> None:
        step, plan = await self._step(environment.reset, self._task)
        if step.done:
            raise InputError("an environment's reset may not end the episode")
        if step.observation:
            self._append(observation_message(None, valid_text(step.observation)))
        context, state = self._history.context(self._shown, self._tool_list), plan.start
        for turns in range(self._rules.max_turns, 0, -1):
            action = step.action
            reply, state = await self._turn(context, step, plan, state, turns)
            step, plan = await self._step(environment.step, reply)
            if reply.final or step.done:
                return
            room = self._tokens - min(plan.need(state, turns - 1), self._tokens)
            context = self._observe(action, valid_text(step.observation), room)

    async def _step(self, method: Callable[[Any], Any], argument: Any) -> tuple[Step, Plan]:
        if not isinstance(step := await call(method, argument), Step):
            raise InputError(f"an environment's reset and step return a Step, not {step!r:.80}")
        self._rewards += [] if step.reward is None else [step.reward]
        for constraint in (step.action, self._task.constraint):
            self._tools |= {tool["function"]["name"]: tool for tool in tools_of(constraint) or ()}
        return step, self._rules.plan(step.action, self._task.constraint)

    async def _turn(
        self, context: Context, step: Step, plan: Plan, state: Hashable, turns: int
    ) -> tuple[Reply, Hashable]:
        manager, number = self._rules.manager, self._history.turns
        constraint, self._info["exhausted"] = plan.offer(state, turns, self._tokens, step.may_answer)
        moves = plan.moves(state, turns)
        task = Task(context.token_ids, constraint, self._tokens)  # type: ignore[arg-type]
        request = manager.preparer.request(self._task_id, task, self._sampling, self._rules.length_limit)
        request = replace(request, seeds=(stable_hash(self._seed, number),), continues=bool(moves))
        try:
            (sample,) = await asyncio.wrap_future(self._rules.submit(request))
        except Exception as error:  # unlike a failure of the environment, this ends the whole call
            raise BackendError(f"task {self._task_id}: sampling failed: {describe(error)}") from error
        self._tokens -= len(sample.token_ids)
        self._length = len(request.prompt) + len(sample.token_ids)

        written = manager.vocabulary.text(sample.token_ids)
        # What is both an action and an answer is the action, if it has left the room for that.
        fitting = (move for move in moves if move.leaves <= self._tokens)
        move = next((m for m in fitting if m.constraint.compile(manager.vocabulary).accepts(written)), None)
        parts = split_thinking(written, self._rules.thinking)
        text = parts.content
        if move and isinstance(step.action, ToolCalls):
            parts = parts.with_calls(step.action)
        parts = parts._replace(reasoning="", content=written.removesuffix(text) + parts.content)  # thinking stays in
        message = parts.message([f"call{number % 1000:03}{i % 100:02}" for i in range(len(parts.calls))])
        calls = [deepcopy(made["function"]) for made in message.get("tool_calls", ())]
        self._append(message, self._rules.chat.shown(message, sample.token_ids))
        self._history.add(context, request, sample, self._messages, self._tool_list)
        return Reply(text, calls, final=move is None), move.target if move else state

    def _observe(self, action: Constraint | None, observation: str, room: float) -> Context:
        """The next turn's context, with as much of the observation as adds at most `room` tokens."""
        history, chat, most = self._history, self._rules.chat, self._rules.max_observation_tokens
        called = next(((c["id"], c["function"]["name"]) for c in self._messages[-1].get("tool_calls", ())), ())

        def attempt(content: str) -> tuple[Message, Context]:
            message = observation_message(action, content, *called)
            return message, history.context([*self._shown, message], self._tool_list)

        if most is not None:
            empty, least = (len(attempt(content)[1].token_ids) - self._length for content in ("", CUT))
            room = min(room, max(empty + most, least))
        # It grows by doubling before it bisects, so a huge observation costs no more than the part that is kept.
        best, kept, too_many, size = None, -1, len(observation) + 1, min(len(observation), max(int(8 * room), 1))
        while kept + 1 < too_many:
            found = attempt(observation[:size] + CUT * (size < len(observation)))
            if len(found[1].token_ids) - self._length <= room:
                best, kept = found, size
            else:
                too_many = size
            size = min(2 * size + 1, len(observation)) if too_many > len(observation) else (kept + too_many) // 2
        if best is None:  # the template's rewriting alone takes too much, but this is what the plan kept room for
            message = observation_message(action, CUT)
            best = message, history.continued(chat.between_turns(message))
        if kept < len(observation):
            self._info["cuts"].append({"turn": history.turns - 1, "characters": len(observation), "kept": max(kept, 0)})
        self._append(best[0])
        self._tokens -= max(len(best[1].token_ids) - self._length, 0)
        return best[1]

    def _append(self, message: Message, shown: Message | None = None) -> None:
        self._messages.append(message)
        self._shown.append(shown or message)

    @property
    def _tool_list(self) -> list[Any]:
        return list(self._tools.values())
