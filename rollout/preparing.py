"""Checks tasks, and turns them into a backend's requests."""

from __future__ import annotations

import logging
import secrets
import sqlite3
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import starmap
from numbers import Integral
from typing import Any, NamedTuple

from rollout.backends import Backend, Request
from rollout.constraints import Constraint, FreeText
from rollout.errors import BudgetError, InputError, RolloutError
from rollout.hashing import stable_hash
from rollout.images import IMAGE_MODEL_TYPES, prefix_keys
from rollout.images.messages import has_images
from rollout.prompts import encode_prompt
from rollout.rewards import RESERVED_COLUMNS
from rollout.types import MAX_GROUP_SIZE, Result, Sampling, Task, is_count

logger = logging.getLogger(__name__)


class Prepared(NamedTuple):
    result: Result  # still without its group
    request: Request | None  # None if the task was refused; the result then has the error


class Preparer:
    def __init__(self, backend: Backend, template_options: Mapping[str, Any], **image_settings: Any) -> None:
        self._backend, self.template_options = backend, dict(template_options)
        self._warned: set[str] = set()
        self._images = None
        if backend.processor:
            from rollout.images.prompts import ImagePrompts

            self._images = ImagePrompts(backend.processor, backend.tokenizer, backend.vocabulary, **image_settings)

    def loaded(self, task: Task) -> Task:
        """The task with its images decoded, and with the columns by which its boxes map back."""
        if clashes := [name for name in task.columns if name in RESERVED_COLUMNS or not isinstance(name, str)]:
            raise InputError(f"a column may not be called {clashes[0]!r}")
        if self._images:
            task = self._images.loaded(task)
        elif has_images(task):
            raise InputError(
                f"it has an image, which needs a model of one of the types {', '.join(IMAGE_MODEL_TYPES)}, "
                "with its processor"
            )
        if "boxes" in task.columns:
            from rollout.grounding.boxes import with_geometry

            task = with_geometry(task)
        return task

    def request(
        self, task_id: str, task: Task, sampling: Sampling, length_limit: tuple[int, str] | None = None
    ) -> Request:
        """A `loaded` task's request, still without seeds. Raises if the task cannot be served.

        A caller with many tasks passes the backend's `length_limit`, which is slow to derive from a shared model.
        """
        backend, constraint = self._backend, FreeText() if task.constraint is None else task.constraint
        if not isinstance(constraint, Constraint):
            raise InputError(f"{constraint!r:.80} is not a constraint; wrap it in JsonSchema, Regex or Choice")
        backend.check_sampling(sampling)
        if self._images:
            prompt, images = self._images.encode(task, self.template_options)
        else:
            prompt, images = encode_prompt(task, backend.tokenizer, backend.vocabulary.size, self.template_options), ()
        limit, reason = length_limit or backend.length_limit
        if is_count(task.budget) and len(prompt) + task.budget > limit:
            raise BudgetError(f"a prompt of {len(prompt)} tokens and a budget of {task.budget} exceed {reason}")
        automaton = constraint.compile(backend.vocabulary)
        for note in automaton.narrowed:
            if note not in self._warned and len(self._warned) < 100:
                self._warned.add(note)
                logger.warning("task %s: %s", task_id, note)
        budget = int(automaton.start(task.budget).remaining)
        return Request(prompt, constraint, budget, sampling, route=task_id, images=images)

    def prepare(
        self, tasks: Iterable[Task], group_size: int, seed: int | None, sampling: Sampling
    ) -> Iterator[Prepared]:
        """Checks the settings now, and each task as it is read."""
        if isinstance(tasks, Task | str):
            raise InputError("tasks must be a list of Task objects")
        if not is_count(group_size) or group_size > MAX_GROUP_SIZE:
            raise InputError(f"group_size must be a whole number from 1 to {MAX_GROUP_SIZE}, not {group_size!r}")
        if seed is not None and not isinstance(seed, Integral):
            raise InputError(f"seed must be a whole number or None, not {seed!r}")
        self._backend.check_sampling(sampling)
        base = secrets.randbits(64) if seed is None else int(seed)
        repeats, length_limit = _Repeats(), self._backend.length_limit

        def prepare(index: int, task: Task) -> Prepared:
            if not isinstance(task, Task):
                return Prepared(Result(index, str(index), task, [], InputError(f"{task!r:.80} is not a Task")), None)
            result = Result(index, str(index if task.id is None else task.id), task, [])
            try:
                if (loaded := self.loaded(task)) is not task:
                    result = replace(result, task=loaded)
                request = self.request(result.task_id, loaded, sampling, length_limit)
            except RolloutError as error:
                return Prepared(replace(result, error=error), None)
            # A task's place in the batch plays no part. Only its repeats are told apart, to keep them independent.
            name = _content_hash(request) if task.id is None else stable_hash(result.task_id)
            repeat = repeats.count(name)
            seeds = tuple(stable_hash(base, name, repeat, sample) for sample in range(group_size))
            return Prepared(result, replace(request, seeds=seeds))

        return starmap(prepare, enumerate(tasks))


def _content_hash(request: Request) -> int:
    prompt = prefix_keys(request.prompt, request.images).tobytes().hex()
    return stable_hash(prompt, request.constraint.to_json(), request.budget)


class _Repeats:
    """Counts 64-bit hashes in bounded memory: SQLite moves all but 2 MB of a nameless database to a temporary file.

    Forgetting a task instead would give its next repeat the random numbers of its first.
    """

    def __init__(self) -> None:
        self._counts = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._counts.close)
        self._counts.execute("CREATE TABLE counts (hash INTEGER PRIMARY KEY, count INTEGER)")

    def count(self, name: int) -> int:
        """How often it has come, this time included."""
        signed = name - 2**63
        (before,) = self._counts.execute("SELECT count FROM counts WHERE hash = ?", [signed]).fetchone() or (0,)
        self._counts.execute("REPLACE INTO counts VALUES (?, ?)", [signed, before + 1])
        return before + 1
