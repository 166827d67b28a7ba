"""Valid rollouts a second, beside transformers' generate with xgrammar, and beside vLLM.

    python scripts/bench_rollouts.py CALLS.jsonl [GSM8K.jsonl] [--peers generate vllm]

All sample at temperature 1 and are warmed up on other rows. Their times include compiling the constraints. Each
round takes new rows, and runs every engine in turn, so that no cache helps and the machine's noise is shared.
"""

import argparse
import atexit
import os
import time
from collections import Counter, defaultdict
from functools import partial

import torch
from workloads import ANSWER, GROUP_SIZE, MODEL, calls, is_right, is_valid, reasoning, task_of

import rollout


def ours(manager, rows):
    """Each rollout as (row, text, tokens, whether the budget ended it)."""
    groups = manager.generate(map(task_of, rows), GROUP_SIZE, seed=0)
    pairs = [(row, t) for row, group in zip(rows, groups, strict=True) for t in group]
    return [(row, t.text, len(t.completion_ids), t.finish_reason == "budget") for row, t in pairs]


def with_xgrammar(sampler, rows, budget):
    """Each completion's ids, and whether the budget ended it."""
    _, completions = sampler.sample([row["prompt"] for row in rows], [row["schema"] for row in rows], budget)
    return [(ids, ids[-1] != sampler.tokenizer.eos_token_id) for ids in completions]


def with_our_processor(sampler, rows, budget):
    constraints = [task_of(row).constraint for row in rows]
    processor = rollout.ReachabilityLogitsProcessor(sampler.tokenizer, constraints, budget, model=sampler.model)
    _, completions = sampler.generate([row["prompt"] for row in rows], processor, budget)
    for constraint, ids in zip(constraints, completions, strict=True):
        cursor = constraint.compile(processor.vocabulary).start(budget)
        for token in ids:
            cursor.advance(token)
        yield ids, cursor.finish_reason == "budget"


def generate(sampler, sample, prompts_a_batch, rows):
    if "schema" not in rows[0]:
        return None
    torch.manual_seed(0)
    sampler.compiler.clear_cache()
    tokenizer, found = sampler.tokenizer, []
    for start in range(0, len(rows), prompts_a_batch):
        batch = [row for row in rows[start : start + prompts_a_batch] for _ in range(GROUP_SIZE)]
        for row, (ids, cut) in zip(batch, sample(sampler, batch, task_of(batch[0]).budget), strict=True):
            found.append((row, tokenizer.decode(ids, skip_special_tokens=True), len(ids), cut))
    return found


def vllm(llm, params, rows):
    """`params` gives, for the rows, the row and the SamplingParams options of each request."""
    from vllm import SamplingParams

    llm.reset_prefix_cache()  # the other modes have run the same prompts
    rows, options = zip(*params(rows), strict=True)
    settings = [SamplingParams(logprobs=0, detokenize=False, **own) for own in options]
    results = llm.chat([row["prompt"] for row in rows], settings, use_tqdm=False)
    decode = partial(llm.get_tokenizer().decode, skip_special_tokens=True)
    return [
        (row, decode(output.token_ids), len(output.token_ids), output.finish_reason == "length")
        for row, result in zip(rows, results, strict=True)
        for output in result.outputs
    ]


def free(rows):
    return [(row, {"n": GROUP_SIZE, "max_tokens": task_of(row).budget}) for row in rows]


def structured(rows):
    from vllm.sampling_params import StructuredOutputsParams

    for row, options in free(rows):
        grammar = {"json": row["schema"]} if "schema" in row else {"regex": ANSWER}
        yield row, options | {"structured_outputs": StructuredOutputsParams(**grammar)}


def vllm_engines(settings):
    from vllm import LLM

    manager, llm, latest = rollout.RolloutManager.from_pretrained(MODEL, "vllm", **settings), LLM(MODEL, **settings), []
    atexit.register(manager.close)

    def on_vllm(rows):
        latest[:] = ours(manager, rows)
        return latest

    def matched(_):
        """Longer completions keep a batch fuller, so this is the row that shows what the mask costs."""
        return [(row, {"max_tokens": tokens, "ignore_eos": True}) for row, _, tokens, _ in latest]

    return {
        "reach-rollout on vLLM": on_vllm,
        "vLLM + xgrammar": partial(vllm, llm, structured),
        "vLLM, unconstrained": partial(vllm, llm, free),
        "vLLM, unconstrained, at our lengths": partial(vllm, llm, matched),
    }


def load_engines(options):
    manager = rollout.RolloutManager.from_pretrained(MODEL, dtype=options.dtype)
    engines = {"reach-rollout": partial(ours, manager)}
    if "generate" in options.peers:
        from xgrammar_peer import XgrammarSampler

        sampler = XgrammarSampler(manager.backend.model, manager.tokenizer)
        for n in options.batches:
            engines[f"generate + xgrammar, batch {n * GROUP_SIZE}"] = partial(generate, sampler, with_xgrammar, n)
        n = options.batches[0]
        engines[f"generate + our processor, batch {n * GROUP_SIZE}"] = partial(generate, sampler, with_our_processor, n)
    if "vllm" in options.peers:
        os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="ERROR")
        settings = {"dtype": options.dtype, "max_model_len": 2048, "block_size": options.block_size}
        settings |= {"logprobs_mode": "processed_logprobs", "enforce_eager": not torch.cuda.is_available()}
        settings |= {"structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True}}
        settings |= {"gpu_memory_utilization": 0.3}
        engines |= vllm_engines(settings)
    return engines


def measure(engines, workload, rounds):
    totals = defaultdict(Counter)
    for run in engines.values():
        run(workload(11)[:2])
    for rows in map(workload, range(rounds)):
        for name, run in engines.items():
            time.sleep(1)  # the last engine's threads stop spinning
            began = time.perf_counter()
            if rollouts := run(rows):
                totals[name].update(seconds=time.perf_counter() - began)
                for row, text, tokens, cut in rollouts:
                    totals[name].update(all=1, valid=is_valid(text, row), right=is_right(text, row), cut=int(cut))
                    totals[name].update(tokens=tokens)
    print("| Engine | Valid | Right | Ended by the budget | Valid/s | Tokens/s |\n|---|---|---|---|---|---|")
    for name, t in totals.items():
        rates = f"{t['valid'] / t['seconds']:.1f} | {t['tokens'] / t['seconds']:,.0f}"
        print(f"| {name} | {t['valid']}/{t['all']} | {t['right']} | {t['cut']} | {rates} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calls")
    parser.add_argument("gsm8k", nargs="?")
    parser.add_argument("--peers", nargs="*", choices=["generate", "vllm"], default=["generate"])
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 12))
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--batches", type=int, nargs="+", default=[4, 16], help="generate's prompts a batch")
    parser.add_argument("--block-size", type=int, default=32, help="vLLM shares only whole blocks of a prompt")
    options = parser.parse_args()
    engines = load_engines(options)
    for workload, path in ((calls, options.calls), (reasoning, options.gsm8k)):
        if path:
            print(f"\n{workload.__name__}\n")
            measure(engines, partial(workload, path), options.rounds)


if __name__ == "__main__":
    main()
