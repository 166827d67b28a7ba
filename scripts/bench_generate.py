"""Peak memory and time of `rollout generate` as a run grows. The model is tiny, so the rest is what shows.

python scripts/bench_generate.py [--trajectories 10000 100000] [--group-size 4]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).parent.parent / "tests"
# In a process of its own: a child's peak memory starts from that of its parent.
SAVE_MODEL = """import sys, support
tokenizer = support.tiny_tokenizer()
tokenizer.save_pretrained(sys.argv[1])
support.tiny_model(tokenizer).save_pretrained(sys.argv[1])"""


def write_prompts(path, count):
    """Each row has a schema of its own, out of a hundred."""
    with path.open("w") as file:
        for n in range(count):
            schema = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": n % 100}, "minItems": 1}
            print(json.dumps({"prompt": f"the value is {n}", "schema": schema, "answer": [n % 100]}), file=file)


def measure(*flags):
    """The command's output, its seconds, and its use of resources."""
    command = [sys.executable, "-c", "import sys, rollout.cli; sys.exit(rollout.cli.main())", "generate", *flags]
    began = time.perf_counter()
    with subprocess.Popen(map(str, command), stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"rollout generate failed:\n{output}")
    return output, time.perf_counter() - began, usage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trajectories", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--group-size", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([sys.executable, "-c", SAVE_MODEL, folder / "model"], cwd=TESTS, check=True)

        def flags(count):
            write_prompts(folder / "prompts.jsonl", -(-count // options.group_size))
            given = ["--model", folder / "model", "--prompts", folder / "prompts.jsonl", "--reward", "json_match"]
            return [*given, "--budget", 16, "--group-size", options.group_size, "--output", folder / f"run-{count}"]

        measure(*flags(1))  # fills numba's cache
        print(
            "| trajectories | peak MiB | wall s | CPU s | ms a trajectory, without start-up | s to resume at the end |"
        )
        print("|---|---|---|---|---|---|")
        for count in options.trajectories:
            output, wall, usage = measure(*flags(count))
            each, again = 1000 * float(re.search(r"tokens in (\S+) s", output)[1]) / count, measure(*flags(count))[1]
            peak, cpu = (
                usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
                usage.ru_utime + usage.ru_stime,
            )
            print(f"| {count:,} | {peak:.0f} | {wall:.1f} | {cpu:.1f} | {each:.3f} | {again:.1f} |", flush=True)


if __name__ == "__main__":
    main()
