"""`rollout generate`: a prompts file in, a run out."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from rollout.cli.config import Config
from rollout.runs import FAILURES_FILE
from rollout.task_files import BadRow
from rollout.types import Task, Trajectory


@dataclass
class Summary:
    trajectories: int = 0
    valid: int = 0
    closed_by_budget: int = 0
    tokens: int = 0
    rewarded: int = 0
    reward_sum: float = 0.0
    reward_failures: int = 0
    failed_prompts: int = 0

    def add(self, trajectory: Trajectory, valid: bool) -> None:
        self.trajectories += 1
        self.valid += valid
        self.closed_by_budget += trajectory.finish_reason == "budget"
        self.tokens += len(trajectory.completion_ids)
        self.rewarded += trajectory.reward is not None
        self.reward_sum += trajectory.reward or 0.0
        self.reward_failures += trajectory.error is not None

    def lines(self, seconds: float) -> list[str]:
        total = max(self.trajectories, 1)
        rows = {
            "trajectories": self.trajectories,
            "valid": f"{self.valid} ({self.valid / total:.1%})",
            "closed by budget": f"{self.closed_by_budget} ({self.closed_by_budget / total:.1%})",
            "tokens/s": f"{self.tokens / seconds:.0f} ({self.tokens} tokens in {seconds:.1f} s)",
            "mean reward": f"{self.reward_sum / self.rewarded:.4g}" if self.rewarded else "none",
            "failed rewards": self.reward_failures or None,
            "failed prompts": f"{self.failed_prompts} (see {FAILURES_FILE})" if self.failed_prompts else None,
        }
        return [f"{name:<17}{value}" for name, value in rows.items() if value is not None]


def run(config: str | None, **flags: Any) -> bool:
    """Returns whether every trajectory was delivered and scored."""
    settings = Config.load(config, flags)
    # Every mistake that needs no model is found before one loads.
    sampling = settings.sampling()
    settings.reward_functions()
    rows = settings.tasks()
    with settings.run_writer() as writer, settings.manager() as manager, tqdm(unit="prompt") as progress:
        if constraint := settings.default_constraint():
            constraint.compile(manager.vocabulary)
        summary, started = Summary(), time.perf_counter()
        done = {row["task_id"] for row in writer.saved_rows(["task_id"])}
        writer.forget_failures()

        def fail(task_id: str, cause: str) -> None:
            summary.failed_prompts += 1
            writer.add_failure(task_id, cause)
            progress.write(f"task {task_id}: {cause}", sys.stderr)
            progress.update()

        def tasks() -> Iterator[Task]:
            for row in rows:
                if isinstance(row, BadRow):
                    fail(*row)
                elif row.id not in done:
                    yield row

        with closing(manager.stream(tasks(), settings.group_size, settings.seed, **vars(sampling))) as results:
            for result in results:
                if result.error:
                    fail(result.task_id, str(result.error))
                    continue
                writer.add(result)
                automaton = result.group[0].constraint.compile(manager.vocabulary)
                for trajectory in result.group:
                    summary.add(trajectory, automaton.accepts(trajectory.text))
                    if trajectory.key in manager.trie:  # the run holds it now, and nothing here reads the trie
                        manager.trie.remove(trajectory.key)  # type: ignore[arg-type]
                progress.update()
    print(*summary.lines(time.perf_counter() - started), f"{'run':<17}{settings.output}", sep="\n")
    return not (summary.failed_prompts or summary.reward_failures or summary.valid < summary.trajectories)
