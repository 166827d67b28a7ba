"""Records from Parquet, saved datasets and the hub, through Arrow and `datasets`."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollout.errors import InputError
from rollout.task_files import text
from rollout.task_files.records import Record

_BATCH_ROWS, _IMAGE_ROWS = 256, 16


@contextmanager
def reading(name: object) -> Iterator[None]:
    """`datasets`, Arrow and the hub's client raise many kinds of error for data that cannot be read."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{name} cannot be read: {type(error).__name__}: {error}") from error


def parquet(path: Path, _: Collection[str]) -> Iterator[Record]:
    import pyarrow.parquet as pq
    from datasets import Features

    with reading(path), pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
        features = Features.from_arrow_schema(file.schema_arrow)
        size = _IMAGE_ROWS if _keep_encoded(features) else _BATCH_ROWS
        rows = (row for batch in file.iter_batches(size) for row in batch.to_pylist())
        yield from _records(map(features.decode_example, rows), features)


def dataset(
    name: str, subset: str | None, split: str | None, revision: str | None, wanted: Collection[str]
) -> Iterator[Record]:
    """A folder that `save_to_disk` wrote, a folder of data files, or a dataset on the hub."""
    import datasets

    with reading(f"the dataset {name}"):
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
            if _is_plain_text(builder) and all(text.suffix(file) in text.READERS for file in files):
                yield from _text_records(files, wanted)
                return
            data = builder.as_streaming_dataset(split)
        data = data.with_format(None)
        _keep_encoded(data.info.features)
        yield from _records(data, data.features)


def _chosen(name: str, splits: Collection[Any], split: str | None) -> str:
    names = list(map(str, splits))
    chosen = split or (names[0] if len(names) == 1 else "train")
    if chosen not in names:
        raise InputError(f"{name} has no split {chosen!r}; set `split` to one of {', '.join(names)}")
    return chosen


def _is_plain_text(builder: Any) -> bool:
    """A dataset's card may say that its rows are under a key, or that its tables have no header."""
    options = (getattr(builder.config, option, None) for option in ("field", "names", "column_names"))
    return builder.name in ("csv", "json") and not any(options)


def _text_records(files: list[str], wanted: Collection[str]) -> Iterator[Record]:
    folder = os.path.commonpath([Path(file).parent for file in files])
    for file in files:
        name = Path(file).relative_to(folder)
        for record in text.READERS[text.suffix(file)](file if "://" in file else Path(file), wanted):
            yield record._replace(unit=f"{name}, {record.unit}")


def _keep_encoded(feature: Any) -> bool:
    """Turns off the decoding of images, in which `datasets` fetches URLs, and one bad file ends the stream.

    Returns whether there are any.
    """
    from datasets import Image

    if isinstance(feature, Image):
        feature.decode = False
        return True
    inner = feature.values() if isinstance(feature, dict) else [feature.feature] if hasattr(feature, "feature") else ()
    return sum(map(_keep_encoded, inner)) > 0


def _records(rows: Iterable[dict[str, Any]], features: Any) -> Iterator[Record]:
    """`features` is None for a stream that does not declare them."""
    flat = {field.name for field in features.arrow_schema if not field.type.num_fields} if features else set()
    for number, row in enumerate(rows, 1):
        if any(value is not None for value in row.values()):
            yield Record("row", number, row, row.keys() - flat)


def without_filled_nulls(value: Any, literal: bool = False) -> Any:
    """Arrow gives an object the keys of every row's. This takes those out of messages or a schema again."""
    if isinstance(value, list):
        return [without_filled_nulls(item, literal) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {
        key: item
        for key, item in value.items()
        if item is not None or (key == "content" and isinstance(value.get("role"), str))
    }
    maybe_null = "const" in value.keys() - kept.keys() and (not kept or "null" in kept.get("type", ()))
    if maybe_null or (literal and len(kept) < len(value)):
        raise InputError("a null in its schema may be its own or one that Arrow filled in; store schemas as JSON text")
    return {key: without_filled_nulls(item, literal or key in ("const", "enum")) for key, item in kept.items()}
