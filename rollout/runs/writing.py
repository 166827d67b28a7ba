"""Writes a run, and goes on with one that was stopped."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout
from ruamel.yaml import YAML
from ruamel.yaml.representer import RoundTripRepresenter

from rollout.errors import InputError
from rollout.runs.files import DRAFTS, FAILURES_FILE, SETTINGS_FILE, new_file, shard_name
from rollout.runs.reading import read_settings, rows_of, shards_of
from rollout.runs.rows import FORMAT_VERSION, SCHEMA, Row, to_rows
from rollout.types import Result

_LOCK_FILE = ".lock"
_SHARD_BYTES, _GROUP_OVERHEAD = 32 * 2**20, 2**14  # what Arrow takes for a batch, besides its data


class RunWriter:
    """Adds whole groups to a new run, or to the one in `folder`. Any thread may call it.

    `settings` are JSON values. Once a run has trajectories they must stay the same, but for the dotted names in
    `may_change`. As a context manager, the writer saves what it holds however the run ends.
    """

    def __init__(
        self,
        folder: str | Path,
        settings: Mapping[str, Any],
        may_change: Collection[str] = (),
        save_seconds: float = 60,
    ) -> None:
        self.folder = Path(folder).resolve()  # a reward may change the current folder
        self._may_change, self._save_seconds = may_change, save_seconds
        self._mutex = threading.RLock()
        self._held_bytes = 0
        self._batches: list[pa.RecordBatch] = []
        self._opened_at = self._saved_at = time.monotonic()
        _refuse_other_files(self.folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:  # the system frees this lock however the process ends
                stack.enter_context(FileLock(self.folder / _LOCK_FILE, timeout=0, thread_local=False))
            except Timeout:
                raise InputError(f"another process is writing to {folder}; a run has one writer at a time") from None
            self._lock = (self.folder / _LOCK_FILE).stat()
            self._open()
            self.record(settings)
            self._unlock = stack.pop_all()

    def _open(self) -> None:
        earlier = read_settings(self.folder) if (self.folder / SETTINGS_FILE).exists() else {}
        if (version := earlier.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(f"{self.folder} has format version {version}, so this release cannot add to it")
        self._shards = shards_of(self.folder, earlier)
        self._groups = 1 + max((row["group"] for row in rows_of(self._shards[-1:], ["group"])), default=-1)
        self._settings: dict[str, Any] = {"format_version": FORMAT_VERSION, "complete": False}
        self._settings |= earlier if self._shards else {}
        for draft in self.folder.glob(DRAFTS):
            draft.unlink()

    def __enter__(self) -> RunWriter:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.close(complete=error is None)

    def close(self, complete: bool = True) -> None:
        """Saves what is held, and frees the folder."""
        with self._mutex, self._unlock:
            self.flush()
            self._write_settings(complete=complete or self._settings["complete"], shards=len(self._shards))

    def record(self, settings: Mapping[str, Any]) -> None:
        """Adds settings, such as those known only once the model has loaded. Raises if the run had others."""
        with self._mutex:
            settings = json.loads(json.dumps(settings))
            earlier = {name: self._settings[name] for name in settings if name in self._settings}
            now = {name: settings[name] for name in earlier}
            if changes := list(_changes(earlier, now, self._may_change)):
                raise InputError(
                    f"{self.folder} holds a run with other settings: {'; '.join(changes)}. "
                    "Nothing is overwritten, so restore them or choose another folder"
                )
            if allowed := [f"from shard {len(self._shards)}: {change}" for change in _changes(earlier, now, ())]:
                settings["changes"] = self._settings.get("changes", []) + allowed
                settings["complete"] = False  # the change may ask for more
            self._write_settings(**settings)

    def saved_rows(self, columns: Sequence[str]) -> Iterator[Row]:
        """Those columns of the rows that are on disk."""
        return rows_of(list(self._shards), columns)

    def add(self, result: Result) -> None:
        """Takes a group, and saves if that is due: after `save_seconds`, and more often while the run is young.

        After an OSError the group is held, though not yet saved. After any other error it was not taken.
        A task that was refused goes among the failures.
        """
        if result.error and not result.group:
            self.add_failure(result.task_id, str(result.error))
            return
        with self._mutex:
            rows = to_rows(result, self._groups)
            for before, row in reversed(list(pairwise(rows))):
                if row["images"] and row["images"] == before["images"]:
                    row["images"] = None  # which stands for those of the row before
            batch = pa.RecordBatch.from_pylist(rows, SCHEMA)
            self._groups, self._held_bytes = self._groups + 1, self._held_bytes + batch.nbytes + _GROUP_OVERHEAD
            self._batches.append(batch)
            due = min(self._save_seconds, max(1, (self._saved_at - self._opened_at) / 4))
            if self._held_bytes >= _SHARD_BYTES or time.monotonic() - self._saved_at >= due:
                self.flush()

    def flush(self) -> None:
        """Writes the groups that are held as a shard. If that fails, they stay held."""
        with self._mutex:
            if self._batches:
                if "shards" in self._settings:  # the count is written again when the writer closes
                    self._write_settings(complete=False, shards=None)
                # If this is interrupted, the next call writes the same shard again, so no row is lost or doubled.
                path = self.folder / shard_name(len(self._shards))
                with new_file(self._own(path.name)) as file:
                    pq.write_table(pa.Table.from_batches(self._batches), file, row_group_size=1024, compression="zstd")
                self._batches, self._held_bytes, self._shards = [], 0, [*self._shards, path]
            self._saved_at = time.monotonic()

    def add_failure(self, task_id: str, cause: str) -> None:
        with self._mutex, self._own(FAILURES_FILE).open("ab") as file:
            file.write(f"- {json.dumps({'task_id': task_id, 'error': cause})}\n".encode())

    def forget_failures(self) -> None:
        """For a writer that tries all of the failed tasks again."""
        with self._mutex:
            self._write_settings(complete=False)
            self._own(FAILURES_FILE).unlink(missing_ok=True)

    def _own(self, name: str) -> Path:
        """The path of a file to write. A folder that was deleted and made again has another lock and writer."""
        lock = self.folder / _LOCK_FILE
        if not (lock.exists() and os.path.samestat(lock.stat(), self._lock)):
            raise InputError(f"{self.folder} was deleted or moved while this run was being written to it")
        return self.folder / name

    def _write_settings(self, **changes: Any) -> None:
        settings = {name: value for name, value in (self._settings | changes).items() if value is not None}
        with new_file(self._own(SETTINGS_FILE)) as file:
            yaml = YAML()
            yaml.Representer, yaml.width = _ExactText, sys.maxsize
            yaml.dump(settings, file)
        self._settings = settings


class _ExactText(RoundTripRepresenter):
    """YAML folds long lines and odd line breaks. A setting that came back changed would keep a run from resuming."""

    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
        return super().represent_scalar(tag, value, style if value.isprintable() else '"', anchor)


def _refuse_other_files(folder: Path) -> None:
    if not folder.exists() or (folder / SETTINGS_FILE).is_file():
        return
    if not folder.is_dir() or not all(path.name == _LOCK_FILE or path.match(DRAFTS) for path in folder.iterdir()):
        raise InputError(f"{folder} is neither a run nor an empty folder; nothing is overwritten, so choose another")


def _changes(old: Any, new: Any, may_change: Collection[str], place: str = "") -> Iterator[str]:
    if place in may_change:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _changes(old.get(name), new.get(name), may_change, f"{place}.{name}".removeprefix("."))
    elif old != new:
        yield f"{place} was {old!r:.80}, and is now {new!r:.80}"
