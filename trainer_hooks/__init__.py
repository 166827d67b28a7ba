"""Training on the distribution that was sampled. This is the trainer-neutral core; each trainer has its own module."""

from trainer_hooks.advantages import gae, group_advantages, sample_varied, token_rewards
from trainer_hooks.batches import PackedBatch, PaddedBatch, pack, pad
from trainer_hooks.merging import Round, WeightMerger
from trainer_hooks.metrics import WandbLogger, logprob_gap, rollout_metrics
from trainer_hooks.policy import PolicyOutputs, policy_logprobs, policy_outputs, reference_logprobs
from trainer_hooks.weights import sync_weights

__all__ = [
    "PackedBatch",
    "PaddedBatch",
    "PolicyOutputs",
    "Round",
    "WandbLogger",
    "WeightMerger",
    "gae",
    "group_advantages",
    "logprob_gap",
    "pack",
    "pad",
    "policy_logprobs",
    "policy_outputs",
    "reference_logprobs",
    "rollout_metrics",
    "sample_varied",
    "sync_weights",
    "token_rewards",
]
