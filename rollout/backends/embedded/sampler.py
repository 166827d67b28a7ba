"""Draws tokens from masked logits, and reports the logprob under the very distribution drawn from."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rollout.biases import Biases, narrow_bias, union_columns
from rollout.constraints import Mask
from rollout.devices import to_device
from rollout.errors import ModelError
from rollout.hashing import uniforms
from rollout.models import NARROW, is_autocasting
from rollout.types import Sampling

_BLOCK = 128
_CPU_CELLS = 1 << 19  # logits handled at a time on a CPU, so that they stay in its cache

Draw: TypeAlias = tuple[int, float, int]  # the token, its logprob, and how many it was drawn from


class Row(NamedTuple):
    """One distribution, and the samples that draw from it."""

    mask: Mask
    sampling: Sampling
    seeds: list[int]
    position: int


class Wanted(NamedTuple):
    """The logits of some rows, for the tokens in `columns` or for all."""

    rows: list[int]
    columns: np.ndarray | None


class Sampler:
    def __init__(self) -> None:
        self._biases = Biases()

    def draw(self, rows: list[Row], model: Callable[[list[Wanted]], list[Tensor]]) -> list[list[Draw]]:
        """For each row, a draw for each of its seeds. `model` is called once."""
        # Inference mode is quicker, but there autocast would convert the weights again at every step.
        with torch.no_grad() if is_autocasting() else torch.inference_mode():
            return self._draw_all(rows, model)

    def _draw_all(self, rows: list[Row], model: Callable[[list[Wanted]], list[Tensor]]) -> list[list[Draw]]:
        kinds: dict[tuple[bool, Sampling], list[int]] = {}
        for index, row in enumerate(rows):
            kinds.setdefault((row.mask.count <= NARROW, row.sampling), []).append(index)
        wanted = [
            Wanted(indices, union_columns(rows[i].mask for i in indices) if narrow else None)
            for (narrow, _), indices in kinds.items()
        ]
        results, order = [], []
        for (indices, columns), logits in zip(wanted, model(wanted), strict=True):
            size = max(_CPU_CELLS // logits.shape[1], 2) if logits.is_cpu else 256
            for start in range(0, len(indices), size):
                part = [rows[index] for index in indices[start : start + size]]
                results.append(self._draw(part, logits[start : start + size], columns))
            order += indices
        draws: list[list[Draw]] = [[] for _ in rows]
        if results:
            values = torch.cat(results).cpu().numpy()  # the step's only wait for the device
            if not np.isfinite(values).all():
                raise ModelError("the model's logits are NaN or infinite; float16 overflows more easily than bfloat16")
            flat = iter(values.tolist())
            for index in order:
                row = rows[index]
                picked = (next(flat) for _ in row.seeds)
                draws[index] = [(int(token), logprob, int(kept) or row.mask.count) for token, logprob, kept in picked]
        return draws

    def _draw(self, rows: list[Row], logits: Tensor, columns: np.ndarray | None) -> Tensor:
        device, sampling, width = logits.device, rows[0].sampling, logits.shape[1]
        masks = [row.mask for row in rows]
        if columns is None:
            scores = self._biases.stack(masks, _padded(width), device)
        else:
            scores = narrow_bias(masks, columns, _padded(width), device)
        scores[:, :width].add_(logits, alpha=1 / sampling.temperature)
        kept = truncate(scores, sampling) if sampling.truncates else None

        counts = [len(row.seeds) for row in rows]
        seeds = np.array([seed for row in rows for seed in row.seeds], np.uint64)
        chances = uniforms(seeds, np.repeat([row.position for row in rows], counts).astype(np.uint64))
        owners = to_device(np.repeat(np.arange(len(rows)), counts), device)
        picked, probability = _invert(scores.softmax(-1), owners, to_device(chances, device))
        if columns is not None:
            picked = to_device(columns, device)[picked.clamp_max(width - 1)]
        return torch.stack([picked, probability.log(), torch.zeros_like(picked) if kept is None else kept[owners]], 1)


def truncate(scores: Tensor, sampling: Sampling) -> Tensor:
    """Applies top-k and then top-p in place. Returns how many tokens each row keeps."""
    width = scores.shape[1]
    if sampling.top_k is not None and sampling.top_k < width:
        scores.masked_fill_(scores < scores.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p is not None and sampling.top_p < 1:
        total = scores.logsumexp(-1, keepdim=True)
        for size in (min(1024, width), width) if scores.is_cpu else (width,):  # sorting all is slow on a CPU
            top = scores.topk(size).values
            short = (top - total).exp().cumsum(-1, dtype=torch.float64) < sampling.top_p
            if size == width or not short[:, -1].any():
                break
        scores.masked_fill_(scores < top.gather(1, short.sum(-1, keepdim=True).clamp_max(size - 1)), -torch.inf)
    return (scores > -torch.inf).sum(-1)


def _invert(probabilities: Tensor, owners: Tensor, chances: Tensor) -> tuple[Tensor, Tensor]:
    """The column at which each chance falls in its row's cumulative distribution, and that column's probability.

    It finds a block and then a column in it, which spares the long cumulative sum.
    """
    blocks = probabilities.view(len(probabilities), -1, _BLOCK)
    block, chances, _ = _locate(blocks.sum(-1)[owners], chances)
    column, _, probability = _locate(blocks[owners, block], chances)
    return block * _BLOCK + column, probability


def _locate(weights: Tensor, chances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's entry at that share of its total, never one of weight 0; the share within it; and its weight."""
    sums = weights.cumsum(-1, dtype=torch.float64)
    target = chances.clamp(0, 1 - 2**-50)[:, None] * sums[:, -1:]
    index = (sums <= target).sum(-1, keepdim=True)
    weight = weights.gather(1, index).double()
    return index[:, 0], (1 - (sums.gather(1, index) - target) / weight)[:, 0], weight[:, 0]


def _padded(width: int) -> int:
    return -(-width // _BLOCK) * _BLOCK
