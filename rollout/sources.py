"""Results to export or report on, wherever they are: in a run, in a manager's trie, or in a list."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from rollout.constraints import Vocabulary
from rollout.errors import InputError
from rollout.grouping import by_task
from rollout.runs import read_failures, read_results, read_rows, read_settings
from rollout.tokenizing import load_tokenizer, tokens_digest
from rollout.types import Result, Task

if TYPE_CHECKING:
    from rollout.manager import RolloutManager

Rollouts: TypeAlias = "str | os.PathLike[str] | RolloutManager | Iterable[Result]"


class ResultSource:
    """Can be read many times. `tokenizer`, a name or a loaded one, replaces that of the run or the manager."""

    def __init__(self, source: Rollouts, tokenizer: Any = None) -> None:
        self.folder = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
        self.settings = read_settings(self.folder) if self.folder else {}
        self.config: Mapping[str, Any] = self.settings.get("config", {})
        given: Any = source
        self._manager = given if hasattr(source, "recorded") else None
        self._results = [] if self.folder or self._manager else list(given)
        if not all(isinstance(result, Result) for result in self._results):
            raise InputError("give a run's folder, a manager, or Result objects such as `manager.stream` yields")
        self._tokenizer = self._manager.tokenizer if tokenizer is None and self._manager else tokenizer

    def __iter__(self) -> Iterator[Result]:
        if self.folder:
            return _served(self.folder) if self.settings.get("command") == "serve" else read_results(self.folder)
        return by_task(self._manager.recorded() if self._manager else self._results)

    def with_failures(self) -> Iterator[Result]:
        """Also the prompts that a run refused, of which it keeps only the id and the cause."""
        yield from self
        for task_id, cause in read_failures(self.folder) if self.folder else ():
            yield Result(-1, task_id, Task(""), [], InputError(cause))

    @property
    def template_options(self) -> Mapping[str, Any]:
        return self._manager.preparer.template_options if self._manager else self.config.get("chat_template_kwargs", {})

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._load() if isinstance(self._tokenizer, str | os.PathLike | None) else self._tokenizer
        if recorded := self.settings.get("tokenizer"):
            vocabulary = Vocabulary.from_tokenizer(tokenizer, recorded["end_token_ids"], recorded["size"])
            if tokens_digest(vocabulary) != recorded["tokens"]:
                raise InputError(f"{self.folder} was sampled with another tokenizer; name that one with --tokenizer")
        return tokenizer

    def _load(self) -> Any:
        name = self._tokenizer or self.config.get("backend_options", {}).get("tokenizer") or self.config.get("model")
        if not name:
            raise InputError("these results do not name their model, so give its tokenizer")
        revision = self.settings.get("model", {}).get("commit") or self.config.get("revision")
        own = name == self.config.get("model")
        return load_tokenizer(name, revision if own else None, " (--tokenizer names another)")


def _served(folder: Path) -> Iterator[Result]:
    """A server saves each episode as it ends. Here a task's episodes are held until its last, and make one group."""
    awaited = Counter(row["task_id"] for row in read_rows(folder, ["task_id"]))
    held: dict[str, list[Result]] = {}
    for result in read_results(folder):
        if result.task_id in awaited:  # else it was saved after the count
            held.setdefault(result.task_id, []).append(result)
            awaited[result.task_id] -= len(result.group)
            if awaited[result.task_id] <= 0:
                del awaited[result.task_id]
                own = held.pop(result.task_id)
                yield replace(own[0], group=[t for episode in own for t in episode.group])
