"""Valid rollouts a second on the "calls" workload, beside transformers' generate with xgrammar.

    python scripts/bench_rollouts.py CALLS.jsonl [--offset N]

Both share one model and sample at temperature 1. Each is warmed up on other rows, and its time includes compiling
the schemas. The peer runs at each batch size, and its best one is the baseline.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import CALLS_BUDGET, GROUP_SIZE, MODEL, calls, is_right_call, is_valid_call, read_rows
from xgrammar_peer import XgrammarSampler

from rollout import JsonSchema, RolloutManager, Task


def ours(manager, rows):
    """Each rollout as (row, text, tokens, whether the budget ended it)."""
    tasks = [Task(row["prompt"], JsonSchema(row["schema"]), CALLS_BUDGET) for row in rows]
    groups = manager.generate(tasks, GROUP_SIZE, seed=0)
    pairs = [(row, t) for row, group in zip(rows, groups, strict=True) for t in group]
    return [(row, t.text, len(t.completion_ids), t.finish_reason == "budget") for row, t in pairs]


def peer(sampler, rows, prompts_a_batch):
    torch.manual_seed(0)
    sampler.compiler.clear_cache()
    tokenizer, found = sampler.tokenizer, []
    for start in range(0, len(rows), prompts_a_batch):
        batch = [row for row in rows[start : start + prompts_a_batch] for _ in range(GROUP_SIZE)]
        _, completions = sampler.sample(
            [row["prompt"] for row in batch], [row["schema"] for row in batch], CALLS_BUDGET
        )
        for row, ids in zip(batch, completions, strict=True):
            found.append(
                (row, tokenizer.decode(ids, skip_special_tokens=True), len(ids), ids[-1] != tokenizer.eos_token_id)
            )
    return found


def report(name, run):
    began = time.perf_counter()
    rollouts = run()
    seconds = time.perf_counter() - began
    valid = sum(is_valid_call(text, row) for row, text, _, _ in rollouts)
    right = sum(is_right_call(text, row) for row, text, _, _ in rollouts)
    tokens, cut = (sum(rollout[column] for rollout in rollouts) for column in (2, 3))
    print(
        f"| {name} | {valid}/{len(rollouts)} | {right} | {cut} | {valid / seconds:.1f} | {tokens / seconds:.0f} |",
        flush=True,
    )
    return valid / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calls")
    parser.add_argument("--offset", type=int, default=0, choices=range(11), help="take other rows of the file")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 16], help="the peer's prompts a batch")
    options = parser.parse_args()
    rows, warm = calls(options.calls, options.offset), read_rows(options.calls)[11:12]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=options.dtype)
    manager = RolloutManager.from_pretrained(
        model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer=tokenizer
    )
    sampler = XgrammarSampler(model, tokenizer)
    ours(manager, warm)
    peer(sampler, warm, 1)

    print("| engine | valid | right | ended by the budget | valid/s | tokens/s |\n|---|---|---|---|---|---|")
    rate = report("reach-rollout", lambda: ours(manager, rows))
    rates = [
        report(f"generate + xgrammar, batch {n * GROUP_SIZE}", lambda n=n: peer(sampler, rows, n))
        for n in options.batches
    ]
    print(f"\n{rate / max(rates):.1f} times the peer's best")


if __name__ == "__main__":
    main()
