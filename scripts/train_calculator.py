"""GRPO on episodes: the model calls a calculator, reads its result, and answers.

    python scripts/train_calculator.py [--steps 10]

Each step prints the largest gap between 1 and the trainer's importance ratio, taken before the update.
"""

import argparse
import operator
import random
from typing import Literal

import torch
from workloads import MODEL

from rollout import Regex, RolloutManager, Task
from rollout.agents import Agent, ToolEnvironment, Workflow
from trainer_hooks import group_advantages, policy_logprobs

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
ANSWER = Regex("The answer is -?[0-9]{1,6}")
CALL_FIRST = Workflow({"asked": {"calculate": "knows"}, "knows": {"calculate": "knows"}}, "asked", "knows")


def calculate(a: int, operation: Literal["+", "-", "*"], b: int) -> str:
    """Works out a sum, a difference or a product."""
    return f"{a} {operation} {b} = {OPERATIONS[operation](a, b)}"


def correct(completions, expected, **_):
    return [float(c[0]["content"] == f"The answer is {e}") for c, e in zip(completions, expected, strict=True)]


def task(rng):
    a, sign, b = rng.randrange(12, 99), rng.choice("+-*"), rng.randrange(12, 99)
    return Task(f"What is {a} {sign} {b}?", ANSWER, budget=160, columns={"expected": OPERATIONS[sign](a, b)})


def train(manager, steps, prompts, group_size, lr=1e-5):
    model, rng = manager.backend.model, random.Random(0)
    agent = Agent(manager, ToolEnvironment([calculate]), max_turns=3, workflow=CALL_FIRST)
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0)
    for step in range(steps):
        groups = agent.generate([task(rng) for _ in range(prompts)], group_size, seed=step)
        tokens, gap = sum(int(t.loss_mask.sum()) for group in groups for t in group), 0.0
        for group in groups:
            logprobs = policy_logprobs(model, manager.tokenizer, group)
            loss = 0
            for t, own, advantage in zip(group, logprobs, group_advantages(group).tolist(), strict=True):
                ratio = (own - torch.from_numpy(t.logprobs).to(own.device))[t.loss_mask > 0].exp()
                loss -= torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).sum() / tokens
                gap = max(gap, (ratio - 1).abs().max().item())
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        manager.update_weights()
        rewards = [t.reward for group in groups for t in group if t.info["fork"] == 0]
        yield {"step": step, "reward": sum(rewards) / len(rewards), "ratio_gap": gap, "gradient_norm": norm}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--prompts", type=int, default=4, help="a step")
    parser.add_argument("--group-size", type=int, default=8)
    options = parser.parse_args()
    manager = RolloutManager.from_pretrained(MODEL, dtype="float32", reward_funcs=correct)
    for figures in train(manager, options.steps, options.prompts, options.group_size):
        print(*(f"{name} {value:.3g}" for name, value in figures.items()), sep="  ", flush=True)


if __name__ == "__main__":
    main()
