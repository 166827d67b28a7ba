"""Turns chat requests into samples, and samples into recorded turns. It lives on one event loop."""

from __future__ import annotations

import asyncio
import secrets
import string
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import Any

from cachetools import LRUCache

from rollout.agents.chat import ChatFormat, Message
from rollout.agents.history import Context, History
from rollout.agents.planning import Thinking
from rollout.agents.turns import Parts
from rollout.backends import Request, Sample
from rollout.backends.loop import Pending, SamplingLoop
from rollout.hashing import stable_hash
from rollout.manager import RolloutManager
from rollout.serving.forms import FORM_FIELDS, Form
from rollout.serving.ledger import Ledger
from rollout.serving.links import Conversation, Said, chat_hashes, latest_held, marks_of, restore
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
    conversations: list[Conversation]  # for each choice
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
        self._length_limit = manager.backend.length_limit
        self._longest_token = max(len(manager.vocabulary.spelling(i)) for i in range(manager.vocabulary.size))
        self._jobs: set[Job] = set()
        self._forms: LRUCache[str, Form] = LRUCache(64)
        self._compiling = asyncio.Lock()

    def check_model(self, name: str) -> None:
        if name != self.model_name:
            raise ApiError(404, f"the model here is {self.model_name!r}", "model_not_found", "model")

    async def start(self, body: ChatRequest, size: int, name: str | None, task_id: str | None) -> Job:
        """Raises, and records nothing, if the request, of `size` bytes, cannot be served."""
        self.check_model(body.model)
        messages: list[Any] = [message.for_template() for message in body.messages]
        if size > 4 * self._length_limit[0]:
            await asyncio.to_thread(self._check_length, messages, [tool.model_dump() for tool in body.tools])
        # Compiling holds the engine's lock. Requests wait here, since waiting for that one would stop the event loop.
        async with self._compiling:
            if (form := self._forms.get(key := body.model_dump_json(include=FORM_FIELDS))) is None:
                arguments = (body, self.manager.vocabulary, self._chat.tool_format, self._thinking)
                form = self._forms[key] = await asyncio.to_thread(Form, *arguments)
        if self._queued + body.n > self._max_queue:
            cause = f"{self._queued} choices are queued, and {body.n} more would pass the limit of {self._max_queue}"
            raise ApiError(429, cause, "queue_full")
        job = self._prepare(body, form, messages, name, task_id)
        events = asyncio.get_running_loop()

        def on_tokens(index: int, tokens: list[int], logprobs: list[float]) -> None:
            job.tokens.append((index, tokens, logprobs))
            if len(job.tokens) == 1 and job in self._jobs:
                events.call_soon_threadsafe(job.changed.set)

        job.request = replace(job.request, on_tokens=on_tokens if body.stream else None)
        self._jobs.add(job)
        self._queued += body.n
        for conversation in job.conversations:
            self.ledger.enter(conversation)
        if job.after:
            job.after.continued[job.chat] += 1
        job.pending = self._loop.submit(job.request)
        job.pending.add_done_callback(lambda _: events.call_soon_threadsafe(self._settle, job))
        return job

    def stop(self) -> None:
        """Records the samples that have finished, and cancels the others."""
        for job in list(self._jobs):
            job.pending.cancel()
            self._settle(job)

    def _check_length(self, messages: list[Message], tools: list[Any]) -> None:
        """Refuses a chat that is far too long, which the event loop would take seconds to encode."""
        text, (limit, reason) = self._chat.render(messages, tools), self._length_limit
        if len(text) > limit * self._longest_token or len(self._chat.encode(text, at_start=True)) > 2 * limit:
            raise _too_long(f"a prompt of {len(text)} characters exceeds {reason}")

    def _prepare(
        self, body: ChatRequest, form: Form, messages: list[Any], name: str | None, task_id: str | None
    ) -> Job:
        manager, (limit, reason) = self.manager, self._length_limit
        hashes = chat_hashes(messages, (task_id or "").encode())
        if name is None:
            after = self.ledger.links.continued_by(messages, hashes, body.columns)
            after = after if after and task_id in (None, after.conversation.task.id) else None
            found = after.conversation if after else None
        else:
            found = self.ledger.named(name, task_id)
            after = latest_held(found, messages, hashes) if found else None
        if found:
            conversations = [found] * body.n
        else:
            task = Task(messages, id=task_id or f"{stable_hash(hashes[-1].hex(), form.key):016x}", columns=body.columns)
            count = body.n if name is None else 1
            new = [
                Conversation(History(manager.trie, self._chat, manager.vocabulary), name, task) for _ in range(count)
            ]
            conversations = new * (body.n // count)
        for conversation in dict.fromkeys(conversations):
            shown = restore(conversation, messages, hashes, after)
        context = conversations[0].history.context(shown, form.tools)

        room, asked = limit - len(context.token_ids), body.max_completion_tokens or body.max_tokens
        if (asked or 1) > room:
            raise _too_long(f"a prompt of {len(context.token_ids)} tokens and a budget of {asked or 1} exceed {reason}")
        turn = Task(context.token_ids, form.constraint, asked or min(self._budget, room))  # type: ignore[arg-type]
        request = manager.preparer.request(str(conversations[0].task.id), turn, body.sampling(), self._length_limit)
        # With the chat in it, a seed that a client sends on every turn does not repeat the same draws.
        base = secrets.randbits(64) if body.seed is None else stable_hash(body.seed, hashes[-1].hex())
        request = replace(request, seeds=tuple(stable_hash(base, index) for index in range(body.n)), continues=True)
        return Job(body, form, messages, hashes[-1], after, conversations, context, request)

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
                job.after.continued -= Counter([job.chat])
        for conversation in job.conversations:
            self.ledger.leave(conversation)
        job.changed.set()

    def _record(self, job: Job, index: int, sample: Sample) -> Answer:
        conversation, after, columns = job.conversations[index], job.after, job.body.columns
        parts = job.form.parts(written := self.manager.vocabulary.text(sample.token_ids))
        message = parts.message(call_ids := [_call_id() for _ in parts.calls])
        conversation.history.add(job.context, job.request, sample, [*job.messages, message], job.form.tools)
        said = conversation.replies[job.chat] = Said(
            conversation,
            number=conversation.history.turns - 1,
            response=job.id,
            id=f"{job.id}-{index}" if index else job.id,
            after=after,
            opening=after.opening if after else job.chat,
            chat=chat_hashes([message], job.chat)[0],
            message=message,
            shown=self._chat.shown(message, sample.token_ids),
            columns=columns,
            marks=marks_of([message]).union(after.marks if after else ()),
            twin=hash((after and after.twin, job.context.text, written, job.form.key, frozenset(columns.items()))),
        )
        self.ledger.add(said)
        return Answer(sample, parts, call_ids)


def _call_id() -> str:
    """Mistral's templates take only nine letters or digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def _too_long(cause: str) -> ApiError:
    return ApiError(400, cause, "context_length_exceeded", "messages")
