"""How a row's columns are named and read, for prompts, templates and rewards alike."""

from collections.abc import Mapping
from typing import Any


class Cell(str):
    """A table's text that may stand for something else: a list, or a number with a decimal comma."""

    __slots__ = ()


def is_blank(value: Any) -> bool:
    """Whether a value is absent. A table writes a gap as "", and pandas as NaN."""
    return value is None or (isinstance(value, str | float) and (value == "" or value != value))


def folded(name: str) -> str:
    """Columns are looked up in any letter case."""
    return name.strip().lower()


def spelled(name: str, columns: Mapping[str, Any]) -> str:
    """The name as these columns spell it, if they have it."""
    return name if name in columns else next((key for key in columns if folded(key) == folded(name)), name)
