"""A run on disk: Parquet shards with a row a trajectory, beside the run's settings and its refused tasks."""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from rollout.constraints import Constraint
from rollout.errors import InputError
from rollout.types import Result, Sampling, Trajectory

FORMAT_VERSION = 1
SETTINGS_FILE, FAILURES_FILE = "run.yaml", "failures.yaml"  # YAML, so that `datasets` takes only the shards as data

_VERSION_KEY = b"reach_rollout_format"
_SHARD_TOKENS, _SHARD_SECONDS = 4_000_000, 60
_ARRAYS = {"token_ids": np.int64, "logprobs": np.float32, "loss_mask": np.int8, "versions": np.int32, "kept": np.int32}
_SCALARS = ("task_id", "sample", "text", "prompt_length", "finish_reason", "reward", "error", "budget")
_SCHEMA = pa.schema(
    {
        "task_id": pa.string(),
        "sample": pa.int32(),
        "text": pa.string(),
        "token_ids": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
        "loss_mask": pa.list_(pa.int8()),
        "versions": pa.list_(pa.int32()),
        "prompt_length": pa.int32(),
        "finish_reason": pa.string(),
        "reward": pa.float64(),
        "error": pa.string(),
        "budget": pa.int32(),
        "end_token_ids": pa.list_(pa.int32()),
        "temperature": pa.float64(),
        "top_k": pa.int64(),
        "top_p": pa.float64(),
        "kept": pa.list_(pa.int32()),
        # JSON text: Arrow would merge the rows' differing objects into one struct.
        "constraint": pa.string(),
        "rewards": pa.string(),
        "prompt": pa.string(),
        "columns": pa.string(),
        "task_index": pa.int64(),
        "format_version": pa.int32(),
    },
    metadata={_VERSION_KEY: str(FORMAT_VERSION)},
)


@contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    """Writes a file that appears whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder; nothing is overwritten, so choose another")


class RunWriter:
    """Writes whole groups. As a context manager, it saves what it holds however the run ends."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        check_unused(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self._settings = {"format_version": FORMAT_VERSION, "complete": False, **settings}
        with (folder / SETTINGS_FILE).open("xb") as file:  # of two writers, only one gets past this
            YAML().dump(self._settings, file)
        self.folder = folder
        self._rows: list[dict[str, Any]] = []
        self._shards = self._tokens = 0
        self._saved_at = time.monotonic()

    def __enter__(self) -> RunWriter:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._rows or not self._shards:
            self._save()
        with new_file(self.folder / SETTINGS_FILE) as file:
            YAML().dump(self._settings | {"complete": error is None, "shards": self._shards}, file)

    def add(self, result: Result) -> None:
        shared = {"prompt": json.dumps(result.task.prompt), "columns": json.dumps(result.task.columns)}
        self._rows += [_row(t) | shared | {"task_index": result.index} for t in result.group]
        self._tokens += sum(len(t.token_ids) + 100 for t in result.group)
        if self._tokens >= _SHARD_TOKENS or time.monotonic() - self._saved_at >= _SHARD_SECONDS:
            self._save()

    def add_failure(self, task_id: str, cause: str) -> None:
        with (self.folder / FAILURES_FILE).open("ab") as file:
            file.write(f"- {json.dumps({'task_id': task_id, 'error': cause})}\n".encode())

    def _save(self) -> None:
        # If this is interrupted, the next call writes the same shard again, so no row is lost or doubled.
        with new_file(self.folder / f"part-{self._shards:06}.parquet") as file:
            pq.write_table(pa.Table.from_pylist(self._rows, _SCHEMA), file, compression="zstd", row_group_size=1024)
        self._rows, self._shards, self._tokens, self._saved_at = [], self._shards + 1, 0, time.monotonic()


def _row(trajectory: Trajectory) -> dict[str, Any]:
    return {
        **{name: getattr(trajectory, name) for name in (*_SCALARS, *_ARRAYS, "end_token_ids")},
        **vars(trajectory.sampling),
        "error": trajectory.error and trajectory.error.encode(errors="backslashreplace").decode(),
        "constraint": trajectory.constraint.to_json(),
        "rewards": json.dumps(trajectory.rewards),
        "format_version": FORMAT_VERSION,
    }


def read_rows(folder: str | Path) -> Iterator[dict[str, Any]]:
    """The rows of a run, in the order in which their groups finished."""
    shards = sorted(Path(folder).glob("part-*.parquet"))
    if not shards:
        raise InputError(f"{folder} is not a run: it has no part-*.parquet files")
    try:
        status = dict(YAML(typ="safe").load(Path(folder, SETTINGS_FILE)))
    except (OSError, TypeError, ValueError, YAMLError) as error:
        raise InputError(f"{Path(folder, SETTINGS_FILE)} cannot be read: {error}") from None
    expected = {f"part-{number:06}.parquet" for number in range(status.get("shards", len(shards)))}
    if odd := sorted(expected ^ {shard.name for shard in shards}):
        raise InputError(
            f"{folder} is not as it was written: {odd[0]} is {'missing' if odd[0] in expected else 'stray'}"
        )
    if not status.get("complete"):
        logging.getLogger(__name__).warning("%s was stopped or is still running, so it lacks some prompts", folder)
    for shard in shards:
        try:
            with pq.ParquetFile(shard) as file:
                version = (file.schema_arrow.metadata or {}).get(_VERSION_KEY, b"none").decode()
                if version != str(FORMAT_VERSION):
                    raise InputError(f"{shard} has format version {version}; this release reads {FORMAT_VERSION}")
                for batch in file.iter_batches(256):
                    yield from batch.to_pylist()
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{shard} cannot be read: {error}") from None


def read_run(folder: str | Path) -> Iterator[Trajectory]:
    """The trajectories of a run, as they were delivered but for their trie keys."""
    constraint = lru_cache(maxsize=64)(Constraint.from_json)
    for row in read_rows(folder):
        arrays: dict[str, Any] = {k: None if row[k] is None else np.array(row[k], kind) for k, kind in _ARRAYS.items()}
        yield Trajectory(
            **{name: row[name] for name in _SCALARS},
            **arrays,
            constraint=constraint(row["constraint"]),
            end_token_ids=tuple(row["end_token_ids"]),
            sampling=Sampling(row["temperature"], row["top_k"], row["top_p"]),
            rewards=json.loads(row["rewards"]),
        )
