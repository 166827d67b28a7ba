"""What came of each sample of a group. A sample is one trajectory, or all of those of one episode."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from rollout.types import Trajectory


class Outcome(NamedTuple):
    trajectories: list[Trajectory]
    reward: float | None  # None if it failed, or if no function gave one
    failed: bool
    cut: bool  # whether the budget closed any of its turns

    def reaches(self, threshold: float) -> bool:
        """Weights of 0.7, 0.2 and 0.1 add up to just under 1, and still reach it."""
        return self.reward is not None and self.reward >= threshold - 1e-9 * abs(threshold)


def outcomes(group: Iterable[Trajectory]) -> list[Outcome]:
    """An episode whose history was rewritten has several trajectories. It counts once, with its last one's reward."""
    samples: dict[int, list[Trajectory]] = {}
    for trajectory in group:
        samples.setdefault(trajectory.sample, []).append(trajectory)
    found = []
    for parts in samples.values():
        failed = any(t.error is not None for t in parts)
        cut = any(turn.finish_reason == "budget" for t in parts for turn in t.turns or (t,))
        found.append(Outcome(parts, None if failed else parts[-1].reward, failed, cut))
    return found
