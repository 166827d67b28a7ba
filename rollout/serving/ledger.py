"""The server's episodes: which one a request continues, and when one is finished. Not thread-safe."""

from __future__ import annotations

import json
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any

from rollout.agents.chat import Message
from rollout.agents.history import History
from rollout.serving.protocol import ApiError
from rollout.types import Result, Task, Trajectory

MAX_FINISHED_TOKENS = 8_000_000  # of the finished episodes that can still be fetched, each counted 1,000 longer


@dataclass(eq=False)
class Episode:
    history: History
    name: str | None  # given by the client
    task: Task  # its first request
    sample: int = -1  # given at its first turn
    unmatched: int = 0  # the most assistant messages in one request that were not among its turns
    busy: int = 0  # requests under way
    touched: float = 0.0
    turns: list[Said] = field(default_factory=list)
    known: dict[str | bytes, Said] = field(default_factory=dict)  # its turns, by first call id and by chat
    finished: list[Trajectory] | None = None


@dataclass(eq=False)
class Said:
    """One choice of one response."""

    episode: Episode
    id: str
    chat: bytes  # the hash of the chat up to and including it
    message: Message
    written: str
    continued: int = 0
    borrowed: bool = False  # it was continued as one of several equal turns, maybe by another's client


def chat_hashes(messages: Iterable[Message], before: bytes) -> list[bytes]:
    """For each message, a hash of the chat up to it. It leaves out what clients change without meaning to."""
    hashes = []
    for message in messages:
        gist = json.dumps([message["role"], message["content"].strip(), _calls(message)], sort_keys=True)
        hashes.append(before := blake2b(before + gist.encode(), digest_size=16).digest())
    return hashes


class Ledger:
    """`deliver` gets each episode once, when it finishes. `samples` counts each task's episodes so far."""

    def __init__(self, deliver: Callable[[Result], object], samples: Counter[str], max_open: int) -> None:
        self._deliver, self._samples, self._max_open = deliver, samples, max_open
        self._indexes = {task_id: index for index, task_id in enumerate(samples)}
        self._open: OrderedDict[Episode, None] = OrderedDict()  # the longest idle first
        self._finished: OrderedDict[Episode, int] = OrderedDict()  # with their sizes
        self._finished_size = 0
        self._named: dict[str, Episode] = {}
        self._ids: dict[str, Said] = {}
        self._by_call: dict[str, Said] = {}
        self._by_chat: dict[bytes, dict[Said, None]] = {}  # of open episodes without a name

    def continued_by(self, messages: Sequence[Message], hashes: Sequence[bytes]) -> Said | None:
        """The latest open turn that the chat holds, by a call's id or else by its text. None if that is unclear."""
        is_last = True
        for message, chat in zip(reversed(messages), reversed(hashes), strict=True):
            if said := self._by_call.get(_call_id(message)):
                return said
            if equals := self._by_chat.get(chat):
                if len(equals) == 1:
                    return next(iter(equals))
                # Equal turns are interchangeable only while nothing has followed them.
                if said := self._waiting(chat) if is_last else None:
                    said.borrowed = True
                return said
            is_last = is_last and message["role"] != "assistant"
        return None

    def named(self, name: str) -> Episode | None:
        episode = self._named.get(name)
        return episode if episode in self._open else None

    def restore(self, episode: Episode, messages: Sequence[Message], hashes: Sequence[bytes]) -> list[Message]:
        """The chat, with each turn that came back unchanged as the model wrote it, not as it was parsed."""
        shown, unmatched = list(messages), 0
        for at, message in enumerate(messages):
            if message["role"] == "assistant":
                said = episode.known.get(_call_id(message)) or episode.known.get(hashes[at])
                if said and _is_unchanged(message, said.message):
                    shown[at] = {"role": "assistant", "content": said.written}
                else:
                    unmatched += 1
        episode.unmatched = max(episode.unmatched, unmatched)
        return shown

    def enter(self, episode: Episode) -> None:
        """A request for the episode begins."""
        episode.busy += 1
        self._open[episode] = None
        if episode.name is not None:
            self._named[episode.name] = episode

    def leave(self, episode: Episode) -> None:
        episode.busy, episode.touched = episode.busy - 1, time.monotonic()
        self._open.move_to_end(episode)
        if not episode.busy and not episode.turns:
            del self._open[episode]
            self._forget(episode)

    def add(self, said: Said) -> None:
        episode, task_id = said.episode, str(said.episode.task.id)
        if not episode.turns:
            episode.sample = self._samples[task_id]
            self._samples[task_id] += 1
        episode.turns.append(said)
        episode.known[said.chat] = self._ids[said.id] = said
        if call_id := _call_id(said.message):
            episode.known[call_id] = self._by_call[call_id] = said
        if episode.name is None:
            self._by_chat.setdefault(said.chat, {})[said] = None

    def find(self, name: str) -> Episode:
        """By its name, or by the id of its latest response."""
        if name in self._named and self._named[name].turns:
            return self._named[name]
        if name not in self._ids:
            raise ApiError(404, f"there is no episode {name!r:.100}, or it was finished long ago", "episode_not_found")
        said = self._ids[name]
        # Equal chats are interchangeable. If another client went on from this one's turn, this one gets the other's.
        if said.borrowed and (other := self._waiting(said.chat)):
            said.id, other.id = other.id, said.id
            self._ids[said.id], self._ids[name], said = said, other, other
        return said.episode

    def trajectories(self, episode: Episode, ended_by: str | None = None) -> list[Trajectory]:
        info = {"episode": episode.name, "unmatched": episode.unmatched, "ended_by": ended_by}
        return episode.finished or episode.history.trajectories(str(episode.task.id), episode.sample, info)

    def finish(self, episode: Episode, ended_by: str, reward: float | None = None) -> None:
        forks = episode.finished = [replace(t, reward=reward) for t in self.trajectories(episode, ended_by)]
        episode.history.release()
        del self._open[episode]
        for said in episode.turns:
            self._by_call.pop(_call_id(said.message), None)
            if episode.name is None:
                del self._by_chat[said.chat][said]
                if not self._by_chat[said.chat]:
                    del self._by_chat[said.chat]
        self._finished[episode] = size = 1000 + sum(len(t.token_ids) for t in forks)
        self._finished_size += size
        while self._finished_size > MAX_FINISHED_TOKENS:
            oldest, size = self._finished.popitem(last=False)
            self._finished_size -= size
            self._forget(oldest)
        task_id = forks[0].task_id
        self._deliver(Result(self._indexes.setdefault(task_id, len(self._indexes)), task_id, episode.task, forks))

    def overdue(self, idle_seconds: float) -> list[Episode]:
        """Those that have been idle for so long, or that are the longest idle of too many."""
        found: list[Episode] = []
        latest = time.monotonic() - idle_seconds
        for episode in self._open:
            if not episode.busy:
                if episode.touched > latest and len(self._open) - len(found) <= self._max_open:
                    break
                found.append(episode)
        return found

    def _waiting(self, chat: bytes) -> Said | None:
        return next((said for said in self._by_chat.get(chat, ()) if not said.continued), None)

    def _forget(self, episode: Episode) -> None:
        if episode.name is not None and self._named.get(episode.name) is episode:
            del self._named[episode.name]
        for said in episode.turns:
            del self._ids[said.id]


def _call_id(message: Message) -> str:
    return message["tool_calls"][0]["id"] if "tool_calls" in message else ""


def _calls(message: Message) -> list[Any]:
    return [call["function"] for call in message.get("tool_calls", ())]


def _is_unchanged(sent: Message, own: Message) -> bool:
    """Most clients drop the reasoning, which they never asked for, so whether it stays is left to the template."""
    same_reasoning = sent.get("reasoning_content") in (None, own.get("reasoning_content"))
    return same_reasoning and sent["content"] == own["content"] and _calls(sent) == _calls(own)
