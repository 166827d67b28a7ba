"""Figures about rollouts, and their logging to wandb."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from rollout.errors import InputError
from rollout.manager import RolloutManager
from rollout.metrics import sample_metrics, sample_table
from rollout.types import Trajectory


def rollout_metrics(
    manager: RolloutManager, trajectories: Sequence[Trajectory], seconds: float | None = None
) -> dict[str, float]:
    """`seconds` is how long the sampling took. Staleness is in versions, against the manager's present one."""
    stats = manager.trie.stats()
    metrics: dict[str, Any] = {
        "staleness": np.mean([manager.version - t.oldest_version for t in trajectories]),
        "trie_tokens": stats.tokens,
        "trie_trajectories": stats.trajectories,
        "trie_collected": stats.collected,
        "trie_evicted": stats.evicted,
    }
    named = {f"rollout/{name}": float(value) for name, value in metrics.items()}
    return sample_metrics(manager.vocabulary, trajectories, seconds) | named


def logprob_gap(trajectories: Sequence[Trajectory], logprobs: Sequence[Tensor]) -> dict[str, float]:
    """How far the trainer's logprobs are from the sampler's: the mean a sampled token, and the worst sequence's sum."""
    gaps = [own.detach().float().cpu().numpy() - t.logprobs for t, own in zip(trajectories, logprobs, strict=True)]
    sampled = max(sum(int(t.loss_mask.sum()) for t in trajectories), 1)
    return {
        "rollout/logprob_gap": float(sum(np.abs(gap).sum() for gap in gaps) / sampled),
        "rollout/sequence_log_ratio_max": float(max(abs(gap.sum()) for gap in gaps)),
    }


class WandbLogger:
    """Logs into the wandb run that is active. If there is none, it starts one with `init`, such as `project=`."""

    def __init__(self, manager: RolloutManager, **init: Any) -> None:
        import wandb

        if wandb.run is None and not init:
            raise InputError("there is no wandb run to log into; start one, or pass project=")
        self._manager, self.run = manager, wandb.run or wandb.init(**init)

    def log(
        self,
        trajectories: Sequence[Trajectory],
        *,
        seconds: float | None = None,
        logprobs: Sequence[Tensor] | None = None,
        extra: Mapping[str, float] | None = None,
        step: int | None = None,
    ) -> None:
        """One step's metrics and samples. `logprobs` are the trainer's, from before its update."""
        gap = {} if logprobs is None else logprob_gap(trajectories, logprobs)
        metrics = rollout_metrics(self._manager, trajectories, seconds)
        self.run.log({**metrics, **gap, **(extra or {}), **self.samples(trajectories)}, step=step)

    def samples(self, trajectories: Sequence[Trajectory]) -> dict[str, Any]:
        """A table of some of the trajectories, spread over the batch."""
        return sample_table(self._manager.tokenizer, trajectories)
