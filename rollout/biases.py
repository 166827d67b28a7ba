"""Masks as rows to add to logits, kept on the logits' device."""

from collections.abc import Sequence

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from rollout.constraints import Mask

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
            row = self._rows[mask, width, device] = torch.from_numpy(values).to(device)
        return row
