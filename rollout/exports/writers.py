"""Writes rows to a file, a batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import IO, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from rollout.runs.rows import Row, to_json

Writer: TypeAlias = Callable[[IO[bytes], Iterable[Row], pa.Schema], None]

_BATCH_ROWS = 1024


def write_json_lines(file: IO[bytes], rows: Iterable[Row], schema: pa.Schema) -> None:
    names = schema.names
    file.writelines(to_json({name: row[name] for name in names}).encode() + b"\n" for row in rows)


def write_parquet(file: IO[bytes], rows: Iterable[Row], schema: pa.Schema) -> None:
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for batch in _batches(iter(rows), schema):
            writer.write_batch(batch)


def write_arrow(file: IO[bytes], rows: Iterable[Row], schema: pa.Schema) -> None:
    with pa.ipc.new_stream(file, schema) as writer:
        for batch in _batches(iter(rows), schema):
            writer.write_batch(batch)


def _batches(rows: Iterator[Row], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    while batch := list(islice(rows, _BATCH_ROWS)):
        columns = [_column([row[field.name] for row in batch], field.type) for field in schema]
        yield pa.RecordBatch.from_arrays(columns, schema=schema)


def _column(values: list[object], kind: pa.DataType) -> pa.Array:
    if kind == pa.json_():
        return pa.array(map(to_json, values), pa.string()).cast(kind)
    if kind == pa.list_(pa.json_()):
        texts = [list(map(to_json, items)) for items in values]  # type: ignore[call-overload]
        return pa.array(texts, pa.list_(pa.string())).cast(kind)
    return pa.array(values, kind)
