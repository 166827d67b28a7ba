"""Which recorded turn a request goes on from. Not thread-safe.

Text cannot tell apart two clients that were given the same answer. So a turn is taken for another only if they are
twins: the model wrote the same, hidden reasoning included, in equal conversations with the same forms and columns.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

from rollout.agents.chat import Message
from rollout.agents.history import History
from rollout.serving.protocol import ApiError
from rollout.types import Task, Trajectory


@dataclass(eq=False)
class Conversation:
    """Turns that go on from one another, or that share a name. A reward makes an episode of one branch."""

    history: History
    name: str | None  # given by the client
    task: Task  # its first request
    sample: int = -1  # of its first episode; given at its first turn
    unmatched: int = 0  # the most assistant messages in one request that were not among its turns
    busy: int = 0  # requests under way
    touched: float = 0.0
    turns: list[Said] = field(default_factory=list)
    known: dict[str | bytes, Said] = field(default_factory=dict)  # its turns, by first call id, chat and reasoning
    replies: dict[bytes, Said] = field(default_factory=dict)  # and by the chat before them
    first: Finished | None = None


@dataclass(eq=False)
class Finished:
    """A delivered episode."""

    forks: list[Trajectory]
    turns: list[Said]
    rewarded_id: str | None


@dataclass(eq=False)
class Said:
    """One choice of one response."""

    conversation: Conversation
    number: int  # in its history
    response: str
    id: str
    after: Said | None
    opening: bytes  # the hash of the chat that its branch began with
    chat: bytes  # the hash of the chat up to and including it
    message: Message
    shown: Message  # for the template
    columns: Mapping[str, str]
    marks: frozenset[int]  # of it and the turns before it
    twin: int  # equal among twins
    continued: Counter[bytes] = field(default_factory=Counter)  # by the requests with these hashes
    shared: bool = False  # it may have been taken by the client of a twin
    finished: Finished | None = None


def chat_hashes(messages: Iterable[Message], before: bytes) -> list[bytes]:
    """For each message, a hash of the chat up to it. It leaves out what clients change without meaning to."""
    hashes = []
    for message in messages:
        gist = json.dumps([message["role"], message["content"].strip(), _calls(message)], sort_keys=True)
        hashes.append(before := blake2b(before + gist.encode(), digest_size=16).digest())
    return hashes


def marks_of(messages: Iterable[Message]) -> frozenset[int]:
    """What tells equal texts apart, if a client sends it back."""
    return frozenset(hash(mark) for message in messages for mark in (_call_id(message), _reasoning(message)) if mark)


def restore(
    conversation: Conversation, messages: Sequence[Message], hashes: Sequence[bytes], after: Said | None
) -> list[Message]:
    """The chat, with each turn that came back unchanged as the model wrote it, not as it was parsed."""
    shown, unmatched, branch = list(messages), 0, dict[bytes, Said]()
    while after:  # another branch may have the same text after other reasoning
        branch[after.chat], after = after, after.after
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            said = branch.get(hashes[at]) or _known(conversation, message, hashes[at])
            if said and _is_unchanged(message, said.message):
                shown[at] = said.shown
            else:
                unmatched += 1
    conversation.unmatched = max(conversation.unmatched, unmatched)
    return shown


def latest_held(conversation: Conversation, messages: Sequence[Message], hashes: Sequence[bytes]) -> Said | None:
    """The last of a named conversation's turns that the chat holds, edited or not."""
    for at in reversed(range(1, len(messages))):
        if messages[at]["role"] == "assistant" and (
            said := _known(conversation, messages[at], hashes[at]) or conversation.replies.get(hashes[at - 1])
        ):
            return said
    return None


class Links:
    """The turns of all conversations, the finished ones too: their clients must not be given an open one."""

    def __init__(self) -> None:
        self._by_call: dict[str, Said] = {}
        self._by_chat: dict[bytes, dict[Said, None]] = {}  # of conversations without a name

    def add(self, said: Said) -> None:
        for key in (said.chat, said.chat + _reasoning(said.message).encode()):
            said.conversation.known[key] = said
        if call_id := _call_id(said.message):
            said.conversation.known[call_id] = self._by_call[call_id] = said
        if said.conversation.name is None:
            self._by_chat.setdefault(said.chat, {})[said] = None

    def forget(self, said: Said) -> None:
        self._by_call.pop(_call_id(said.message), None)
        if said.conversation.name is None:
            del self._by_chat[said.chat][said]
            if not self._by_chat[said.chat]:
                del self._by_chat[said.chat]

    def continued_by(
        self, messages: Sequence[Message], hashes: Sequence[bytes], columns: Mapping[str, str]
    ) -> Said | None:
        """The latest turn that the chat holds, by a call's id or else by its text, if it is open to this client."""
        for message, chat in zip(reversed(messages), reversed(hashes), strict=True):
            if said := self._by_call.get(_call_id(message)):
                return None if said.finished else said
            if alike := [s for s in self._by_chat.get(chat, ()) if _reasoning(message) in ("", _reasoning(s.message))]:
                marks = marks_of(messages)
                fits = {s: (len(marks & s.marks), len(columns.items() & s.columns.items())) for s in alike}
                best = max(fits.values())
                return _choose([s for s in alike if fits[s] == best and not s.finished], message, hashes)
        return None

    def branch(self, tip: Said, stand_ins: bool) -> list[Said]:
        """The unfinished turns up to this one. Where another client has taken one, a twin may stand in for it."""
        turns: list[Said] = []
        said: Said | None = tip
        while said:
            if said.finished:
                alike = self._by_chat.get(said.chat, ()) if said.shared and stand_ins else ()
                if not (twins := [other for other in alike if other.twin == said.twin and not other.finished]):
                    break
                said = min(twins, key=lambda twin: len(twin.continued))
                said.shared = True
            turns.append(said)
            said = said.after
        return turns[::-1]


def _choose(alike: list[Said], message: Message, hashes: Sequence[bytes]) -> Said | None:
    """Of open turns that look the same. None if others have gone on from all: the history is then a given one."""
    earlier = set(hashes[:-1])
    alike = [said for said in alike if said.message["content"] == message["content"]] or alike
    before = [said for said in alike if not earlier.isdisjoint(said.continued)]  # it has gone on from there before
    # The same request again is a retry or a twin's client. It takes a waiting twin, and `branch` mends a wrong guess.
    options = before or [s for s in alike if not s.continued] + [s for s in alike if hashes[-1] in s.continued]
    if not options:  # a retry may have taken this client's turn
        seen: set[tuple[int, bytes]] = set()
        for said in alike:
            requests = {(said.twin, request) for request in said.continued}
            options += [said] * (requests <= seen)
            seen |= requests
    if not options:
        return None
    if len({said.twin for said in before or alike}) > 1:  # one that has gone on may be retrying in other words
        raise ApiError(
            400,
            "this chat fits several open episodes that differ in their reasoning, tools, response_format or metadata; "
            "name each episode with the header X-Episode-Id, or send back its reasoning_content or metadata",
            "ambiguous_episode",
            "messages",
        )
    options[0].shared = True
    return options[0]


def _known(conversation: Conversation, message: Message, chat: bytes) -> Said | None:
    known = conversation.known
    return known.get(_call_id(message)) or known.get(chat + _reasoning(message).encode()) or known.get(chat)


def _call_id(message: Message) -> str:
    return message["tool_calls"][0]["id"] if "tool_calls" in message else ""


def _calls(message: Message) -> list[Any]:
    return [call["function"] for call in message.get("tool_calls", ())]


def _reasoning(message: Message) -> str:
    return message.get("reasoning_content", "").strip()


def _is_unchanged(sent: Message, own: Message) -> bool:
    """Most clients drop the reasoning, which they never asked for, so whether it stays is left to the template."""
    same_reasoning = sent.get("reasoning_content") in (None, own.get("reasoning_content"))
    return same_reasoning and sent["content"] == own["content"] and _calls(sent) == _calls(own)
