"""Immutable sets of token ids, shared between all states that allow the same tokens."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from rollout.constraints.engine import kernels
from rollout.constraints.engine.lexemes import Grouping
from rollout.constraints.languages.dfa import Ints

Bits = NDArray[np.uint32]


class Mask:
    """A set of token ids. It is made from its ids or from its bits, and derives the other form on demand."""

    def __init__(self, size: int, ids: Ints | None = None, bits: Bits | None = None) -> None:
        self.size = size
        if bits is not None:
            self.bits = bits
            self.count = int(np.bitwise_count(bits).sum())
        elif ids is not None:
            self.ids, self.count = ids, len(ids)
        self.forced = int(self.ids[0]) if self.count == 1 else None  # the token, if there is no choice

    @cached_property
    def ids(self) -> Ints:
        """The ids in rising order."""
        return np.flatnonzero(self.array()).astype(np.int32)

    @cached_property
    def bits(self) -> Bits:
        """Token i is bit i % 32 of word i // 32."""
        bits = np.zeros((self.size + 31) // 32, np.uint32)
        kernels.write_bits(bits, self.ids, True)
        return bits

    @cached_property
    def _words(self) -> memoryview:
        return self.bits.data

    def array(self) -> NDArray[np.bool_]:
        """A new array with True at each allowed id."""
        return np.unpackbits(self.bits.view(np.uint8), count=self.size, bitorder="little").view(np.bool_)

    def __contains__(self, token: int) -> bool:
        if self.forced is not None:
            return token == self.forced
        return 0 <= token < self.size and bool(self._words[token >> 5] >> (token & 31) & 1)


class Selection(NamedTuple):
    """The tokens in some groups of the whole vocabulary, less a few."""

    scan: Grouping
    groups: bytes  # a boolean for each group
    without: bytes  # int32 token ids


class Masks:
    """Makes the masks of one vocabulary."""

    def __init__(self, size: int, token_ids: Ints) -> None:
        self.size, self._token_ids = size, token_ids
        self._live: WeakValueDictionary[object, Mask] = WeakValueDictionary()
        self._selected: LRUCache[object, Bits] = LRUCache(2048)

    def of(self, tokens: Ints, selections: list[Selection]) -> Mask:
        """The union of `tokens`, which are sorted and distinct, and the selections."""
        key = (tokens.tobytes(), *((scan.serial, groups, without) for scan, groups, without in selections))
        mask = self._live.get(key)
        if mask is None:
            if selections:
                bits = self._bits(selections[0])
                for selection in selections[1:]:
                    bits |= self._bits(selection)
                kernels.write_bits(bits, tokens, True)
                mask = Mask(self.size, bits=bits)
            else:
                mask = Mask(self.size, ids=tokens)
            self._live[key] = mask
        return mask

    def _bits(self, selection: Selection) -> Bits:
        scan, groups, without = selection
        bits = self._selected.get((scan.serial, groups))
        if bits is None:
            wanted = np.frombuffer(groups, np.bool_)
            bits = kernels.group_bits((self.size + 31) // 32, self._token_ids, scan.labels, scan.groups, wanted)
            self._selected[scan.serial, groups] = bits
        bits = bits.copy()
        if without:
            kernels.write_bits(bits, np.frombuffer(without, np.int32).copy(), False)
        return bits
