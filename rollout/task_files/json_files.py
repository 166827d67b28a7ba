"""Records from JSON Lines and JSON.

These do not go through Arrow, which would merge the rows' schemas, and refuse a whole file for one bad row. Nor
through ijson, which ends at a NaN or a large integer.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, count, islice, pairwise
from typing import Any

from rollout.errors import InputError
from rollout.task_files.records import Record
from rollout.task_files.text import MAX_ROW_LENGTH, File, read_lines, read_pieces

_PIECE, _FIRST_LINES = 2**16, 50
_GAP = re.compile(r"[\s,\ufeff]*")
_GOES_ON = re.compile(r'\s*["}\],]')  # a line that can only be the rest of an object


def json_lines(path: File, _: Collection[str]) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path), 1):
        if text := line.lstrip("\ufeff").strip():  # files that were joined have a mark each
            try:
                yield Record("line", number, _columns(json.loads(text)))
            except (ValueError, RecursionError) as error:
                yield Record("line", number, not_json(error))


def json_values(path: File, wanted: Collection[str]) -> Iterator[Record]:
    """A .json file: an array of objects, or objects one after the other."""
    pieces = read_pieces(path, _PIECE)
    text = next((piece for piece in pieces if piece.strip()), "").lstrip()
    first = [text, *islice(pieces, _FIRST_LINES)]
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
                    raise InputError(f"{path}, row {number}: {not_json(error)}") from None
                text, at = rest + more, 0
        yield Record("row", number, _columns(value))
        at = end


def _columns(value: Any) -> dict[str, Any] | str:
    if not isinstance(value, dict):
        return "it is not a JSON object"
    if value and all(isinstance(cells, dict) and cells and all(map(str.isdecimal, cells)) for cells in value.values()):
        return 'it is a whole table, column by column; in pandas, save it with orient="records"'
    return value


def not_json(error: Exception) -> str:
    return f"it is not valid JSON: {getattr(error, 'msg', error)}"


def _at_least(pieces: Iterator[str], length: int) -> str:
    taken = []
    while length > 0 and (piece := next(pieces, "")):
        taken.append(piece)
        length -= len(piece)
    return "".join(taken)
