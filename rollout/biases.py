"""Masks as rows to add to logits, kept on the logits' device."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray
from torch import Tensor

from rollout.constraints import Mask
from rollout.devices import to_device

_CACHED_CELLS = 1 << 25


class Biases:
    def __init__(self) -> None:
        self._rows: LRUCache[tuple[Mask, int, torch.device], Tensor] = LRUCache(_CACHED_CELLS, Tensor.numel)

    def stack(self, masks: Sequence[Mask], width: int, device: torch.device) -> Tensor:
        """A new float32 matrix with 0 at each row's allowed tokens and minus infinity elsewhere."""
        return torch.stack([self._row(mask, width, device) for mask in masks])

    def _row(self, mask: Mask, width: int, device: torch.device) -> Tensor:
        row = self._rows.get((mask, width, device))
        if row is None:
            values = np.full(width, -np.inf, np.float32)
            values[: mask.size][mask.array()] = 0
            row = self._rows[mask, width, device] = to_device(values, device)
        return row


def union_columns(masks: Iterable[Mask]) -> NDArray[np.int32]:
    """The tokens that any of the masks allows, in rising order."""
    return np.unique(np.concatenate([mask.ids for mask in set(masks)]))


def narrow_bias(masks: Sequence[Mask], columns: NDArray[np.int32], width: int, device: torch.device) -> Tensor:
    """As `Biases.stack`, for logits that cover only the tokens in `columns`."""
    bias = np.full((len(masks), width), -np.inf, np.float32)
    for row, mask in zip(bias, masks, strict=True):
        row[columns.searchsorted(mask.ids)] = 0
    return to_device(bias, device)
