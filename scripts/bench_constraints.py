"""Coverage, compile time and mask time on JSON Schemas, beside llguidance and xgrammar, with a 131k vocabulary.

    python scripts/bench_constraints.py SCHEMAS.jsonl.gz [--every N]

A row has `name`, `schema` and `tests` of {valid, data}. Each engine runs alone, in a process of its own, and is
warmed up on one small schema first.
"""

import argparse
import copy
import gzip
import json
import multiprocessing
import random
import sys
import time

import numpy as np
from mask_engines import ENGINES
from tekken import load_tekken
from tqdm import tqdm

GROUP, BATCH, STEPS, TIMEOUT = 16, 256, 40, 30
WORDS = "north river amber quiet signal 2031 Zürich orbit maple tenth beta-7 harbour".split()  # noqa: SIM905

engine = None


def start_engine(name):
    global engine
    engine = ENGINES[name](load_tekken())
    warm = engine.compile({"properties": {"a": {"type": "string", "maxLength": 9}}})
    follow(warm, engine.encode('{"a": "b c", "d": [1]}'), 20)


def dumps(data):
    return json.dumps(data, ensure_ascii=False)


def measure(row):
    """One schema: the time to the first mask and through a group, and the verdicts on its instances."""
    group = [engine.encode(text) for text in row["group"]]
    budget = 2 * max(map(len, group), default=50_000)
    began = time.perf_counter()
    try:
        compiled = engine.compile(row["schema"])
        engine.fill(engine.start(compiled, budget), 0)
    except engine.refusals:
        return None
    found = {"compile": time.perf_counter() - began}
    if group and all([follow(compiled, tokens, budget) for tokens in group]):  # noqa: C419 (none may be skipped)
        found["group"] = time.perf_counter() - began
    verdicts = [(test["valid"], engine.accepts(compiled, dumps(test["data"])), test["data"]) for test in row["tests"]]
    accepted = [engine.encode(dumps(data)) for _, verdict, data in verdicts if verdict]
    return found | {
        "passed": all(valid == verdict for valid, verdict, _ in verdicts),
        "invalid": sum(not valid for valid, _, _ in verdicts),
        "invalid accepted": sum(verdict and not valid for valid, verdict, _ in verdicts),
        "accepted": len(accepted),
        "usual tokens": sum(all(map(engine.reader(compiled, 100_000), tokens)) for tokens in accepted),
    }


def follow(compiled, tokens, budget):
    state = engine.start(compiled, budget)
    for token in tokens:
        engine.fill(state, 0)
        if not engine.advance(state, token):
            return False
    return True


def time_steps(rows):
    """Median seconds a step at batch 256 on warm states: for the masks alone, and with sampling and logprobs."""
    import torch

    compiled = [engine.compile(row["schema"]) for row in rows]
    tokens = [engine.encode(row["group"][0]) for row in rows]
    logits = torch.randn(len(rows), engine.size, generator=torch.Generator().manual_seed(0))
    masks, whole = [], []
    for times, sampling in (([], False), (masks, False), ([], True), (whole, True)):  # each after a warm-up
        states = [engine.start(grammar, 2 * len(ids)) for grammar, ids in zip(compiled, tokens, strict=True)]
        for step in range(STEPS):
            scores, column = logits.clone() if sampling else None, [ids[step] for ids in tokens]
            began = time.perf_counter()
            engine.advance_all(states, column)
            engine.sample_all(states, scores) if sampling else engine.fill_all(states)
            times.append(time.perf_counter() - began)
    return float(np.median(masks)), float(np.median(whole))


def variants(row, rng):
    """A group of valid instances that differ, as samples do: the schema's own, with other strings and numbers."""
    import jsonschema

    kind = jsonschema.validators.validator_for(row["schema"])
    judge = kind(row["schema"], format_checker=kind.FORMAT_CHECKER)
    valid = [test["data"] for test in row["tests"] if test["valid"]]

    def leaves(holder):
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            yield from leaves(holder[key]) if isinstance(holder[key], dict | list) else [(holder, key)]

    group = []
    for index in range(GROUP if valid else 0):
        box = [copy.deepcopy(valid[index % len(valid)])]
        places = [(holder, key) for holder, key in leaves(box) if type(holder[key]) in (str, int)]
        for holder, key in rng.sample(places, min(len(places), 4)):
            old = holder[key]
            holder[key] = " ".join(rng.sample(WORDS, rng.randint(1, 4))) if isinstance(old, str) else rng.randrange(999)
            if not judge.is_valid(box[0]):
                holder[key] = old
        group.append(dumps(box[0]))
    return group


class Worker:
    """An engine's process, which is replaced if a schema hangs or crashes it."""

    def __init__(self, name):
        self.name = name
        self.open()

    def open(self):
        self.pool = multiprocessing.get_context("spawn").Pool(1)
        self.pool.apply(start_engine, [self.name])

    def measure(self, row):
        try:
            return self.pool.apply_async(measure, [row]).get(TIMEOUT)
        except (multiprocessing.TimeoutError, RuntimeError) as error:
            print(f"{self.name} fails on {row['name']}: {error!r:.100}", file=sys.stderr)
            self.pool.terminate()
            self.open()
            return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemas")
    parser.add_argument("--every", type=int, default=1, help="use every Nth schema")
    parser.add_argument("--engines", nargs="+", default=list(ENGINES), choices=list(ENGINES))
    options = parser.parse_args()
    with gzip.open(options.schemas, "rt", encoding="utf-8") as file:
        rows = [json.loads(line) for line in file][:: options.every]
    rng = random.Random(0)
    for row in rows:
        try:
            row["group"] = variants(row, rng)
        except Exception:  # jsonschema cannot run every schema, such as one with a remote reference
            row["group"] = []

    workers, results = {}, {}
    for name in options.engines:
        workers[name] = Worker(name)
        results[name] = [workers[name].measure(row) for row in tqdm(rows, name, mininterval=10)]
    common = [i for i in range(len(rows)) if all("group" in (found[i] or ()) for found in results.values())]
    tokenizer = load_tekken()
    batch = [rows[i] for i in common if len(tokenizer.encode(rows[i]["group"][0])) > STEPS]
    batch = rng.sample(batch, BATCH) if len(batch) >= BATCH else None

    print(f"{len(rows)} schemas; groups are timed on the {len(common)} that every engine takes")
    for name, worker in workers.items():
        done = [found for found in results[name] if found]
        total = {key: sum(found[key] for found in done) for key in done[0] if key not in ("compile", "group")}
        p50, p99 = np.percentile([found["compile"] for found in done], [50, 99]) * 1e3
        groups = np.percentile([results[name][i]["group"] for i in common], [50, 90]) * 1e3
        print(f"\n{name}\n  schemas passed               {total['passed'] / len(rows):.1%}")
        print(f"  invalid instances accepted   {total['invalid accepted']} of {total['invalid']}")
        print(f"  usual tokens allowed         {total['usual tokens']} of {total['accepted']} accepted instances")
        print(f"  compile to first mask        p50 {p50:.1f} ms, p99 {p99:.0f} ms")
        print(f"  compile and a group of {GROUP}    p50 {groups[0]:.1f} ms, p90 {groups[1]:.0f} ms")
        if batch:
            masks, whole = worker.pool.apply(time_steps, [batch])
            print(f"  a step at batch {BATCH}          masks {masks * 1e3:.2f} ms, with sampling {whole * 1e3:.0f} ms")
        worker.pool.terminate()


if __name__ == "__main__":
    main()
