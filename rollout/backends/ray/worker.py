"""What runs in each actor: one backend behind a sampling loop."""

import asyncio
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollout.backends import Request, Sample, load_backend
from rollout.backends.loop import SamplingLoop
from rollout.backends.ray.shipping import PackedTensor, unpack_model
from rollout.errors import InputError, ModelError
from rollout.types import Sampling


@dataclass(frozen=True)
class Recipe:
    """How to make a worker's backend."""

    backend: str
    model: Any  # a name, a folder, or what `pack_model` returned
    options: Mapping[str, Any]
    threads: int
    written: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Description:
    """What the driver needs to know of the workers' model."""

    tokenizer: Any
    processor: Any
    end_token_ids: tuple[int, ...]
    vocabulary_size: int
    length_limit: tuple[int, str]


class Worker:
    """An async actor, so that all the requests that it is given share its batches."""

    async def start(self, recipe: Recipe, weights: Mapping[str, PackedTensor] | None, version: int) -> int:
        """Returns the version that it serves. This is not `__init__`, whose errors Ray reports only as text."""
        os.environ["OMP_NUM_THREADS"] = str(recipe.threads)  # for an engine that runs in a process of its own
        torch.set_num_threads(recipe.threads)
        model = recipe.model
        if isinstance(model, np.ndarray):
            model = unpack_model(
                model, recipe.options.get("device") or ("cuda" if torch.cuda.is_available() else "cpu")
            )
        self._backend = load_backend(recipe.backend, model, **recipe.options)
        self._loop = SamplingLoop(self._backend)
        if weights is not None:
            return await self.update(weights, version)
        if isinstance(model, str | Path):
            for file in (*Path(model).glob("*.safetensors"), *Path(model).glob("*.bin")):
                if recipe.written < file.stat().st_mtime < time.time():
                    raise ModelError(f"{file} has been rewritten, so it no longer holds version {version}")
        return version

    async def describe(self) -> Description:
        backend, vocabulary = self._backend, self._backend.vocabulary
        return Description(
            backend.tokenizer, backend.processor, vocabulary.end_token_ids, vocabulary.size, backend.length_limit
        )

    async def check_sampling(self, sampling: Sampling) -> InputError | None:
        """The driver reads only one worker's answer, and Ray would log the others' if they were raised."""
        try:
            self._backend.check_sampling(sampling)
        except InputError as error:
            return error
        return None

    async def sample(self, request: Request) -> list[Sample]:
        self._backend.check_sampling(request.sampling)  # all workers may have been down when the driver asked
        return await asyncio.wrap_future(self._loop.submit(request))

    async def update(self, weights: Mapping[str, PackedTensor], version: int) -> int:
        self._loop.update_weights({name: packed.unpack() for name, packed in weights.items()}, version)
        return version

    async def live(self) -> None:
        """Never returns. Ray fails the call when the process dies, which tells the driver even of an idle one."""
        await asyncio.Event().wait()

    async def close(self) -> None:
        self._loop.close()
        self._backend.close()
