"""Tasks in, groups of trajectories out."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollout import recording
from rollout.backends import Backend, Request, Sample, load_backend
from rollout.backends.loop import LoopSession, SamplingLoop
from rollout.errors import InputError, RolloutError
from rollout.preparing import Prepared, Preparer
from rollout.rewards import RewardFunction, Rewards
from rollout.trie import TrajectoryTrie
from rollout.types import Result, Sampling, Task, Trajectory, groups_in_order

_MAX_HELD = 256  # results that wait for their rewards or for the caller; past this, no more tasks are read


class RolloutManager:
    """Samples constrained trajectories on a backend, scores them, and records them in `trie`.

    Calls from several threads take turns, so all tokens of one call come from one version of the weights.
    """

    def __init__(
        self,
        backend: Backend,
        *,
        reward_funcs: RewardFunction | Sequence[RewardFunction] | Rewards | None = None,
        reward_weights: Sequence[float] | None = None,
        trie: TrajectoryTrie | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        longest_side: int | None = None,
        image_folder: str | Path | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(reward_funcs, Rewards) and reward_weights is not None:
            raise InputError("a Rewards object has its own weights, so give them to it and not as reward_weights")
        self.backend, self.tokenizer, self.vocabulary = backend, backend.tokenizer, backend.vocabulary
        self.processor: Any = backend.processor and backend.processor.original
        self.trie = TrajectoryTrie() if trie is None else trie
        self.trie.index_text(self.tokenizer, self.vocabulary)
        self.rewards = reward_funcs if isinstance(reward_funcs, Rewards) else Rewards(reward_funcs, reward_weights)
        self.preparer = Preparer(
            backend,
            chat_template_kwargs or {},
            longest_side=longest_side,
            image_folder=image_folder,
            processor_kwargs=processor_kwargs,
        )
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._loop: SamplingLoop | None = None
        self._loop_users, self._loop_lock = 0, threading.Lock()

    @classmethod
    def from_pretrained(
        cls,
        model: Any,
        backend: str = "transformers",
        *,
        reward_funcs: RewardFunction | Sequence[RewardFunction] | Rewards | None = None,
        reward_weights: Sequence[float] | None = None,
        trie: TrajectoryTrie | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        longest_side: int | None = None,
        image_folder: str | Path | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        **backend_options: Any,
    ) -> RolloutManager:
        """`model` is a hub name, a folder or a loaded model. Other options, such as `dtype`, go to the backend."""
        loaded = load_backend(backend, model, **backend_options)
        try:
            return cls(
                loaded,
                reward_funcs=reward_funcs,
                reward_weights=reward_weights,
                trie=trie,
                chat_template_kwargs=chat_template_kwargs,
                longest_side=longest_side,
                image_folder=image_folder,
                processor_kwargs=processor_kwargs,
            )
        except BaseException:
            loaded.close()
            raise

    def __enter__(self) -> RolloutManager:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the backend's engine or workers. The trie stays readable."""
        if self._loop:
            self._loop.close()
        self.backend.close()

    @property
    def version(self) -> int:
        return self.backend.version

    def generate(
        self,
        tasks: Iterable[Task],
        group_size: int = 1,
        seed: int | None = None,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> list[list[Trajectory]]:
        """A group for each task, in the tasks' order. If any task is refused, raises before sampling anything."""
        items = self.preparer.prepare(tasks, group_size, seed, Sampling(temperature, top_k, top_p))
        accepted = [Prepared(result.accepted(), request) for result, request in items]
        return groups_in_order(self._run(iter(accepted), record=True))

    def stream(
        self,
        tasks: Iterable[Task],
        group_size: int = 1,
        seed: int | None = None,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        record: bool = True,
    ) -> Generator[Result, None, None]:
        """One Result for each task, as it finishes or is refused. Tasks are read only as there is room for them.

        The manager is busy until the stream is exhausted or closed. With `record=False`, the trie is left alone.
        """
        return self._run(self.preparer.prepare(tasks, group_size, seed, Sampling(temperature, top_k, top_p)), record)

    def update_weights(self, state_dict: Mapping[str, Any] | None = None) -> int:
        """Loads new weights, collects the trie, and returns the new version.

        Pass nothing if the backend's own model has been changed in place. A refused update changes nothing.
        """
        with self._turn():
            (self._loop or self.backend).update_weights(state_dict, self.version + 1)
            self.trie.collect(self.version)
            return self.version

    def recorded(self) -> Iterator[Result]:
        """The groups that the trie still holds, the oldest first, with their tasks and rewards."""
        return recording.recorded(self.trie)

    @contextmanager
    def background(self, snapshot: bool = True) -> Iterator[SamplingLoop]:
        """Samples on a thread of its own, where an update may land in mid-trajectory. Nested uses share the loop.

        The embedded backend then samples from a copy of the model, so that a trainer may change the original.
        `snapshot=False` saves that memory, and is safe only if nothing but `update_weights` changes the model.
        """
        with self._turn(), self._loop_lock:
            if snapshot and self._loop and not self._loop.snapshot:
                raise RolloutError("the manager is sampling from the model itself, so it cannot start on a copy now")
            loop = self._loop = self._loop or SamplingLoop(self.backend, snapshot)
            self._loop_users += 1
        try:
            yield loop
        finally:
            with self._loop_lock:  # not a turn: a stream that an exception left open may hold that
                self._loop_users -= 1
                if not self._loop_users:
                    loop.close()
                    self._loop = None

    def score(self, result: Result, request: Request, samples: list[Sample]) -> Future[list[Trajectory]]:
        """The samples as trajectories with rewards."""
        group = [recording.to_trajectory(result.task_id, i, request, s, self.vocabulary) for i, s in enumerate(samples)]
        return self.rewards.submit(result.task, group)

    def _run(self, items: Iterator[Prepared], record: bool) -> Generator[Result, None, None]:
        running: dict[Request, Result] = {}
        scoring: dict[Future[list[Trajectory]], Result] = {}
        refused: list[Result] = []
        more = True

        def take() -> Request | None:
            nonlocal more
            while more and len(refused) + len(scoring) < _MAX_HELD:
                if (item := next(items, None)) is None:
                    more = False
                elif item.request is None:
                    refused.append(item.result)
                else:
                    running[item.request] = item.result
                    return item.request
            return None

        with self._turn(), LoopSession(self._loop.submit) if self._loop else self.backend.session() as session:
            while more or running or scoring:
                for request, samples in session.step(take):
                    if isinstance(samples, BaseException):
                        raise samples
                    result = running.pop(request)
                    scoring[self.score(result, request, samples)] = result
                while refused:
                    yield refused.pop(0)
                if not running and (not more or len(scoring) >= _MAX_HELD):
                    wait(scoring, return_when=FIRST_COMPLETED)
                for future in [future for future in scoring if future.done()]:
                    result = replace(scoring.pop(future), group=future.result())
                    yield recording.record(self.trie, result) if record else result

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self._holder == threading.get_ident():
            raise RolloutError("the manager is in the middle of a stream; finish or close that first")
        with self._lock:
            self._holder = threading.get_ident()
            try:
                yield
            finally:
                self._holder = None
