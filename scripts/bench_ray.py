"""Tokens a second of one embedded backend and of Ray workers on the same cores, and the time of a weight update.

    python scripts/bench_ray.py [--workers 1 2] [--prompts 32]

The prompts are those of the counting task. Each engine is warmed up on other prompts.
"""

import argparse
import time

import counting
from transformers import AutoModelForCausalLM
from workloads import GROUP_SIZE, MODEL

from rollout import JsonSchema, RolloutManager, Task


def tasks(count, seed):
    rows = counting.rows(count, counting.TRAINING_ITEMS, seed)
    return [Task(row["prompt"], JsonSchema(counting.SCHEMA), counting.BUDGET) for row in rows]


def report(name, options, weights, **backend):
    with RolloutManager.from_pretrained(options.model, dtype=options.dtype, **backend) as manager:
        manager.generate(tasks(8, seed=0), 2, seed=0)
        began, busy = time.perf_counter(), time.process_time()
        groups = manager.generate(tasks(options.prompts, seed=1), GROUP_SIZE, seed=0)
        sampled, busy = time.perf_counter(), time.process_time() - busy
        manager.update_weights(weights)
        rate = sum(len(t.completion_ids) for group in groups for t in group) / (sampled - began)
        print(f"| {name} | {rate:.0f} | {busy:.2f} | {time.perf_counter() - sampled:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--prompts", type=int, default=32)
    options = parser.parse_args()
    weights = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).state_dict()
    print("| engine | tokens/s | CPU seconds in the caller | seconds an update |\n|---|---|---|---|")
    report("embedded", options, weights)
    for workers in options.workers:
        report(f"Ray, workers={workers}", options, weights, backend="ray", workers=workers)


if __name__ == "__main__":
    main()
