"""What every source yields."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_FIRST_ROWS, _FIRST_BYTES = 1000, 64 * 2**20


class Record(NamedTuple):
    unit: str  # what `number` counts: "line", "row" or "sample", after a file's name if there are several
    number: int
    values: dict[str, Any] | str  # the columns, or why they cannot be read
    key: str | None = None  # a sample's in its shard


def first_rows(rows: Iterator[T], columns: Callable[[T], object]) -> list[T]:
    """Those that are checked before a run starts. They are fewer if they hold images."""
    taken, size = [], 0
    for row in islice(rows, _FIRST_ROWS):
        taken.append(row)
        if (size := size + _bytes_in(columns(row))) > _FIRST_BYTES:
            break
    return taken


def _bytes_in(value: object, depth: int = 3) -> int:
    if isinstance(value, dict | list) and depth:
        return sum(_bytes_in(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes | str) else 0
