"""Training time on the "calls" workload: prefix-packed beside padded, and a whole GRPO step beside stock TRL's.

    python scripts/bench_training.py CALLS.jsonl

Weights are float32 under bfloat16 autocast, as TRL has them by default. Everything is warmed up on another row.
"""

import argparse
import json
import tempfile
import time

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM
from workloads import CALLS_BUDGET, GROUP_SIZE, MODEL, calls, is_right, read_rows

import trainer_hooks.trl
from rollout import JsonSchema, RolloutManager, Task
from trainer_hooks import policy_logprobs

MICRO_BATCH = 16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def timed(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def passes(rows, warm):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").to(DEVICE)
    manager = RolloutManager.from_pretrained(MODEL, dtype="bfloat16")
    tasks = [Task(row["prompt"], JsonSchema(row["schema"]), CALLS_BUDGET) for row in warm + rows]
    first, *groups = manager.generate(tasks, GROUP_SIZE, seed=0)

    def backward(trajectories, packed):
        for start in range(0, len(trajectories), MICRO_BATCH):
            with torch.autocast(DEVICE, torch.bfloat16):
                logprobs = policy_logprobs(
                    model, manager.tokenizer, trajectories[start : start + MICRO_BATCH], packed=packed
                )
            torch.cat(logprobs).sum().backward()

    for packed in (True, False):
        backward(first, packed)
        yield timed(backward, [t for group in groups for t in group], packed)


def step(kind, rows):
    def reward(completions, row, **_):
        return [float(is_right(c[0]["content"], json.loads(r))) for c, r in zip(completions, row, strict=True)]

    data = [{"prompt": row["prompt"], "schema": json.dumps(row["schema"]), "row": json.dumps(row)} for row in rows]
    size = min(MICRO_BATCH, len(rows) * GROUP_SIZE)
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            output_dir=folder,
            max_steps=1,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=len(rows) * GROUP_SIZE // size,
            num_generations=GROUP_SIZE,
            max_completion_length=CALLS_BUDGET,
            activation_checkpointing=False,
            use_cpu=DEVICE == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        return timed(kind(MODEL, reward, config, Dataset.from_list(data)).train)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calls")
    options = parser.parse_args()
    rows, warm = calls(options.calls), read_rows(options.calls)[11:12]
    packed, padded = passes(rows, warm)
    ours, stock = (
        [step(kind, part) for part in (warm, rows)][1] for kind in (trainer_hooks.trl.GRPOTrainer, trl.GRPOTrainer)
    )
    print(f"forward and backward: packed {packed:.1f} s, padded {padded:.1f} s, {padded / packed:.1f} times")
    print(f"a GRPO step: reach-rollout {ours:.1f} s, stock TRL {stock:.1f} s, {stock / ours:.1f} times")


if __name__ == "__main__":
    main()
