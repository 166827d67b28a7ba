"""Jobs, trajectories and errors in the shapes that go over the wire."""

from __future__ import annotations

import codecs
import json
import logging
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from rollout.agents.turns import Parts
from rollout.constraints import Vocabulary
from rollout.errors import BackendError, ModelError, RolloutError, TrieFullError
from rollout.serving.protocol import ApiError
from rollout.serving.service import Answer, Job
from rollout.types import Trajectory

Json = dict[str, Any]

logger = logging.getLogger(__name__)


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ModelError):  # a ValueError, but no client can mend it
        return ApiError(500, str(error))
    if isinstance(error, RolloutError):
        status = 400 if isinstance(error, ValueError) else 502 if isinstance(error, BackendError) else 503
        return ApiError(status, str(error), "trie_full" if isinstance(error, TrieFullError) else None)
    return internal_error(error)


def internal_error(error: BaseException) -> ApiError:
    logger.error("a request failed", exc_info=error)
    return ApiError(500, f"the server failed with {type(error).__name__}; its log has the cause")


def completion(job: Job, answers: list[Answer], vocabulary: Vocabulary) -> Json:
    choices = []
    for index, answer in enumerate(answers):
        reasoning, content, calls = answer.parts
        message: Json = {"role": "assistant", "content": content if content or not calls else None}
        message |= {"reasoning_content": reasoning} if reasoning else {}
        message |= {"tool_calls": _tool_calls(answer)} if calls else {}
        logprobs = _logprobs(job, answer.sample.token_ids, answer.sample.logprobs, vocabulary)
        choices.append({"index": index, "message": message, "logprobs": logprobs, **_ending(answer)})
    return _heading(job, "chat.completion") | {"choices": choices, "usage": _usage(job, answers)}


class _Streamed:
    """What one choice has sent so far."""

    def __init__(self) -> None:
        self.decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self.text, self.tokens, self.parts = "", 0, Parts("", "", [])

    def delta(self, parts: Parts) -> Json:
        new = {
            "reasoning_content": parts.reasoning[len(self.parts.reasoning) :],
            "content": parts.content[len(self.parts.content) :],
        }
        self.parts = parts
        return {name: text for name, text in new.items() if text}


async def chunks(job: Job, vocabulary: Vocabulary) -> AsyncIterator[str]:
    """Server-sent events. Text goes out as it is sampled, and tool calls when they are complete."""
    heading, streams = _heading(job, "chat.completion.chunk"), [_Streamed() for _ in range(job.body.n)]
    heading |= {"usage": None} if job.body.stream_options.include_usage else {}

    def event(index: int, delta: Json, **more: Any) -> str:
        return _event(heading | {"choices": [{"index": index, "delta": delta, "finish_reason": None, **more}]})

    yield "".join(event(index, {"role": "assistant"}) for index in range(job.body.n))
    try:
        while (answers := await job.wait()) is None:
            news: dict[int, tuple[list[int], list[float]]] = {}
            while job.tokens:
                index, tokens, logprobs = job.tokens.popleft()
                for held, more in zip(news.setdefault(index, ([], [])), (tokens, logprobs), strict=True):
                    held += more  # type: ignore[operator]
            events = []
            for index, (tokens, logprobs) in news.items():
                own = streams[index]
                spelled = (vocabulary.spelling(token) for token in tokens if token not in vocabulary.end_token_ids)
                own.text, own.tokens = own.text + own.decode(b"".join(spelled)), own.tokens + len(tokens)
                if (delta := own.delta(job.form.parts_so_far(own.text))) or job.body.logprobs:
                    events.append(event(index, delta, logprobs=_logprobs(job, tokens, logprobs, vocabulary)))
            if events:
                yield "".join(events)
    except Exception as error:
        yield _event(as_api_error(error).body)
        return
    events = []
    for index, (own, answer) in enumerate(zip(streams, answers, strict=True)):
        delta, sample = own.delta(answer.parts), answer.sample
        if answer.parts.calls:
            delta["tool_calls"] = [{"index": number, **call} for number, call in enumerate(_tool_calls(answer))]
        else:
            delta.setdefault("content", "")
        rest = _logprobs(job, sample.token_ids[own.tokens :], sample.logprobs[own.tokens :], vocabulary)
        events += [event(index, delta, logprobs=rest), event(index, {}, **_ending(answer))]
    if job.body.stream_options.include_usage:
        events.append(_event(heading | {"choices": [], "usage": _usage(job, answers)}))
    yield "".join(events) + "data: [DONE]\n\n"


def episode(forks: Sequence[Trajectory]) -> Json:
    arrays = ("token_ids", "logprobs", "loss_mask", "versions")
    trajectories = [
        {name: getattr(t, name).tolist() for name in arrays}
        | {"turns": [{"start": turn.start, "stop": turn.stop, "finish_reason": turn.finish_reason} for turn in t.turns]}
        | {"info": t.info}
        for t in forks
    ]
    return {name: getattr(forks[0], name) for name in ("task_id", "sample", "reward")} | {"trajectories": trajectories}


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _heading(job: Job, kind: str) -> Json:
    return {"id": job.id, "object": kind, "created": int(time.time()), "model": job.body.model}


def _tool_calls(answer: Answer) -> list[Json]:
    return [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id_, (name, arguments) in zip(answer.call_ids, answer.parts.calls, strict=True)
    ]


def _ending(answer: Answer) -> Json:
    """Harnesses run tools only on "tool_calls", so `closed_by_budget` says what "length" cannot say there."""
    cut = answer.sample.finish_reason == "budget"
    return {
        "finish_reason": "tool_calls" if answer.parts.calls else "length" if cut else "stop",
        "closed_by_budget": cut,
    }


def _logprobs(job: Job, tokens: list[int], logprobs: list[float], vocabulary: Vocabulary) -> Json | None:
    if not job.body.logprobs:
        return None
    content = [
        {"token": spelled.decode(errors="replace"), "logprob": logprob, "bytes": list(spelled), "top_logprobs": []}
        for token, spelled, logprob in zip(tokens, map(vocabulary.spelling, tokens), logprobs, strict=True)
        if token not in vocabulary.end_token_ids
    ]
    return {"content": content}


def _usage(job: Job, answers: list[Answer]) -> Json:
    prompt, sampled = len(job.request.prompt), sum(len(answer.sample.token_ids) for answer in answers)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
