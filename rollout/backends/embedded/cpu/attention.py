"""Tree attention on a CPU, without padding, masks or gathered copies."""

import math

import numpy as np
from numba import njit, prange
from torch import Tensor

from rollout.backends.embedded.cpu.arrays import Array, as_array, count_workers
from rollout.backends.embedded.cpu.simd import add, larger, load, multiply, prefetch, spread, store, totals

_FOUR = (0,) * 4
_AHEAD = 12  # slots are scattered, so the processor cannot guess which comes next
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
    sharing = query.shape[1] // keys.shape[1]
    together = math.ceil(sharing / math.ceil(sharing / 4))  # query heads that take one pass over their keys
    widths = ((0,) * width for width in (keys.shape[2], values.shape[2], together))
    _attend(*arrays, *rows, scale, window, softcap, *widths, workers)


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
    together: tuple[int, ...],
    workers: int,
) -> None:
    heads, key_heads = query.shape[1], keys.shape[1]
    sharing = heads // key_heads
    longest = 0
    for position in positions:
        longest = max(longest, position + 1)
    for worker in prange(workers):
        scores = np.empty(4 * longest + 4, np.float32)
        for item in range(np.intp(worker), len(rows) * key_heads, workers):
            key_head, index = divmod(item, len(rows))  # neighbouring rows share most of their keys
            stop = positions[index] + 1
            seen = slots[starts[index] + (max(stop - window, 0) if window else 0) : starts[index] + stop]
            first = rows[index] * heads + key_head * sharing
            for head in range(first, first + sharing, len(together)):
                at = min(head, first + sharing - len(together))
                _score(scores, query, keys, values, seen, at, key_head, scale, key_lanes, value_lanes, together)
                _soften(scores[: 4 * len(seen)], softcap)
                _mix(out, scores, values, seen, at, key_head, value_lanes, together)


@njit(cache=True, fastmath=_FAST, error_model="numpy")
def _score(
    scores: Array,
    query: Array,
    keys: Array,
    values: Array,
    seen: Array,
    at: int,
    key_head: int,
    scale: float,
    lanes: tuple[int, ...],
    value_lanes: tuple[int, ...],
    together: tuple[int, ...],
) -> None:
    """Fills `scores` as [key, one of four heads]. The last head is repeated if there are fewer."""
    key_heads, width, last = keys.shape[1], len(lanes), len(together) - 1
    a, b = load(query, at * width, lanes), load(query, (at + min(1, last)) * width, lanes)
    c, d = load(query, (at + min(2, last)) * width, lanes), load(query, (at + min(3, last)) * width, lanes)
    for i in range(len(seen)):
        here = seen[i] * key_heads + key_head
        prefetch(keys, (seen[min(i + _AHEAD, len(seen) - 1)] * key_heads + key_head) * width, lanes)
        prefetch(values, here * len(value_lanes), value_lanes)
        key = load(keys, here * width, lanes)
        sums = totals(multiply(a, key), multiply(b, key), multiply(c, key), multiply(d, key))
        store(scores, 4 * i, multiply(sums, spread(scale, _FOUR)))


@njit(cache=True, fastmath=_FAST, error_model="numpy")
def _soften(scores: Array, softcap: float) -> None:
    """The softmax of each head, but for the division."""
    if softcap:
        for i in range(len(scores)):
            scores[i] = softcap * np.tanh(scores[i] / softcap)
    peak = spread(-np.inf, _FOUR)
    for i in range(0, len(scores), 4):
        peak = larger(load(scores, i, _FOUR), peak)
    for i in range(0, len(scores), 4):
        store(scores, i, add(load(scores, i, _FOUR), multiply(peak, spread(-1, _FOUR))))
    for i in range(len(scores)):
        scores[i] = _exp(scores[i])


@njit(cache=True, fastmath=_FAST, error_model="numpy")
def _mix(
    out: Array,
    scores: Array,
    values: Array,
    seen: Array,
    at: int,
    key_head: int,
    lanes: tuple[int, ...],
    together: tuple[int, ...],
) -> None:
    key_heads, width, end = values.shape[1], len(lanes), np.uintp(4 * len(seen))
    a = b = c = d = spread(0, lanes)
    weights = spread(0, _FOUR)
    for i in range(len(seen)):
        value, here = load(values, (seen[i] * key_heads + key_head) * width, lanes), np.uintp(4 * i)
        weights = add(weights, load(scores, 4 * i, _FOUR))
        a = add(a, multiply(value, spread(scores[here], lanes)))
        b = add(b, multiply(value, spread(scores[here + np.uintp(1)], lanes)))
        c = add(c, multiply(value, spread(scores[here + np.uintp(2)], lanes)))
        d = add(d, multiply(value, spread(scores[here + np.uintp(3)], lanes)))
    store(scores, end, weights)
    store(out, at * width, multiply(a, spread(1 / scores[end], lanes)))
    if len(together) > 1:  # known at compile time, so unused heads cost nothing
        store(out, (at + 1) * width, multiply(b, spread(1 / scores[end + np.uintp(1)], lanes)))
    if len(together) > 2:
        store(out, (at + 2) * width, multiply(c, spread(1 / scores[end + np.uintp(2)], lanes)))
    if len(together) > 3:
        store(out, (at + 3) * width, multiply(d, spread(1 / scores[end + np.uintp(3)], lanes)))
