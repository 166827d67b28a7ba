"""Two ways to reach vLLM, with the same methods: an engine of our own, and a server."""

from __future__ import annotations

import asyncio
import gc
import os
import re
import time
from typing import Any, NamedTuple, TypeAlias
from uuid import uuid4

import aiohttp

from rollout.backends.vllm.params import to_params
from rollout.backends.vllm.prompts import Prompt
from rollout.errors import BackendError, InputError, loading
from rollout.vllm_plugin import NEWEST, RELOAD, release

MINUS_INFINITY = -9999.0  # as it arrives over HTTP

_MAX_TIMEOUTS = 2  # of one call, since each is long
_QUICKEST_RESTART = 5  # seconds
_TAKES_OPTIONS = (0, 36)
_RETRIED = (429, 502, 503, 504)
_FLAGS = {"/inference/v1/generate": "--enable-scale-out", "/pause": "VLLM_SERVER_DEV_MODE=1"}


class Completion(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    kept: list[int]  # how many of the reported alternatives, the token itself included, were possible
    tags: list[str]  # of the weights behind each token
    finish_reason: str | None


class RefusedError(BackendError):
    """vLLM is up, and refused or failed a request."""


def _tags(spans: Any) -> list[str]:
    return [span["version"] for span in spans or () for _ in range(span["start"], span["end"])]


class LocalEngine:
    """Owns an AsyncLLM. Make it on the event loop that will use it."""

    def __init__(self, model: str, **options: Any) -> None:
        try:
            from vllm import AsyncEngineArgs, __version__
            from vllm.platforms import current_platform
            from vllm.v1.engine.async_llm import AsyncLLM
        except ModuleNotFoundError as error:
            raise InputError(f"pass server=, or install the `vllm` extra of reach-rollout: {error}") from None

        settings = {"logprobs_mode": "processed_logprobs", "max_logprobs": -1, "disable_log_stats": True}
        if current_platform.is_cpu() and release(__version__) < NEWEST:
            settings["enable_chunked_prefill"] = False  # which the plugin would refuse
        with loading(f"{model} in vLLM"):
            self._llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=model, **settings | options))

    def may_have_restarted(self) -> bool:
        return False

    async def context_window(self) -> int:
        return self._llm.model_config.max_model_len

    async def generate(self, prompt: Prompt, fields: dict[str, Any]) -> Completion:
        from vllm.sampling_params import RequestOutputKind

        params = to_params(fields | {"output_kind": RequestOutputKind.FINAL_ONLY})
        try:
            async for result in self._llm.generate(dict(prompt.for_engine), params, uuid4().hex):
                output = result.outputs[0]
        except Exception as error:
            kind = BackendError if self._llm.errored else RefusedError
            raise kind(f"vLLM failed: {type(error).__name__}: {error.__cause__ or error}") from error
        prompt.check(result.prompt_token_ids)
        steps = list(zip(output.token_ids, output.logprobs or (), strict=False))
        return Completion(
            list(output.token_ids),
            [step[token].logprob for token, step in steps],
            [sum(entry.logprob > MINUS_INFINITY for entry in step.values()) for _, step in steps],
            _tags(map(vars, output.weight_versions or ())),
            output.finish_reason,
        )

    async def pause(self) -> None:
        await self._llm.pause_generation(mode="keep", clear_cache=True)

    async def reload(self, path: str) -> list[str | None]:
        return await self._llm.collective_rpc(RELOAD, args=(path,))

    async def tag(self) -> str:
        return await self._llm.get_weight_version()

    async def set_tag(self, tag: str) -> None:
        await self._llm.update_weight_version(tag)

    async def resume(self) -> None:
        await self._llm.resume_generation()

    async def close(self) -> None:
        self._llm.shutdown()
        del self._llm
        gc.collect()  # its finalizer fails if it runs as late as the interpreter's exit


class ServerEngine:
    """Talks to `vllm serve`. Every call that it makes can be repeated safely."""

    def __init__(self, model: str, url: str, timeout: float, retries: int) -> None:
        self._model, self._retries, self._address = model, retries, url.rstrip("/").removesuffix("/v1")
        self._url = re.sub("//[^/]*@", "//", self._address)  # for messages, without a password
        self._open, self._heard, self._was_down = 0, time.monotonic(), False
        self._takes_options = False
        key = os.getenv("VLLM_API_KEY")
        self._client = aiohttp.ClientSession(
            # The server drops a connection after 5 idle seconds, so one that old is not worth the risk.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=min(timeout, 10)),
            headers={"Authorization": f"Bearer {key}"} if key else None,
        )

    def may_have_restarted(self) -> bool:
        """Since this was last asked. A call that is open sees a restart, as a broken connection."""
        was_down, self._was_down = self._was_down, False
        return was_down or (not self._open and time.monotonic() - self._heard > _QUICKEST_RESTART)

    async def context_window(self) -> int:
        served = (await self._call("GET", "/v1/models", retries=min(self._retries, 2)))["data"][0]
        names = {served["id"], served.get("root")} - {None}
        if os.path.normpath(self._model) not in map(os.path.normpath, names):
            raise BackendError(f"{self._url} serves {served['id']}, not {self._model}; see --served-model-name")
        return served["max_model_len"]

    async def generate(self, prompt: Prompt, fields: dict[str, Any]) -> Completion:
        if prompt.options and not self._takes_options:
            if release((await self._call("GET", "/version"))["version"]) < _TAKES_OPTIONS:
                raise BackendError("before vLLM 0.36, a server ignores a request's processor_kwargs")
            self._takes_options = True
        reply = await self._call("POST", "/inference/v1/generate", prompt.for_server | {"sampling_params": fields})
        prompt.check(reply.get("prompt_token_ids"))
        choice = reply["choices"][0]
        steps = (choice["logprobs"] or {}).get("content") or ()
        return Completion(
            choice["token_ids"],
            [step["logprob"] for step in steps],
            [sum(entry["logprob"] > MINUS_INFINITY for entry in step["top_logprobs"]) for step in steps],
            _tags(choice["weight_versions"]),
            choice["finish_reason"],
        )

    async def pause(self) -> None:
        await self._call("POST", "/pause?mode=keep&clear_cache=true")

    async def reload(self, path: str) -> list[str | None]:
        return (await self._call("POST", "/collective_rpc", {"method": RELOAD, "args": [path]}))["results"]

    async def tag(self) -> str:
        return (await self._call("GET", "/weight_info"))["weight_version"]

    async def set_tag(self, tag: str) -> None:
        await self._call("POST", "/update_weight_version", {"new_version": tag})

    async def resume(self) -> None:
        await self._call("POST", "/resume")

    async def close(self) -> None:
        await self._client.close()

    async def _call(self, method: str, path: str, body: Any = None, retries: int | None = None) -> Any:
        tries = 1 + (self._retries if retries is None else retries)
        timeouts = 0
        for attempt in range(tries):
            if attempt:
                await asyncio.sleep(min(2 ** (attempt - 1), 10))
            self._open += 1
            try:
                async with self._client.request(method, self._address + path, json=body) as response:
                    if response.ok:
                        return await response.json()
                    cause = f"status {response.status}: {await response.text():.500}"
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = f"{type(error).__name__}: {str(error) or 'no answer in time'}"
                self._was_down, timeouts = True, timeouts + (type(error) is TimeoutError)
                if timeouts == _MAX_TIMEOUTS:
                    break
                continue
            finally:
                self._open, self._heard = self._open - 1, time.monotonic()
            if response.status == 404 and (flag := _FLAGS.get(path.partition("?")[0])):
                raise BackendError(f"{self._url} has no route {path}; start the server with {flag}")
            if response.status not in _RETRIED and "EngineDead" not in cause:
                raise RefusedError(f"{self._url}{path} answered with {cause}")
            self._was_down = True
        raise BackendError(f"{self._url}{path} failed {attempt + 1} times; the last cause was {cause}")


Engine: TypeAlias = LocalEngine | ServerEngine
