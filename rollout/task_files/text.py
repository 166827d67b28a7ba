"""Records from JSON Lines, JSON and CSV.

These do not go through Arrow, which would merge the rows' schemas, retype text such as "007", and refuse a whole
file for one bad row.
"""

from __future__ import annotations

import ast
import csv
import gzip
import json
import os
import re
import zlib
from collections.abc import Collection, Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from rollout.errors import InputError
from rollout.task_files.records import Record, folded

MAX_ROW_LENGTH = 64 * 2**20
_PIECE, _TITLE_LINES = 2**16, 50
_NOT_UTF8 = "it is not valid UTF-8"
_UNDECODED = re.compile("[\udc80-\udcff]")
_GAP = re.compile(r"[\s,]*")
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


def json_lines(path: Path, _: Collection[str]) -> Iterator[Record]:
    for number, line in enumerate(_lines(path), 1):
        if text := line.lstrip("\ufeff").strip():  # files that were joined have a mark each
            try:
                yield Record("line", number, _columns(json.loads(text), text))
            except (ValueError, RecursionError) as error:
                yield Record("line", number, _NOT_UTF8 if _is_undecoded(text) else _not_json(error))


def json_values(path: Path, wanted: Collection[str]) -> Iterator[Record]:
    """A .json file: an array of objects, or objects one after the other."""
    pieces = _pieces(path, _PIECE)
    text = next((piece for piece in pieces if piece.strip()), "").lstrip()
    if text.startswith("[") or text.strip() == "{":
        return _values(path, text, pieces)
    return json_lines(path, wanted)


def _values(path: Path, text: str, pieces: Iterator[str]) -> Iterator[Record]:
    decoder, in_array = json.JSONDecoder(), text.startswith("[")
    at = int(in_array)
    for number in count(1):
        while True:
            at = _GAP.match(text, at).end()  # type: ignore[union-attr]
            if in_array and text.startswith("]", at):
                if any(piece.strip() for piece in chain([text[at + 1 :]], pieces)):
                    raise InputError(f"{path} goes on after its array; JSON Lines belong in a .jsonl file")
                return
            try:
                value, end = decoder.raw_decode(text, at)
                break
            except (ValueError, RecursionError) as error:
                rest = text[at:]
                more = _at_least(pieces, max(len(rest), _PIECE)) if len(rest) < MAX_ROW_LENGTH else ""
                if not (more or rest or in_array):
                    return
                if not more:  # where the next row starts is unknown, so this cannot be a bad row
                    raise InputError(f"{path}, row {number}: {_not_json(error)}") from None
                text, at = rest + more, 0
        yield Record("row", number, _columns(value, text[at:end]))
        at = end


def table(path: Path, wanted: Collection[str]) -> Iterator[Record]:
    """The header is the first line that names a wanted column, and it shows the separator. Cells stay text."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LENGTH))
    lines = _lines(path)
    above, separator, header = _header(path, lines, wanted)
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # typed as "a, b, c"
    header = [name.lstrip(" ") for name in header] if spaced else header
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=spaced)
    while True:
        number = above + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = f"its quotes do not pair up: {error}"
            if above + reader.line_num > number:  # the quote has swallowed other rows
                raise InputError(f"{path}, line {number}: {cause}") from None
            yield Record("line", number, cause)
        else:
            if "".join(cells).strip() and [cell.lstrip("\ufeff") for cell in cells] != header:
                yield Record("line", number, _cells(header, cells, separator))


def _header(path: Path, lines: Iterator[str], wanted: Collection[str]) -> tuple[int, str, list[str]]:
    first = ""
    for number, line in enumerate(islice(lines, _TITLE_LINES), 1):
        first = first or line.strip()
        readings = [(mark, next(csv.reader([line], delimiter=mark))) for mark in ",;\t|"]
        if fitting := [(mark, names) for mark, names in readings if any(folded(name) in wanted for name in names)]:
            separator, header = max(fitting, key=lambda reading: len(reading[1]))
            if twice := [name for name in header if name.strip() and header.count(name) > 1]:
                raise InputError(f"{path} has two columns called {twice[0]!r}")
            return number, separator, header
    cause = _NOT_UTF8 if _is_undecoded(first) else f"it starts with {first!r:.200}" if first else "it is empty"
    raise InputError(f"{path} has no header with a column called {' or '.join(map(repr, sorted(wanted)))}: {cause}")


def _cells(header: list[str], cells: list[str], separator: str) -> dict[str, Any] | str:
    if any(map(_is_undecoded, cells)):
        return _NOT_UTF8
    if "".join(header[len(cells) :] + cells[len(header) :]).strip():
        hint = f"; a cell with a {separator!r} in it needs quotes" * (len(cells) > len(header))
        return f"it has {len(cells)} cells, and the header has {len(header)}{hint}"
    values: dict[str, Any] = {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
    for name, cell in values.items():
        if _MESSAGES.match(cell):
            try:  # pandas writes a list as Python does
                values[name] = ast.literal_eval(cell) if cell.startswith("[{'") else json.loads(cell)
            except (ValueError, SyntaxError, TypeError, RecursionError) as error:
                return f"its {name!r} starts like chat messages, but {_not_json(error)}"
    return values


def _columns(value: Any, text: str) -> dict[str, Any] | str:
    return _NOT_UTF8 if _is_undecoded(text) else value if isinstance(value, dict) else "it is not a JSON object"


def _not_json(error: Exception) -> str:
    return f"it is not valid JSON: {getattr(error, 'msg', error)}"


def _is_undecoded(text: str) -> bool:
    return not text.isascii() and bool(_UNDECODED.search(text))


def _at_least(pieces: Iterator[str], length: int) -> str:
    taken = []
    while length > 0 and (piece := next(pieces, "")):
        taken.append(piece)
        length -= len(piece)
    return "".join(taken)


def _lines(path: Path) -> Iterator[str]:
    for number, line in enumerate(_pieces(path, MAX_ROW_LENGTH), 1):
        if len(line) == MAX_ROW_LENGTH:
            raise InputError(f"{path}, line {number}: a line may have at most {MAX_ROW_LENGTH} characters")
        yield line


def _pieces(path: Path, length: int) -> Iterator[str]:
    """Lines, cut at that length. Undecodable bytes become surrogates, so that only their own row is refused."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            written = os.fstat(file.fileno()).st_mtime_ns if path.is_file() else None
            while True:
                piece = file.readline(length)
                if written and os.fstat(file.fileno()).st_mtime_ns != written:
                    raise InputError(f"{path} was changed while it was being read")
                if not piece:
                    return
                yield piece
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
