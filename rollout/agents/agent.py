"""Tasks in, groups of episodes out."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from rollout import recording
from rollout.agents.chat import ChatFormat
from rollout.agents.environments import Environment, ToolEnvironment
from rollout.agents.episode import CUT, Episode, Rules, observation_message
from rollout.agents.planning import Plan, Thinking, Workflow, with_thinking
from rollout.constraints import Constraint, FreeText
from rollout.constraints.tools import ToolFormat
from rollout.errors import BackendError, InputError, RolloutError
from rollout.manager import RolloutManager
from rollout.preparing import Prepared
from rollout.threads import LoopThread, PerProcess
from rollout.types import Result, Sampling, Task, Trajectory, groups_in_order, is_count

# One loop for all episodes: async tools' clients are bound to a loop, and the caller may be inside another.
_event_loop = PerProcess(partial(LoopThread, "episodes"))


class Agent:
    """Plays episodes on a manager's backend. A task's constraint is that of the final answer, and its budget holds
    all tokens after the prompt: the model's, the observations' and the template's.

    `environment` makes a new environment for each episode, as a class does, or is a ToolEnvironment.
    `answer_tokens` is the room kept for the answer: by default, 32 tokens more than its shortest form.
    """

    def __init__(
        self,
        manager: RolloutManager,
        environment: Callable[[], Environment | Awaitable[Environment]] | ToolEnvironment,
        *,
        max_turns: int = 8,
        workflow: Workflow | None = None,
        answer_tokens: int | None = None,
        max_observation_tokens: int | None = None,
        thinking: Thinking = None,
        max_episodes: int = 256,
    ) -> None:
        if not callable(environment) and not isinstance(environment, ToolEnvironment):
            raise InputError("each episode needs an environment of its own, so pass its class or a function for it")
        optional = {"answer_tokens": answer_tokens, "max_observation_tokens": max_observation_tokens}
        counts = {"max_turns": max_turns, "max_episodes": max_episodes}
        for name, value in (counts | {name: value for name, value in optional.items() if value is not None}).items():
            if not is_count(value):
                raise InputError(f"{name} must be a whole number from 1, not {value!r}")
        with_thinking(FreeText(), thinking)
        self.manager, self._max_episodes = manager, max_episodes
        tool_format: ToolFormat = getattr(environment, "format", "hermes")
        chat = ChatFormat(manager.tokenizer, manager.vocabulary, manager.preparer.template_options, tool_format)

        @lru_cache(maxsize=256)
        def plan(action: Constraint | None, answer: Constraint | None) -> Plan:
            gap = len(chat.encode(chat.between_turns(observation_message(action, CUT)), at_start=False))
            return Plan(manager.vocabulary, action, answer, workflow, thinking, gap, answer_tokens)

        async def shared() -> Any:
            return environment

        make = environment if callable(environment) else shared
        self._rules = partial(Rules, manager, chat, plan, make, thinking, max_turns, max_observation_tokens)

    def generate(
        self, tasks: Iterable[Task], group_size: int = 1, seed: int | None = None, **sampling: Any
    ) -> list[list[Trajectory]]:
        """For each task in order, the forks of its `group_size` episodes. Raises if a task is refused."""
        with closing(self.stream(tasks, group_size, seed, **{"snapshot": False, **sampling})) as results:
            return groups_in_order(results)

    def stream(
        self,
        tasks: Iterable[Task],
        group_size: int = 1,
        seed: int | None = None,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        record: bool = True,
        snapshot: bool = True,
    ) -> Generator[Result, None, None]:
        """One Result for each task, as it finishes or is refused. Closing the stream stops the episodes.

        They go on while the caller handles a result, so by default they sample from a `snapshot` of the model.
        """
        chats = map(_as_chat, tasks) if isinstance(tasks, Iterable) and not isinstance(tasks, str) else tasks
        items = self.manager.preparer.prepare(chats, group_size, seed, Sampling(temperature, top_k, top_p))
        return self._run(items, max(self._max_episodes // group_size, 1), record, snapshot)

    def _run(self, items: Iterator[Prepared], most: int, record: bool, snapshot: bool) -> Generator[Result, None, None]:
        running: set[Future[Result]] = set()
        under_way: set[asyncio.Task[Any]] = set()  # touched only on the event loop

        async def play(item: Prepared) -> Result:
            task: Any = asyncio.current_task()
            under_way.add(task)
            task.add_done_callback(under_way.discard)
            return await self._group(rules, item)

        async def stop() -> None:
            await asyncio.sleep(0)  # every group that was sent has now started
            await _cancel(under_way)

        with self.manager.background(snapshot) as loop:
            rules = self._rules(loop.submit, self.manager.backend.length_limit)
            try:
                while True:
                    for item in islice(items, most - len(running)):
                        running.add(_event_loop().submit(play(item)))
                    if not running:
                        return
                    done, running = wait(running, return_when=FIRST_COMPLETED)
                    for future in done:
                        yield recording.record(self.manager.trie, future.result()) if record else future.result()
            finally:
                _event_loop().submit(stop()).result()

    async def _group(self, rules: Rules, item: Prepared) -> Result:
        result, request = item
        if request is None:
            return result
        if not all(hasattr(message, "keys") for message in result.task.prompt):
            return replace(result, error=InputError("an episode's prompt is a string or chat messages, not token ids"))
        if request.images:
            return replace(result, error=InputError("an episode's prompt cannot hold images; use the manager itself"))
        episodes = [
            asyncio.create_task(Episode(rules, result, request, sample).play()) for sample in range(len(request.seeds))
        ]
        try:
            played = await asyncio.gather(*episodes)
        except BackendError:
            raise
        except RolloutError as error:
            return replace(result, error=error)
        finally:
            await _cancel(episodes)
        return replace(result, group=await self._score(result.task, played))

    async def _score(self, task: Task, played: list[list[Trajectory]]) -> list[Trajectory]:
        """The manager's reward functions see each episode once, by its last fork. All forks get the same reward."""
        finals = [replace(forks[-1], reward=None) for forks in played if not forks[-1].error]
        if finals:
            finals = await asyncio.wrap_future(self.manager.rewards.submit(task, finals))
        scores, group = {t.sample: t for t in finals}, []
        for forks in played:
            own, scored = forks[-1].reward, scores.get(forks[-1].sample, forks[-1])
            terms = [term for term in (own, scored.reward) if term is not None and not scored.error]
            rewards = {**scored.rewards, **({} if own is None else {"environment": own})}
            reward = sum(terms) if terms else None
            group += [replace(t, reward=reward, rewards=rewards, error=scored.error) for t in forks]
        return group


def _as_chat(task: Task) -> Task:
    is_text = isinstance(task, Task) and isinstance(task.prompt, str)
    return replace(task, prompt=[{"role": "user", "content": task.prompt}]) if is_text else task


async def _cancel(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Returns when they have cleaned up."""
    for task in (tasks := list(tasks)):
        if not task.cancelling():  # a second time would cut its clean-up short
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
