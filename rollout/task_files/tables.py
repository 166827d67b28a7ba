"""Records from CSV and TSV. They do not go through Arrow, which would retype text such as "007"."""

from __future__ import annotations

import ast
import csv
import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice, tee
from typing import Any, NamedTuple

from rollout.columns import Cell, folded, is_blank, spelled
from rollout.errors import InputError
from rollout.task_files.json_files import not_json
from rollout.task_files.records import Record
from rollout.task_files.text import MAX_ROW_LENGTH, File, read_lines, suffix

_TITLE_LINES = 50
_UNSURE = re.compile(r"-?\d{1,3},\d{3}")  # where semicolons separate, a comma may be a decimal one
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


def table(path: File, wanted: Collection[str]) -> Iterator[Record]:
    """Cells stay text, but for empty ones and chat messages."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LENGTH))
    lines = read_lines(path)
    first = list(islice(lines, _TITLE_LINES))
    above, separator, header = _header(path, first, wanted)
    if twice := [name for name in header if name.strip() and header.count(name) > 1]:
        raise InputError(f"{path} has two columns called {twice[0]!r}")
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # typed as "a, b, c"
    header = [name.lstrip(" ") for name in header] if spaced else header
    names, sorted_names = dict.fromkeys(header), sorted(map(folded, header))
    lines, raw_lines = tee(chain(first[above:], lines))
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=spaced)
    while True:
        number, cells, cause = above + reader.line_num + 1, [], ""
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = f"its quotes do not pair up: {error}"
        raw = list(islice(raw_lines, above + reader.line_num + 1 - number))
        if len(raw) > 1 and separator == "\t" and raw[0].count("\t") == raw[-1].count("\t") == len(header) - 1 > 0:
            cause = "its quote may start a cell of several lines, or be text in one row; save the file as CSV"
        if cause and len(raw) > 1:  # the quote has swallowed other rows
            raise InputError(f"{path}, line {number}: {cause}")
        unmarked = [cell.lstrip("\ufeff") for cell in cells]
        if sorted(map(folded, unmarked)) == sorted_names:  # files that were joined have a header each
            header = [spelled(name, names) for name in unmarked]
        elif cause or "".join(cells).strip():
            yield Record("line", number, cause or _cells(header, cells, separator))


class _Header(NamedTuple):
    end: int  # its last line
    separator: str
    names: list[str]

    @property
    def width(self) -> int:
        return max(place for place, name in enumerate(self.names) if name.strip())


def _header(path: File, lines: list[str], wanted: Collection[str]) -> _Header:
    """The first row that names a wanted column, unless that is a title: a later one does too, and is wider."""
    found = []
    for mark in "\t,;|" if suffix(path) == ".tsv" else ",;\t|":
        reader, start = csv.reader(lines, delimiter=mark), 0
        for names in reader:
            if any(folded(name) in wanted for name in names):
                found.append((start, _Header(reader.line_num, mark, names)))
            start = reader.line_num
    if not found:
        first = "".join(lines).strip().partition("\n")[0]
        cause = f"it starts with {first!r:.200}" if first else "it is empty"
        raise InputError(f"{path} has no header with a column called {' or '.join(map(repr, sorted(wanted)))}: {cause}")
    found.sort(key=lambda item: (item[0], -len(item[1].names)))
    header = found[0][1]
    for start, other in found:
        same_table = other.separator == header.separator or len(header.names) == 1
        if same_table and start >= header.end and other.width > header.width:
            if "".join(lines[header.end : start]).replace(other.separator, "").strip():
                raise InputError(f"{path}: line {header.end} or {other.end} may be the header; delete what is above it")
            header = other
    return header


def _cells(header: list[str], cells: list[str], separator: str) -> dict[str, Any] | str:
    if "".join(header[len(cells) :] + cells[len(header) :]).strip():
        hint = f"; a cell with a {separator!r} in it needs quotes" * (len(cells) > len(header))
        return f"it has {len(cells)} cells, and the header has {len(header)}{hint}"

    def value(name: str, cell: str) -> Any:
        unsure = cell.startswith("[") or (separator == ";" and _UNSURE.fullmatch(cell.strip()))
        return None if is_blank(cell) else with_messages(name, Cell(cell)) if unsure else cell

    try:
        return {name: value(name, cell) for name, cell in zip(header, cells, strict=False) if name.strip()}
    except InputError as error:
        return str(error)


def with_messages(name: str, value: Any) -> Any:
    """The value, or the chat messages whose text it is."""
    if not (isinstance(value, str) and _MESSAGES.match(value)):
        return value
    try:  # pandas writes a list as Python does
        return ast.literal_eval(value) if value.startswith("[{'") else json.loads(value)
    except (ValueError, SyntaxError, TypeError, RecursionError) as error:
        raise InputError(f"its {name!r} starts like chat messages, but {not_json(error)}") from None
