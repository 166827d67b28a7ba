"""Two ways to lay sequences out for a model: a row each, or as trees in which a shared prefix stands once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rollout.radix import common_prefix
from rollout.types import NO_VERSION, Trajectory

Ids = NDArray[np.int64]


@dataclass(frozen=True)
class PaddedBatch:
    """[trajectory, position] tensors, padded on the right."""

    input_ids: Tensor
    attention_mask: Tensor
    logprobs: Tensor
    loss_mask: Tensor
    versions: Tensor


def pad(trajectories: Sequence[Trajectory], pad_token_id: int = 0, device: Any = "cpu") -> PaddedBatch:
    def column(arrays: list[Any], fill: int = 0) -> Tensor:
        return pad_sequence([torch.tensor(array) for array in arrays], True, fill).to(device)

    return PaddedBatch(
        input_ids=column([t.token_ids for t in trajectories], pad_token_id),
        attention_mask=column([np.ones_like(t.token_ids) for t in trajectories]),
        logprobs=column([t.logprobs for t in trajectories]),
        loss_mask=column([t.loss_mask for t in trajectories]),
        versions=column([t.versions for t in trajectories], NO_VERSION),
    )


@dataclass(frozen=True)
class PackedBatch:
    """[row, column] tensors. Each row is a part of the sequences' trie, in depth-first order."""

    input_ids: Tensor
    position_ids: Tensor
    ends: Tensor  # the column after a token's last descendant
    places: list[Ids]  # for each sequence, where its tokens are in the flattened batch

    def model_inputs(self, model: Any) -> dict[str, Any]:
        """The arguments under which each token sees just its own prefix, within the model's sliding window."""
        config, device = model.config.get_text_config(), model.device
        positions, ends = self.position_ids.to(device), self.ends.to(device)
        columns = torch.arange(ends.shape[1], device=device)
        sees = (columns[None, :] <= columns[:, None]) & (columns[:, None] < ends[:, None, :])

        def bias(allowed: Tensor) -> Tensor:
            zeros = torch.zeros_like(allowed, dtype=model.dtype)
            return zeros.masked_fill_(~allowed, -torch.inf)[:, None]

        mask: Any = bias(sees)
        window = getattr(config, "sliding_window", None) if config.model_type in _WINDOWED else None
        if window and int(self.position_ids.max()) >= window:
            near = bias(sees & (positions[:, :, None] - positions[:, None, :] < window))
            mask = {"full_attention": mask, "sliding_attention": near} if _WINDOWED[config.model_type] else near
        return {"input_ids": self.input_ids.to(device), "position_ids": positions, "attention_mask": mask}


# The model types that have a sliding window, and whether only some of their layers use it.
_WINDOWED = {
    **dict.fromkeys(("mistral", "mixtral", "phi3", "qwen3_moe", "starcoder2"), False),
    **dict.fromkeys(("gemma2", "gemma3_text", "qwen2", "qwen3", "smollm3"), True),
}


def pack(sequences: Sequence[Ids], hidden_size: int = 1024) -> PackedBatch:
    """Packs token id arrays, such as trajectories' or those from `trie.get`.

    Longer rows repeat fewer prefixes, but attention grows with their square. `hidden_size` sets that trade.
    """
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())  # a depth-first order
    ordered = [sequences[index] for index in order]
    shared = [0, *(common_prefix(before, after) for before, after in pairwise(ordered))]
    lengths = [len(sequence) for sequence in ordered]
    capacities = np.geomspace(max(lengths), sum(lengths) - sum(shared), 32).round()
    layouts = [_fill_rows(lengths, shared, capacity) for capacity in np.unique(capacities).tolist()]
    starts, width = min(layouts, key=lambda rows: len(rows[0]) * rows[1] * (1 + rows[1] / (3 * hidden_size)))

    input_ids, positions = np.zeros((2, len(starts), width), np.int64)
    ends = np.tile(np.arange(1, width + 1), (len(starts), 1))  # padding sees only itself
    places: list[Ids] = [np.empty(0, np.int64)] * len(sequences)
    for row, (first, stop) in enumerate(pairwise([*starts, len(ordered)])):
        path, used = np.empty(0, np.int64), 0
        for index in range(first, stop):
            kept = shared[index] if index > first else 0
            fresh = np.arange(used, used + lengths[index] - kept)
            input_ids[row, fresh], positions[row, fresh] = ordered[index][kept:], np.arange(kept, lengths[index])
            path, used = np.concatenate([path[:kept], fresh]), used + len(fresh)
            ends[row, path], places[order[index]] = used, row * width + path
    return PackedBatch(torch.from_numpy(input_ids), torch.from_numpy(positions), torch.from_numpy(ends), places)


def _fill_rows(lengths: list[int], shared: list[int], capacity: float) -> tuple[list[int], int]:
    """The first sequence of each row, and the longest row."""
    starts, used, width = [0], 0, 0
    for index, (length, kept) in enumerate(zip(lengths, shared, strict=True)):
        used += length - kept
        if used > capacity:
            starts.append(index)
            used = length
        width = max(width, used)
    return starts, width
