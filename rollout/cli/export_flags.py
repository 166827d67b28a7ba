"""The flags of the commands that read a run."""

from pathlib import Path
from typing import Any


def add_to(commands: Any) -> None:
    def reading(name: str, summary: str) -> Any:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("folder", metavar="RUN", type=Path)
        command.add_argument("--tokenizer", help="a hub name or a folder, if the run's model has moved")
        return command

    export = reading("export", "Write a run as a dataset for RL, SFT or preference training.")
    export.add_argument("--format", choices=["rl", "sft", "preference"], default="rl", help="default rl")
    place = export.add_mutually_exclusive_group(required=True)
    place.add_argument("--output", type=Path, help="a .jsonl or .parquet file, or a folder for a saved dataset")
    place.add_argument("--push", metavar="REPOSITORY", help="a new dataset repository on the hub")
    export.add_argument("--public", action="store_true", help="the repository is otherwise private")
    choice = export.add_argument_group("sft and preference")
    choice.add_argument("--min-reward", type=float, help="the least reward of an example or a chosen answer")
    choice.add_argument("--best", type=int, metavar="N", help="sft: examples a prompt (default 1, or all that qualify)")
    choice.add_argument("--distinct", action="store_true", help="sft: keep one of a prompt's equal answers")
    choice.add_argument("--min-margin", type=float, help="preference: the least gap between the two rewards")
    choice.add_argument("--keep-cut", action="store_true", help="keep the answers that the budget cut short")
    choice.add_argument("--text-only", action="store_true", help="no token ids: for a model with another tokenizer")

    report = reading("report", "Write one HTML page about a run: rewards, lengths, and groups as trees.")
    report.add_argument("--output", metavar="FILE.html", type=Path, help="default: RUN.html, beside the run")
    report.add_argument("--groups", type=int, default=100, help="the most groups drawn as trees (default 100)")
