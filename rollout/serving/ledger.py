"""The server's episodes: which turns a reward is for, and when they are delivered. Not thread-safe."""

from __future__ import annotations

import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from rollout.agents.history import as_episode
from rollout.serving.links import Conversation, Finished, Links, Said
from rollout.serving.protocol import ApiError
from rollout.types import Result, Trajectory

MAX_FINISHED_TOKENS = 8_000_000  # of the finished episodes that can still be fetched, each counted 1,000 longer


class Ledger:
    """`deliver` gets each episode once. If it raises, the episode stays open. `samples` counts each task's so far."""

    def __init__(self, deliver: Callable[[Result], object], samples: Counter[str], max_open: int) -> None:
        self._deliver, self._samples, self._max_open = deliver, samples, max_open
        self._indexes = {task_id: index for index, task_id in enumerate(samples)}
        self.links = Links()
        self._open: OrderedDict[Conversation, None] = OrderedDict()  # the longest idle first
        self._finished: OrderedDict[Finished, int] = OrderedDict()  # with their sizes
        self._finished_size = 0
        self._named: dict[str, Conversation] = {}
        self._ids: dict[str, Said] = {}
        self._rewarded: dict[str, Finished] = {}  # by the id that the reward was sent to

    def named(self, name: str, task_id: str | None) -> Conversation | None:
        """The conversation that a request of that name belongs to. After its reward, a name is free again."""
        if (conversation := self._named.get(name)) is None:
            return None
        if conversation.first:
            if conversation.first.forks[-1].reward is None:
                raise _finished_error(conversation.first, "; a new episode needs another id")
            return None
        if task_id not in (None, conversation.task.id):
            cause = f"the episode {name!r} is of the task {conversation.task.id!r}; give each its own X-Episode-Id"
            raise ApiError(400, cause, "invalid_value")
        return conversation

    def enter(self, conversation: Conversation) -> None:
        """A request for the conversation begins."""
        conversation.busy += 1
        self._open[conversation] = None
        if conversation.name is not None and not conversation.turns:
            self._named[conversation.name] = conversation

    def leave(self, conversation: Conversation) -> None:
        conversation.busy -= 1
        self._touch(conversation)

    def add(self, said: Said) -> None:
        conversation, task_id = said.conversation, str(said.conversation.task.id)
        if not conversation.turns:
            conversation.sample = self._samples[task_id]
            self._samples[task_id] += 1
        conversation.turns.append(said)
        self._ids[said.id] = said
        self.links.add(said)

    def fetch(self, name: str) -> list[Trajectory]:
        """By its name, or by the id of its latest response."""
        found = self._find(name)
        return found.forks if isinstance(found, Finished) else self._forks(found, None)

    def reward(self, name: str, value: float) -> list[Trajectory]:
        if isinstance(found := self._find(name), Finished):
            if found.forks[-1].reward != value:  # the same reward again is a retry
                raise _finished_error(found)
            return found.forks
        if (conversation := found[-1].conversation).name is not None and conversation.busy:
            raise ApiError(409, "the episode has a request under way; send its reward after that", "episode_busy")
        return self._finish(found, "reward", value, name if name in self._ids else None).forks

    def expire(self, conversation: Conversation, ended_by: str) -> None:
        """Finishes each of its branches without a reward."""
        self._touch(conversation)  # if the delivery fails, others come first
        for said in reversed(conversation.turns):
            if not said.finished:
                whole = conversation.name is not None and not conversation.first
                self._finish(self._turns(conversation, None if whole else said), ended_by)

    def overdue(self, idle_seconds: float) -> list[Conversation]:
        """Those that have been idle for so long, or that are the longest idle of too many."""
        found: list[Conversation] = []
        latest = time.monotonic() - idle_seconds
        for conversation in self._open:
            if not conversation.busy:
                if conversation.touched > latest and len(self._open) - len(found) <= self._max_open:
                    break
                found.append(conversation)
        return found

    def _find(self, name: str) -> Finished | list[Said]:
        if (conversation := self._named.get(name)) and conversation.turns:
            return conversation.first or self._turns(conversation, None)
        if name in self._rewarded:
            return self._rewarded[name]
        if (said := self._ids.get(name)) is None:
            raise ApiError(404, f"there is no episode {name!r:.100}, or it was finished long ago", "episode_not_found")
        turns = self._turns(said.conversation, said, stand_ins=True)
        return said.finished if said.finished and not turns else turns

    def _turns(self, conversation: Conversation, tip: Said | None, stand_ins: bool = False) -> list[Said]:
        """The branch up to `tip`, or up to the latest. Drafts that the client went back on are not among them."""
        if conversation.name is None or conversation.first:
            return self.links.branch(tip or conversation.turns[-1], stand_ins)
        # A name also holds chats that began otherwise, such as a sub-agent's, each up to its latest response.
        latest = {said.opening: said.response for said in conversation.turns}
        tips = [said for said in conversation.turns if said.response == latest[said.opening]]
        if tip:
            tips = [tip, *(said for said in tips if said.opening != tip.opening)]
        return sorted({said for end in tips for said in self.links.branch(end, False)}, key=lambda said: said.number)

    def _forks(self, turns: list[Said], ended_by: str | None) -> list[Trajectory]:
        last = turns[-1].conversation
        task_id, info = str(last.task.id), {"episode": last.name, "unmatched": last.unmatched, "ended_by": ended_by}
        sample = self._samples[task_id] if last.first else last.sample
        return as_episode(
            t
            for conversation, own in groupby(turns, lambda said: said.conversation)
            for t in conversation.history.trajectories(task_id, sample, info, {said.number for said in own})
        )

    def _finish(
        self, turns: list[Said], ended_by: str, reward: float | None = None, rewarded_id: str | None = None
    ) -> Finished:
        forks, last = [replace(t, reward=reward) for t in self._forks(turns, ended_by)], turns[-1].conversation
        task_id = forks[0].task_id
        self._deliver(Result(self._indexes.setdefault(task_id, len(self._indexes)), task_id, last.task, forks))

        finished = Finished(forks, turns, rewarded_id)
        self._samples[task_id] += bool(last.first)
        last.first = last.first or finished
        if rewarded_id:
            self._rewarded[rewarded_id] = finished
        for said in turns:
            said.finished = finished
        for conversation in {said.conversation for said in turns}:
            self._touch(conversation)
        self._finished[finished] = size = 1000 + sum(len(t.token_ids) for t in forks)
        self._finished_size += size
        while self._finished_size > MAX_FINISHED_TOKENS:
            self._forget(*self._finished.popitem(last=False))
        return finished

    def _touch(self, conversation: Conversation) -> None:
        conversation.touched = time.monotonic()
        self._open.move_to_end(conversation)
        if not conversation.busy and all(said.finished for said in reversed(conversation.turns)):
            del self._open[conversation]
            conversation.history.release()
            if not conversation.turns:
                self._free_name(conversation)

    def _forget(self, finished: Finished, size: int) -> None:
        self._finished_size -= size
        self._rewarded.pop(finished.rewarded_id or "", None)
        for said in finished.turns:
            del self._ids[said.id]
            self.links.forget(said)
        self._free_name(finished.turns[-1].conversation)

    def _free_name(self, conversation: Conversation) -> None:
        if conversation.name is not None and self._named.get(conversation.name) is conversation:
            del self._named[conversation.name]


def _finished_error(finished: Finished, advice: str = "") -> ApiError:
    last = finished.forks[-1]
    cause = f"the episode was finished by {last.info['ended_by']!r}, with the reward {last.reward}{advice}"
    return ApiError(409, cause, "episode_finished")
