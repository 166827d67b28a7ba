"""Parses a pattern into a small tree, with Python's own parser so that the two cannot disagree.

This is the one place that uses `re._parser` and `re._compiler` (Python 3.11 to 3.14).
"""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, lru_cache
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any, TypeAlias

import numpy as np

from rollout.constraints.languages import charsets
from rollout.constraints.languages.charsets import ANY, CharSet
from rollout.errors import ConstraintError

MAX_PATTERN_LENGTH = 100_000


@dataclass(frozen=True)
class Chars:
    chars: CharSet


@dataclass(frozen=True)
class Concat:
    parts: tuple[Node, ...]


@dataclass(frozen=True)
class Either:
    options: tuple[Node, ...]


@dataclass(frozen=True)
class Loop:
    body: Node
    least: int
    most: int | None


@dataclass(frozen=True)
class Look:
    body: Node
    ahead: bool
    positive: bool


Node: TypeAlias = Chars | Concat | Either | Loop | Look

ANYTHING = Loop(Chars(ANY), 0, None)
START = Look(Chars(ANY), ahead=False, positive=False)
END = Look(Chars(ANY), ahead=True, positive=False)
END_OF_LAST_LINE = Look(Concat((Loop(Chars(charsets.of("\n")), 0, 1), END)), ahead=True, positive=True)


class Dialect(Enum):
    """JSON Schema's patterns are ECMAScript's, but Python validators run them with `re`."""

    PYTHON = auto()
    BOTH = auto()  # matches only what both would match
    EITHER = auto()  # matches all that either would match

    def negated(self) -> Dialect:
        return {Dialect.BOTH: Dialect.EITHER, Dialect.EITHER: Dialect.BOTH}.get(self, self)


_REFUSED = {
    "GROUPREF": "a backreference is not regular",
    "GROUPREF_EXISTS": "a conditional group is not supported",
    "ATOMIC_GROUP": "an atomic group is not supported",
    "POSSESSIVE_REPEAT": "a possessive quantifier is not supported",
}
_ECMA_SPACE = charsets.union(charsets.of("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"), (0x2000, 0x200B))


def parts_of(node: Node) -> tuple[Node, ...]:
    return node.parts if isinstance(node, Concat) else (node,)


def parse(pattern: str, dialect: Dialect = Dialect.PYTHON) -> Node:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise ConstraintError(f"it is longer than {MAX_PATTERN_LENGTH} characters")
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            parsed = _parser.parse(pattern if dialect is Dialect.PYTHON else _from_ecmascript(pattern))
        return _sequence(parsed, parsed.state.flags, dialect)
    except ConstraintError:
        raise
    except (re.error, OverflowError, ValueError) as error:
        raise ConstraintError(f"it is not a valid regular expression: {error}") from None
    except RecursionError:
        raise ConstraintError("its groups are nested too deeply") from None


def _from_ecmascript(pattern: str) -> str:
    """Rewrites the syntax that only ECMAScript has: named groups, Unicode properties and the like."""
    in_class = False

    def rewrite(match: re.Match[str]) -> str:
        nonlocal in_class
        piece = match[0]
        if piece == "[^]" and not in_class:
            return r"[\s\S]"
        if piece.startswith("\\u{"):
            return f"\\U{int(piece[3:-1], 16):08x}"
        if len(piece) == 3 and piece.endswith("-"):  # after a class such as \w, a hyphen is itself
            return piece[:2] + "\\-"
        if piece in "[]":
            in_class = piece == "["
        elif piece.startswith("(") and not in_class:
            return "(?:"
        elif piece.startswith("\\c") and len(piece) == 3:
            return f"\\x{ord(piece[2]) % 32:02x}"
        elif piece.endswith("}") and len(piece) > 2:
            members = "".join(f"\\U{a:08x}-\\U{b - 1:08x}" for a, b in charsets.ranges(_property(piece)))
            return members if in_class else f"[{members}]"
        return piece

    pieces = r"\[\^\]|\\u\{[0-9a-fA-F]{1,6}\}|\\[dDsSwW]-|"
    return re.sub(pieces + r"\\[pP]\{[\w=]+\}|\\c[A-Za-z]|\\.|\(\?<[A-Za-z_]\w*>|[\[\]]", rewrite, pattern)


def _sequence(items: Any, flags: int, dialect: Dialect) -> Node:
    parts: list[Node] = []
    for code, value in items:
        parts += parts_of(_item(code, value, flags, dialect))
    return parts[0] if len(parts) == 1 else Concat(tuple(parts))


def _item(code: Any, value: Any, flags: int, dialect: Dialect) -> Node:
    match code.name:
        case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
            return Chars(_characters(code, tuple(value) if code.name == "IN" else value, flags, dialect))
        case "BRANCH":
            return Either(tuple(_sequence(option, flags, dialect) for option in value[1]))
        case "SUBPATTERN":
            _, added, removed, body = value
            return _sequence(body, _compiler._combine_flags(flags, added, removed), dialect)
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, most, body = value
            return Loop(_sequence(body, flags, dialect), least, None if most == _parser.MAXREPEAT else most)
        case "ASSERT" | "ASSERT_NOT":
            direction, body = value
            if direction < 0 and len(set(body.getwidth())) > 1:
                raise re.error("look-behind requires fixed-width pattern")
            positive = code.name == "ASSERT"
            return Look(_sequence(body, flags, dialect if positive else dialect.negated()), direction > 0, positive)
        case "AT":
            return _anchor(value.name, flags, dialect)
        case "FAILURE":
            return Chars(())
    raise ConstraintError(_REFUSED.get(code.name, f"{code.name} is not supported"))


def _anchor(name: str, flags: int, dialect: Dialect) -> Node:
    if name in ("AT_BEGINNING", "AT_END") and flags & re.MULTILINE:
        return Look(Chars(charsets.complement(charsets.of("\n"))), ahead=name == "AT_END", positive=False)
    if name.startswith("AT_BEGINNING"):
        return START
    if name.startswith("AT_END"):
        return END if name == "AT_END_STRING" or dialect is Dialect.BOTH else END_OF_LAST_LINE

    def word(ahead: bool, present: bool) -> Look:
        ((code, value),) = _parser.parse(r"\w")
        return Look(_item(code, value, flags & ~re.I, dialect if present else dialect.negated()), ahead, present)

    differ = name == "AT_BOUNDARY"
    sides = Either(tuple(Concat((word(False, left), word(True, left != differ))) for left in (False, True)))
    if differ or re.fullmatch(r"\B", ""):  # before Python 3.14, \B does not match in an empty string
        return sides
    return Concat((sides, Either((Look(Chars(ANY), False, True), Look(Chars(ANY), True, True)))))


@lru_cache(maxsize=4096)
def _characters(code: Any, value: Any, flags: int, dialect: Dialect) -> CharSet:
    python = _members(code, value, flags, ecmascript=False)
    if dialect is Dialect.PYTHON:
        return python
    combine = charsets.intersection if dialect is Dialect.BOTH else charsets.union
    return combine(python, _members(code, value, flags, ecmascript=True))


def _members(code: Any, value: Any, flags: int, ecmascript: bool) -> CharSet:
    if code.name == "ANY":
        return (
            ANY if flags & re.DOTALL else charsets.complement(charsets.of("\n\r\u2028\u2029" if ecmascript else "\n"))
        )
    if flags & re.IGNORECASE:
        return _ask_re(code, value, flags)
    match code.name:
        case "LITERAL":
            return (value, value + 1)
        case "NOT_LITERAL":
            return charsets.complement((value, value + 1))
        case "RANGE":
            return (value[0], value[1] + 1)
        case "CATEGORY" if ecmascript and "SPACE" in value.name:
            return charsets.complement(_ECMA_SPACE) if "NOT" in value.name else _ECMA_SPACE
        case "CATEGORY":
            return _ask_re(_parser.IN, ((code, value),), re.ASCII if ecmascript or flags & re.ASCII else re.UNICODE)
    members = charsets.union(
        *(_members(kind, item, flags, ecmascript) for kind, item in value if kind.name != "NEGATE")
    )
    return charsets.complement(members) if value[0][0].name == "NEGATE" else members


@lru_cache(maxsize=1024)
def _ask_re(code: Any, value: Any, flags: int) -> CharSet:
    """The characters that one item matches, found by running it on all of them."""
    state = _parser.State()
    state.flags = flags
    item = _parser.SubPattern(state, [(code, value)])
    runs = _compiler.compile(_parser.SubPattern(state, [(_parser.MAX_REPEAT, (1, _parser.MAXREPEAT, item))]))
    return charsets.from_ranges(match.span() for match in runs.finditer(_all_characters()))


@lru_cache(maxsize=64)
def _property(escape: str) -> CharSet:
    import regex

    try:
        return charsets.from_ranges(match.span() for match in regex.finditer(escape + "+", _all_characters()))
    except regex.error:
        raise re.error(f"unknown property {escape}") from None


@cache
def _all_characters() -> str:
    return np.arange(charsets.LIMIT, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
