"""The trie's memory and insert rate, with prompts of 500 tokens and 8 samples of 500 for each."""

import time
import tracemalloc

import numpy as np

from rollout import TrajectoryTrie

LENGTH, GROUP = 500, 8


def trajectories(prompts):
    rng, mask = np.random.default_rng(0), np.repeat([0, 1], LENGTH).astype(np.int8)
    return [
        (np.concatenate([prompt, rng.integers(131_072, size=LENGTH)]), -rng.random(2 * LENGTH, np.float32) * mask, mask)
        for prompt in rng.integers(131_072, size=(prompts, LENGTH))
        for _ in range(GROUP)
    ]


def fill(rows):
    trie = TrajectoryTrie()
    for row in rows:
        trie.insert(*row, version=0)
    return trie


def main():
    print("| prompts | bytes a distinct token | inserts/s (median of 5) |\n|---|---|---|")
    for prompts in (512, 5120):
        rows, rates = trajectories(prompts), []
        for _ in range(5):
            began = time.perf_counter()
            trie = fill(rows)
            rates.append(len(rows) / (time.perf_counter() - began))
            del trie
        tracemalloc.start()
        trie = fill(rows)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        print(f"| {prompts} | {held / trie.stats().tokens:.1f} | {np.median(rates):,.0f} |")


if __name__ == "__main__":
    main()
