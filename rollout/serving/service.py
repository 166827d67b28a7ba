"""Turns chat requests into samples, and samples into recorded turns. It lives on one event loop."""

from __future__ import annotations

import asyncio
import secrets
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

from cachetools import LRUCache

from rollout.agents.chat import ChatFormat, Message, call_message, read_arguments
from rollout.agents.history import Context, History
from rollout.agents.planning import Thinking
from rollout.backends import Request, Sample
from rollout.backends.loop import Pending, SamplingLoop
from rollout.hashing import stable_hash
from rollout.manager import RolloutManager
from rollout.serving.forms import FORM_FIELDS, Form, Parts
from rollout.serving.ledger import Episode, Ledger, Said, chat_hashes
from rollout.serving.protocol import ApiError, ChatRequest
from rollout.types import Task


@dataclass(frozen=True)
class Answer:
    sample: Sample
    parts: Parts
    call_ids: list[str]


@dataclass(eq=False)
class Job:
    """One request. Whatever becomes of its connection, it is settled once, with `answers` or an `error`."""

    body: ChatRequest
    form: Form
    messages: list[Message]
    chat: bytes  # their hash
    after: Said | None
    episodes: list[Episode]  # for each choice
    context: Context
    request: Request
    id: str = field(default_factory=lambda: f"chatcmpl-{secrets.token_hex(12)}")
    pending: Pending = field(init=False)
    tokens: deque[tuple[int, list[int], list[float]]] = field(default_factory=deque)  # not yet streamed
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    answers: list[Answer] | None = None
    error: BaseException | None = None

    async def wait(self) -> list[Answer] | None:
        """Returns when there are new tokens or the answers, and raises the error."""
        await self.changed.wait()
        self.changed.clear()
        if self.error:
            raise self.error
        return self.answers


class Service:
    def __init__(
        self,
        manager: RolloutManager,
        loop: SamplingLoop,
        chat: ChatFormat,
        ledger: Ledger,
        *,
        model_name: str,
        budget: int,
        thinking: Thinking,
        max_queue: int,
    ) -> None:
        self.manager, self.ledger, self.model_name = manager, ledger, model_name
        self._loop, self._chat, self._budget, self._thinking = loop, chat, budget, thinking
        self._max_queue, self._queued = max_queue, 0
        self._longest_token = max(len(manager.vocabulary.spelling(i)) for i in range(manager.vocabulary.size))
        self._jobs: set[Job] = set()
        self._forms: LRUCache[str, Form] = LRUCache(64)

    def start(self, body: ChatRequest, name: str | None, task_id: str | None) -> Job:
        """Raises, and records nothing, if the request cannot be served."""
        if body.model != self.model_name:
            raise ApiError(404, f"the model here is {self.model_name!r}", "model_not_found", "model")
        if self._queued + body.n > self._max_queue:
            cause = f"{self._queued} choices are queued, and {body.n} more would pass the limit of {self._max_queue}"
            raise ApiError(429, cause, "queue_full")
        job = self._prepare(body, name, task_id)
        events = asyncio.get_running_loop()

        def on_tokens(index: int, tokens: list[int], logprobs: list[float]) -> None:
            job.tokens.append((index, tokens, logprobs))
            if len(job.tokens) == 1 and job in self._jobs:
                events.call_soon_threadsafe(job.changed.set)

        job.request = replace(job.request, on_tokens=on_tokens if body.stream else None)
        self._jobs.add(job)
        self._queued += body.n
        for episode in job.episodes:
            self.ledger.enter(episode)
        if job.after:
            job.after.continued += 1
        job.pending = self._loop.submit(job.request)
        job.pending.add_done_callback(lambda _: events.call_soon_threadsafe(self._settle, job))
        return job

    def stop(self) -> None:
        """Records the samples that have finished, and cancels the others."""
        for job in list(self._jobs):
            job.pending.cancel()
            self._settle(job)

    def _prepare(self, body: ChatRequest, name: str | None, task_id: str | None) -> Job:
        manager, ledger = self.manager, self.ledger
        if (form := self._forms.get(key := body.model_dump_json(include=FORM_FIELDS))) is None:
            form = self._forms[key] = Form(body, manager.vocabulary, self._chat.tool_format, self._thinking)
        messages: list[Any] = [message.for_template() for message in body.messages]
        limit, reason = manager.backend.length_limit
        if (size := sum(len(message["content"]) for message in messages)) > limit * self._longest_token:
            raise _too_long(f"messages of {size} characters exceed {reason}")  # before encoding holds up the others
        hashes = chat_hashes(messages, (task_id or "").encode())
        after = ledger.continued_by(messages, hashes) if name is None else None
        episode = ledger.named(name) if name is not None else after and after.episode
        if episode:
            episodes = [episode] * body.n
        else:
            columns = body.metadata | ({} if body.user is None else {"user": body.user})
            task = Task(messages, id=task_id or f"{stable_hash(hashes[-1].hex(), key):016x}", columns=columns)
            count = body.n if name is None else 1
            new = [Episode(History(manager.trie, self._chat, manager.vocabulary), name, task) for _ in range(count)]
            episodes = new * (body.n // count)
        for episode in dict.fromkeys(episodes):
            shown = ledger.restore(episode, messages, hashes)
        context = episodes[0].history.context(shown, form.tools)

        room, asked = limit - len(context.token_ids), body.max_completion_tokens or body.max_tokens
        if (asked or 1) > room:
            raise _too_long(f"a prompt of {len(context.token_ids)} tokens and a budget of {asked or 1} exceed {reason}")
        turn = Task(context.token_ids, form.constraint, asked or min(self._budget, room))  # type: ignore[arg-type]
        request = manager.preparer.request(str(episodes[0].task.id), turn, body.sampling())
        # With the chat in it, a seed that a client sends on every turn does not repeat the same draws.
        base = secrets.randbits(64) if body.seed is None else stable_hash(body.seed, hashes[-1].hex())
        request = replace(request, seeds=tuple(stable_hash(base, index) for index in range(body.n)), continues=True)
        return Job(body, form, messages, hashes[-1], after, episodes, context, request)

    def _settle(self, job: Job) -> None:
        if job not in self._jobs:
            return
        self._jobs.remove(job)
        self._queued -= job.body.n
        try:
            if job.pending.cancelled():
                raise ApiError(503, "the request was cancelled, or the server is stopping", "cancelled")
            job.answers = [self._record(job, index, sample) for index, sample in enumerate(job.pending.result())]
        except Exception as error:
            job.error = error
            if job.after:
                job.after.continued -= 1
        for episode in job.episodes:
            self.ledger.leave(episode)
        job.changed.set()

    def _record(self, job: Job, index: int, sample: Sample) -> Answer:
        episode, written = job.episodes[index], self.manager.vocabulary.text(sample.token_ids)
        parts = job.form.parts(written)
        call_ids = [f"call_{secrets.token_hex(12)}" for _ in parts.calls]
        calls = [(id_, name, read_arguments(text)) for id_, (name, text) in zip(call_ids, parts.calls, strict=True)]
        message = call_message(parts.content, calls) | (
            {"reasoning_content": parts.reasoning} if parts.reasoning else {}
        )
        episode.history.add(job.context, job.request, sample, [*job.messages, message], job.form.tools)
        (chat,) = chat_hashes([message], job.chat)
        self.ledger.add(Said(episode, f"{job.id}-{index}" if index else job.id, chat, message, written))
        return Answer(sample, parts, call_ids)


def _too_long(cause: str) -> ApiError:
    return ApiError(400, cause, "context_length_exceeded", "messages")
