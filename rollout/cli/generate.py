"""`rollout generate`: prompts in, a run out. The same command resumes a run that was stopped."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import tee
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rollout.cli import provenance
from rollout.cli.config import Config
from rollout.cli.rows import Rows
from rollout.cli.summary import INVALID, Summary
from rollout.cli.wandb_log import wandb_log
from rollout.constraints import Vocabulary
from rollout.errors import RewardError
from rollout.runs import RunWriter, read_settings
from rollout.task_files import BadRow
from rollout.tokenizing import digest
from rollout.types import Result, Task

_PRINTED_FAILURES = 100


def run(config: str | None, **flags: Any) -> bool:
    """Returns whether every trajectory was delivered and scored."""
    settings = Config.load(config, flags)
    rows, constraint = Rows(settings), settings.default_constraint()
    inputs = {
        "prompts": settings.source.fingerprint(),
        "constraint": constraint and digest(constraint.to_json()),
        "reward_code": [provenance.reward_code(name) for name in settings.rewards],
    }
    total, files = rows.estimate(), provenance.model_files(settings.model)
    with provenance.open_run(settings, inputs=inputs, **{"model": files} if files else {}) as writer:
        job = _Job(writer, total)
        remaining, ahead = tee(job.remaining(rows, settings.images_at))
        any_task = any(isinstance(row, Task) for row in ahead)
        del ahead  # or it would hold on to every row
        if any_task:
            job.sample(settings, remaining)
        else:  # a run that has nothing left to do loads no model
            list(job.tasks(remaining))
    print(job.summary.text(job.seconds, writer.folder))
    return job.summary.flawless


class _Job:
    def __init__(self, writer: RunWriter, total: int | None) -> None:
        self._writer, self._total = writer, total
        self._progress: tqdm[Any] = tqdm(disable=True)  # until the model has loaded
        self.summary, self.seconds = Summary(), 0.0
        self._done: dict[str, list[str]] = {}  # with the sources of their images
        self._indexes: dict[str, int] = {}  # of the tasks under way, counted as in a run that never stopped
        for row in writer.saved_rows(["task_id", "finish_reason", "reward", "error", "shown"]):
            self._done[row.pop("task_id")] = [shown["source"] for shown in json.loads(row.pop("shown"))]
            self.summary.add(**row)
        self.summary.resumed = self.summary.samples

    def remaining(self, rows: Iterable[Task | BadRow], image_folder: Path) -> Iterator[Task | BadRow]:
        index = 0
        for row in rows:
            if isinstance(row, BadRow):
                yield row
                continue
            if row.id not in self._done:
                self._indexes[str(row.id)] = index
                yield row
            elif sources := self._done[str(row.id)]:
                provenance.check_images(row, sources, image_folder)
            index += 1

    def tasks(self, rows: Iterator[Task | BadRow]) -> Iterator[Task]:
        self._writer.forget_failures()  # all of them are among the rows again
        for row in rows:
            if isinstance(row, BadRow):
                self._fail(*row)
            else:
                yield row

    def sample(self, settings: Config, rows: Iterator[Task | BadRow]) -> None:
        if commit := read_settings(self._writer.folder).get("model", {}).get("commit"):
            settings = settings.model_copy(update={"revision": commit})  # the hub's branch may have moved on
        with wandb_log(settings, self._writer) as log, settings.manager() as manager:
            self._writer.record(provenance.loaded(settings, manager))
            if constraint := settings.default_constraint():
                constraint.compile(manager.vocabulary)
            pause = 0.1 if sys.stderr.isatty() else 30  # a log gets few lines
            self._progress = tqdm(total=self._total, initial=len(self._done), unit="prompt", mininterval=pause)
            started, sampling = time.perf_counter(), vars(settings.sampling())
            results = manager.stream(self.tasks(rows), settings.group_size, settings.seed, **sampling, record=False)
            with closing(results), self._progress:
                for result in _until_outage(results, settings.max_failed_groups):
                    result = replace(result, index=self._indexes.pop(result.task_id))
                    if result.error:
                        self._fail(result.task_id, str(result.error))
                    else:
                        result = _checked(result, manager.vocabulary)
                        self._keep(result)
                        log(manager, result.group, self.summary.samples)
            self.seconds = time.perf_counter() - started

    def _keep(self, result: Result) -> None:
        self._writer.add(result)
        for trajectory in result.group:
            self.summary.add(trajectory.finish_reason, trajectory.reward, trajectory.error)
            self.summary.new_tokens += len(trajectory.completion_ids)
        self._progress.update()

    def _fail(self, task_id: str, cause: str) -> None:
        self.summary.refused_prompts += 1
        self._writer.add_failure(task_id, cause)
        if self.summary.refused_prompts <= _PRINTED_FAILURES:
            self._progress.write(f"task {task_id}: {cause}", sys.stderr)
        self._progress.update()


def _until_outage(results: Iterable[Result], most: int) -> Iterator[Result]:
    """Holds back groups whose rewards all failed, until one that is scored shows that the rewards still work."""
    held: list[Result] = []
    for result in results:
        if not result.group:
            yield result
        elif any(t.error is None for t in result.group):
            yield from (*held, result)
            held.clear()
        else:
            held.append(result)
            if len(held) >= most:
                raise RewardError(
                    f"{most} groups in a row got no reward; in the last, {result.group[0].error}. They are not saved, "
                    "so the same command tries them again. To save them as failed, raise --max-failed-groups"
                )
    yield from held


def _checked(result: Result, vocabulary: Vocabulary) -> Result:
    """Checks the texts against the constraint again, and marks any that break it."""
    automaton = result.group[0].constraint.compile(vocabulary)
    invalid = {text for text in {t.text for t in result.group} if not automaton.accepts(text)}
    return replace(
        result, group=[replace(t, reward=None, error=INVALID) if t.text in invalid else t for t in result.group]
    )
