"""GRPO on the counting task: with this project's trainer, and with stock TRL, unconstrained and under xgrammar.

    python scripts/train_grpo.py --output runs/grpo [--seeds 0 1] [--methods reach-rollout]

All three have the same prompts, reward, budget and settings. Each is evaluated with its own way of sampling, at
temperature 1, on prompts about items that training never mentions.
"""

import argparse
import json
import time
from pathlib import Path

import counting
import numpy as np
import torch
import trl
from datasets import Dataset
from workloads import MODEL

import trainer_hooks.trl
from rollout import JsonSchema

METHODS = ("reach-rollout", "stock TRL + xgrammar", "stock TRL, unconstrained")


def xgrammar_rollouts(prompts, trainer):
    from xgrammar_peer import XgrammarSampler

    if not hasattr(trainer, "peer"):
        trainer.peer = XgrammarSampler(trainer.model, trainer.processing_class)
    prompt_ids, completion_ids = trainer.peer.sample(prompts, [counting.SCHEMA] * len(prompts), counting.BUDGET)
    return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}


def run(method, seed, options):
    config = trl.GRPOConfig(
        output_dir=str(options.output),
        seed=seed,
        max_steps=options.steps,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=counting.BUDGET,
        eval_strategy="steps",
        eval_steps=options.steps // 3,
        eval_on_start=True,
        per_device_eval_batch_size=48,
        num_generations_eval=1,
        activation_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    training = Dataset.from_list(counting.rows(1000, counting.TRAINING_ITEMS, seed=0))
    held_out = Dataset.from_list(counting.rows(96, counting.HELD_OUT_ITEMS, seed=1))
    arguments = (MODEL, counting.correct, config, training, held_out)
    if method == "reach-rollout":
        trainer = trainer_hooks.trl.GRPOTrainer(*arguments, constraint=JsonSchema(counting.SCHEMA))
    else:
        trainer = trl.GRPOTrainer(*arguments, rollout_func=xgrammar_rollouts if "xgrammar" in method else None)
    began = time.perf_counter()
    trainer.train()
    rewards = {entry["step"]: entry["eval_reward"] for entry in trainer.state.log_history if "eval_reward" in entry}
    seconds = time.perf_counter() - began
    return {
        "method": method,
        "seed": seed,
        "seconds": seconds,
        "steps": list(rewards),
        "rewards": list(rewards.values()),
    }


def report(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    print("| method | held-out reward at the start | at the end, by seed | seconds a run |\n|---|---|---|---|")
    for colour, method in enumerate(METHODS):
        if own := [result for result in results if result["method"] == method]:
            steps, rewards = own[0]["steps"], np.array([result["rewards"] for result in own])
            axes.plot(steps, rewards.T, color=f"C{colour}", alpha=0.3, linewidth=1)
            axes.plot(steps, rewards.mean(0), "o-", color=f"C{colour}", label=method)
            ends, seconds = ", ".join(f"{end:.2f}" for end in rewards[:, -1]), np.mean([r["seconds"] for r in own])
            print(f"| {method} | {rewards[:, 0].mean():.2f} | {ends} | {seconds:.0f} |")
    axes.set(xlabel="optimizer step", ylabel="held-out reward", ylim=(0, 1.02), xticks=steps)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True, help="gets results.jsonl and rewards.png")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    options = parser.parse_args()
    options.output.mkdir(parents=True)
    results = []
    for seed in options.seeds:
        for method in options.methods:
            results.append(run(method, seed, options))
            with (options.output / "results.jsonl").open("a") as file:
                print(json.dumps(results[-1]), file=file)
    report(results, options.output / "rewards.png")


if __name__ == "__main__":
    main()
