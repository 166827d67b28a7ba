"""Picks the reader for a file, a folder or a hub name."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rollout.errors import InputError
from rollout.task_files import arrow, shards, text
from rollout.task_files.json_files import json_lines, json_values
from rollout.task_files.records import Record
from rollout.task_files.tables import table

_TEXT_READERS: dict[str, Callable[[text.File, Collection[str]], Iterator[Record]]] = {
    ".jsonl": json_lines,
    ".ndjson": json_lines,
    ".json": json_values,
    ".csv": table,
    ".tsv": table,
}
_READERS: dict[str, Callable[[Path, Collection[str]], Iterator[Record]]] = {
    **_TEXT_READERS,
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
            partial(_dataset, str(folder), subset, split, None),
            lambda: _digest(_files(folder), folder),
            folder=folder,
        )
    if path.exists():
        if subset or split:
            raise InputError(f"{name} is a file, so `subset` and `split` do not apply")
        records = partial(reader or json_lines, path)
        if path.is_file():
            return Source(str(name), records, lambda: _digest([path]), folder=path.absolute().parent)
        return Source(str(name), records, lambda: f"pipe {secrets.token_hex(4)}", rereadable=False)
    hub = _HUB_NAME.fullmatch(str(name))
    if reader or not hub:
        raise InputError(f"there is no prompts file at {name}, and a dataset on the hub is named owner/name")
    from huggingface_hub import HfApi

    with arrow.reading(f"there is nothing at the path {name}, and the hub's dataset of that name"):
        commit = str(HfApi().dataset_info(hub[1], revision=hub[2], timeout=30).sha)
    return Source(str(name), partial(_dataset, hub[1], subset, split, commit), lambda: commit, rereadable=False)


def _dataset(
    name: str, subset: str | None, split: str | None, revision: str | None, wanted: Collection[str]
) -> Iterator[Record]:
    """A folder that `save_to_disk` wrote, a folder of data files, or a dataset on the hub."""
    import datasets

    with arrow.reading(f"the dataset {name}"):
        if any(Path(name, file).is_file() for file in ("state.json", "dataset_dict.json")):
            if subset:
                raise InputError(f"{name} is a saved dataset, so `subset` does not apply")
            data = datasets.load_from_disk(name)
            if isinstance(data, dict):
                data = data[_chosen(name, data, split)]
            elif split:
                raise InputError(f"{name} has no splits, so `split` does not apply")
        else:
            builder = datasets.load_dataset_builder(name, subset, revision=revision)
            split = _chosen(name, builder.config.data_files, split)
            files = builder.config.data_files[split]
            _check_one_format(Path(name), builder, split)
            if _is_plain_text(builder) and all(text.suffix(file) in _TEXT_READERS for file in files):
                yield from _text_records(files, wanted)
                return
            data = builder.as_streaming_dataset(split)
        # A row at a time, since `datasets` cannot join samples of a tar file whose columns come in different orders.
        yield from arrow.records(data.with_format("arrow").iter(1))


def _chosen(name: str, splits: Collection[Any], split: str | None) -> str:
    names = list(map(str, splits))
    chosen = split or (names[0] if len(names) == 1 else "train")
    if chosen not in names:
        raise InputError(f"{name} has no split {chosen!r}; set `split` to one of {', '.join(names)}")
    return chosen


def _check_one_format(folder: Path, builder: Any, split: str) -> None:
    """Where no card lists the files, `datasets` takes those of the commonest format and skips the rest in silence."""
    from datasets.data_files import DataFilesDict, get_data_patterns

    if builder.name in ("csv", "json", "parquet") and folder.is_dir() and not (folder / "README.md").exists():
        found = DataFilesDict.from_patterns(get_data_patterns(str(folder)), str(folder))[split]
        for file in sorted({*found} - {*builder.config.data_files[split]}):
            if text.suffix(file) in _READERS:
                raise InputError(f"{folder} mixes formats, so {Path(file).name} would be skipped; keep to one format")


def _is_plain_text(builder: Any) -> bool:
    """Whether the dataset's card leaves the reading options alone. It may set a key, an encoding or a comment sign."""
    from datasets import BuilderConfig

    if builder.name not in ("csv", "json"):
        return False
    default = vars(builder.BUILDER_CONFIG_CLASS())
    options = default.keys() - {*vars(BuilderConfig()), "features", "sep", "delimiter"}
    return all(getattr(builder.config, name) == default[name] for name in options)


def _text_records(files: list[str], wanted: Collection[str]) -> Iterator[Record]:
    folder = os.path.commonpath([Path(file).parent for file in files])
    for file in files:
        name = Path(file).relative_to(folder)
        for record in _TEXT_READERS[text.suffix(file)](file if "://" in file else Path(file), wanted):
            yield record._replace(unit=f"{name}, {record.unit}")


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
