"""Reward functions that have TRL's signature: running them, and those that are built in."""

from rollout.rewards.matches import arguments_match, call_match, exact_match, json_match, numeric_match
from rollout.rewards.names import import_reward
from rollout.rewards.scoring import DEFAULT_TIMEOUT, RESERVED_COLUMNS, RewardFunction, Rewards

__all__ = [
    "DEFAULT_TIMEOUT",
    "RESERVED_COLUMNS",
    "RewardFunction",
    "Rewards",
    "arguments_match",
    "call_match",
    "exact_match",
    "import_reward",
    "json_match",
    "numeric_match",
]
