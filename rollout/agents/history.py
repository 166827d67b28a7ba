"""The token-exact history of one episode, for environments and the server alike."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.agents.chat import ChatFormat, Message, Tools
from rollout.backends import Request, Sample
from rollout.constraints import Vocabulary
from rollout.recording import to_trajectory
from rollout.trie import TrajectoryTrie
from rollout.types import NO_VERSION, Trajectory, Turn

_VALUES = ("logprobs", "loss_mask", "versions")


@dataclass(eq=False)
class _Fork:
    """One sequence of tokens. It trains on its own turns; any earlier ones are context here."""

    key: int = -1  # pinned in the trie, which alone holds its arrays
    text: str = ""  # rendered, up to its last end token
    ends: list[int] = field(default_factory=list)  # where in `text` each of its turns ends
    turns: list[Turn] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)  # of its turns among the episode's
    places: list[int] = field(default_factory=list)  # of its turns in `messages`
    kept: list[list[int] | None] = field(default_factory=list)
    messages: Sequence[Message] = ()
    tools: Tools = None

    def is_extended_by(self, after: int, messages: Sequence[Message]) -> bool:
        """Whether a chat that goes on from turn `after` has all of its turns, each in its place."""
        in_place = all(at < len(messages) - 1 and messages[at]["role"] == "assistant" for at in self.places)
        return in_place and after == len(self.turns) - 1

    def with_own_turns(self, messages: Sequence[Message]) -> list[Message]:
        """A client may send a turn back with no reasoning or with its own. Only its ids for the calls stay."""
        chat = list(messages)
        for at in self.places:
            chat[at] = {**self.messages[at], **{name: chat[at][name] for name in chat[at].keys() & {"tool_calls"}}}
        return chat


class Context(NamedTuple):
    """What a turn is sampled after."""

    token_ids: NDArray[np.int64]
    text: str
    after: tuple[_Fork, int] | None  # the turn whose exact tokens it starts with


def as_episode(trajectories: Iterable[Trajectory]) -> list[Trajectory]:
    """Numbered as the forks of one episode, and with its finish reason."""
    forks = list(trajectories)
    cut = any(turn.finish_reason == "budget" for t in forks for turn in t.turns)
    return [
        replace(t, finish_reason="budget" if cut else "stop", info={**t.info, "fork": number, "forks": len(forks)})
        for number, t in enumerate(forks)
    ]


class History:
    """Its tokens stay pinned in the trie until `release`. Not thread-safe."""

    def __init__(self, trie: TrajectoryTrie, chat: ChatFormat, vocabulary: Vocabulary) -> None:
        self._trie, self._chat, self._vocabulary = trie, chat, vocabulary
        self._forks: list[_Fork] = []  # the one with the latest turn is last
        self.turns = 0

    def context(self, messages: Sequence[Message], tools: Tools) -> Context:
        """The recorded ids up to the last turn that the rendered chat leaves as it was, and the rest encoded."""
        text = self._chat.render(messages, tools)
        at, after = 0, None
        for fork in reversed(self._forks):
            for index, end in reversed(list(enumerate(fork.ends))):
                if end >= at and text.startswith(fork.text[:end]) and (start := self._chat.after_turn(text, end)):
                    if start > at:
                        at, after = start, (fork, index)
                    break
        return self._context(after, text, text[at:])

    def continued(self, text: str) -> Context:
        """The latest turn's tokens and then `text`, whatever the template would rewrite."""
        fork = self._forks[-1]
        return self._context((fork, len(fork.turns) - 1), fork.text + text, text)

    def add(
        self, context: Context, request: Request, sample: Sample, messages: Sequence[Message], tools: Tools
    ) -> None:
        """Records a turn. `messages` end with it. Raises TrieFullError, and changes nothing, if it does not fit."""
        own, fork = to_trajectory("", 0, request, sample, self._vocabulary), _Fork()
        if context.after and context.after[0].is_extended_by(context.after[1], messages):
            fork = context.after[0]
            earlier = self._trie.get(fork.key)
            for name in _VALUES:
                getattr(own, name)[: len(earlier.token_ids)] = getattr(earlier, name)
        key = self._trie.insert(own.token_ids, own.logprobs, own.loss_mask, own.versions, pin=True)
        if fork.turns:
            self._forks.remove(fork)
            self._trie.unpin(fork.key, remove=True)
        self._forks.append(fork)
        fork.key, fork.text = key, context.text + self._chat.as_rendered(sample.token_ids)
        fork.messages, fork.tools = fork.with_own_turns(messages), tools
        fork.ends.append(len(fork.text))
        fork.turns.append(own.spans[0])
        fork.numbers.append(self.turns)
        fork.places.append(len(messages) - 1)
        fork.kept.append(sample.choices if request.sampling.truncates else None)
        self.turns += 1

    def trajectories(
        self, task_id: str, sample: int, info: Mapping[str, Any], only: Container[int] | None = None
    ) -> list[Trajectory]:
        """One for each fork. The last has the latest turn. Each sampled token is trained on by exactly one.

        With `only`, the turns of other numbers are context.
        """
        made = []
        for fork in self._forks:
            if not (own := [at for at, number in enumerate(fork.numbers) if only is None or number in only]):
                continue
            turns, stored = tuple(fork.turns[at] for at in own), self._trie.get(fork.key)
            last = turns[-1]
            kept, is_context = np.zeros(last.stop, np.int32), np.ones(last.stop, np.bool_)
            for at, turn in zip(own, turns, strict=True):
                kept[turn.start : turn.stop], is_context[turn.start : turn.stop] = fork.kept[at] or 0, False
            arrays: list[Any] = [array[: last.stop] for array in stored]
            ids, logprobs, loss_mask, versions = arrays
            logprobs[is_context], loss_mask[is_context], versions[is_context] = 0, 0, NO_VERSION
            chat = {"messages": list(fork.messages[: fork.places[own[-1]] + 1]), "tools": fork.tools or []}
            place = {"turn_numbers": [fork.numbers[at] for at in own], "turn_messages": [fork.places[at] for at in own]}
            made.append(
                Trajectory(
                    task_id,
                    sample,
                    ids,
                    logprobs,
                    loss_mask,
                    versions,
                    prompt_length=turns[0].start,
                    text=self._vocabulary.text(ids[last.start :].tolist()),
                    finish_reason=last.finish_reason,
                    constraint=last.constraint,
                    budget=last.budget,
                    end_token_ids=self._vocabulary.end_token_ids,
                    sampling=last.sampling,
                    kept=kept if any(fork.kept[at] for at in own) else None,
                    turns=turns,
                    info={**chat, **place, **info},
                )
            )
        return as_episode(sorted(made, key=lambda t: t.info["turn_numbers"][-1]))

    def release(self) -> None:
        """Takes its tokens out of the trie."""
        while self._forks:
            self._trie.unpin(self._forks.pop().key, remove=True, lost=True)

    def _context(self, after: tuple[_Fork, int] | None, text: str, new: str) -> Context:
        ids = np.array(self._chat.encode(new, at_start=after is None), np.int64)
        if after:
            fork, index = after
            ids = np.append(self._trie.get(fork.key).token_ids[: fork.turns[index].stop], ids)
        return Context(ids, text, after)
