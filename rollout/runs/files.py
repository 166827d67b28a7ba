"""The names of a run's files, and how one is written safely."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

SETTINGS_FILE, FAILURES_FILE = "run.yaml", "failures.yaml"  # YAML, so that `datasets` takes only the shards as data
SHARDS, DRAFTS = "part-*.parquet", ".*.[0-9]*.tmp"


def shard_name(number: int) -> str:
    return f"part-{number:06}.parquet"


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
        _sync_folder(path.parent)
    except OSError as error:
        if error.errno and not error.filename:  # a full disk's error names no file
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    """Keeps a later file from outliving an earlier one in a power cut, on the file systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
