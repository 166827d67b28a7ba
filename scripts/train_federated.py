"""Two GRPO learners on Ray, on different halves of a toy task, merged into one policy after each round.

    python scripts/train_federated.py [--rounds 20] [--seed 0] [--address auto]

A small model with random weights learns to name the digit that follows a random word. One learner sees only the
digits 0 to 4, and the other only 5 to 9, so neither can pass about 0.5 alone. The merged policy is scored on
held-out words, with all ten digits. Nothing is downloaded.
"""

import argparse
import random
import string

import ray
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from rollout import Regex, RolloutManager, Task
from rollout.backends.ray.cluster import connected
from rollout.evaluation import evaluate
from rollout.hashing import is_held_out
from trainer_hooks import WeightMerger, group_advantages, policy_logprobs, sync_weights

HALVES = {"low": "01234", "high": "56789"}
STEPS, PROMPTS, GROUP_SIZE = 4, 16, 16  # optimizer steps a round, and each step's batch


def correct(completions, digit, **_):
    return [float(text == f"digit={wanted}") for text, wanted in zip(completions, digit, strict=True)]


def make_tasks(digits, held_out):
    rng = random.Random(0)
    words = sorted({"".join(rng.choices(string.ascii_lowercase, k=4)) for _ in range(200)})
    return [
        Task(f"{word} {digit}", Regex("digit=[0-9]"), 8, id=f"{word}-{digit}", columns={"digit": digit})
        for word in words
        if is_held_out(word, 0.2) == held_out
        for digit in digits
    ]


def make_manager(seed):
    pieces = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    bytewise = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="<end>")
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(pieces), eos_token_id=0, **sizes))
    return RolloutManager.from_pretrained(model, tokenizer=tokenizer, reward_funcs=correct)


@ray.remote
class Learner:
    def __init__(self, digits, seed):
        self.manager, self.tasks = make_manager(seed), make_tasks(digits, held_out=False)
        self.rng = random.Random(f"{digits} {seed}")

    def train(self, weights, version):
        """A round from the merged weights. Returns the arguments of `WeightMerger.submit`."""
        manager, model, losses = self.manager, self.manager.backend.model, []
        manager.update_weights(weights)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        for _ in range(STEPS):
            groups = manager.generate(self.rng.sample(self.tasks, PROMPTS), GROUP_SIZE, self.rng.getrandbits(32))
            advantages = torch.tensor([float(value) for group in groups for value in group_advantages(group)])
            rows = policy_logprobs(model, manager.tokenizer, [t for group in groups for t in group])
            loss = -(advantages * torch.stack([row.sum() for row in rows])).mean()  # on-policy, so nothing is clipped
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            sync_weights(manager, model)
            losses.append(loss.item())
        return {
            "weights": model.state_dict(),
            "samples": STEPS * PROMPTS * GROUP_SIZE,
            "losses": {"policy": sum(losses) / STEPS},
            "base_version": version,
        }


def run(rounds, seed, address=None):
    """Yields the held-out reward at the start and after each round."""
    manager, held_out = make_manager(seed), make_tasks(string.digits, held_out=True)
    model = manager.backend.model
    merger = WeightMerger(model.state_dict(), learners=HALVES, seed=seed)
    yield evaluate(manager, held_out).reward
    with connected(address):
        learners = {name: Learner.remote(digits, seed) for name, digits in HALVES.items()}
        for _ in range(rounds):
            weights = ray.put(model.state_dict())
            reports = {name: learners[name].train.remote(weights, merger.version) for name in merger.chosen}
            for name, report in reports.items():
                merger.submit(name, **ray.get(report))
            merger.publish(manager)
            yield evaluate(manager, held_out).reward


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--address", help="of a Ray cluster; without it, a local Ray is started")
    options = parser.parse_args()
    for index, reward in enumerate(run(options.rounds, options.seed, options.address)):
        print(f"round {index}: held-out reward {reward:.3f}", flush=True)


if __name__ == "__main__":
    main()
