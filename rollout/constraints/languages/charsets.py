"""Sets of Unicode characters, as sorted tuples of boundaries: (start, stop, start, stop, ...)."""

from collections.abc import Iterable
from typing import TypeAlias

CharSet: TypeAlias = tuple[int, ...]

LIMIT = 0x110000
ANY: CharSet = (0, LIMIT)


def from_ranges(ranges: Iterable[tuple[int, int]]) -> CharSet:
    """The union of half-open ranges."""
    bounds: list[int] = []
    for start, stop in sorted(ranges):
        if bounds and start <= bounds[-1]:
            bounds[-1] = max(bounds[-1], stop)
        elif start < stop:
            bounds += (start, stop)
    return tuple(bounds)


def ranges(chars: CharSet) -> list[tuple[int, int]]:
    return list(zip(chars[::2], chars[1::2], strict=True))


def of(characters: str) -> CharSet:
    return from_ranges((ord(c), ord(c) + 1) for c in characters)


def union(*sets: CharSet) -> CharSet:
    return from_ranges(pair for chars in sets for pair in ranges(chars))


def complement(chars: CharSet) -> CharSet:
    return tuple(sorted(set(chars) ^ {0, LIMIT}))


def intersection(left: CharSet, right: CharSet) -> CharSet:
    return complement(union(complement(left), complement(right)))
