"""`rollout export`: a run as JSON Lines."""

import json
from pathlib import Path

from rollout.errors import InputError
from rollout.runs import new_file, read_rows


def run(folder: Path, kind: str, output: Path) -> None:
    if output.suffix.lower() != ".jsonl":
        raise InputError(f"the {kind} format is written as JSON Lines, so {output} should end in .jsonl")
    if output.exists():
        raise InputError(f"{output} exists; nothing is overwritten, so choose another name")
    output.parent.mkdir(parents=True, exist_ok=True)
    count = 0
    with new_file(output) as file:
        for row in read_rows(folder):
            file.write(json.dumps(row).encode() + b"\n")
            count += 1
    print(f"{count} trajectories written to {output}")
