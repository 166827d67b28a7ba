"""Records from WebDataset shards: tar files in which the neighbours that share a key are one sample.

`datasets` is not used, since it takes all columns from the first samples, and one bad file ends its stream.
"""

from __future__ import annotations

import glob
import gzip
import json
import re
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from rollout.columns import folded
from rollout.errors import InputError
from rollout.images.decoding import MAX_FILE_BYTES, unzipped
from rollout.task_files.records import Record

MAX_SAMPLE_BYTES, MAX_SHARDS = 4 * MAX_FILE_BYTES, 1_000_000
FREE_BYTES, MAX_RATIO = 2**30, 200  # a gzipped shard may grow to this many bytes, plus this multiple of its size

_NAME = re.compile(r"(?:\./)*((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)  # the key ends at the file name's first dot
_RANGE = re.compile(r"\{(\d{1,12})\.\.(\d{1,12})\}")
_IMAGES = {"jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "ppm", "pgm", "avif"}
_COLUMNS = dict.fromkeys(_IMAGES, "image") | {"txt": "caption", "text": "caption", "cls": "label", "json": "json"}


def find_shards(path: Path) -> list[Path]:
    """Those of a file, a folder, a glob pattern or a range such as `train-{000..099}.tar`."""
    if path.is_dir():
        paths = sorted(file for file in path.iterdir() if is_shard(file) and not file.name.startswith("."))
        if len(series := sorted({re.sub(r"\d+", "*", file.name) for file in paths})) > 1:  # such as two splits
            raise InputError(f"{path} has shards of several series ({', '.join(series[:5])}); name one by a pattern")
        return paths
    if path.exists():
        return [path]
    if found := _RANGE.search(name := str(path)):
        numbers = range(int(found[1]), int(found[2]) + 1)[:MAX_SHARDS]
        paths = [Path(f"{name[: found.start()]}{n:0{len(found[1])}}{name[found.end() :]}") for n in numbers]
    else:
        paths = sorted(map(Path, glob.glob(name)))
    if missing := next((file for file in paths or [path] if not file.is_file()), None):
        raise InputError(f"there is no shard at {missing}")
    return paths


def is_shard(path: Path) -> bool:
    return path.name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def samples(paths: Iterable[Path]) -> Iterator[Record]:
    number = 0
    for path in paths:
        seen: set[str] = set()
        for key, files in groupby(_files(path), lambda file: file[0]):
            if key in seen:  # what came of it before has been taken for a whole sample
                raise InputError(f"{path}: the files of {key!r} are not neighbours; pack it with tar --sort=name")
            seen.add(key)
            number += 1
            yield Record("sample", number, _columns(key, files), key=key)


def _columns(key: str, files: Iterable[tuple[str, str, bytes | str]]) -> dict[str, Any] | str:
    columns: dict[str, Any] = {"id": key}
    cause, size = "", 0
    for _, ending, data in files:  # to the end even after a fault, which may be the whole shard's
        name, _, kind = ending.lower().removesuffix(".gz").rpartition(".")
        if cause or kind not in _COLUMNS:
            continue
        try:
            if isinstance(data, str):
                raise InputError(data)
            data = unzipped(data)
            if (size := size + len(data)) > MAX_SAMPLE_BYTES:
                raise InputError(f"with it, the sample is larger than the limit of {MAX_SAMPLE_BYTES >> 20} MiB")
            if (name := name or _COLUMNS[kind]) in columns:
                raise InputError(f'it is a second "{name}"')
            columns[name] = data if kind in _IMAGES else _parsed(data.decode("utf-8-sig"), kind)
        except (ValueError, OSError, EOFError, RecursionError, zlib.error) as error:
            cause = f"its .{ending}: {error}"
    if numbered := sorted((name for name in columns if name.isdecimal()), key=lambda name: (len(name), name)):
        columns["images"] = [columns.pop(name) for name in numbered]
    if cause or not any(isinstance(value, bytes) or name == "images" for name, value in columns.items()):
        return cause or "it has no image"
    if isinstance(columns.get("json"), dict):
        fields = columns.pop("json")
        columns |= {f"json_{name}" if folded(name) in columns else name: value for name, value in fields.items()}
    return columns


def _parsed(text: str, kind: str) -> Any:
    return json.loads(text) if kind == "json" else int(text) if kind == "cls" else text.replace("\r\n", "\n").strip()


def _files(path: Path) -> Iterator[tuple[str, str, bytes | str]]:
    """The key and the ending of each file, and its bytes or why they are not read."""
    try:
        with path.open("rb") as raw, tarfile.TarFile(fileobj=(stream := _Stream(raw, path))) as tar:  # type: ignore[arg-type]
            for member in iter(tar.next, None):
                tar.members.clear()  # type: ignore[attr-defined]  # it would keep every header
                if member.isdir() or not (name := _NAME.fullmatch(member.name)):
                    continue
                if not member.isfile():
                    yield name[1], name[2], "it is a link or a device; pack the file itself"
                elif member.size > MAX_FILE_BYTES:
                    yield name[1], name[2], f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB"
                else:
                    yield name[1], name[2], tar.extractfile(member).read()  # type: ignore[union-attr]
            # tarfile takes a damaged header for the end, and gzip checks its sum only at its own end.
            if stream.last != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is damaged or cut short")
            while rest := stream.read(2**20):
                if rest.strip(b"\0"):
                    raise tarfile.ReadError("it goes on after its end, as tar files joined by cat do")
    except (tarfile.TarError, OSError, EOFError, RecursionError, zlib.error) as error:
        raise InputError(f"{path} cannot be read as a tar file: {error}") from None


class _Stream:
    """A shard's bytes, unzipped. A read or a skip past the limits is refused before any of it is unzipped."""

    def __init__(self, raw: Any, path: Path) -> None:
        self._file: IO[bytes] | gzip.GzipFile = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        self._limit = FREE_BYTES + MAX_RATIO * path.stat().st_size
        self.tell, self.last = self._file.tell, b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_FILE_BYTES:
            raise tarfile.ReadError(f"it has a header of {size} bytes")
        self.last = self._file.read(self._within(self.tell() + size) - self.tell())
        return self.last

    def seek(self, offset: int) -> int:
        return self._file.seek(self._within(offset))

    def _within(self, offset: int) -> int:
        if offset > self._limit:
            raise tarfile.ReadError(f"it unzips to more than {FREE_BYTES >> 30} GiB plus {MAX_RATIO} times its size")
        return offset
