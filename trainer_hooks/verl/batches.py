"""Groups of trajectories as verl's `DataProto`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor
from verl import DataProto
from verl.utils.model import compute_position_id_with_mask

from rollout.errors import InputError
from rollout.types import Trajectory, is_count
from trainer_hooks.advantages import shaped_reward, token_rewards
from trainer_hooks.verl.records import RECORD, write_record


def to_dataproto(
    groups: Sequence[Sequence[Trajectory]],
    pad_token_id: int = 0,
    *,
    prompt_length: int | None = None,
    response_length: int | None = None,
    budget_penalty: float = 0.0,
) -> DataProto:
    """A row for each trajectory, with prompts padded on the left and responses on the right, and a uid for each group.

    The lengths default to the longest prompt and response. Nothing is ever cut to fit them.
    """
    if not len(groups) or any(isinstance(group, Trajectory) or not len(group) for group in groups):
        raise InputError("groups must be a list of lists of trajectories, and none of these may be empty")
    rows = [t for group in groups for t in group]
    left = _width("prompt_length", prompt_length, max(t.prompt_length for t in rows))
    right = _width("response_length", response_length, max(len(t.completion_ids) for t in rows))

    def laid_out(arrays: list[Any], dtype: Any, fill: int = 0) -> Tensor:
        table = np.full((len(rows), left + right), fill, dtype)
        for line, t, array in zip(table, rows, arrays, strict=True):
            line[left - t.prompt_length :][: len(array)] = array
        return torch.from_numpy(table)

    input_ids = laid_out([t.token_ids for t in rows], np.int64, pad_token_id)
    attention_mask = laid_out([np.ones_like(t.token_ids) for t in rows], np.int64)
    scores = laid_out([_scores(t, budget_penalty) for t in rows], np.float32)[:, left:]
    tensors = {
        "prompts": input_ids[:, :left],
        "responses": input_ids[:, left:],
        "input_ids": input_ids,
        "attention_mask": attention_mask,
        "position_ids": compute_position_id_with_mask(attention_mask),
        "response_mask": laid_out([t.loss_mask for t in rows], np.int64)[:, left:],
        "rollout_log_probs": laid_out([t.logprobs for t in rows], np.float32)[:, left:],
        **dict.fromkeys(("rm_scores", "token_level_scores", "token_level_rewards"), scores),
    }
    columns = {
        # Not the task's id: that repeats between calls, and verl would then merge the groups.
        "uid": [uid for group in groups for uid in [uuid4().hex] * len(group)],
        "task_id": [t.task_id for t in rows],
        "finish_reason": [t.finish_reason for t in rows],
        RECORD: [write_record(t) for t in rows],
    }
    return DataProto.from_dict(
        {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()},
        {name: np.array(column, object) for name, column in columns.items()},
        # verl's engine insists on a temperature. Replay uses each row's own.
        meta_info={"temperature": float(rows[0].sampling.temperature)},
    )


def _width(name: str, wanted: int | None, longest: int) -> int:
    if wanted is not None and not is_count(wanted, longest):
        raise InputError(f"{name} must be at least {longest} for these trajectories, not {wanted!r}")
    return longest if wanted is None else wanted


def _scores(trajectory: Trajectory, budget_penalty: float) -> Any:
    scores = token_rewards(trajectory, budget_penalty)
    if not trajectory.loss_mask.any():  # it trains nothing, but verl's mean reward should still count it
        scores[-1] = shaped_reward(trajectory, budget_penalty)
    return scores
