"""The rows of the prompts that a command uses."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice

from rollout.cli.config import Config
from rollout.errors import InputError
from rollout.hashing import is_held_out
from rollout.task_files import BadRow, RowFormat, read_tasks
from rollout.task_files.records import first_rows
from rollout.types import Task


class Rows:
    """Those to train on, or those held out. With no share held out, either is all of them. They can be read once.

    A mistake in the constraint or the rewards, or prompts that cannot be used at all, raise at once.
    """

    def __init__(self, settings: Config, held_out: bool = False) -> None:
        self._settings, self._held_out = settings, held_out
        self.left_out = 0  # so far, for being on the other side of the split
        constraint, rewards = settings.default_constraint(), settings.scoring
        self._form = RowFormat(settings.columns, settings.prompt_template)
        rows = read_tasks(settings.source, constraint, settings.budget, self._form)
        first = first_rows(rows, lambda row: getattr(row, "columns", None))
        rewards.check([row for row in first if isinstance(row, Task)])
        rows = self._kept(chain(first, rows))
        if (row := next(rows, None)) is None:
            which = f"{'no' if held_out else 'every'} prompt of {settings.prompts}"
            raise InputError(f"{which} is among the {settings.held_out:.2%} that are held out")
        self._rows = islice(chain([row], rows), settings.limit)

    def __iter__(self) -> Iterator[Task | BadRow]:
        return self._rows

    def estimate(self) -> int | None:
        """About how many rows there are to train on, if that is cheap to know. Raises if a file breaks off."""
        source, limit, share = self._settings.source, self._settings.limit, 1 - self._settings.held_out
        if not source.rereadable:
            return limit
        records = islice(source.records(self._form.prompt_columns), limit and round(limit / share))
        return round(share * sum(1 for _ in records))

    def _kept(self, rows: Iterator[Task | BadRow]) -> Iterator[Task | BadRow]:
        share = self._settings.held_out
        for row in rows:
            task_id = row.task_id if isinstance(row, BadRow) else str(row.id)
            if not share or is_held_out(task_id, share) == self._held_out:
                yield row
            else:
                self.left_out += 1
