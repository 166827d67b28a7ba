"""What every source yields."""

from collections.abc import Collection
from typing import Any, NamedTuple


class Record(NamedTuple):
    unit: str  # what `number` counts: "line" or "row"
    number: int
    values: dict[str, Any] | str  # the columns, or why they cannot be read
    structs: Collection[str] = ()  # the columns in whose objects Arrow has filled in nulls


def folded(name: str) -> str:
    """Columns are looked up in any letter case."""
    return name.strip().lower()
