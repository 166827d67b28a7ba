"""Tree attention on a CPU, without padding, masks or gathered copies."""

import math
from typing import Any

import numpy as np
from numba import njit, prange
from torch import Tensor

from rollout.backends.embedded.cpu import simd
from rollout.backends.embedded.cpu.arrays import Array, as_array, count_workers
from rollout.backends.embedded.cpu.simd import LANES, add, joined, load, multiply, prefetch, spread, store, totals

Count = tuple[int, ...]  # a number that is known at compile time, as the length of a tuple

_MIXED = 64 if LANES == 16 else 16  # channels at a time, so that the sums of four heads stay in registers
_AHEAD = 16  # slots are scattered, so the processor cannot guess which comes next
_V = (0,) * LANES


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
    sharing = query.shape[1] // keys.shape[1]
    together = math.ceil(sharing / math.ceil(sharing / 4))  # query heads that take one pass over their keys
    lanes = math.gcd(keys.shape[2], LANES)
    widths = (lanes, keys.shape[2] // lanes, math.gcd(values.shape[2], _MIXED), together)
    _attend(*arrays, *rows, scale, window, softcap, *((0,) * width for width in widths), workers)


@njit(cache=True, parallel=True, nogil=True, error_model="numpy")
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
    key_lanes: Count,
    key_steps: Count,
    value_lanes: Count,
    together: Count,
    workers: int,
) -> None:
    heads, key_heads = query.shape[1], keys.shape[1]
    sharing = heads // key_heads
    longest, bounds = _share_out(positions, key_heads, window, workers)
    for worker in prange(workers):
        scores, sums = np.empty((4, longest + LANES), np.float32), np.empty(4, np.float32)
        queries, places = np.empty((4, keys.shape[2]), np.float32), np.empty(longest + _AHEAD + 3, np.intp)
        for item in range(bounds[worker], bounds[worker + 1]):
            index, key_head = divmod(item, key_heads)  # a slot's heads lie side by side
            stop = positions[index] + 1
            seen = slots[starts[index] + (max(stop - window, 0) if window else 0) : starts[index] + stop]
            for i in range(len(seen)):
                places[i] = seen[i] * key_heads + key_head
            places[len(seen) : len(seen) + _AHEAD + 3] = places[len(seen) - 1]
            first = rows[index] * heads + key_head * sharing
            for head in range(first, first + sharing, len(together)):
                at = min(head, first + sharing - len(together))
                for channel in range(0, len(together) * keys.shape[2], len(key_lanes)):
                    store(queries, channel, load(query, at * keys.shape[2] + channel, key_lanes))
                _score(scores, queries, keys, values, places, len(seen), key_lanes, key_steps, together)
                for own in range(len(together)):
                    sums[own] = _soften(scores[own], len(seen), np.float32(scale), softcap)
                _mix(out, at, scores, sums, values, places[: len(seen)], value_lanes, together)


@njit(cache=True)
def _share_out(positions: Array, key_heads: int, window: int, workers: int) -> tuple[int, Array]:
    """The most keys of any row, and where each worker's items begin. Neighbours, who share keys, stay together."""
    counts = np.minimum(positions + 1, window) if window else positions + 1
    work = np.repeat(counts, key_heads).cumsum()
    return counts.max(), np.searchsorted(work, np.arange(workers + 1) * work[-1] // workers, side="right")


@njit(cache=True, error_model="numpy")
def _score(
    scores: Array,
    queries: Array,
    keys: Array,
    values: Array,
    places: Array,
    count: int,
    lanes: Count,
    steps: Count,
    together: Count,
) -> None:
    """Fills `scores` as [head, key], four keys at a time."""
    width, length = len(lanes) * len(steps), scores.shape[1]
    for i in range(0, count, 4):
        for key in range(i, i + 4):
            prefetch(keys, places[np.uintp(key + _AHEAD)] * width, width)
            prefetch(values, places[np.uintp(key)] * values.shape[2], width)
        w, x = _products(queries, keys, places[np.uintp(i)], places[np.uintp(i + 1)], lanes, steps, together)
        y, z = _products(queries, keys, places[np.uintp(i + 2)], places[np.uintp(i + 3)], lanes, steps, together)
        for own in range(len(together)):
            store(scores, own * length + i, totals(joined(w[own], x[own], y[own], z[own])))


@njit(cache=True, inline="always")
def _products(queries: Array, keys: Array, first: int, second: int, lanes: Count, steps: Count, together: Count) -> Any:
    """For two keys and each head, a vector whose sum is their dot product."""
    width, zero = len(lanes) * len(steps), spread(0, lanes)
    left = right = (zero, zero, zero, zero)
    for at in range(0, width, len(lanes)):
        heads = (
            load(queries, at, lanes),
            load(queries, at + width, lanes),
            load(queries, at + 2 * width, lanes),
            load(queries, at + 3 * width, lanes),
        )
        left = _add_products(left, heads, load(keys, first * width + at, lanes))
        right = _add_products(right, heads, load(keys, second * width + at, lanes))
    return left, right


@njit(cache=True, inline="always")
def _add_products(sums: Any, factors: Any, vector: Any) -> Any:
    """For four heads. The compiler drops the work of any whose sum is never read."""
    (a, b, c, d), (w, x, y, z) = sums, factors
    return (
        simd.multiply_add(w, vector, a),
        simd.multiply_add(x, vector, b),
        simd.multiply_add(y, vector, c),
        simd.multiply_add(z, vector, d),
    )


@njit(cache=True, error_model="numpy")
def _soften(scores: Array, count: int, scale: np.float32, softcap: float) -> np.float32:
    """The softmax of the first `count` scores, but for the division. Returns the divisor."""
    if softcap:
        for i in range(count):
            scores[i] = softcap * np.tanh(scores[i] * scale / softcap)
        scale = np.float32(1)
    peaks, sums = spread(-np.inf, _V), spread(0, _V)
    store(scores, count, peaks)
    for at in range(0, count, LANES):
        peaks = simd.larger(peaks, load(scores, at, _V))
    offset = spread(-simd.largest(peaks), _V)
    for at in range(0, count, LANES):
        weights = simd.exp(multiply(add(load(scores, at, _V), offset), spread(scale, _V)))
        store(scores, at, weights)
        sums = add(sums, weights)
    return simd.total(sums)


@njit(cache=True, error_model="numpy")
def _mix(
    out: Array,
    head: int,
    scores: Array,
    sums: Array,
    values: Array,
    places: Array,
    lanes: Count,
    together: Count,
) -> None:
    width, zero = values.shape[2], spread(0, lanes)
    for at in range(0, width, len(lanes)):
        mixed = (zero, zero, zero, zero)
        for i in range(len(places)):
            weights = (
                spread(scores[0, i], lanes),
                spread(scores[1, i], lanes),
                spread(scores[2, i], lanes),
                spread(scores[3, i], lanes),
            )
            mixed = _add_products(mixed, weights, load(values, places[i] * width + at, lanes))
        for own in range(len(together)):
            store(out, (head + own) * width + at, multiply(mixed[own], spread(1 / sums[own], lanes)))
