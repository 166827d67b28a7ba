"""`--wandb`: a run's metrics and samples, a window of trajectories at a time."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rollout.cli.config import Config
from rollout.errors import InputError
from rollout.metrics import sample_metrics, sample_table
from rollout.redaction import redacted
from rollout.runs import RunWriter, read_settings
from rollout.types import Trajectory

if TYPE_CHECKING:
    from rollout.manager import RolloutManager

_WINDOW_SECONDS, _WINDOW_TRAJECTORIES, _TABLE_SECONDS = 30, 2048, 300
_AXIS = "rollout/trajectories"


@contextmanager
def wandb_log(settings: Config, writer: RunWriter) -> Iterator[Callable[[RolloutManager, list[Trajectory], int], None]]:
    """Yields a function that takes each group, and the run's size. A resumed run goes on in the same wandb run."""
    if settings.wandb is None:
        yield lambda *_: None
        return
    import wandb

    recorded = read_settings(writer.folder)
    sys.argv = redacted(sys.argv)  # wandb uploads the command line, and has no public setting that stops it
    try:
        run = wandb.init(
            project=settings.wandb,
            name=writer.folder.name,
            job_type="generate",
            id=recorded.get("wandb_id"),
            resume="allow",
            settings=wandb.Settings(console="off"),  # a library may print a URL with its password
        )
    except wandb.Error as error:
        raise InputError(f"wandb cannot start: {error}") from None
    with run:
        writer.record({"wandb_id": run.id})
        run.config.update(recorded["config"], allow_val_change=True)
        run.define_metric("rollout/*", step_metric=_AXIS)
        window = _Window(run)
        try:
            yield window.add
        finally:
            window.log(with_table=True)


class _Window:
    def __init__(self, run: Any) -> None:
        self._run = run
        self._trajectories: list[Trajectory] = []
        self._opened: float | None = None  # the first window has no speed, since it waits for the model to load
        self._logged_at, self._table_at = time.monotonic(), -math.inf

    def add(self, manager: RolloutManager, group: list[Trajectory], total: int) -> None:
        self._manager, self._total = manager, total
        self._trajectories += group
        now = time.monotonic()
        if len(self._trajectories) >= _WINDOW_TRAJECTORIES or now - self._logged_at >= _WINDOW_SECONDS:
            self.log(with_table=now - self._table_at >= _TABLE_SECONDS)

    def log(self, with_table: bool) -> None:
        trajectories, self._trajectories, now = self._trajectories, [], time.monotonic()
        if not trajectories:
            return
        metrics = sample_metrics(self._manager.vocabulary, trajectories, self._opened and now - self._opened)
        table = sample_table(self._manager.tokenizer, trajectories) if with_table else {}
        self._run.log({**metrics, **table, _AXIS: self._total})
        self._opened = self._logged_at = now
        self._table_at = now if with_table else self._table_at
