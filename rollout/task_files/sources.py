"""Picks the reader for a file, a folder or a hub name."""

from __future__ import annotations

import hashlib
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rollout.errors import InputError
from rollout.task_files import arrow, shards, text
from rollout.task_files.records import Record

_READERS: dict[str, Callable[[Path, Collection[str]], Iterator[Record]]] = {
    **text.READERS,
    ".parquet": arrow.parquet,
}
_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:@(.+))?")


@dataclass(frozen=True)
class Source:
    name: str
    records: Callable[[Collection[str]], Iterator[Record]]  # takes the names by which a table's header is known
    fingerprint: Callable[[], str]  # changes when the content does
    rereadable: bool = True  # whether an extra pass is possible, and cheap
    folder: Path | None = None  # where its images' relative paths start


def open_source(name: str | Path, subset: str | None = None, split: str | None = None) -> Source:
    """A file of any other suffix than those known, or a pipe, is taken for JSON Lines."""
    path = Path(name).expanduser()
    reader = _READERS.get(text.suffix(path))
    if (path.is_dir() or shards.is_shard(path)) and not (subset or split) and (found := shards.find_shards(path)):
        return Source(str(name), lambda _: shards.samples(found), lambda: _digest(found))
    if path.is_dir():
        folder = path.resolve()
        return Source(
            str(name),
            partial(arrow.dataset, str(folder), subset, split, None),
            lambda: _digest(_files(folder), folder),
            folder=folder,
        )
    if path.exists():
        if subset or split:
            raise InputError(f"{name} is a file, so `subset` and `split` do not apply")
        records = partial(reader or text.json_lines, path)
        if path.is_file():
            return Source(str(name), records, lambda: _digest([path]), folder=path.absolute().parent)
        return Source(str(name), records, lambda: f"pipe {secrets.token_hex(4)}", rereadable=False)
    hub = _HUB_NAME.fullmatch(str(name))
    if reader or not hub:
        raise InputError(f"there is no prompts file at {name}, and a dataset on the hub is named owner/name")
    from huggingface_hub import HfApi

    with arrow.reading(f"there is nothing at the path {name}, and the hub's dataset of that name"):
        commit = str(HfApi().dataset_info(hub[1], revision=hub[2], timeout=30).sha)
    return Source(str(name), partial(arrow.dataset, hub[1], subset, split, commit), lambda: commit, rereadable=False)


def _files(folder: Path) -> list[Path]:
    """`Dataset.map` leaves its cache files in a saved dataset's folder."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(folder / path for path in paths if not any(part.startswith((".", "cache-")) for part in path.parts))


def _digest(paths: Iterable[Path], folder: Path | None = None) -> str:
    """In a `folder` the names count too, since they decide the splits."""
    whole = hashlib.sha256()
    for path in paths:
        whole.update(bytes(path.relative_to(folder)) if folder else b"")
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:32]
