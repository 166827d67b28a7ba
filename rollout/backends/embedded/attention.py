"""Attention over packed tokens, each of which sees the slots on its own branch of the tree."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rollout.backends.embedded.cpu import attention as cpu_attention
from rollout.backends.embedded.slots import Slots
from rollout.devices import to_device

NAME = "reach_rollout_tree"
_LONG = 32  # a segment of more tokens than this is a block of its own
_MAX_KERNEL_PAIRS = 40_000  # of a query and a key, in one long segment; past this, matrix products are faster
_CPU_ROWS = 256  # of a long segment at a time, so that little of the hidden triangle is computed
_BUNDLE = 16  # branches that attend together; each one computes over the others' slots too
_MAX_MASK_CELLS = 1 << 23
_MAX_BLOCK_CELLS = 1 << 18  # slots gathered for one padded batch


@dataclass(slots=True)
class Segment:
    """`tokens[start:stop]` are run now. `slots[:stop]` hold the keys and values of their whole prefix."""

    tokens: list[int]
    slots: Slots
    start: int
    stop: int
    group: int  # segments of one group share most of their slots

    def __len__(self) -> int:
        return self.stop - self.start


class KeyValues:
    """Each layer's keys and values as [slot, head, channel], grown on demand up to `capacity` slots."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.layers: list[list[Tensor]] = []

    def write(self, layer: int, slots: Tensor, needed: int, *states: Tensor) -> list[Tensor]:
        if layer == len(self.layers):
            self.layers.append([state[:0] for state in states])
        stores = self.layers[layer]
        for index, state in enumerate(states):
            if len(old := stores[index]) < needed:
                stores[index] = state.new_empty(min(max(4 * needed, 4096), self.capacity), *state.shape[1:])
                stores[index][: len(old)] = old
            stores[index].index_copy_(0, slots, state)
        return stores


class _Blocks:
    """Bundles of query rows, padded into one batch, each with the slots that any of its rows can see."""

    def __init__(self, bundles: list[list[tuple[int, Segment]]], device: torch.device) -> None:
        columns = [np.unique(np.concatenate([s.slots[: s.stop] for _, s in bundle])) for bundle in bundles]
        height = max(sum(len(segment) for _, segment in bundle) for bundle in bundles)
        shape = (len(bundles), height, max(map(len, columns)))
        rows, slots = np.full(shape[:2], -1), np.empty(shape[::2], np.int64)
        ages = np.full(shape, -1, np.int32)  # how many positions a slot lies before a query, or -1 if unseen
        ages[:, :, 0] = 0  # a padding row must see something
        for index, (bundle, visible) in enumerate(zip(bundles, columns, strict=True)):
            slots[index] = np.pad(visible, (0, shape[2] - len(visible)), mode="edge")
            at = 0
            for first, segment in bundle:
                positions = np.full(shape[2], segment.stop, np.int32)
                positions[visible.searchsorted(segment.slots[: segment.stop])] = np.arange(segment.stop)
                ages[index, at : at + len(segment)] = np.arange(segment.start, segment.stop)[:, None] - positions
                rows[index, at : at + len(segment)] = np.arange(first, first + len(segment))
                at += len(segment)
        real = np.flatnonzero(rows >= 0)
        arrays = (rows, slots, ages, real, rows.ravel()[real])
        self.rows, self.slots, self.ages, self.real, self.targets = (to_device(a, device) for a in arrays)
        self._masks: dict[tuple[int, int], Tensor] = {}

    def attend(
        self, out: Tensor, query: Tensor, stores: list[Tensor], scale: float, window: int, softcap: float
    ) -> None:
        keys, values = (store[self.slots].transpose(1, 2) for store in stores)
        (bundles, height), heads = self.rows.shape, keys.shape[1]
        sharing = query.shape[1] // heads  # the query heads of one key head become more rows
        queries = query[self.rows].unflatten(2, (heads, sharing)).transpose(1, 2).flatten(2, 3)
        if (window, sharing) not in self._masks:
            hidden = (self.ages < 0) | (self.ages >= window) if window else self.ages < 0
            bias = torch.zeros_like(hidden, dtype=query.dtype).masked_fill_(hidden, -torch.inf)
            self._masks[window, sharing] = bias.repeat_interleave(sharing, 1)[:, None]
        mask = self._masks[window, sharing]
        if softcap:
            scores = (queries @ keys.mT * (scale / softcap)).tanh() * softcap + mask
            mixed = scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
        else:
            mixed = scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        mixed = mixed.unflatten(2, (height, sharing)).transpose(1, 2).reshape(bundles * height, *out.shape[1:])
        out[self.targets] = mixed[self.real]


class Step:
    """One forward pass: its packed tokens, and how each layer's attention is computed for them.

    On a CPU, a compiled kernel visits exactly the slots that each token sees. Long segments, and all segments on
    other devices, go through PyTorch's attention in blocks.
    """

    def __init__(
        self, segments: list[Segment], store: KeyValues, touched: int, device: torch.device, kernel: bool
    ) -> None:
        self.layer = 0
        self._store, self._touched, self._device = store, touched, device
        self.ends = np.cumsum([len(segment) for segment in segments])
        placed = list(zip([0, *self.ends[:-1].tolist()], segments, strict=True))
        columns = [
            [token for s in segments for token in s.tokens[s.start : s.stop]],
            [position for s in segments for position in range(s.start, s.stop)],
            np.concatenate([s.slots[s.start : s.stop] for s in segments]),
        ]
        self._packed = np.array(columns, np.int64)
        self.tokens, self.positions, self._slots = to_device(self._packed, device)

        self._by_kernel: list[tuple[int, Segment]] = []
        long, groups = [], {}  # type: ignore[var-annotated]
        for first, segment in placed:
            if kernel and (len(segment) <= _LONG or len(segment) * segment.stop <= _MAX_KERNEL_PAIRS):
                self._by_kernel.append((first, segment))
            elif len(segment) > _LONG:
                rows = max(_MAX_MASK_CELLS // segment.stop, _LONG)
                rows = min(rows, _CPU_ROWS) if kernel else rows
                for at in range(segment.start, segment.stop, rows):
                    long.append(
                        [(first + at - segment.start, replace(segment, start=at, stop=min(at + rows, segment.stop)))]
                    )
            else:
                groups.setdefault(segment.group, []).append((first, segment))
        short = [group[at : at + _BUNDLE] for group in groups.values() for at in range(0, len(group), _BUNDLE)]
        batches = [[bundle] for bundle in long] if kernel else _batches(long) + _batches(short)
        self._blocks = [_Blocks(batch, device) for batch in batches]

    @cached_property
    def _kernel_rows(self) -> tuple[np.ndarray, ...]:
        """The rows for the kernel, where each one's slots begin in the last array, and the rows' positions."""
        segments = [segment for _, segment in self._by_kernel]
        rows = np.array([row for first, s in self._by_kernel for row in range(first, first + len(s))])
        starts = np.repeat(np.cumsum([0, *(s.stop for s in segments[:-1])]), [len(s) for s in segments])
        return rows, starts, self._packed[1, rows], np.concatenate([s.slots[: s.stop] for s in segments])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int, softcap: float) -> Tensor:
        """All as [token, head, channel]."""
        stores = self._store.write(self.layer, self._slots, self._touched, key.to(value.dtype), value)
        self.layer += 1
        query = query.to(value.dtype).contiguous()
        out = value.new_empty(*query.shape[:2], value.shape[2])
        if self._by_kernel:
            cpu_attention.attend(out, query, stores[0], stores[1], self._kernel_rows, scale, window, softcap)
        for blocks in self._blocks:
            blocks.attend(out, query, stores, scale, window, softcap)
        return out


def _batches(bundles: list[list[tuple[int, Segment]]]) -> list[list[list[tuple[int, Segment]]]]:
    """Bundles of like size, so that padding at most doubles the rows and the slots."""
    alike: dict[tuple[int, int], list[list[tuple[int, Segment]]]] = {}
    for bundle in bundles:
        rows = max(sum(len(segment) for _, segment in bundle), 16)
        slots = max(sum(segment.stop for _, segment in bundle), 512)
        alike.setdefault((rows.bit_length(), slots.bit_length()), []).append(bundle)
    sizes = {key: max(min(_MAX_BLOCK_CELLS >> key[1], _MAX_MASK_CELLS >> sum(key)), 1) for key in alike}
    return [found[i : i + sizes[key]] for key, found in alike.items() for i in range(0, len(found), sizes[key])]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree_step: Step,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    return tree_step.attend(query, key, value, scale, sliding_window or 0, softcap or 0.0)[None], None


AttentionInterface.register(NAME, _attention)
