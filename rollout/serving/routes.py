"""The HTTP routes, and who may call them."""

from __future__ import annotations

import asyncio
import ipaddress
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rollout.errors import RolloutError
from rollout.serving import responses
from rollout.serving.protocol import ApiError, ChatRequest, RewardRequest, parse
from rollout.serving.service import Job, Service

MAX_REQUEST_BYTES = 8 * 2**20
MAX_NAME_LENGTH = 256

Handler = Callable[[Request], Awaitable[Response]]


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def create_app(service: Service, api_key: str | None) -> FastAPI:
    app, ledger, started = FastAPI(openapi_url=None), service.ledger, int(time.time())
    watchers: set[asyncio.Task[None]] = set()

    def route(method: str, *paths: str) -> Callable[[Handler], None]:
        def add(handler: Handler) -> None:
            async def guarded(request: Request) -> Response:
                try:
                    _authorize(request, api_key)
                    return await handler(request)
                except Exception as error:
                    return _error_response(responses.as_api_error(error))

            for path in paths:
                app.add_route(path, guarded, [method])

        return add

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return _error_response(ApiError(error.status_code, f"{request.method} {request.url.path}: {error.detail}"))

    model = {"id": service.model_name, "object": "model", "created": started, "owned_by": "reach-rollout"}

    @route("GET", "/v1/models", "/episodes/{name}/v1/models")
    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [model]})

    @route("GET", "/v1/models/{model:path}", "/episodes/{name}/v1/models/{model:path}")
    async def one_model(request: Request) -> Response:
        service.check_model(request.path_params["model"])
        return JSONResponse(model)

    @route("POST", "/v1/chat/completions", "/episodes/{name}/v1/chat/completions")
    async def complete(request: Request) -> Response:
        body = parse(ChatRequest, sent := await _read(request))
        name = _name(request.path_params.get("name") or request.headers.get("x-episode-id"))
        job = await service.start(body, len(sent), name, _name(request.headers.get("x-task-id")))
        watchers.add(watcher := asyncio.create_task(_cancel_on_disconnect(request, job)))
        watcher.add_done_callback(watchers.discard)
        if body.stream:
            return StreamingResponse(responses.chunks(job, service.manager.vocabulary), media_type="text/event-stream")
        answers: Any = await job.wait()
        return JSONResponse(responses.completion(job, answers, service.manager.vocabulary))

    @route("POST", "/v1/episodes/{name:path}/reward")
    async def reward(request: Request) -> Response:
        value = parse(RewardRequest, await _read(request)).reward
        try:
            forks = ledger.reward(request.path_params["name"], value)
        except RolloutError as error:  # from `on_episode`, so its kind says nothing about this request
            raise responses.internal_error(error) from error
        turns = sum(len(t.turns) for t in forks)
        return JSONResponse({"task_id": forks[0].task_id, "sample": forks[0].sample, "reward": value, "turns": turns})

    @route("GET", "/v1/episodes/{name:path}")
    async def fetch(request: Request) -> Response:
        return JSONResponse(responses.episode(ledger.fetch(request.path_params["name"])))

    return app


def _authorize(request: Request, api_key: str | None) -> None:
    if api_key is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode("latin-1"), api_key.encode()):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")
    elif not is_loopback(request.url.hostname) or "origin" in request.headers:  # a web page can reach loopback too
        raise ApiError(403, "without an API key, only programs that call a loopback address are served", "forbidden")


def _name(name: str | None) -> str | None:
    if name is not None and not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ApiError(400, f"the id of an episode or a task has 1 to {MAX_NAME_LENGTH} characters", "invalid_value")
    return name


async def _read(request: Request) -> bytes:
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_REQUEST_BYTES:
                raise ApiError(413, f"a request has at most {MAX_REQUEST_BYTES} bytes", "request_too_large")
    except ClientDisconnect:
        raise ApiError(400, "the request was cut off") from None
    return bytes(body)


async def _cancel_on_disconnect(request: Request, job: Job) -> None:
    """After its body, a request's only message is the disconnect, which also comes when the response is complete."""
    await request.receive()
    job.pending.cancel()


def _error_response(error: ApiError) -> Response:
    return JSONResponse(error.body, error.status, {"retry-after": "1"} if error.status == 429 else None)
