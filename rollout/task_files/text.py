"""The lines of a text file, which may be gzipped or on the hub."""

from __future__ import annotations

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from rollout.errors import InputError

File: TypeAlias = Path | str  # a string is the URL of a dataset's file

MAX_ROW_LENGTH = 64 * 2**20


def suffix(path: File) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def read_lines(path: File) -> Iterator[str]:
    for number, line in enumerate(read_pieces(path, MAX_ROW_LENGTH), 1):
        if len(line) == MAX_ROW_LENGTH:
            raise InputError(f"{path}, line {number}: a line may have at most {MAX_ROW_LENGTH} characters")
        yield line


def read_pieces(path: File, length: int) -> Iterator[str]:
    """Lines, cut at that length."""
    try:
        with _opened(path) as raw:
            data = gzip.GzipFile(fileobj=raw) if str(path).lower().endswith(".gz") else raw
            file = io.TextIOWrapper(data, "utf-8-sig")
            written = os.fstat(file.fileno()).st_mtime_ns if isinstance(path, Path) and path.is_file() else None
            while True:
                piece = file.readline(length)
                if written and os.fstat(file.fileno()).st_mtime_ns != written:
                    raise InputError(f"{path} was changed while it was being read")
                if not piece:
                    return
                yield piece
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 30, 0) : error.end + 30]
        raise InputError(f"{path} is not valid UTF-8 near {near!r}; save it as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _opened(path: File) -> Any:
    if isinstance(path, Path):
        return path.open("rb")
    import fsspec  # type: ignore[import-untyped]

    return fsspec.open(path)
