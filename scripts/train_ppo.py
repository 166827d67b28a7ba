"""PPO with a value head, in plain PyTorch: a model for a training loop of your own.

    python scripts/train_ppo.py [--steps 20] [--wandb PROJECT]

Each sampled token is one step of the episode. Forced tokens are not decisions, so they get no loss and no value.
"""

import argparse
import random

import counting
import numpy as np
import torch
from transformers import AutoModelForCausalLM
from workloads import MODEL

from rollout import JsonSchema, RolloutManager, Task
from trainer_hooks import WandbLogger, gae, policy_outputs, rollout_metrics, sync_weights, token_rewards


def train(
    manager, tasks, *, steps, prompts=8, group_size=4, epochs=2, lr=1e-5, clip=0.2, budget_penalty=0.0, logger=None
):
    """Trains the model that `manager` shares. Yields each step's metrics."""
    model, rng = manager.backend.model.eval(), random.Random(0)  # dropout would move the ratio away from 1
    value_head = torch.nn.Linear(model.config.hidden_size, 1, device=model.device)
    torch.nn.init.zeros_(value_head.weight)
    optimizer = torch.optim.Adam(
        [{"params": model.parameters(), "lr": lr}, {"params": value_head.parameters()}], lr=1e-3
    )

    def tensor(arrays):
        return torch.from_numpy(np.concatenate(arrays)).to(model.device)

    for step in range(steps):
        batch = [t for group in manager.generate(rng.choices(tasks, k=prompts), group_size, seed=step) for t in group]
        sampled = tensor([t.loss_mask for t in batch]) > 0
        old_logprobs = tensor([t.logprobs for t in batch])[sampled]
        metrics = rollout_metrics(manager, batch)

        for epoch in range(epochs):
            outputs = policy_outputs(model, manager.tokenizer, batch, hidden_states=True)
            values = [value_head(states.detach().float())[:, 0] for states in outputs.hidden_states]
            if epoch == 0:
                rewards = [token_rewards(t, budget_penalty)[t.loss_mask > 0] for t in batch]
                estimates = [gae(r, v.detach().cpu()) for r, v in zip(rewards, values, strict=True)]
                advantages, returns = map(tensor, zip(*estimates, strict=True))
                advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-6)
                if logger:
                    logger.log(batch, logprobs=outputs.logprobs)

            ratio = (torch.cat(outputs.logprobs)[sampled] - old_logprobs).exp()
            policy_loss = -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).mean()
            value_loss = (torch.cat(values) - returns).square().mean()
            optimizer.zero_grad()
            (policy_loss + value_loss).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        sync_weights(manager, model)
        yield metrics | {"value_loss": value_loss.item()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--wandb", metavar="PROJECT")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    manager = RolloutManager.from_pretrained(
        model.to("cuda" if torch.cuda.is_available() else "cpu"), reward_funcs=counting.correct
    )
    tasks = [
        Task(row["prompt"], JsonSchema(counting.SCHEMA), counting.BUDGET, columns={"answer": row["answer"]})
        for row in counting.rows(1000, counting.TRAINING_ITEMS, seed=0)
    ]
    logger = WandbLogger(manager, project=options.wandb) if options.wandb else None
    for step, metrics in enumerate(train(manager, tasks, steps=options.steps, logger=logger)):
        print(f"step {step}: reward {metrics['rollout/reward']:.2f}, value loss {metrics['value_loss']:.3f}")


if __name__ == "__main__":
    main()
