"""`rollout report`: one HTML page about a run."""

from pathlib import Path

from rollout.report import write_report


def run(folder: Path, output: Path | None, groups: int, tokenizer: str | None) -> None:
    output = output or Path(f"{folder.resolve()}.html")  # in the run, `datasets` could take it for data
    write_report(folder, output, groups=groups, tokenizer=tokenizer)
    print(f"written to {output}")
