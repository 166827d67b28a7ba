"""A reward for boxes that overlap the true ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollout.grounding.boxes import Box, Truth


def iou_reward(completions: Sequence[Any], **columns: Any) -> list[float]:
    """From 0 to 1: the IoU summed over the best one-to-one matching, divided by the mean size of the two lists.

    Only boxes of one label match. A missed, a wrong or a repeated box lowers the reward.
    """
    rewards = []
    for at, completion in enumerate(completions):
        truth = Truth.of({name: columns[name][at] for name in Truth._fields if name in columns})
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        rewards.append(_overlap(truth.answer(text), truth.boxes))
    return rewards


def _overlap(found: list[Box], true: list[Box]) -> float:
    if not found or not true:
        return float(found == true)
    from scipy.optimize import linear_sum_assignment

    rows, columns = np.array([box[1:] for box in found])[:, None], np.array([box[1:] for box in true])[None]
    sides = np.minimum(rows[..., 2:], columns[..., 2:]) - np.maximum(rows[..., :2], columns[..., :2])
    shared = sides.clip(0).prod(-1)
    union = sum((corners[..., 2:] - corners[..., :2]).prod(-1) for corners in (rows, columns)) - shared
    ious = shared / union * np.array([[a.label == b.label for b in true] for a in found])
    return float(2 * ious[linear_sum_assignment(ious, maximize=True)].sum() / (len(found) + len(true)))
