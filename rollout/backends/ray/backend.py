"""Checks the options, starts the workers, and presents them as one backend."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import ExitStack
from functools import lru_cache
from numbers import Real
from typing import Any

import ray
import torch

from rollout.backends import BACKENDS
from rollout.backends.ray.cluster import connected
from rollout.backends.ray.pool import Pool
from rollout.backends.ray.session import RaySession
from rollout.backends.ray.shipping import pack_model
from rollout.backends.ray.worker import Description, Recipe
from rollout.constraints import Vocabulary
from rollout.errors import InputError
from rollout.models import adapter_state, check_adapters, unwrap
from rollout.types import Sampling, is_count

MAX_WORKERS = 10_000


class RayBackend:
    """Made by `from_pretrained`. Each worker has a copy of the model, which only `update_weights` changes."""

    def __init__(
        self, pool: Pool, described: Description, source: Any, choices: int, room: int, cleanup: ExitStack
    ) -> None:
        self.tokenizer, self.processor, self.length_limit = (
            described.tokenizer,
            described.processor,
            described.length_limit,
        )
        self.vocabulary = Vocabulary.from_tokenizer(self.tokenizer, described.end_token_ids, described.vocabulary_size)
        # `sync_weights` sends the adapters of this model as they are, and merges those of any other.
        self.model = source if hasattr(source, "merge_and_unload") else None
        self.pool, self._source, self._choices, self._room = pool, source, choices, room
        self._adapters = "" if source is None else adapter_state(source)
        self._check_sampling = lru_cache(1024)(pool.check_sampling)
        self._cleanup = cleanup.pop_all()

    @classmethod
    def from_pretrained(
        cls,
        model: Any,
        *,
        workers: int = 2,
        worker_backend: str = "transformers",
        address: str | None = None,
        gpus_per_worker: float | None = None,
        cpus_per_worker: float | None = None,
        choices: int = 2,
        max_retries: int = 2,
        resource_timeout: float = 30,
        timeout: float = 900,
        **options: Any,
    ) -> RayBackend:
        """`model` is a hub name, a folder or a loaded model. Other options go to each worker's backend."""
        if worker_backend not in (kinds := sorted(BACKENDS.keys() - {"ray"})):
            raise InputError(f"worker_backend is one of {', '.join(kinds)}, not {worker_backend!r}")
        if options.get("server"):
            raise InputError("each worker needs an engine of its own, so they cannot share a server")
        if not is_count(workers) or workers > MAX_WORKERS:
            raise InputError(f"workers must be a whole number from 1 to {MAX_WORKERS}, not {workers!r}")
        if not is_count(choices) or not is_count(max_retries, 0):
            raise InputError(f"choices is a whole number from 1, and max_retries from 0, not {choices, max_retries}")
        _check_amounts(cpus_per_worker=cpus_per_worker, resource_timeout=resource_timeout, timeout=timeout)
        _check_amounts(gpus_per_worker=gpus_per_worker or None)
        if gpus_per_worker and gpus_per_worker > 1 and gpus_per_worker % 1:
            raise InputError(f"gpus_per_worker must be a whole number or a share of one, not {gpus_per_worker}")
        model = unwrap(model)
        source = model if isinstance(model, torch.nn.Module) else None
        with ExitStack() as cleanup:
            is_private = cleanup.enter_context(connected(address))
            if gpus_per_worker is None:
                gpus_per_worker = int("GPU" in ray.cluster_resources() and options.get("device") != "cpu")
            if cpus_per_worker is None and is_private:  # nothing else competes, so the workers only split the cores
                cpus, threads = 0.001, max(1, torch.get_num_threads() // workers)
            else:
                cpus, threads = cpus_per_worker or 1, math.ceil(cpus_per_worker or 1)
            recipe = Recipe(worker_backend, model if source is None else pack_model(source), options, threads)
            pool = Pool(recipe, workers, cpus, gpus_per_worker, max_retries, timeout)
            cleanup.callback(pool.close)
            described = pool.start(resource_timeout)
            # Twice what a worker runs at once: a group is counted until its last sample ends.
            return cls(pool, described, source, choices, 2 * options.get("max_samples", 512), cleanup)

    @property
    def version(self) -> int:
        return self.pool.version

    def check_sampling(self, sampling: Sampling) -> None:
        self._check_sampling(sampling)

    def session(self, snapshot: bool = False) -> RaySession:
        return RaySession(self.pool, self._choices, self._room)

    def update_weights(self, state_dict: Mapping[str, Any] | None, version: int) -> None:
        if state_dict is None and self._source is None:
            raise InputError("the workers loaded the model by name, so an update needs a state dict")
        if self._source is not None:
            check_adapters(self._source, self._adapters)
        self.pool.update(self._source.state_dict() if state_dict is None else state_dict, version)

    def close(self) -> None:
        self._cleanup.close()


def _check_amounts(**amounts: object) -> None:
    for name, amount in amounts.items():
        if amount is not None and not (isinstance(amount, Real) and 0 < float(amount) < math.inf):
            raise InputError(f"{name} must be a number above 0, not {amount!r}")
