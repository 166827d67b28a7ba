"""One pass over a run: its figures, and the groups that are worth drawing."""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from rollout.evaluation import Tally
from rollout.hashing import stable_hash
from rollout.outcomes import outcomes
from rollout.types import Result

_BARS = 20
_EXTREME_SHARE = 10  # each kind of extreme gets at most one in so many of the places


class Bar(NamedTuple):
    low: float
    high: float
    stopped: int
    cut: int

    @property
    def total(self) -> int:
        return self.stopped + self.cut


class Survey:
    def __init__(self, groups: int) -> None:
        self.tally = Tally()
        self.tokens = self.sampled = self.turns = self.groups = self.comparable = self.varied = 0
        self._room = groups
        self._rewards = (array("d"), array("d"))  # of the samples that stopped, and of those that were cut
        self._used = (array("d"), array("d"))  # the share of its budget that each turn took
        self._heaps: dict[str, list[tuple[float, int, int, Result]]] = {}

    def add(self, result: Result) -> None:
        self.tally.add(result)
        if not (samples := outcomes(result.group)):
            return
        self.groups += 1
        for t in result.group:
            self.sampled += int(np.count_nonzero(t.loss_mask))
            for turn in t.spans:
                self.turns += 1
                self.tokens += turn.stop - turn.start
                self._used[turn.finish_reason == "budget"].append((turn.stop - turn.start) / turn.budget)
        rewards = []
        for sample in samples:
            if sample.reward is not None:
                rewards.append(sample.reward)
                self._rewards[sample.cut].append(sample.reward)
        spread = max(rewards, default=0) - min(rewards, default=0)
        self.comparable += len(rewards) > 1
        self.varied += spread > 0

        mean, cut = sum(rewards) / max(len(rewards), 1), sum(sample.cut for sample in samples) / len(samples)
        lot = stable_hash(result.task_id, result.index)
        for reason, rank, applies in (
            ("", 0, True),
            ("failed reward", 0, any(sample.failed for sample in samples)),
            ("lowest reward", -mean, rewards),
            ("highest reward", mean, rewards),
            ("widest spread", spread, spread),
            ("most cut", cut, cut),
        ):
            if applies:
                heap = self._heaps.setdefault(reason, [])
                full = len(heap) >= (self._room // _EXTREME_SHARE if reason else self._room)
                (heapq.heappushpop if full else heapq.heappush)(heap, (rank, lot, self.groups, result))

    def picked(self) -> Iterator[tuple[Result, str]]:
        """Each group once, with why it was picked, or "" if by lot. Any first part has some of each kind."""
        ranked = [
            [(reason, *entry[2:]) for entry in sorted(heap, reverse=True)] for reason, heap in self._heaps.items()
        ]
        seen: set[int] = set()
        for reason, number, result in (entry for row in zip_longest(*ranked) for entry in row if entry):
            if number not in seen and len(seen) < self._room:
                seen.add(number)
                yield result, reason if self.groups > self._room else ""

    def reward_bars(self) -> list[Bar]:
        """A bar for each value where there are few, else for each range."""
        values = np.unique(np.concatenate(self._rewards))
        if len(values) > _BARS // 2:
            return _bars(self._rewards, np.linspace(values[0], values[-1], _BARS + 1, dtype=float))
        return [Bar(v, v, *(int((np.array(part) == v).sum()) for part in self._rewards)) for v in values.tolist()]

    def length_bars(self) -> list[Bar]:
        return _bars(self._used, np.linspace(0, 1, _BARS + 1))


def _bars(parts: tuple[array[float], ...], edges: np.ndarray) -> list[Bar]:
    counts = (np.histogram(part, edges)[0].tolist() for part in parts)
    return [Bar(*bar) for bar in zip(edges.tolist(), edges[1:].tolist(), *counts, strict=False)]
