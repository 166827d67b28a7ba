"""Tasks in, groups of trajectories out."""

from __future__ import annotations

import logging
import secrets
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from rollout.backends import Backend, Request, Sample, load_backend
from rollout.constraints import Constraint, FreeText
from rollout.errors import BudgetError, InputError, RolloutError, TrieFullError
from rollout.hashing import stable_hash
from rollout.prompts import encode_prompt
from rollout.rewards import RESERVED_COLUMNS, RewardFunction, Rewards
from rollout.trie import TrajectoryTrie
from rollout.types import MAX_GROUP_SIZE, NO_VERSION, Result, Sampling, Task, Trajectory, is_count

_MAX_HELD_REFUSALS = 256

logger = logging.getLogger(__name__)


class _Accepted(NamedTuple):
    result: Result  # still without its group
    request: Request


class RolloutManager:
    """Samples constrained trajectories on a backend, scores them, and records them in `trie`.

    Calls from several threads take turns, so all tokens of one call come from one version of the weights.
    """

    def __init__(
        self,
        backend: Backend,
        *,
        reward_funcs: RewardFunction | Sequence[RewardFunction] | None = None,
        reward_weights: Sequence[float] | None = None,
        trie: TrajectoryTrie | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.backend, self.tokenizer, self.vocabulary = backend, backend.tokenizer, backend.vocabulary
        self.trie = TrajectoryTrie() if trie is None else trie
        self.version = 0
        self._rewards = Rewards(reward_funcs, reward_weights)
        self._template_options = dict(chat_template_kwargs or {})
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._warned: set[str] = set()

    @classmethod
    def from_pretrained(
        cls,
        model: Any,
        backend: str = "transformers",
        *,
        reward_funcs: RewardFunction | Sequence[RewardFunction] | None = None,
        reward_weights: Sequence[float] | None = None,
        trie: TrajectoryTrie | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **backend_options: Any,
    ) -> RolloutManager:
        """`model` is a hub name, a folder or a loaded model. Other options, such as `dtype`, go to the backend."""
        return cls(
            load_backend(backend, model, **backend_options),
            reward_funcs=reward_funcs,
            reward_weights=reward_weights,
            trie=trie,
            chat_template_kwargs=chat_template_kwargs,
        )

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
        accepted = []
        for item in self._prepare(tasks, group_size, seed, Sampling(temperature, top_k, top_p)):
            if isinstance(item, Result):
                assert item.error is not None
                raise type(item.error)(f"task {item.task_id}: {item.error}") from None
            accepted.append(item)
        return [result.group for result in sorted(self._run(accepted), key=lambda result: result.index)]

    def stream(
        self,
        tasks: Iterable[Task],
        group_size: int = 1,
        seed: int | None = None,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> Generator[Result, None, None]:
        """One Result for each task, as it finishes or is refused. Tasks are read only as there is room for them.

        The manager is busy until the stream is exhausted or closed.
        """
        return self._run(self._prepare(tasks, group_size, seed, Sampling(temperature, top_k, top_p)))

    def update_weights(self, state_dict: Mapping[str, Any] | None = None) -> int:
        """Loads new weights, collects the trie, and returns the new version.

        Pass nothing if the backend's own model has been changed in place. A refused update changes nothing.
        """
        with self._turn():
            self.backend.update_weights(state_dict)
            self.version += 1
            self.trie.collect(self.version)
            return self.version

    def _run(self, items: Iterable[_Accepted | Result]) -> Generator[Result, None, None]:
        refused: deque[Result] = deque()
        running: dict[Request, Result] = {}

        items, more = iter(items), True

        def requests() -> Iterator[Request]:
            nonlocal more
            for item in items:
                if isinstance(item, Result):
                    refused.append(item)
                    if len(refused) == _MAX_HELD_REFUSALS:
                        more = True
                        return
                else:
                    running[item.request] = item.result
                    yield item.request

        with self._turn():
            while more:  # again only if a long run of refused tasks paused the reading
                more = False
                with closing(self.backend.sample(requests())) as finished:
                    for request, samples in finished:
                        result = running.pop(request)
                        group = [self._trajectory(result.task_id, i, request, s) for i, s in enumerate(samples)]
                        group = [self._record(trajectory) for trajectory in self._rewards.score(result.task, group)]
                        while refused:
                            yield refused.popleft()
                        yield replace(result, group=group)
                while refused:
                    yield refused.popleft()

    def _prepare(
        self, tasks: Iterable[Task], group_size: int, seed: int | None, sampling: Sampling
    ) -> Iterator[_Accepted | Result]:
        if not is_count(group_size) or group_size > MAX_GROUP_SIZE:
            raise InputError(f"group_size must be a whole number from 1 to {MAX_GROUP_SIZE}, not {group_size!r}")
        if seed is not None and not isinstance(seed, Integral):
            raise InputError(f"seed must be a whole number or None, not {seed!r}")
        if isinstance(tasks, Task | str):
            raise InputError("tasks must be a list of Task objects")
        base = secrets.randbits(64) if seed is None else int(seed)
        repeats: Counter[int] = Counter()

        def prepare(index: int, task: Task) -> _Accepted | Result:
            if not isinstance(task, Task):
                return Result(index, str(index), task, [], InputError(f"{task!r:.80} is not a Task"))
            result = Result(index, str(index if task.id is None else task.id), task, [])
            try:
                request = self._request(result.task_id, task, sampling)
            except RolloutError as error:
                return replace(result, error=error)
            # A task's place in the batch plays no part. Only its repeats are told apart, to keep them independent.
            content = (request.prompt.tobytes().hex(), request.constraint.to_json(), request.budget)
            name = stable_hash(*content) if task.id is None else stable_hash(result.task_id)
            repeats[name] += 1
            seeds = tuple(stable_hash(base, name, repeats[name], sample) for sample in range(group_size))
            return _Accepted(result, replace(request, seeds=seeds))

        return (prepare(index, task) for index, task in enumerate(tasks))

    def _request(self, task_id: str, task: Task, sampling: Sampling) -> Request:
        constraint = FreeText() if task.constraint is None else task.constraint
        if not isinstance(constraint, Constraint):
            raise InputError(f"{constraint!r:.80} is not a constraint; wrap it in JsonSchema, Regex or Choice")
        if clashes := [name for name in task.columns if name in RESERVED_COLUMNS or not isinstance(name, str)]:
            raise InputError(f"a column may not be called {clashes[0]!r}")
        prompt = encode_prompt(task, self.tokenizer, self.vocabulary.size, self._template_options)
        limit, reason = self.backend.length_limit
        if is_count(task.budget) and len(prompt) + task.budget > limit:
            raise BudgetError(f"a prompt of {len(prompt)} tokens and a budget of {task.budget} exceed {reason}")
        automaton = constraint.compile(self.vocabulary)
        for note in automaton.narrowed:
            if note not in self._warned and len(self._warned) < 100:
                self._warned.add(note)
                logger.warning("task %s: %s", task_id, note)
        return Request(prompt, constraint, int(automaton.start(task.budget).remaining), sampling)

    def _trajectory(self, task_id: str, index: int, request: Request, sample: Sample) -> Trajectory:
        context = len(request.prompt)

        def whole(values: Any, dtype: Any, fill: int = 0) -> Any:
            array = np.full(context + len(sample.token_ids), fill, dtype)
            array[context:] = values
            return array

        return Trajectory(
            task_id=task_id,
            sample=index,
            token_ids=np.concatenate([request.prompt, sample.token_ids], dtype=np.int64),
            logprobs=whole(sample.logprobs, np.float32),
            loss_mask=whole(np.array(sample.choices) > 0, np.int8),
            versions=whole(self.version, np.int32, NO_VERSION),
            prompt_length=context,
            text=self.vocabulary.text(sample.token_ids),
            finish_reason=sample.finish_reason,
            constraint=request.constraint,
            budget=request.budget,
            end_token_ids=self.vocabulary.end_token_ids,
            sampling=request.sampling,
            kept=whole(sample.choices, np.int32) if request.sampling.truncates else None,
        )

    def _record(self, t: Trajectory) -> Trajectory:
        try:
            key = self.trie.insert(t.token_ids, t.logprobs, t.loss_mask, self.version, prompt_length=t.prompt_length)
        except TrieFullError as error:
            logger.warning("task %s is delivered, but not recorded: %s", t.task_id, error)
            return t
        return replace(t, key=key)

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
