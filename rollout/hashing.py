"""Hashes that are the same in every process and on every machine."""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray


def stable_hash(*parts: str | int) -> int:
    """A 64-bit hash of the parts."""
    return int.from_bytes(hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest(), "little")


def buckets(task_id: str, count: int, choices: int = 2) -> list[int]:
    """The task's `choices` candidates among `count` buckets, all different, each picked by a hash of its own."""
    rest = list(range(count))
    return [rest.pop(stable_hash("bucket", k, task_id) % len(rest)) for k in range(min(choices, count))]


def is_held_out(task_id: str | int, share: float, seed: int = 0) -> bool:
    """Whether the task is among about that share of all ids. A larger share keeps the ids of a smaller one."""
    return stable_hash("held out", seed, str(task_id)) < share * 2**64


def uniforms(seeds: NDArray[np.uint64], positions: NDArray[np.uint64]) -> NDArray[np.float64]:
    """The number in [0, 1) at each position of each seed's SplitMix64 stream."""
    x = seeds + (positions + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((x ^ (x >> np.uint64(31))) >> np.uint64(11)).astype(np.float64) * 2.0**-53
