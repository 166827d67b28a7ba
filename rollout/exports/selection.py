"""Chooses the samples of a group that an SFT or a preference export keeps, and counts the others by cause."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from numbers import Real

from rollout.errors import InputError
from rollout.outcomes import Outcome, outcomes
from rollout.types import Result, Task, is_count

CUT = "cut short by the budget"


@dataclass
class Selection:
    best: int | None
    min_reward: float | None
    min_margin: float | None
    keep_cut: bool
    distinct: bool
    left_out: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        if self.best is not None and not is_count(self.best):
            raise InputError(f"best must be a whole number from 1, not {self.best!r}")
        for name in ("min_reward", "min_margin"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, Real) and math.isfinite(value)):
                raise InputError(f"{name} must be a finite number, not {value!r}")

    def examples(self, source: Iterable[Result]) -> Iterator[tuple[Task, Outcome]]:
        """Each group's best first. If no reward function ran on any and none is asked for, all samples are as good."""
        asked = self.best is not None or self.min_reward is not None
        ranked = asked or any(t.rewards or t.reward is not None for result in source for t in result.group)
        return ((result.task, sample) for result in source for sample in self._best(result, ranked))

    def _best(self, result: Result, ranked: bool) -> list[Outcome]:
        samples = self._usable(result, ranked)
        if (least := self.min_reward) is not None:
            samples = self._without(samples, "below the least reward", lambda sample: not sample.reaches(least))
        if self.distinct:
            firsts = {_texts(sample): sample for sample in reversed(samples)}
            samples = self._without(samples, "repeating another", lambda sample: firsts[_texts(sample)] is not sample)
        most = self.best or (1 if ranked and self.min_reward is None else len(samples))
        self._count("not among the best", len(samples) - most)
        return samples[:most]

    def pair(self, result: Result) -> tuple[Outcome, Outcome] | None:
        """The best sample, and the worst that has the same context and another text."""
        # DPOTrainer trains on all tokens after the prompt, which in an episode would include the tools' replies.
        samples = self._without(self._usable(result, True), "of several turns", lambda sample: len(_texts(sample)) > 1)
        pair = None
        if samples and (self.min_reward is None or samples[0].reaches(self.min_reward)):
            pair = next(((samples[0], other) for other in reversed(samples) if self._beats(samples[0], other)), None)
        if pair:
            self._count("neither the best nor the worst", len(samples) - 2)
        else:
            self._count("in a group with no pair", len(samples))
        return pair

    def _beats(self, chosen: Outcome, rejected: Outcome) -> bool:
        (good,), (bad,) = chosen.trajectories, rejected.trajectories
        same_context = good.token_ids[: good.spans[0].start].tobytes() == bad.token_ids[: bad.spans[0].start].tobytes()
        wide = chosen.reaches((rejected.reward or 0) + (self.min_margin or 0))
        return same_context and good.text != bad.text and wide and not rejected.reaches(chosen.reward or 0)

    def _usable(self, result: Result, need_reward: bool) -> list[Outcome]:
        samples = self._without(outcomes(result.group), "with a failed reward", lambda sample: sample.failed)
        samples = self._without(samples, CUT, lambda sample: sample.cut and not self.keep_cut)
        samples = self._without(samples, "without a reward", lambda sample: need_reward and sample.reward is None)
        return sorted(samples, key=lambda sample: -(sample.reward or 0))

    def _without(self, samples: list[Outcome], cause: str, unfit: Callable[[Outcome], bool]) -> list[Outcome]:
        kept = [sample for sample in samples if not unfit(sample)]
        self._count(cause, len(samples) - len(kept))
        return kept

    def _count(self, cause: str, count: int) -> None:
        if count > 0:
            self.left_out[cause] += count


def _texts(sample: Outcome) -> tuple[str | bytes, ...]:
    """What tells a sample's turns from another's: the text of a trajectory's last turn, and the ids of the others."""
    return tuple(
        t.text if turn is None else t.token_ids[turn.start : turn.stop].tobytes()
        for t in sample.trajectories
        for turn in (*t.turns[:-1], None)
    )
