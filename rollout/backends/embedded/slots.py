"""Hands out the slots in which keys and values are kept, one a token."""

from bisect import bisect_left, insort
from itertools import count

import numpy as np
from numpy.typing import NDArray

from rollout.radix import common_prefix

Slots = NDArray[np.int32]


class SlotPool:
    """Counts each slot's users. Freed slots are used again before new ones, so storage grows only with need."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.touched = 0  # slots from this one on have never been used
        self._users = np.zeros(0, np.int32)
        self._free: list[int] = []

    @property
    def available(self) -> int:
        return self.capacity - self.touched + len(self._free)

    def take(self, count: int) -> Slots:
        reused = min(count, len(self._free))
        slots = [*self._free[len(self._free) - reused :], *range(self.touched, self.touched + count - reused)]
        del self._free[len(self._free) - reused :]
        self.touched += count - reused
        assert self.touched <= self.capacity, "admission reserves every slot that a sample can need"
        if self.touched > len(self._users):
            self._users = np.pad(self._users, (0, self.touched))
        taken = np.array(slots, np.int32)
        self._users[taken] = 1
        return taken

    def share(self, slots: Slots) -> None:
        self._users[slots] += 1

    def release(self, slots: Slots) -> None:
        self._users[slots] -= 1
        self._free += slots[self._users[slots] == 0].tolist()


class SharedPrompts:
    """Sequences whose slots a new prompt with the same start can use: running prompts, and some finished turns."""

    def __init__(self, pool: SlotPool, max_kept: int) -> None:
        self._pool, self._max_kept = pool, max_kept
        self._kept: dict[int, None] = {}  # the owners of finished turns, the oldest first
        self._names = count(-1, -1)
        self._sorted: list[tuple[bytes, int]] = []  # the closest prompts are neighbours here
        self._held: dict[int, tuple[bytes, Slots]] = {}

    def offer(self, owner: int, prompt: NDArray[np.int64], slots: Slots) -> None:
        if owner not in self._held:
            self._held[owner] = (prompt.tobytes(), slots.copy())
            insort(self._sorted, (prompt.tobytes(), owner))
            self._pool.share(slots)

    def keep(self, tokens: NDArray[np.int64], slots: Slots) -> None:
        """Holds a finished turn until it is evicted, in place of the earlier turns that it extends."""
        key = tokens.tobytes()
        for owner in [owner for owner in self._kept if key.startswith(self._held[owner][0])]:
            self.withdraw(owner)
        if len(self._kept) == self._max_kept:
            self.evict()
        self._kept[owner := next(self._names)] = None
        self.offer(owner, tokens, slots)

    def evict(self) -> bool:
        """Lets the oldest finished turn go. Returns whether there was one."""
        if not self._kept:
            return False
        self.withdraw(next(iter(self._kept)))
        return True

    def clear(self) -> None:
        for owner in list(self._held):
            self.withdraw(owner)

    def withdraw(self, owner: int) -> None:
        self._kept.pop(owner, None)
        if owner in self._held:
            key, slots = self._held.pop(owner)
            del self._sorted[bisect_left(self._sorted, (key, owner))]
            self._pool.release(slots)

    def longest_prefix(self, tokens: NDArray[np.int64]) -> Slots:
        at, best = bisect_left(self._sorted, (tokens.tobytes(),)), np.empty(0, np.int32)
        for key, owner in self._sorted[max(at - 1, 0) : at + 1]:
            shared = common_prefix(np.frombuffer(key, np.int64), tokens)
            if shared > len(best):
                best = self._held[owner][1][:shared]
        return best
