"""Scores a model on held-out tasks: its mean reward with an interval, and pass@k."""

from __future__ import annotations

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rollout.errors import InputError
from rollout.grounding.metrics import Detections
from rollout.outcomes import outcomes
from rollout.types import Result, Task, is_count

if TYPE_CHECKING:
    from rollout.agents import Agent
    from rollout.manager import RolloutManager

CONFIDENCE = 0.95
MAX_CAUSES = 100


@dataclass
class Counts:
    prompts: int = 0
    samples: int = 0
    closed_by_budget: int = 0
    refused_prompts: int = 0
    failed_rewards: int = 0
    unscored: int = 0

    def add_sample(self, reward: float | None, failed: bool, cut: bool) -> None:
        self.samples += 1
        self.closed_by_budget += cut
        self.failed_rewards += failed
        self.unscored += reward is None and not failed


@dataclass(frozen=True)
class Evaluation:
    """Each prompt weighs the same. Refused prompts and samples without a reward are counted, and enter no score."""

    prompts: int
    samples: int
    reward: float | None
    interval: tuple[float, float] | None  # for the mean over prompts like these; None with fewer than two
    pass_at: dict[int, float]
    rewards: dict[str, float]  # by function, before weights
    closed_by_budget: int
    refused_prompts: int
    failed_rewards: int
    unscored: int  # samples to which no function applied
    causes: dict[str, str]  # of the first refusals and failures, by task id
    detection: dict[str, float] = field(default_factory=dict)

    def metrics(self, prefix: str = "eval/") -> dict[str, float]:
        """Flat, for a trainer's log."""
        values = {
            "reward": self.reward,
            **dict(zip(("reward_low", "reward_high"), self.interval or (), strict=False)),
            **{f"pass@{k}": share for k, share in self.pass_at.items()},
            **{f"rewards/{name}": mean for name, mean in self.rewards.items()},
            **self.detection,
            **{name: getattr(self, name) for name in vars(Counts())},
            "closed_by_budget": self.closed_by_budget / self.samples if self.samples else None,
        }
        return {prefix + name: value for name, value in values.items() if value is not None}


def evaluate(
    manager: RolloutManager | Agent,
    tasks: Iterable[Task],
    group_size: int = 1,
    seed: int | None = 0,
    *,
    k: Sequence[int] | None = None,
    pass_reward: float = 1.0,
    **sampling: Any,
) -> Evaluation:
    """Samples and scores the tasks, as episodes if given an agent, and leaves the weights and the trie as they were.

    A sample passes with a reward of at least `pass_reward`. `sampling` is temperature, top_k and top_p.
    """
    tally = Tally(k, pass_reward, group_size)
    owner: Any = getattr(manager, "manager", manager)
    detections = Detections(owner.vocabulary)
    with closing(manager.stream(tasks, group_size, seed, record=False, **sampling)) as results:
        for result in results:
            try:
                detections.add(result)
            except InputError as error:  # its true boxes or its frame are wrong, and so may its reward be
                result = replace(result, group=[], error=error)
            tally.add(result)
    return tally.evaluation(detections.metrics())


class Tally:
    """Gathers results, at a few numbers a prompt. By default, k is the powers of 2 and the size of a group."""

    def __init__(self, k: Sequence[int] | None = None, pass_reward: float = 1.0, group_size: int | None = None) -> None:
        for value in k or ():
            if not is_count(value) or value > (group_size or value):
                raise InputError(f"pass@{value} needs a whole number k from 1 to the group size, {group_size}")
        if not math.isfinite(pass_reward):
            raise InputError(f"pass_reward must be a finite number, not {pass_reward}")
        self._k, self._pass_reward = k, pass_reward
        self._means = array("d")
        self._by_function: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self._passes: Counter[tuple[int, int]] = Counter()  # prompts, by their scored and their passing samples
        self._binary = True
        self._counts = Counts()
        self._causes: dict[str, str] = {}

    def add(self, result: Result) -> None:
        samples = outcomes(result.group)
        scored = [sample for sample in samples if sample.reward is not None]
        failed = any(sample.failed for sample in samples)
        self._counts.prompts += 1
        self._counts.refused_prompts += result.error is not None
        for sample in samples:
            self._counts.add_sample(sample.reward, sample.failed, sample.cut)
        if (result.error or failed) and len(self._causes) < MAX_CAUSES:
            self._causes[result.task_id] = str(
                result.error or next(t.error for t in result.group if t.error is not None)
            )
        if not scored:
            return
        rewards = [sample.reward or 0.0 for sample in scored]
        self._means.append(sum(rewards) / len(rewards))
        self._binary &= set(rewards) <= {0, 1}
        self._passes[len(scored), sum(sample.reaches(self._pass_reward) for sample in scored)] += 1
        parts = [sample.trajectories[-1].rewards for sample in scored]
        for name in parts[0]:
            if values := [value for part in parts if (value := part.get(name)) is not None]:
                self._by_function[name].append(sum(values) / len(values))

    def evaluation(self, detection: dict[str, float] | None = None) -> Evaluation:
        largest = max((size for size, _ in self._passes), default=0)
        wanted = self._k or [*(2**power for power in range(largest.bit_length())), largest]
        return Evaluation(
            reward=_mean(self._means) if self._means else None,
            interval=self._interval() if len(self._means) > 1 else None,
            pass_at={k: self._pass_at(k) for k in sorted(set(wanted)) if 0 < k <= largest},
            rewards={name: _mean(means) for name, means in self._by_function.items()},
            causes=dict(self._causes),
            detection=detection or {},
            **vars(self._counts),
        )

    def _pass_at(self, k: int) -> float:
        """The chance that k of a prompt's n samples hold a passing one, over the prompts that have k."""
        groups = {(n, passing): count for (n, passing), count in self._passes.items() if n >= k}
        misses = (count * (math.comb(n - passing, k) / math.comb(n, k)) for (n, passing), count in groups.items())
        return 1 - math.fsum(misses) / sum(groups.values())

    def _interval(self) -> tuple[float, float]:
        """Student's interval over the prompts' means, since only the prompts are independent.

        For rewards of 0 or 1 it is Wilson's, at the number of independent samples that would give the same error.
        That one stays within 0 and 1, and does not shrink to a point when no sample passes.
        """
        from scipy.special import stdtrit

        count, mean = len(self._means), _mean(self._means)
        variance = float(np.var(np.sort(self._means), ddof=1)) / count
        quantile = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2))
        if not self._binary:
            return mean - quantile * math.sqrt(variance), mean + quantile * math.sqrt(variance)
        samples, spread = sum(n * prompts for (n, _), prompts in self._passes.items()), mean * (1 - mean)
        size = max(spread / max(variance, spread / samples), count) if spread else count
        pull = quantile**2 / size
        centre, half = mean + pull / 2, math.sqrt(pull * spread + pull**2 / 4)
        return max((centre - half) / (1 + pull), 0), min((centre + half) / (1 + pull), 1)


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)  # the same in whatever order the prompts finish
