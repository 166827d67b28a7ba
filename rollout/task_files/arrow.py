"""Records from Arrow's tables.

`datasets` does not decode them. It would fetch images' URLs, need a codec for any audio column, read the JSON text
0.3 as 0.30000000000000004, and end the stream at one bad value.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollout.errors import InputError
from rollout.task_files.records import Record

_BATCH_ROWS = 16  # few, since they may hold images


class _Struct(dict[str, Any]):
    """An object to which Arrow may have added the keys of other rows, with nulls."""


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
    with reading(path), pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
        yield from records(file.iter_batches(_BATCH_ROWS))


def records(batches: Iterable[pa.Table | pa.RecordBatch]) -> Iterator[Record]:
    for number, row in enumerate((row for batch in batches for row in _rows(batch)), 1):
        if any(value is not None for value in row.values()):
            yield Record("row", number, row)


def _rows(batch: pa.Table | pa.RecordBatch) -> Iterator[dict[str, Any]]:
    kinds = {field.name: field.type for field in batch.schema}
    return ({name: _value(row[name], kind) for name, kind in kinds.items()} for row in batch.to_pylist())


def _value(value: Any, kind: pa.DataType) -> Any:
    if isinstance(kind, pa.JsonType) and value is not None:
        with suppress(ValueError, RecursionError):  # `datasets` stores text such as 007 without quotes
            return json.loads(value)
    if value is None or not kind.num_fields:
        return value
    if pa.types.is_struct(kind):
        return _Struct({field.name: _value(value[field.name], field.type) for field in kind})
    if pa.types.is_map(kind):
        return {key: _value(item, kind.item_type) for key, item in value}
    item_kind = kind.value_type
    return [_value(item, item_kind) for item in value]


def without_filled_nulls(value: Any, literal: bool = False) -> Any:
    """Arrow gives an object the keys of every row's. This takes those out of messages or a schema again."""
    if isinstance(value, list):
        return [without_filled_nulls(item, literal) for item in value]
    if not isinstance(value, _Struct):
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
