"""`rollout export`: a run as a dataset."""

from pathlib import Path
from typing import Any

from rollout.errors import InputError
from rollout.exports import Export


def run(folder: Path, output: Path | None, push: str | None, public: bool, **options: Any) -> None:
    if public and not push:
        raise InputError("--public goes with --push")
    export = Export(folder, **options)
    if output:
        export.save(output)
    place = output or export.push(str(push), private=not public)
    print(f"{export.summary()}\nwritten to {place}")
