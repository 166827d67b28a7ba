"""Records from JSON Lines, JSON and CSV.

These do not go through Arrow, which would merge the rows' schemas, retype text such as "007", and refuse a whole
file for one bad row. Nor through ijson, which ends at a NaN, a byte that is not UTF-8, or a large integer.
"""

from __future__ import annotations

import ast
import csv
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from itertools import chain, count, islice, pairwise, tee
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from rollout.columns import Cell, folded, is_blank, spelled
from rollout.errors import InputError
from rollout.task_files.records import Record

File: TypeAlias = Path | str  # a string is the URL of a dataset's file

MAX_ROW_LENGTH = 64 * 2**20
_PIECE, _TITLE_LINES = 2**16, 50
_NOT_UTF8 = "it is not valid UTF-8"
_UNDECODED = re.compile("[\udc80-\udcff]")
_GAP = re.compile(r"[\s,\ufeff]*")
_GOES_ON = re.compile(r'\s*["}\],]')  # a line that can only be the rest of an object
_UNSURE = re.compile(r"-?\d{1,3},\d{3}")  # where semicolons separate, a comma may be a decimal one
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


def suffix(path: File) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def json_lines(path: File, _: Collection[str]) -> Iterator[Record]:
    for number, line in enumerate(_lines(path), 1):
        if text := line.lstrip("\ufeff").strip():  # files that were joined have a mark each
            try:
                yield Record("line", number, _columns(json.loads(text), text))
            except (ValueError, RecursionError) as error:
                yield Record("line", number, _NOT_UTF8 if _is_undecoded(text) else _not_json(error))


def json_values(path: File, wanted: Collection[str]) -> Iterator[Record]:
    """A .json file: an array of objects, or objects one after the other."""
    pieces = _pieces(path, _PIECE)
    text = next((piece for piece in pieces if piece.strip()), "").lstrip()
    first = [text, *islice(pieces, _TITLE_LINES)]
    if text.startswith("[") or any(a.endswith("\n") and _GOES_ON.match(b) for a, b in pairwise(first)):
        return _values(path, "".join(first), pieces)
    return json_lines(path, wanted)


def _values(path: File, text: str, pieces: Iterator[str]) -> Iterator[Record]:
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


def table(path: File, wanted: Collection[str]) -> Iterator[Record]:
    """Cells stay text, but for empty ones and chat messages."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LENGTH))
    lines = _lines(path)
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


READERS: dict[str, Callable[[File, Collection[str]], Iterator[Record]]] = {
    ".jsonl": json_lines,
    ".json": json_values,
    ".csv": table,
    ".tsv": table,
}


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
        cause = _NOT_UTF8 if _is_undecoded(first) else f"it starts with {first!r:.200}" if first else "it is empty"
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
    if any(map(_is_undecoded, cells)):
        return _NOT_UTF8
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
        raise InputError(f"its {name!r} starts like chat messages, but {_not_json(error)}") from None


def _columns(value: Any, text: str) -> dict[str, Any] | str:
    if _is_undecoded(text):
        return _NOT_UTF8
    if not isinstance(value, dict):
        return "it is not a JSON object"
    if value and all(isinstance(cells, dict) and cells and all(map(str.isdecimal, cells)) for cells in value.values()):
        return 'it is a whole table, column by column; in pandas, save it with orient="records"'
    return value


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


def _lines(path: File) -> Iterator[str]:
    for number, line in enumerate(_pieces(path, MAX_ROW_LENGTH), 1):
        if len(line) == MAX_ROW_LENGTH:
            raise InputError(f"{path}, line {number}: a line may have at most {MAX_ROW_LENGTH} characters")
        yield line


def _pieces(path: File, length: int) -> Iterator[str]:
    """Lines, cut at that length. Undecodable bytes become surrogates, so that only their own row is refused."""
    try:
        with _opened(path) as raw:
            data = gzip.GzipFile(fileobj=raw) if str(path).lower().endswith(".gz") else raw
            file = io.TextIOWrapper(data, "utf-8-sig", "surrogateescape")
            written = os.fstat(file.fileno()).st_mtime_ns if isinstance(path, Path) and path.is_file() else None
            while True:
                piece = file.readline(length)
                if written and os.fstat(file.fileno()).st_mtime_ns != written:
                    raise InputError(f"{path} was changed while it was being read")
                if not piece:
                    return
                yield piece
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _opened(path: File) -> Any:
    if isinstance(path, Path):
        return path.open("rb")
    import fsspec  # type: ignore[import-untyped]

    return fsspec.open(path)
