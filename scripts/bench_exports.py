"""Times `rollout export` and `rollout report`, each in a process of its own, on copies of a run's groups."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from rollout.runs import RunWriter, read_results, read_settings

COMMANDS = [
    "export --format rl --output rl.parquet",
    "export --format rl --output rl.jsonl",
    "export --format sft --min-reward 0 --keep-cut --output sft.parquet",
    "export --format preference --keep-cut --output pairs",
    "report",
]


def enlarge(run: Path, copy: Path, trajectories: int) -> None:
    results = list(islice(read_results(run), 1000))
    with RunWriter(copy, {"config": read_settings(run)["config"]}) as writer:
        for index, result in enumerate(islice(cycle(results), trajectories // len(results[0].group))):
            writer.add(replace(result, index=index, group=[replace(t, task_id=str(index)) for t in result.group]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run with rewards, such as that of configs/demo.yaml")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    options = parser.parse_args()
    print("| Trajectories | Command | Seconds | CPU seconds | Peak MB |\n|---|---|---|---|---|")
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as folder:
            enlarge(options.run, Path(folder, "run"), size)
            for command in COMMANDS:
                started, program = time.perf_counter(), Path(sys.executable).with_name("rollout")
                child = subprocess.Popen([program, *command.split(), "run"], cwd=folder, stdout=subprocess.DEVNULL)
                _, status, usage = os.wait4(child.pid, 0)
                if status:
                    sys.exit(f"{command} failed")
                seconds, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
                print(
                    f"| {size} | `{command}` | {seconds:.1f} | {cpu:.1f} | {usage.ru_maxrss / 1024:.0f} |", flush=True
                )


if __name__ == "__main__":
    main()
