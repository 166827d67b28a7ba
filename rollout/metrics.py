"""Figures and a table about some trajectories, named as they are logged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollout.constraints import Vocabulary
from rollout.types import NO_VERSION, Trajectory

TABLE_ROWS = 16


def sample_metrics(
    vocabulary: Vocabulary, trajectories: Sequence[Trajectory], seconds: float | None = None
) -> dict[str, float]:
    """`seconds` is how long the sampling took."""
    lengths = np.array([_generated(t) for t in trajectories])
    rewards = [t.reward for t in trajectories if t.reward is not None]
    metrics = {
        "reward": np.mean(rewards) if rewards else None,
        "reward_std": np.std(rewards) if rewards else None,
        "reward_failed": np.mean([t.error is not None for t in trajectories]),
        "valid": np.mean([_is_valid(vocabulary, t) for t in trajectories]),
        "closed_by_budget": np.mean([any(turn.finish_reason == "budget" for turn in t.spans) for t in trajectories]),
        "forced": 1 - sum(int(t.loss_mask.sum()) for t in trajectories) / lengths.sum(),
        "length_mean": lengths.mean(),
        "length_max": lengths.max(),
        "tokens_per_second": lengths.sum() / seconds if seconds else None,
    }
    return {f"rollout/{name}": float(value) for name, value in metrics.items() if value is not None}


def sample_table(tokenizer: Any, trajectories: Sequence[Trajectory]) -> dict[str, Any]:
    """A wandb table of some of the trajectories, spread over all."""
    import wandb

    rows = [
        {
            "task_id": t.task_id,
            "version": int(t.versions.max()),
            "prompt": tokenizer.decode(t.token_ids[: t.prompt_length]),
            "completion": t.text,
            "reward": t.reward,
            "finish_reason": t.finish_reason,
            "tokens": _generated(t),
            "logprob": float(t.logprobs.sum()),
        }
        for t in trajectories[:: -(-len(trajectories) // TABLE_ROWS)]
    ]
    return {"rollout/samples": wandb.Table(columns=[*rows[0]], data=[list(row.values()) for row in rows])}


def _generated(trajectory: Trajectory) -> int:
    """Its completions' tokens, without the context between an episode's turns."""
    return int(np.count_nonzero(trajectory.versions != NO_VERSION))


def _is_valid(vocabulary: Vocabulary, t: Trajectory) -> bool:
    turns = [(turn.constraint, vocabulary.text(t.token_ids[turn.start : turn.stop].tolist())) for turn in t.turns]
    return all(constraint.compile(vocabulary).accepts(text) for constraint, text in turns or [(t.constraint, t.text)])
