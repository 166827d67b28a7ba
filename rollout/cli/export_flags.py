"""The flags of the commands that read a run."""

from pathlib import Path
from typing import Any


def add_to(commands: Any) -> None:
    export = commands.add_parser("export", help="Write a run as JSON Lines.")
    export.add_argument("folder", metavar="RUN", type=Path)
    export.add_argument("--format", dest="kind", choices=["rl"], default="rl")
    export.add_argument("--output", metavar="FILE.jsonl", type=Path, required=True)
