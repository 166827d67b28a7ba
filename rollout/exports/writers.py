"""Writes rows to a file, a batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import IO, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from rollout.images.decoding import data_url
from rollout.runs.rows import Row, to_json

Writer: TypeAlias = Callable[[IO[bytes], Iterable[Row], pa.Schema], None]

_BATCH_ROWS, _BATCH_BYTES = 1024, 64 * 2**20


def write_json_lines(file: IO[bytes], rows: Iterable[Row], schema: pa.Schema) -> None:
    names = schema.names
    for row in rows:
        if row.get("images"):  # as data URLs, which processors open
            row = row | {"images": [data_url(cell["bytes"]) for cell in row["images"]]}
        file.write(to_json({name: row[name] for name in names}).encode() + b"\n")


def write_parquet(file: IO[bytes], rows: Iterable[Row], schema: pa.Schema) -> None:
    # With a dictionary this large, an image that a batch's rows repeat is stored once.
    with pq.ParquetWriter(file, schema, compression="zstd", dictionary_pagesize_limit=2 * _BATCH_BYTES) as writer:
        for batch in _batches(iter(rows), schema):
            writer.write_batch(batch)


def write_arrow(file: IO[bytes], rows: Iterable[Row], schema: pa.Schema) -> None:
    with pa.ipc.new_stream(file, schema) as writer:
        for batch in _batches(iter(rows), schema):
            writer.write_batch(batch)


def _batches(rows: Iterator[Row], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    while batch := list(_batch(rows)):
        columns = [_column([row[field.name] for row in batch], field.type) for field in schema]
        yield pa.RecordBatch.from_arrays(columns, schema=schema)


def _batch(rows: Iterator[Row]) -> Iterator[Row]:
    size = 0
    for row in islice(rows, _BATCH_ROWS):
        yield row
        if row.get("images") and (size := size + sum(len(cell["bytes"]) for cell in row["images"])) > _BATCH_BYTES:
            return


def _column(values: list[object], kind: pa.DataType) -> pa.Array:
    if kind == pa.json_():
        return pa.array(map(to_json, values), pa.string()).cast(kind)
    if kind == pa.list_(pa.json_()):
        texts = [list(map(to_json, items)) for items in values]  # type: ignore[call-overload]
        return pa.array(texts, pa.list_(pa.string())).cast(kind)
    return pa.array(values, kind)
