"""Spells an automaton over characters in bytes: as UTF-8, or as the inside of a JSON string."""

from __future__ import annotations

from bisect import bisect_right
from enum import Enum, auto
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from rollout.constraints.languages.dfa import Dfa, Ints, TooLargeError, distinct_rows

MAX_BYTE_STATES = 200_000
ALL_BYTES = frozenset(range(256))
_SHORT_ESCAPES = {'"': '"', "\\": "\\", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}


class Spelling(Enum):
    UTF8 = auto()
    JSON = auto()  # a string's content with any escapes, and its closing quote, which counts as a character
    JSON_CANONICAL = auto()  # the same with only the escapes of json.dumps(ensure_ascii=False): one spelling each


class ByteDfa:
    """`table[state, columns[byte]]` is the next state, or -1. State 0 is the start."""

    def __init__(
        self, table: Ints, columns: Ints, accepting: NDArray[np.bool_], whole: Ints, follow: frozenset[int]
    ) -> None:
        self.table, self.columns, self.accepting = table, columns, accepting
        self.whole = whole  # 1 for a state between characters, 0 for one inside a character
        self.continues: NDArray[np.bool_] = np.asarray((table >= 0).any(axis=1))
        self.follow = np.zeros(256, np.bool_)  # the bytes that may come after a word
        self.follow[list(follow)] = True

    @cached_property
    def views(self) -> tuple[memoryview, int, list[int], bytes, bytes, bytes]:
        """The flat table, its width, columns, accepting, whole and continues, which are quick to index from Python."""
        flags = (self.accepting, self.whole, self.continues)
        accepting, whole, continues = (array.astype(np.uint8).tobytes() for array in flags)
        return self.table.ravel().data, self.table.shape[1], self.columns.tolist(), accepting, whole, continues


@lru_cache(maxsize=512)
def spell(dfa: Dfa, spelling: Spelling = Spelling.UTF8, follow: frozenset[int] = ALL_BYTES) -> ByteDfa:
    """The product of `dfa` with a decoder from bytes to its classes.

    A narrow `follow` spares the work on tokens that run from a word into something that cannot come next.
    """
    decoder, columns, reaches = _decoder(dfa.alphabet.starts, dfa.alphabet.classes, spelling)
    moves, accepting = dfa.table, dfa.accepting
    if spelling is not Spelling.UTF8:  # the closing quote is one more class, which leads to one more state
        moves = np.pad(moves, ((0, 1), (0, 1)), constant_values=-1)
        moves[:-1, -1] = np.where(accepting, len(dfa), -1)
        accepting = np.arange(len(moves)) == len(dfa)
    alive = (moves >= 0).astype(np.float32) @ reaches[:, : moves.shape[1]].T > 0
    alive[:, 0] = True
    states, phases = np.nonzero(alive)
    if len(states) > MAX_BYTE_STATES:
        raise TooLargeError(f"its automaton has more than {MAX_BYTE_STATES} states over bytes")
    numbers = np.full((len(moves) + 1, len(decoder)), -1, np.int32)
    numbers[states, phases] = np.arange(len(states))
    steps, here = decoder[phases], states[:, None]
    finished = numbers[moves[here, np.maximum(-2 - steps, 0)], 0]
    table = np.where(steps >= 0, numbers[here, np.maximum(steps, 0)], np.where(steps == -1, -1, finished))
    between = phases == 0
    table = np.ascontiguousarray(table, np.int32)
    return ByteDfa(table, columns, accepting[states] & between, between.astype(np.int32), follow)


@lru_cache(maxsize=256)
def _decoder(
    starts: tuple[int, ...], classes: tuple[int, ...], spelling: Spelling
) -> tuple[Ints, Ints, NDArray[np.float32]]:
    """A table over byte columns, each byte's column, and the classes that each state can still reach.

    An entry is a state inside a character (>= 1), -1 for an invalid byte, or -2 - c when class c is complete.
    """
    builder = _DecoderBuilder(starts, classes)
    root = builder.utf8_root()
    quote = max(classes) + 1
    if spelling is not Spelling.UTF8:
        root = {byte: entry for byte, entry in root.items() if byte >= 0x20}
        root[ord('"')] = -2 - quote
        root[ord("\\")] = builder.escapes(canonical=spelling is Spelling.JSON_CANONICAL)
    table = np.full((len(builder.rows) + 1, 256), -1, np.int32)
    reaches = np.zeros((len(table), quote + 1), np.float32)
    for row, state in [*builder.rows.items(), (tuple(root.items()), 0)]:  # children come before their parents
        table[state, [byte for byte, _ in row]] = [entry for _, entry in row]
        for entry in {entry for _, entry in row} - {-1}:
            if entry < 0:
                reaches[state, -2 - entry] = 1
            else:
                np.maximum(reaches[state], reaches[entry], out=reaches[state])
    first, columns = distinct_rows(table.T)
    return table[:, first], columns, reaches


class _DecoderBuilder:
    """Builds the tree of all spellings from the leaves up, and shares equal subtrees."""

    def __init__(self, starts: tuple[int, ...], classes: tuple[int, ...]) -> None:
        self.starts, self.classes = starts, classes
        self.rows: dict[tuple[tuple[int, int], ...], int] = {}
        self.blocks: dict[object, int] = {}

    def state(self, row: dict[int, int]) -> int:
        entries = tuple((byte, entry) for byte, entry in row.items() if entry != -1)
        return self.rows.setdefault(entries, len(self.rows) + 1) if entries else -1

    def leaf(self, point: int) -> int:
        return -2 - self.classes[bisect_right(self.starts, point) - 1]

    def block(self, base: int, depth: int, digits: tuple[bytes, ...], low: int, high: int) -> int:
        """The entry for `depth` more digits added to `base`, of which the points in [low, high) are valid."""
        stop = base + len(digits) ** depth
        if stop <= low or base >= high:
            return -1
        if not depth:
            return self.leaf(base)
        uniform = (
            low <= base and stop <= high and bisect_right(self.starts, base) == bisect_right(self.starts, stop - 1)
        )
        key = (self.leaf(base), depth, digits) if uniform else (base, depth, digits, low, high)
        if key not in self.blocks:
            if uniform:
                self.blocks[key] = self.chain([b"".join(digits)] * depth, self.leaf(base))
            else:
                self.blocks[key] = self.state(self.digit_row(base, depth, digits, low, high))
        return self.blocks[key]

    def digit_row(self, base: int, depth: int, digits: tuple[bytes, ...], low: int, high: int) -> dict[int, int]:
        width = len(digits) ** (depth - 1)
        entries = [self.block(base + value * width, depth - 1, digits, low, high) for value in range(len(digits))]
        return {byte: entry for spellings, entry in zip(digits, entries, strict=True) for byte in spellings}

    def utf8_root(self) -> dict[int, int]:
        digits = tuple(bytes([0x80 + value]) for value in range(64))
        root = {byte: self.leaf(byte) for byte in range(0x80)}
        for lead in range(0xC2, 0xF5):
            depth, first, low = (
                (1, 0xC0, 0x80) if lead < 0xE0 else (2, 0xE0, 0x800) if lead < 0xF0 else (3, 0xF0, 0x10000)
            )
            root[lead] = self.block(
                (lead - first) * 64**depth, depth, digits, low, 0xD800 if lead == 0xED else 0x110000
            )
        return root

    def escapes(self, canonical: bool) -> int:
        """The state after a backslash."""
        row = {ord(letter): self.leaf(ord(character)) for character, letter in _SHORT_ESCAPES.items()}
        if canonical:
            controls = [-1 if chr(point) in _SHORT_ESCAPES else self.leaf(point) for point in range(0x20)]
            halves = [self.state(dict(zip(b"0123456789abcdef", controls[i : i + 16], strict=True))) for i in (0, 16)]
            row[ord("u")] = self.chain([b"0", b"0"], self.state(dict(zip(b"01", halves, strict=True))))
            return self.state(row)
        digits = tuple(bytes({*f"{value:x}{value:X}".encode()}) for value in range(16))
        first = self.digit_row(0, 4, digits, 0, 0x10000)
        after_d = self.digit_row(0xD000, 3, digits, 0, 0xD800)
        if self.starts[-1] <= 0x10000:  # surrogates come only in pairs, and only where all pairs are one class
            any_digit = b"".join(digits)
            pair = self.chain([any_digit] * 2 + [b"\\", b"u", b"dD", b"cdefCDEF"] + [any_digit] * 2, self.leaf(0x10000))
            after_d.update(dict.fromkeys(b"89abAB", pair))
        first.update(dict.fromkeys(b"dD", self.state(after_d)))
        return self.state({**row, ord("/"): self.leaf(ord("/")), ord("u"): self.state(first)})

    def chain(self, choices: list[bytes], entry: int) -> int:
        for choice in reversed(choices):
            entry = self.state(dict.fromkeys(choice, entry))
        return entry
