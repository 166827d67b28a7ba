"""`rollout evaluate`: a model's scores on held-out prompts."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from tqdm import tqdm

from rollout.cli.config import Config
from rollout.cli.rows import Rows
from rollout.cli.summary import aligned, with_share
from rollout.errors import InputError
from rollout.evaluation import CONFIDENCE, MAX_CAUSES, Evaluation, Tally, evaluate
from rollout.outputs import new_output, unused
from rollout.task_files import BadRow
from rollout.types import Task


def run(
    config: str | None, output: str | None = None, k: list[int] | None = None, pass_reward: float = 1.0, **flags: Any
) -> bool:
    """Returns whether every prompt was sampled and scored. A config's own `output` is its run, and plays no part."""
    settings = Config.load(config, flags)
    # Every mistake that needs no model is found before one loads.
    sampling, rows = settings.sampling(), Rows(settings, held_out=True)
    Tally(k, pass_reward, settings.group_size)
    if not settings.rewards:
        raise InputError("there is nothing to score with: give --reward, or a config that has rewards")
    if path := output and unused(output):
        settings.check_outside_prompts(path)
    bad: list[BadRow] = []

    def tasks() -> Iterator[Task]:
        for row in tqdm(rows, unit="prompt", disable=None):
            if isinstance(row, BadRow):
                bad.append(row)
            else:
                yield row

    with settings.manager() as manager:
        options = {"k": k, "pass_reward": pass_reward, **vars(sampling)}
        scores = evaluate(manager, tasks(), settings.group_size, settings.seed, **options)
    scores = replace(
        scores,
        prompts=scores.prompts + len(bad),
        refused_prompts=scores.refused_prompts + len(bad),
        causes=dict(bad[:MAX_CAUSES]) | scores.causes,
    )
    for task_id, cause in scores.causes.items():
        print(f"task {task_id}: {cause}", file=sys.stderr)
    print(_text(scores, pass_reward, rows.left_out))
    if path:
        record = {"config": settings.recorded(), "pass_reward": pass_reward}
        with new_output(path) as file:
            file.write(json.dumps(asdict(scores) | record, indent=2).encode() + b"\n")
    return not (scores.refused_prompts or scores.failed_rewards)


def _text(scores: Evaluation, pass_reward: float, left_out: int) -> str:
    interval = " ({:.0%} interval {:.4g} to {:.4g})".format(CONFIDENCE, *scores.interval) if scores.interval else ""
    rows = {
        "prompts": scores.prompts,
        "samples": scores.samples,
        "mean reward": "none" if scores.reward is None else f"{scores.reward:.4g}{interval}",
        **{f"  {name}": f"{mean:.4g}" for name, mean in scores.rewards.items() if len(scores.rewards) > 1},
        **{f"pass@{k}": f"{share:.4f} (reward of {pass_reward:g} or more)" for k, share in scores.pass_at.items()},
        **{name: f"{value:.4f}" for name, value in scores.detection.items()},
        "closed by budget": with_share(scores.closed_by_budget, scores.samples),
        "without a reward": scores.unscored or None,
        "failed rewards": scores.failed_rewards or None,
        "refused prompts": scores.refused_prompts or None,
        "left out": f"{left_out} prompts that are not held out (--held-out 0 scores all)" if left_out else None,
    }
    return aligned(rows)
