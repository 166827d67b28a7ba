"""The throughput of `rollout serve`'s endpoint, against the same turns sampled by direct calls.

    python scripts/bench_serve.py [--clients 64] [--stream] [--rounds 2]

Each client plays a three-turn tool loop with the official `openai` package, in another process, and posts a reward.
Every eighth also opens a request and drops it. The direct side then samples the recorded turns, with the same
token ids, constraints and seeds, through `manager.background()`. It keeps KV between turns too, but renders, encodes
and records nothing. So both sides sample the same turns, and the dropped requests count against the server.
"""

import argparse
import asyncio
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

NUMBER = {"type": "integer", "minimum": 0, "maximum": 9999}
ADD = {"name": "add", "parameters": {"properties": {"a": NUMBER, "b": NUMBER}, "required": ["a", "b"]}}


def crowd(url, clients, stream, budget):
    import openai

    async def harness(client, who):
        messages = [{"role": "user", "content": f"What is {who} + {7 * who + 3} + 11? Explain."}]
        options = {"model": "policy", "messages": messages, "seed": who, "max_tokens": budget}
        options |= {"tools": [{"type": "function", "function": ADD}], "parallel_tool_calls": False}
        if who % 8 == 0:
            await (await client.chat.completions.create(**options | {"seed": None}, stream=True)).close()
        for choice in ("required", "required", "none"):
            response = await client.chat.completions.create(**options, tool_choice=choice, stream=stream)
            if stream:
                pieces = [piece async for piece in response]
                response, message = pieces[-1], pieces[-2].choices[0].delta  # calls come whole, before the ending
            else:
                message = response.choices[0].message
            messages.append({"role": "assistant", "tool_calls": [call.to_dict() for call in message.tool_calls or ()]})
            messages += [{"role": "tool", "tool_call_id": c.id, "content": "18"} for c in message.tool_calls or ()]
        await client.post(f"/episodes/{response.id}/reward", body={"reward": 1}, cast_to=object)

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            await client.models.list()
            began = time.perf_counter()
            await asyncio.gather(*(harness(client, who) for who in range(clients)))
            return time.perf_counter() - began

    return asyncio.run(run())


def served(manager, pool, options):
    """The seconds, the CPU seconds, the tokens, and each episode's requests."""
    from rollout.serving import Server

    finished, requests = [], {}
    with (
        manager.background(snapshot=False) as loop,
        Server(manager, snapshot=False, on_episode=finished.append) as server,
    ):

        def noted(request, submit=loop.submit):
            requests[request.prompt.tobytes(), request.constraint] = request
            return submit(request)

        loop.submit = noted
        cpu = time.process_time()
        seconds = pool.submit(crowd, server.url, options.clients, options.stream, options.budget).result()
        cpu = time.process_time() - cpu
    episodes = [result.group[0] for result in finished if result.group[0].reward]
    assert [len(t.turns) for t in episodes] == [3] * options.clients
    assert not manager.trie.stats().pinned
    turns = [[requests[t.token_ids[: turn.start].tobytes(), turn.constraint] for turn in t.turns] for t in episodes]
    return seconds, cpu, sum(turn.stop - turn.start for t in episodes for turn in t.turns), turns


def direct(manager, episodes):
    async def play(requests):
        tokens = 0
        for request in requests:
            (sample,) = await asyncio.wrap_future(loop.submit(replace(request, on_tokens=None)))
            tokens += len(sample.token_ids)
        return tokens

    async def run():
        return sum(await asyncio.gather(*map(play, episodes)))

    with manager.background(snapshot=False) as loop:
        began, cpu = time.perf_counter(), time.process_time()
        tokens = asyncio.run(run())
        return time.perf_counter() - began, time.process_time() - cpu, tokens


def main():
    from workloads import MODEL

    from rollout import RolloutManager

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="float32", help="in bfloat16, the two sides' samples drift apart")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--budget", type=int, default=64)
    parser.add_argument("--stream", action="store_true")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    manager = RolloutManager.from_pretrained(options.model, dtype=options.dtype)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        served(manager, pool, argparse.Namespace(**vars(options) | {"clients": 2}))  # compiles kernels and automata
        print("| direct tokens/s | served tokens/s | share | share by this process's CPU time |\n|---|---|---|---|")
        for _ in range(options.rounds):
            seconds, cpu, tokens, episodes = served(manager, pool, options)
            own_seconds, own_cpu, own_tokens = direct(manager, episodes)
            theirs, ours = own_tokens / own_seconds, tokens / seconds
            print(f"| {theirs:.0f} | {ours:.0f} | {ours / theirs:.0%} | {tokens / cpu / (own_tokens / own_cpu):.0%} |")


if __name__ == "__main__":
    main()
