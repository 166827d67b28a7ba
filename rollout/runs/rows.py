"""The format of a run's rows: results to rows, and back."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from rollout.constraints import Constraint
from rollout.images import Image, ShownImage
from rollout.types import Result, Sampling, Task, Trajectory, Turn

Row: TypeAlias = dict[str, Any]

FORMAT_VERSION = 2
VERSION_KEY = b"reach_rollout_format"
SCHEMA = pa.schema(
    {
        "task_id": pa.string(),
        "sample": pa.int32(),
        "text": pa.string(),
        "token_ids": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
        "loss_mask": pa.list_(pa.int8()),
        "versions": pa.list_(pa.int32()),
        "prompt_length": pa.int32(),
        "finish_reason": pa.string(),
        "reward": pa.float64(),
        "error": pa.string(),
        "budget": pa.int32(),
        "end_token_ids": pa.list_(pa.int32()),
        "temperature": pa.float64(),
        "top_k": pa.int64(),
        "top_p": pa.float64(),
        "kept": pa.list_(pa.int32()),
        "images": pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()})),  # as `datasets` stores an image
        # JSON text: Arrow would merge the rows' differing objects into one struct.
        "constraint": pa.string(),
        "rewards": pa.string(),
        "prompt": pa.string(),
        "columns": pa.string(),
        "turns": pa.string(),
        "info": pa.string(),
        "shown": pa.string(),
        "task_index": pa.int64(),
        "group": pa.int64(),
        "format_version": pa.int32(),
    },
    metadata={VERSION_KEY: str(FORMAT_VERSION)},
)

_ARRAYS = {"token_ids": np.int64, "logprobs": np.float32, "loss_mask": np.int8, "versions": np.int32, "kept": np.int32}
_IMAGE = "reach_rollout_image"  # in JSON text, an object with this key stands for the row's image of that source
_SCALARS = ("task_id", "sample", "text", "prompt_length", "finish_reason", "reward", "error", "budget")

_constraint = lru_cache(maxsize=256)(Constraint.from_json)


def to_rows(result: Result, group: int) -> list[Row]:
    """The rows of a result, which is the run's group of that number."""
    shared = {
        "prompt": to_json(result.task.prompt),
        "columns": to_json(result.task.columns),
        "task_index": result.index,
        "group": group,
        "format_version": FORMAT_VERSION,
    }
    return [
        {
            **{name: getattr(t, name) for name in (*_SCALARS, *_ARRAYS, "end_token_ids")},
            **vars(t.sampling),
            "task_id": _encodable(t.task_id),
            "error": t.error and _encodable(t.error),
            "constraint": t.constraint.to_json(),
            "rewards": to_json(t.rewards),
            "turns": to_json([_turn_fields(turn) for turn in t.turns]),
            "info": to_json(t.info),
            "images": image_cells(t),
            "shown": to_json(list(map(_shown_fields, t.images))) if t.images else "[]",
            **shared,
        }
        for t in result.group
    ]


def image_cells(t: Trajectory) -> list[Row]:
    return [{"bytes": shown.image.data, "path": None} for shown in t.images]


def upgraded(table: pa.RecordBatch, version: int) -> pa.RecordBatch:
    """Rows of that format version, with the columns that later versions added."""
    if version == 1:
        for name, value in (("turns", "[]"), ("info", "{}"), ("shown", "[]")):
            table = table.append_column(name, pa.repeat(value, len(table)))
        table = table.append_column("images", pa.repeat(pa.scalar([], SCHEMA.field("images").type), len(table)))
        table = table.append_column("group", table["task_index"])
    return table


def to_trajectory(row: Row) -> Trajectory:
    arrays: Row = {name: None if row[name] is None else np.array(row[name], kind) for name, kind in _ARRAYS.items()}
    return Trajectory(
        **{name: row[name] for name in _SCALARS},
        **arrays,
        constraint=_constraint(row["constraint"]),
        end_token_ids=tuple(row["end_token_ids"]),
        sampling=_sampling(row),
        rewards=json.loads(row["rewards"]),
        turns=tuple(map(_turn, json.loads(row["turns"]))),
        info=json.loads(row["info"]),
        images=tuple(map(_shown, row["images"], json.loads(row["shown"]))) if row["images"] else (),
    )


def to_result(rows: list[Row]) -> Result:
    group, row = [to_trajectory(row) for row in rows], rows[0]
    first = group[0].spans[0]
    images = {shown.image.source: shown.image for shown in group[0].images}
    prompt, columns = (
        json.loads(row[name], object_hook=(lambda value: images.get(value.get(_IMAGE, ""), value)) if images else None)
        for name in ("prompt", "columns")
    )
    task = Task(prompt, first.constraint, first.budget, row["task_id"], columns)
    return Result(row["task_index"], row["task_id"], task, group)


def _shown_fields(shown: ShownImage) -> Row:
    return {name: value for name, value in (vars(shown) | vars(shown.image)).items() if name not in ("image", "data")}


def _shown(cell: Row, fields: Row) -> ShownImage:
    image = Image(cell["bytes"], tuple(fields.pop("size")), tuple(fields.pop("original_size")), fields.pop("source"))
    return ShownImage(image, **fields)


def _turn_fields(turn: Turn) -> Row:
    fields = vars(turn) | vars(turn.sampling) | {"constraint": turn.constraint.to_json()}
    return {name: value for name, value in fields.items() if name != "sampling"}


def _turn(fields: Row) -> Turn:
    constraint, sampling = _constraint(fields["constraint"]), _sampling(fields)
    return Turn(fields["start"], fields["stop"], constraint, fields["budget"], sampling, fields["finish_reason"])


def _sampling(fields: Row) -> Sampling:
    return Sampling(fields["temperature"], fields["top_k"], fields["top_p"])


def _encodable(text: str) -> str:
    """A lone surrogate would make Arrow refuse the whole shard."""
    return text.encode(errors="backslashreplace").decode()


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Image):
        return {_IMAGE: value.source}
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return dict(value) if isinstance(value, Mapping) else str(value)


to_json = json.JSONEncoder(default=_plain).encode
