"""Sets of token tails: what may remain of the current token after some bytes have been read.

Every suffix of every token has an id, in lexicographic order, with 0 for the empty one. A set of tails is
interned by its ids, so grammar positions that leave the same tails share all further work.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from rollout.constraints.engine import kernels
from rollout.constraints.languages.dfa import Ints

_MAX_COMPARED = 4096


class Branch(NamedTuple):
    """The tails that go on with one byte. Those in `start:middle` end with it; `longer` holds the others' rests."""

    start: int
    middle: int
    longer: Tails | None


class Tails:
    """Non-empty byte strings in sorted order, as positions in the table's text. A string's index is its label."""

    def __init__(self, table: TailTable, positions: Ints) -> None:
        self.table, self.positions = table, positions
        self._branches: dict[int, Branch | None] = {}

    def __len__(self) -> int:
        return len(self.positions)

    @cached_property
    def trie(self) -> tuple[Ints, Ints, Ints]:
        """The positions, each string's common prefix with the one before, and the next string with a shorter one."""
        shared, skip = kernels.common_prefixes(self.table.text, self.positions)
        return self.positions, shared, skip

    @cached_property
    def suffixes(self) -> Ints:
        return self.table.suffix_ids[self.positions]

    def after(self, byte: int) -> Branch | None:
        if byte not in self._branches:
            start, middle, stop = kernels.branch(self.table.text, self.positions, byte)
            longer = self.table.intern(self.positions[middle:stop] + 1) if middle < stop else None
            self._branches[byte] = Branch(start, middle, longer) if start < stop else None
        return self._branches[byte]

    def starting_with(self, first: frozenset[int]) -> Tails | None:
        """Those that start with one of these bytes. Between two tokens, none is under way to be left out."""
        if self is self.table.whole:
            return self
        kept = self.positions[np.isin(self.table.text[self.positions], list(first))]
        return self.table.intern(kept) if len(kept) else None

    def along(self, data: bytes, at: int = 0) -> Iterator[tuple[int, int, int, Tails | None]]:
        """Follows `data[at:]` while any tail does. Yields each offset reached and its branch, in this set's labels."""
        tails: Tails | None = self
        base = 0
        while tails is not None and at < len(data) and (branch := tails.after(data[at])):
            at += 1
            start, middle, tails = branch
            yield at, base + start, base + middle, tails
            base += middle


class TailTable:
    """All suffixes of a vocabulary's tokens."""

    def __init__(self, tokens: list[bytes]) -> None:
        order = sorted((i for i, token in enumerate(tokens) if token), key=tokens.__getitem__)
        self.sorted_tokens = [tokens[i] for i in order]
        self.token_ids = np.array(order, np.int32)  # by label of `whole`
        lengths = np.array([len(token) for token in self.sorted_tokens], np.int32)
        self.longest = int(lengths.max(initial=1))
        stops = np.cumsum(lengths + 1, dtype=np.int32) - 1
        self.text = np.frombuffer(b"\0".join([*self.sorted_tokens, b""]), np.uint8).astype(np.int16)
        self.text[stops] = -1  # closes each token
        self.suffix_ids, self.position_of = _rank_suffixes(self.text, stops, lengths)
        self._interned: WeakValueDictionary[bytes, Tails] = WeakValueDictionary()
        self._marks, self._stamp = np.zeros(len(self.position_of), np.int64), 0
        self.whole = Tails(self, stops - lengths)  # between two tokens, any whole token may come

    def intern(self, positions: Ints) -> Tails:
        key = self.suffix_ids[positions].tobytes()
        tails = self._interned.get(key)
        if tails is None:
            tails = self._interned[key] = Tails(self, positions)
        return tails

    def novel(self, sets: Iterable[Tails]) -> list[Tails]:
        """Without the sets whose every tail is in an earlier one. The largest are not compared."""
        self._stamp += 1
        return [
            tails
            for tails in sets
            if tails is self.whole
            or len(tails) > _MAX_COMPARED
            or kernels.mark(self._marks, tails.suffixes, self._stamp)
        ]

    def of_suffixes(self, suffix_ids: Ints) -> Tails:
        return self.intern(self.position_of[suffix_ids])


def _rank_suffixes(text: np.ndarray, stops: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """Each position's suffix id and a position for each id.

    A suffix is ranked by its first four bytes, and then by the rank of its rest. So the rounds go from the few
    positions that are deep inside a token to all of them.
    """
    ends = np.repeat(stops, lengths + 1)
    here = np.arange(len(text), dtype=np.int32)
    depths = here - np.repeat(stops - lengths, lengths + 1)
    keys = np.zeros(len(text), np.int64)
    for offset in range(4):
        keys = keys << 9 | (text[np.minimum(here + offset, ends)] + 1)
    ranks = np.zeros(len(text), np.int32)
    for depth in range(depths.max(initial=0) // 4 * 4, -1, -4):
        deep = np.flatnonzero(depths >= depth)
        ranks[deep] = np.unique(keys[deep] << 27 | ranks[np.minimum(deep + 4, ends[deep])], return_inverse=True)[1]
    position_of = np.empty(ranks.max(initial=0) + 1, np.int32)
    position_of[ranks] = here
    return ranks, position_of
