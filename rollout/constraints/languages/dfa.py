"""Minimal deterministic automata over characters, closed under intersection, union and complement."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from rollout.constraints.languages import charsets
from rollout.constraints.languages.charsets import CharSet
from rollout.errors import ConstraintError

MAX_STATES = 20_000

S = TypeVar("S", bound=Hashable)
Ints = NDArray[np.int32]


class TooLargeError(ConstraintError):
    """An automaton grew past its limit."""


class Alphabet:
    """Classes of characters. Those from `starts[i]` up to the next start are in class `classes[i]`."""

    def __init__(self, starts: Ints, classes: Ints) -> None:
        changes = np.concatenate([[True], classes[1:] != classes[:-1]])
        self.starts: tuple[int, ...] = tuple(starts[changes].tolist())
        self.classes: tuple[int, ...] = tuple(classes[changes].tolist())
        self.size = max(self.classes) + 1

    @classmethod
    def separating(cls, sets: Sequence[CharSet]) -> tuple[Alphabet, list[list[int]]]:
        """The coarsest alphabet in which each set is a union of classes, and those classes for each set."""
        starts = np.array(sorted({0}.union(*sets) - {charsets.LIMIT}), np.int32)
        inside = np.array([np.searchsorted(chars, starts, "right") % 2 for chars in [(), *sets]], np.uint8)
        first, classes = distinct_rows(inside.T)
        return cls(starts, classes), [np.flatnonzero(row).tolist() for row in inside[1:, first]]

    def classes_at(self, points: Ints) -> Ints:
        return np.array(self.classes, np.int32)[np.searchsorted(self.starts, points, "right") - 1]

    def class_of(self, point: int) -> int:
        return self.classes[bisect_right(self.starts, point) - 1]


class Dfa:
    """`table[state, class]` is the next state, or -1. State 0 is the start.

    The constructor minimises and numbers canonically, so automata of the same language compare equal.
    """

    def __init__(self, alphabet: Alphabet, table: Ints, accepting: NDArray[np.bool_]) -> None:
        table, self.accepting = _minimise(table, accepting)
        first, merged = distinct_rows(table.T)
        self.alphabet = Alphabet(np.array(alphabet.starts), merged[list(alphabet.classes)])
        self.table: Ints = np.ascontiguousarray(table[:, first])
        self._key = (self.alphabet.starts, self.alphabet.classes, self.table.tobytes(), self.accepting.tobytes())
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dfa) and self._key == other._key

    def __len__(self) -> int:
        return len(self.table)

    @property
    def empty(self) -> bool:
        return not self.accepting.any()

    @cached_property
    def _rows(self) -> list[list[int]]:
        """The table with a last row for state -1."""
        return [*self.table.tolist(), [-1] * self.alphabet.size]

    def matches(self, string: str) -> bool:
        state = 0
        for character in string:
            state = self._rows[state][self.alphabet.class_of(ord(character))]
        return state >= 0 and bool(self.accepting[state])

    def examples(self, least: int = 0) -> Iterator[str]:
        """Some of the shortest words that have at least `least` characters, without control characters."""
        others = [point for start in self.alphabet.starts for point in (start, start + 1) if 0xA0 <= point < 0x110000]
        points = dict.fromkeys([*range(0x7E, 0x1F, -1), *(point for point in others if not 0xD800 <= point < 0xE000)])
        symbols = [(chr(point), self.alphabet.class_of(point)) for point in points]
        layer = {0: [""]}
        for length in range(least + len(self) + 2):
            longer: dict[int, list[str]] = {}
            for state, words in layer.items():
                if self.accepting[state] and length >= least:
                    yield from words
                for symbol, index in symbols:
                    if (target := self._rows[state][index]) >= 0 and len(longer.setdefault(target, [])) < 256:
                        longer[target] += [word + symbol for word in words]
            layer = longer

    def __and__(self, other: Dfa) -> Dfa:
        return _product(self, other, True)

    def __sub__(self, other: Dfa) -> Dfa:
        return _product(self, other, False)

    def __or__(self, other: Dfa) -> Dfa:
        return ~(~self - other)

    def __invert__(self) -> Dfa:
        return EVERYTHING - self


def explore(
    alphabet: Alphabet,
    start: S,
    successors: Callable[[S], Iterable[S | None]],
    accepts: Callable[[S], bool],
    limit: int = MAX_STATES,
) -> Dfa:
    """The automaton of a state machine. `successors` gives a state, or None, for each class of the alphabet."""
    states, numbers, table = [start], {start: 0}, []
    for state in states:
        for target in successors(state):
            if target is not None and target not in numbers:
                numbers[target] = len(states)
                states.append(target)
            table.append(-1 if target is None else numbers[target])
        if len(states) > limit:
            raise TooLargeError(f"its automaton has more than {limit} states")
    accepting = np.array([accepts(state) for state in states])
    return Dfa(alphabet, np.array(table, np.int32).reshape(len(states), -1), accepting)


def of_words(words: Iterable[str]) -> Dfa:
    """The automaton of a finite set of strings."""
    whole = set(words)
    prefixes = {word[:length] for word in whole for length in range(len(word) + 1)}
    alphabet, symbols = symbol_alphabet(sorted(set("".join(whole))))
    return explore(
        alphabet,
        "",
        lambda seen: [seen + s if s and seen + s in prefixes else None for s in symbols],
        whole.__contains__,
        limit=5 * MAX_STATES,
    )


def symbol_alphabet(characters: Sequence[str]) -> tuple[Alphabet, list[str]]:
    """An alphabet with a class for each character, and each class's character ("" for all the others)."""
    alphabet, members = Alphabet.separating([charsets.of(c) for c in characters])
    symbols = [""] * alphabet.size
    for character, (index,) in zip(characters, members, strict=True):
        symbols[index] = character
    return alphabet, symbols


def distinct_rows(matrix: NDArray[np.generic]) -> tuple[Ints, Ints]:
    """Where each distinct row first stands, and each row's number among them."""
    numbers: dict[bytes, int] = {}
    labels = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in matrix], np.int32)
    return np.unique(labels, return_index=True)[1].astype(np.int32), labels


@lru_cache(maxsize=1024)
def _product(left: Dfa, right: Dfa, wanted: bool) -> Dfa:
    """The words of `left` on which `right` answers `wanted`."""
    starts = np.union1d(left.alphabet.starts, right.alphabet.starts).astype(np.int32)
    both = np.stack([left.alphabet.classes_at(starts), right.alphabet.classes_at(starts)], axis=1)
    first, classes = distinct_rows(both)
    pairs, rows, other_rows = both[first].tolist(), left._rows, right._rows

    def successors(state: tuple[int, int]) -> list[tuple[int, int] | None]:
        row, other = rows[state[0]], other_rows[state[1]]
        return [None if row[a] < 0 or (wanted and other[b] < 0) else (row[a], other[b]) for a, b in pairs]

    def accepts(state: tuple[int, int]) -> bool:
        return bool(left.accepting[state[0]]) and (state[1] >= 0 and bool(right.accepting[state[1]])) == wanted

    return explore(Alphabet(starts, classes), (0, 0), successors, accepts)


def _minimise(table: Ints, accepting: NDArray[np.bool_]) -> tuple[Ints, NDArray[np.bool_]]:
    """Hopcroft's partition refinement, then breadth-first numbering without the dead state."""
    dead = len(table)
    rows = [*np.where(table < 0, dead, table).tolist()]
    sources: list[list[tuple[int, int]]] = [[] for _ in range(dead + 1)]
    for state, row in enumerate(rows):
        for symbol, target in enumerate(row):
            if target != dead:
                sources[target].append((symbol, state))
    final = set(np.flatnonzero(accepting).tolist())
    live, queue = set(final), list(final)
    for state in queue:
        fresh = {source for _, source in sources[state]} - live
        live |= fresh
        queue += fresh
    if 0 not in live:
        return np.full((1, table.shape[1]), -1, np.int32), np.zeros(1, np.bool_)

    blocks = [block for block in (final, live - final) if block]
    block_of = {state: index for index, block in enumerate(blocks) for state in block}
    waiting = list(range(len(blocks)))
    while waiting:
        symbols_into: dict[int, int] = {}
        for target in blocks[waiting.pop()]:
            for symbol, source in sources[target]:
                symbols_into[source] = symbols_into.get(source, 0) | 1 << symbol
        alike: dict[tuple[int, int], set[int]] = {}
        for source, symbols in symbols_into.items():
            alike.setdefault((block_of[source], symbols), set()).add(source)
        for part in alike.values():
            index = block_of[next(iter(part))]
            if len(part) < len(blocks[index]):
                blocks[index] -= part
                if len(part) > len(blocks[index]):
                    blocks[index], part = part, blocks[index]
                block_of.update(dict.fromkeys(part, len(blocks)))
                waiting.append(len(blocks))
                blocks.append(part)

    kept, numbers = [0], {block_of[0]: 0}
    for state in kept:
        for target in rows[state]:
            if target in live and block_of[target] not in numbers:
                numbers[block_of[target]] = len(kept)
                kept.append(target)
    renamed = np.array([numbers.get(block_of.get(state, -1), -1) for state in range(dead + 1)], np.int32)
    return renamed[table[kept]], accepting[kept]


EVERYTHING = Dfa(Alphabet.separating([])[0], np.zeros((1, 1), np.int32), np.ones(1, np.bool_))
