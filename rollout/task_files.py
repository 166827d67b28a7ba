"""Reads tasks from a prompts file."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollout.constraints import Constraint, JsonSchema, Regex
from rollout.errors import InputError, RolloutError
from rollout.types import Task

MAX_LINE_BYTES = 64 * 2**20
_OWN_COLUMNS = ("prompt", "id", "schema", "regex", "budget")


class BadRow(NamedTuple):
    task_id: str
    cause: str


def read_tasks(path: Path, constraint: Constraint | None, budget: int) -> Iterator[Task | BadRow]:
    """One item for each line of a JSON Lines file that is not blank. A row's own settings beat the arguments.

    A row without an id gets its index among the rows.
    """
    lines: dict[str, int] = {}
    for index, (number, line) in enumerate(_lines(path)):
        task_id = str(index)
        try:
            own, columns = _parse(line)
            task_id = _task_id(own.get("id", index))
            if lines.setdefault(task_id, number) != number:
                raise InputError(f"its id is that of line {lines[task_id]} too")
            yield Task(
                _prompt(own, columns),
                row_constraint(own) or constraint,
                _budget(own.get("budget", budget)),
                task_id,
                columns,
            )
        except RolloutError as error:
            yield BadRow(task_id, f"line {number}: {error}")


def count_rows(path: Path) -> int:
    """The number of rows. Raises InputError if the file is not one of prompts at all."""
    count, first_error, usable = 0, "it is empty", False
    for number, line in _lines(path):
        count += 1
        if not usable:
            try:
                usable = bool(_prompt(*_parse(line)))
            except InputError as error:
                first_error = f"line {number}: {error}" if count == 1 else first_error
    if not usable:
        raise InputError(
            f'{path} must be UTF-8 JSON Lines, with an object that has a "prompt" on each line; {first_error}'
        )
    return count


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    # Undecodable bytes become surrogates, so that only their own row is refused.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), ""), 1):
            if len(line) == MAX_LINE_BYTES:
                raise InputError(f"{path}, line {number}: a line may have at most {MAX_LINE_BYTES} characters")
            if line.strip():
                yield number, line


def _parse(line: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """A row's own columns, in any letter case and without the empty ones, and its other columns."""
    try:
        line.encode()
        row = json.loads(line)
    except UnicodeEncodeError:
        raise InputError("it is not valid UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON: {getattr(error, 'msg', error)}") from None
    if not isinstance(row, dict):
        raise InputError("it is not a JSON object")
    own, columns = {}, {}
    for key, value in row.items():
        name = key.strip().lower()
        if name not in _OWN_COLUMNS:
            columns[key] = value
        elif name in own:
            raise InputError(f'it has two columns called "{name}"')
        elif value not in (None, "") and value == value:  # pandas writes a gap as NaN
            own[name] = value
    return own, columns


def _prompt(own: dict[str, Any], columns: dict[str, Any]) -> Any:
    if "prompt" not in own:
        raise InputError(f'its "prompt" is missing or empty; its other columns are {[*own, *columns]!r:.200}')
    return own["prompt"]


def _task_id(value: Any) -> str:
    if type(value) not in (str, int, float) or not str(value).isprintable():
        raise InputError(f"an id is a number or a string without control characters, not {value!r:.80}")
    return str(_whole(value))


def _budget(value: Any) -> Any:
    """The manager refuses whatever is still not a whole number."""
    return int(value) if isinstance(value, str) and value.strip().isdecimal() and len(value) < 20 else _whole(value)


def _whole(value: Any) -> Any:
    """pandas writes a column of integers as floats once it has a gap."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def row_constraint(own: dict[str, Any]) -> Constraint | None:
    """The constraint that a row's "schema" or "regex" column gives."""
    if "schema" in own and "regex" in own:
        raise InputError("it has both a schema and a regex")
    return JsonSchema(own["schema"]) if "schema" in own else Regex(own["regex"]) if "regex" in own else None
