"""Hands out the slots in which keys and values are kept, one a token."""

from bisect import bisect_left, insort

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
    """The prompts of the running groups, whose slots a new prompt with the same start can use."""

    def __init__(self, pool: SlotPool) -> None:
        self._pool = pool
        self._sorted: list[tuple[bytes, int]] = []  # the closest prompts are neighbours here
        self._held: dict[int, tuple[bytes, Slots]] = {}

    def offer(self, owner: int, prompt: NDArray[np.int64], slots: Slots) -> None:
        if owner not in self._held:
            self._held[owner] = (prompt.tobytes(), slots.copy())
            insort(self._sorted, (prompt.tobytes(), owner))
            self._pool.share(slots)

    def withdraw(self, owner: int) -> None:
        if owner in self._held:
            key, slots = self._held.pop(owner)
            del self._sorted[bisect_left(self._sorted, (key, owner))]
            self._pool.release(slots)

    def longest_prefix(self, tokens: NDArray[np.int64]) -> Slots:
        at, best = bisect_left(self._sorted, (tokens.tobytes(), 0)), np.empty(0, np.int32)
        for key, owner in self._sorted[max(at - 1, 0) : at + 1]:
            shared = common_prefix(np.frombuffer(key, np.int64), tokens)
            if shared > len(best):
                best = self._held[owner][1][:shared]
        return best
