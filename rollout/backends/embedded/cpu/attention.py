"""Tree attention on a CPU, without padding, masks or gathered copies."""

import numpy as np
from numba import njit, prange
from torch import Tensor

from rollout.backends.embedded.cpu.arrays import Array, as_array, count_workers
from rollout.backends.embedded.cpu.simd import add, load, multiply, spread, store, total

_FAST = {"contract", "reassoc", "nsz"}  # not "nnan": a broken model must still show its NaNs


def attend(
    out: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    rows: tuple[Array, ...],
    scale: float,
    window: int,
    softcap: float,
) -> None:
    arrays, workers = map(as_array, (out, query, keys, values)), count_workers()
    _attend(*arrays, *rows, scale, window, softcap, (0,) * keys.shape[2], (0,) * values.shape[2], workers)


@njit(cache=True, inline="always", fastmath=_FAST)
def _exp(x: np.float32) -> np.float32:
    """exp(x) for x <= 0 to float32's precision, in a form that vectorises: 2**n times a Taylor series."""
    x = np.float32(-87) if x < np.float32(-87) else x
    n = np.floor(x * np.float32(1.442695041) + np.float32(0.5))
    r = x - n * np.float32(0.6931471806)
    series = np.float32(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * r + np.float32(coefficient)
    return series * np.int32((np.int32(n) + 127) << 23).view(np.float32)


@njit(cache=True, parallel=True, nogil=True, fastmath=_FAST, error_model="numpy")
def _attend(
    out: Array,
    query: Array,
    keys: Array,
    values: Array,
    rows: Array,
    starts: Array,
    positions: Array,
    slots: Array,
    scale: float,
    window: int,
    softcap: float,
    key_lanes: tuple[int, ...],
    value_lanes: tuple[int, ...],
    workers: int,
) -> None:
    heads, key_heads = query.shape[1], keys.shape[1]
    sharing = heads // key_heads
    longest = 0
    for position in positions:
        longest = max(longest, position + 1)
    for worker in prange(workers):
        scores = np.empty(longest, np.float32)
        for item in range(np.intp(worker), len(rows) * key_heads, workers):
            index, key_head = divmod(item, key_heads)
            stop = positions[index] + 1
            first = max(stop - window, 0) if window else 0
            seen = slots[starts[index] + first : starts[index] + stop]
            for head in range(key_head * sharing, (key_head + 1) * sharing):
                at = rows[index] * heads + head
                _one_head(out, query, keys, values, seen, scores, at, key_head, scale, softcap, key_lanes, value_lanes)


@njit(cache=True, fastmath=_FAST, error_model="numpy")
def _one_head(
    out: Array,
    query: Array,
    keys: Array,
    values: Array,
    seen: Array,
    scores: Array,
    at: int,
    key_head: int,
    scale: float,
    softcap: float,
    key_lanes: tuple[int, ...],
    value_lanes: tuple[int, ...],
) -> None:
    key_heads, key_width, value_width = keys.shape[1], len(key_lanes), len(value_lanes)
    asking = multiply(load(query, at * key_width, key_lanes), spread(scale, key_lanes))
    peak = np.float32(-np.inf)
    for i in range(len(seen)):
        score = total(multiply(asking, load(keys, (seen[i] * key_heads + key_head) * key_width, key_lanes)))
        if softcap:
            score = np.float32(softcap * np.tanh(score / softcap))
        scores[i], peak = score, score if score > peak else peak
    weight = np.float32(0)
    for i in range(len(seen)):
        scores[i] = _exp(scores[i] - peak)
        weight += scores[i]
    mixed = spread(0, value_lanes)
    for i in range(len(seen)):
        value = load(values, (seen[i] * key_heads + key_head) * value_width, value_lanes)
        mixed = add(mixed, multiply(value, spread(scores[i], value_lanes)))
    store(out, at * value_width, multiply(mixed, spread(1 / weight, value_lanes)))
