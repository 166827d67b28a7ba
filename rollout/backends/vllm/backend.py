"""Sends each sample to vLLM as a request of its own, from an event loop on a private thread."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from transformers import AutoConfig, GenerationConfig

from rollout.backends import Request, Sample
from rollout.backends.loop import LoopSession, see_through
from rollout.backends.vllm import params
from rollout.backends.vllm.checks import check_reload, checked_sample, probe
from rollout.backends.vllm.engines import Engine, LocalEngine, ServerEngine
from rollout.backends.vllm.prompts import Prompt
from rollout.backends.vllm.weights import Checkpoints, EngineWeights
from rollout.constraints import Cursor, Vocabulary
from rollout.errors import BackendError, InputError, loading
from rollout.models import context_window, processor_for
from rollout.threads import LoopThread
from rollout.tokenizing import load_tokenizer
from rollout.types import Sampling, is_count

T = TypeVar("T")

_PROBE_SECONDS = 300
_RESENDS = 3  # of a sample that was aborted, or drawn from weights that a restart had brought back


class VllmBackend:
    """At most `max_samples` samples are with vLLM at once."""

    def __init__(
        self,
        connect: Callable[[], Engine],
        tokenizer: Any,
        processor: Any,
        config: Any,
        generation_config: Any,
        max_samples: int,
        weights_dir: str | Path | None,
        check_reload: bool,
    ) -> None:
        self._model_type, self._check_reload = config.model_type, check_reload
        self.tokenizer, self.processor, self._max_samples = tokenizer, processor, max_samples
        self.vocabulary = Vocabulary.for_model(
            tokenizer, SimpleNamespace(config=config, generation_config=generation_config)
        )
        self._checkpoints = Checkpoints(config, weights_dir)
        self._room = asyncio.Semaphore(self._max_samples)
        self._probing, self._unproven = asyncio.Lock(), False
        self._loop = LoopThread("vllm")
        try:
            window = self._wait(self._start(connect))
        except BaseException:
            self.close()
            raise
        self.length_limit = min(context_window(config.get_text_config()), (window, f"vLLM's max_model_len, {window}"))

    @classmethod
    def from_pretrained(
        cls,
        model: str | Path,
        *,
        server: str | None = None,
        tokenizer: Any = None,
        revision: str | None = None,
        max_samples: int = 512,
        weights_dir: str | Path | None = None,
        check_reload: bool = True,
        timeout: float = 1800,
        retries: int = 20,
        **engine_options: Any,
    ) -> VllmBackend:
        """Starts an engine with `engine_options`, or uses the one at the URL `server`."""
        if not isinstance(model, str | Path):
            raise InputError("vLLM loads a model by its name or folder; give a loaded one to update_weights")
        if not is_count(max_samples) or not is_count(retries, 0) or not timeout > 0:
            raise InputError("max_samples and timeout must be above 0, and retries a whole number from 0")
        if server is not None and not server.startswith(("http://", "https://")):
            raise InputError("server must be a URL such as http://localhost:8000")
        if server and engine_options:
            raise InputError(f"{', '.join(engine_options)} can be set only where the server is started")
        name = str(model)
        with loading(name):
            config = AutoConfig.from_pretrained(name, revision=revision)
            try:
                generation = GenerationConfig.from_pretrained(name, revision=revision or "main")
            except OSError:  # the file is optional
                generation = GenerationConfig.from_model_config(config)
        if not hasattr(tokenizer, "get_vocab"):
            tokenizer = load_tokenizer(tokenizer or name, None if tokenizer else revision)
        if "mm_processor_kwargs" in engine_options:  # or the trainer would never learn of them
            raise InputError("give the processor's options as processor_kwargs, not as mm_processor_kwargs")
        processor = processor_for(config, None, name, revision)  # the one that vLLM loads
        if (dtype := str(engine_options.pop("dtype", "auto")).removeprefix("torch.")) != "auto":
            config.dtype = dtype
        if gigabytes := engine_options.pop("kv_cache_gb", None):
            engine_options["kv_cache_memory_bytes"] = int(gigabytes * 2**30)

        def connect() -> Engine:
            if server:
                return ServerEngine(name, server, timeout, retries)
            source = tokenizer.name_or_path or name
            return LocalEngine(name, tokenizer=source, revision=revision, dtype=dtype, **engine_options)

        return cls(connect, tokenizer, processor, config, generation, max_samples, weights_dir, check_reload)

    @property
    def version(self) -> int:
        return self._weights.version

    def check_sampling(self, sampling: Sampling) -> None:
        params.check_sampling(sampling)

    def session(self, snapshot: bool = False) -> LoopSession:
        return LoopSession(lambda request: self._submit(self._group(request)), self._max_samples)

    def update_weights(self, state_dict: Mapping[str, Any] | None, version: int) -> None:
        if state_dict is None:
            raise InputError("vLLM has its own copy of the weights, so update_weights needs a state dict")
        check = partial(check_reload, self._engine, self.vocabulary, self._model_type) if self._check_reload else None
        see_through(self._submit(self._weights.update(self._checkpoints.write(state_dict), version, check)))

    def close(self) -> None:
        if not self._loop.closed:
            self._wait(self._stop())
            self._loop.close()
            self._checkpoints.close()

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._loop.closed:
            work.close()
            raise BackendError("the manager has been closed")
        return self._loop.submit(work)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return self._submit(work).result()

    async def _start(self, connect: Callable[[], Engine]) -> int:
        self._engine = connect()
        self._weights = EngineWeights(self._engine)
        window = await self._engine.context_window()
        try:
            await asyncio.wait_for(probe(self._engine, self.vocabulary), _PROBE_SECONDS)
        except TimeoutError:
            raise BackendError(
                f"vLLM sampled nothing in {_PROBE_SECONDS} s; if it was left paused, POST /resume"
            ) from None
        return window

    async def _stop(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        if hasattr(self, "_engine"):
            await self._engine.close()

    async def _group(self, request: Request) -> list[Sample]:
        # The forced start goes in with the prompt, which spares vLLM a step for each of its tokens.
        start, forced = request.constraint.compile(self.vocabulary).start(request.budget), []
        while (token := start.mask.forced) is not None:
            start.advance(token)
            forced.append(token)
        if start.finish_reason:
            count = len(forced)
            only = Sample(forced, [0.0] * count, [0] * count, [self.version] * count, start.finish_reason)
            return [only] * len(request.seeds)
        # Counted from the end, it holds even if vLLM expands an image otherwise, which `Prompt.check` can then report.
        start_at = {"prompt_length": -len(forced)} if forced else {}
        fields = params.request_fields(
            request.constraint, request.budget, self.vocabulary, request.sampling, **start_at
        )
        # vLLM does not say how many tokens it kept, so it lists them, with room for those that tie with the last.
        reported = min(2 * top_k + 16, self.vocabulary.size) if (top_k := request.sampling.top_k) else 0
        fields |= {"max_tokens": start.remaining, "logprobs": reported, "detokenize": False}
        prompt = Prompt(request.prompt.tolist() + forced, request.images)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = []
                for seed in request.seeds:
                    await self._room.acquire()
                    tasks.append(group.create_task(self._sample(prompt, fields | {"seed": seed >> 1}, start, forced)))
                    tasks[-1].add_done_callback(lambda _: self._room.release())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _sample(self, prompt: Prompt, fields: dict[str, Any], start: Cursor, forced: list[int]) -> Sample:
        for _ in range(1 + _RESENDS):
            await self._probe_again()
            oldest = self.version
            reply = await self._engine.generate(prompt, fields)
            await self._probe_again()
            versions = await self._weights.versions(reply.tags, oldest)
            if 0 < (listed := fields["logprobs"]) <= max(reply.kept, default=0) and listed < self.vocabulary.size:
                fields = fields | {"logprobs": min(64 * listed, self.vocabulary.size)}  # more tie than were listed
            elif versions is not None and reply.finish_reason != "abort":
                return checked_sample(start, forced, reply, versions, bool(listed))
        raise BackendError(f"vLLM aborted a sample, or lost its weights, {1 + _RESENDS} times in a row")

    async def _probe_again(self) -> None:
        """A server may come back with other flags."""
        async with self._probing:
            self._unproven |= self._engine.may_have_restarted()
            if self._unproven:
                await probe(self._engine, self.vocabulary)
                self._unproven = False
