"""From rewards to advantages, and groups that have some."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollout.errors import InputError, RewardError
from rollout.hashing import stable_hash
from rollout.manager import RolloutManager
from rollout.types import Task, Trajectory, is_count

Floats = NDArray[np.float32]


def shaped_reward(trajectory: Trajectory, budget_penalty: float = 0.0) -> float | None:
    """The reward, less the penalty if the budget steered the ending."""
    if trajectory.reward is None:
        return None
    return trajectory.reward - budget_penalty * (trajectory.finish_reason == "budget")


def group_advantages(group: Sequence[Trajectory], *, normalize: bool = True, budget_penalty: float = 0.0) -> Floats:
    """Each reward less the group's mean, over its standard deviation if `normalize`.

    A trajectory without a reward gets 0, and does not count in the others'. The forks of an episode count
    once, and all get its advantage.
    """
    rewards = np.array([shaped_reward(t, budget_penalty) for t in group], np.float64)
    episodes = {(t.task_id, t.sample) if t.info.get("forks", 1) > 1 else i: i for i, t in enumerate(group)}
    known = rewards[list(episodes.values())]
    known = known[~np.isnan(known)]
    if not len(known):
        raise _no_reward(group[0])
    if known.min() == known.max():
        return np.zeros(len(group), np.float32)
    scale = known.std(ddof=1) + 1e-4 if normalize else 1.0
    return np.nan_to_num((rewards - known.mean()) / scale).astype(np.float32)


def token_rewards(trajectory: Trajectory, budget_penalty: float = 0.0) -> Floats:
    """Aligned with `token_ids`: the reward on the last *sampled* token, since the very last is usually forced."""
    reward = shaped_reward(trajectory, budget_penalty)
    if reward is None:
        raise _no_reward(trajectory)
    rewards = np.zeros(len(trajectory.token_ids), np.float32)
    rewards[np.flatnonzero(trajectory.loss_mask)[-1:]] = reward
    return rewards


def _no_reward(t: Trajectory) -> RewardError:
    return RewardError(f"task {t.task_id} has no reward: {t.error or 'no reward function applied'}")


def gae(rewards: ArrayLike, values: ArrayLike, gamma: float = 1.0, lam: float = 0.95) -> tuple[Floats, Floats]:
    """Generalised advantages and returns over one trajectory's sampled tokens. A forced token is not a step."""
    rewards, values = np.asarray(rewards, np.float32), np.asarray(values, np.float32)
    if rewards.shape != values.shape:
        raise InputError(
            f"gae takes a reward and a value for each sampled token, not {rewards.shape} and {values.shape}"
        )
    advantages = (rewards + gamma * np.append(values[1:], 0) - values).astype(np.float32)
    for step in range(len(advantages) - 2, -1, -1):
        advantages[step] += gamma * lam * advantages[step + 1]
    return advantages, advantages + values


class Varied(NamedTuple):
    groups: list[list[Trajectory]]
    discarded: list[list[Trajectory]]  # all their rewards were equal, or failed


def sample_varied(
    manager: RolloutManager,
    tasks: Iterator[Task],
    groups: int,
    group_size: int,
    seed: int | None = None,
    *,
    max_tries: int = 4,
    budget_penalty: float = 0.0,
    **sampling: Any,
) -> Varied:
    """Dynamic sampling: takes further tasks in place of the groups whose rewards are all equal.

    It returns fewer than `groups` if `max_tries` rounds of sampling, or the tasks, run out first.
    """
    if not is_count(max_tries) or not is_count(group_size, 2):
        raise InputError(f"max_tries must be at least 1 and group_size at least 2, not {max_tries} and {group_size}")
    found, tasks = Varied([], []), iter(tasks)
    for attempt in range(max_tries):
        if not (batch := list(islice(tasks, groups - len(found.groups)))):
            break
        for group in manager.generate(
            batch, group_size, None if seed is None else stable_hash(seed, attempt), **sampling
        ):
            varied = len({shaped_reward(t, budget_penalty) for t in group} - {None}) > 1
            (found.groups if varied else found.discarded).append(group)
    return found
