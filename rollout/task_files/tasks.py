"""Turns records into tasks."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from rollout.columns import folded, is_blank
from rollout.constraints import Constraint, JsonSchema, Regex
from rollout.errors import InputError, RolloutError
from rollout.images.messages import IMAGE_COLUMNS, column_images
from rollout.task_files.arrow import without_filled_nulls
from rollout.task_files.records import Record, first_rows
from rollout.task_files.sources import Source
from rollout.task_files.tables import with_messages
from rollout.task_files.templates import PromptTemplate, TemplateText
from rollout.types import Task

CONSTRAINT_COLUMNS = ("schema", "regex", "constraint")
_OWN_COLUMNS = ("prompt", "id", "budget", *CONSTRAINT_COLUMNS)
_WHOLE = re.compile(r"\d{1,15}(\.00?|(\.\d+)?[eE]\+?\d\d?)?")  # "1.000" may be one or a thousand


class BadRow(NamedTuple):
    task_id: str
    cause: str


class RowFormat:
    """`columns` renames: {"prompt": "question"} reads the prompt from "question". A template sees both names."""

    def __init__(self, columns: Mapping[str, str] | None = None, template: TemplateText | None = None) -> None:
        self.renames = {new: folded(old) for new, old in (columns or {}).items()}
        self.template = None if template is None else PromptTemplate(template)
        olds = {folded(new): old for new, old in self.renames.items()}
        self._replaced = {*olds, *olds.values()}
        needed = map(folded, (self.template.names or IMAGE_COLUMNS) if self.template else ["prompt"])
        self.prompt_columns = {olds.get(name, name) for name in needed}

    def split(self, record: Record) -> tuple[dict[str, Any], dict[str, Any]]:
        """A row's own columns, in any letter case and without the empty ones, and its other columns."""
        if isinstance(record.values, str):
            raise InputError(record.values)
        names = [(key.strip(), key) for key in record.values if folded(key) not in self._replaced]
        names += [(new, key) for new, old in self.renames.items() for key in record.values if folded(key) == old]
        own: dict[str, Any] = {}
        columns: dict[str, Any] = {}
        for name, key in names:
            value, is_own = record.values[key], name.lower() in _OWN_COLUMNS
            if is_own and is_blank(value):
                continue
            into, name = (own, name.lower()) if is_own else (columns, name)
            if name in into:
                raise InputError(f'it has two columns called "{name}"')
            into[name] = without_filled_nulls(value) if is_own else value
        return own, columns

    def has_id(self, record: Record) -> bool:
        with suppress(InputError, RecursionError):
            return "id" in self.split(record)[0]
        return False

    def prompt(self, record: Record, own: dict[str, Any], columns: dict[str, Any]) -> Any:
        if self.template and isinstance(record.values, dict):
            if not self.template.names and not column_images(columns):
                raise InputError("it has no image, so prompt_template needs a column in double braces, as {{ text }}")
            return self.template.render(record.values | columns | own)
        if "prompt" not in own:
            (name,) = self.prompt_columns
            raise InputError(f'its "{name}" is missing or empty; its columns are {list(record.values)!r:.200}')
        if not isinstance(own["prompt"], str | list):
            raise InputError(f"a prompt is a string or a list of chat messages, not {own['prompt']!r:.80}")
        return with_messages("prompt", own["prompt"])


def read_tasks(
    source: Source, constraint: Constraint | None, budget: int, form: RowFormat | None = None
) -> Iterator[Task | BadRow]:
    """One item for each row that is not blank. A row's own settings beat the arguments, and its id its index.

    Raises at once if the source does not hold prompts at all.
    """
    form = form or RowFormat()
    records = source.records(form.prompt_columns)
    first = first_rows(records, lambda record: record.values)  # if none of these is a prompt, the source is refused
    tasks = _tasks(chain(first, records), constraint, budget, form, "row-" * any(map(form.has_id, first)))
    bad: list[BadRow] = []
    for row in islice(tasks, len(first)):
        if isinstance(row, Task):
            _check_renames(source, first, form)
            return chain(bad, [row], tasks)
        bad.append(row)
    if not bad:
        raise InputError(f"{source.name} has no rows")
    readable = any(isinstance(record.values, dict) for record in first)
    hint = (
        "`columns` and `prompt_template` make prompts of other columns"
        if readable
        else "A file is UTF-8 JSON Lines, unless its name ends in .json, .csv, .tsv, .parquet or .tar"
    )
    raise InputError(f"{source.name} has no usable row among its first {len(bad)}; {bad[0].cause}. {hint}")


def _check_renames(source: Source, records: list[Record], form: RowFormat) -> None:
    present = dict.fromkeys(
        folded(key) for record in records if isinstance(record.values, dict) for key in record.values
    )
    if absent := [old for old in form.renames.values() if old not in present]:
        raise InputError(f"{source.name} has no column {absent[0]!r} to rename; it has {list(present)!r:.300}")


def _tasks(
    records: Iterator[Record], constraint: Constraint | None, budget: int, form: RowFormat, prefix: str
) -> Iterator[Task | BadRow]:
    """`prefix` keeps the index of a row without an id from being another row's id."""
    places: dict[str, str] = {}
    for index, record in enumerate(records):
        task_id, place = record.key or f"{prefix}{index}", f"{record.unit} {record.number}"
        try:
            own, columns = form.split(record)
            task_id = _task_id(own.get("id", task_id))
            if places.setdefault(task_id, place) != place:
                raise InputError(f"its id is that of {places[task_id]} too")
            prompt = form.prompt(record, own, columns)
            yield Task(prompt, row_constraint(own) or constraint, _budget(own.get("budget", budget)), task_id, columns)
        except RolloutError as error:
            yield BadRow(task_id, f"{place}: {error}")
        except RecursionError:
            yield BadRow(task_id, f"{place}: it is nested too deeply")


def _task_id(value: Any) -> str:
    if not (isinstance(value, str) or type(value) in (int, float)) or not str(value).strip().isprintable():
        raise InputError(f"an id is a number or a string without control characters, not {value!r:.80}")
    # pandas writes a column of integers as floats once it has a gap.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _budget(value: Any) -> int:
    if not _WHOLE.fullmatch(str(value).strip()) or not float(value).is_integer():
        raise InputError(f"a budget is a whole number of tokens, not {value!r:.80}")
    return int(float(value))


def row_constraint(row: Mapping[str, Any]) -> Constraint | None:
    """The constraint that a row's "schema", "regex" or "constraint" column gives."""
    given = [name for name in CONSTRAINT_COLUMNS if not is_blank(row.get(name))]
    if len(given) > 1:
        raise InputError(f"it has more than one constraint: {', '.join(given)}")
    kinds: dict[str, Any] = {"schema": JsonSchema, "regex": Regex, "constraint": Constraint.from_json}
    return kinds[given[0]](row[given[0]]) if given else None
