"""Reads a run, a few rows at a time."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from rollout.errors import InputError
from rollout.runs.files import FAILURES_FILE, SETTINGS_FILE, SHARDS, shard_name
from rollout.runs.rows import FORMAT_VERSION, SCHEMA, VERSION_KEY, Row, to_result, to_trajectory, upgraded
from rollout.types import Result, Trajectory

logger = logging.getLogger(__name__)


def read_settings(folder: str | Path) -> dict[str, Any]:
    """The run's `format_version`, whether it is `complete`, and what its writer recorded, such as its `config`."""
    path = Path(folder, SETTINGS_FILE)
    if not path.is_file():
        raise InputError(f"{folder} is not a run: it has no {SETTINGS_FILE}")
    try:
        settings = YAML(typ="safe").load(path)
    except (OSError, ValueError, YAMLError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    if not isinstance(settings, dict) or "format_version" not in settings:
        raise InputError(f"{folder} is not a run: its {SETTINGS_FILE} has no format_version")
    return settings


def read_rows(folder: str | Path, columns: Sequence[str] | None = None) -> Iterator[Row]:
    """The rows of a run, in the order in which their groups finished. Fewer `columns` are quicker to read."""
    settings = read_settings(folder)
    shards = shards_of(Path(folder), settings)
    if not settings.get("complete"):
        logger.warning("%s was stopped or is still running, so it lacks some prompts", folder)
    yield from rows_of(shards, columns)


def read_run(folder: str | Path) -> Iterator[Trajectory]:
    """The trajectories of a run, as they were delivered but for their trie keys."""
    return map(to_trajectory, read_rows(folder))


def read_results(folder: str | Path) -> Iterator[Result]:
    """The groups of a run, each with its task. An episode's task has the constraint and budget of its first turn."""
    return (to_result(list(rows)) for _, rows in groupby(read_rows(folder), itemgetter("group")))


def read_failures(folder: str | Path) -> Iterator[tuple[str, str]]:
    """The id of each task that has no trajectories, and the cause."""
    path = Path(folder, FAILURES_FILE)
    if path.exists():
        with path.open(encoding="utf-8") as file:
            for line in file:
                with suppress(ValueError):  # a full disk may have cut a line short
                    failure = json.loads(line.removeprefix("- "))
                    yield failure["task_id"], failure["error"]


def shards_of(folder: Path, settings: Mapping[str, Any]) -> list[Path]:
    found = {path.name for path in folder.glob(SHARDS)}
    expected = [shard_name(number) for number in range(settings.get("shards", len(found)))]
    if missing := sorted(set(expected) - found):
        raise InputError(f"{folder} is not as it was written: {missing[0]} is missing")
    if stray := sorted(found.difference(expected)):
        raise InputError(f"{folder} is not as it was written: {stray[0]} is stray")
    return [folder / name for name in expected]


def rows_of(shards: Iterable[Path], columns: Sequence[str] | None) -> Iterator[Row]:
    images: list[Row] = []
    for shard in shards:
        try:
            with pq.ParquetFile(shard) as file:
                version = (file.schema_arrow.metadata or {}).get(VERSION_KEY, b"none").decode()
                if version not in map(str, range(1, FORMAT_VERSION + 1)):
                    raise InputError(f"{shard} has format version {version}; this release reads 1 to {FORMAT_VERSION}")
                for batch in file.iter_batches(256, columns=columns if int(version) == FORMAT_VERSION else None):
                    for row in upgraded(batch, int(version)).select(columns or SCHEMA.names).to_pylist():
                        if "images" in row:
                            row["images"] = images = images if row["images"] is None else row["images"]
                        yield row
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{shard} cannot be read: {error}") from None
