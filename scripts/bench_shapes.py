"""Tokens a second over many shapes of work, beside transformers' generate. It downloads nothing.

    python scripts/bench_shapes.py [--model qwen2.5-0.5b] [--scale 8]

The weights are random, at a real model's sizes, and it runs on a GPU if there is one. The vocabulary has 131,072
tokens. Random weights make a group's samples part at once, which is the worst case for tree decoding. The peer has no
constraint, and writes as many tokens as our longest sample.
"""

import argparse
import random
import time

import torch
from tekken import load_tekken
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import JsonSchema, Regex, RolloutManager, Task
from trainer_hooks import policy_logprobs

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {
    "smollm2-135m": ("llama", 576, 1536, 30, 9, 3),
    "qwen2.5-0.5b": ("qwen2", 896, 4864, 24, 14, 2),
    "qwen2.5-1.5b": ("qwen2", 1536, 8960, 28, 12, 2),
}


def record(index):
    fields = {f"field_{index}_{n}": {"type": kind} for n, kind in enumerate(["integer", "boolean", "string"])}
    return JsonSchema({"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False})


def text(_):
    return Regex("[^#]*#")


SHAPES = {  # prompts, group size, prompt tokens, budget, constraint
    "One sample": (1, 1, 64, 64, text),
    "Groups of 1": (32, 1, 64, 32, text),
    "A group of 64": (1, 64, 64, 32, text),
    "2,000-token prompts": (1, 4, 2000, 16, text),
    "1,000-token completions": (1, 4, 64, 1000, text),
    "A new schema for each prompt": (16, 4, 64, 48, record),
}


def timed(function, *arguments, **options):
    began = time.perf_counter()
    result = function(*arguments, **options)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--model", choices=MODELS, default="qwen2.5-0.5b" if torch.cuda.is_available() else "smollm2-135m"
    )
    parser.add_argument("--scale", type=int, default=1, help="multiplies the prompts; a GPU needs about 8")
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    tokenizer, (kind, *sizes), rng = load_tekken(), MODELS[options.model], random.Random(0)
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    settings = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192, "tie_word_embeddings": True, **ends}
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = AutoConfig.for_model(kind, **dict(zip(SIZES, sizes, strict=True)), **settings)
        model = AutoModelForCausalLM.from_config(config, dtype=options.dtype).eval()
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer)
    manager.generate([Task([5] * 300, record(-1), 40)], 2)

    print("| Shape | reach-rollout | `generate` | Ratio | `policy_logprobs` |\n|---|---|---|---|---|")
    for name, (count, size, length, budget, constraint) in SHAPES.items():
        prompts = [rng.choices(range(100_000), k=length) for _ in range(count * options.scale)]
        tasks = [Task(prompt, constraint(index), budget) for index, prompt in enumerate(prompts)]
        groups, seconds = timed(manager.generate, tasks, size, seed=0)
        batch = [t for group in groups for t in group]
        lengths = [len(t.completion_ids) for t in batch]
        ids = torch.tensor(prompts, device=model.device)
        fixed = dict.fromkeys(("min_new_tokens", "max_new_tokens"), max(lengths))
        sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": size, **fixed}
        _, peer_seconds = timed(model.generate, ids, attention_mask=torch.ones_like(ids), **sampling)
        with torch.no_grad():
            _, replay_seconds = timed(policy_logprobs, model, tokenizer, batch)
        ours, peer = sum(lengths) / seconds, len(batch) * max(lengths) / peer_seconds
        print(
            f"| {name} | {ours:,.0f} | {peer:,.0f} | {ours / peer:.1f} | {sum(lengths) / replay_seconds:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
