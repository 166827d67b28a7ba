"""Tasks from a file or a dataset. A source yields records, and each record becomes a task or a bad row."""

from rollout.task_files.sources import Source, open_source
from rollout.task_files.tasks import CONSTRAINT_COLUMNS, BadRow, RowFormat, read_tasks, row_constraint

__all__ = ["CONSTRAINT_COLUMNS", "BadRow", "RowFormat", "Source", "open_source", "read_tasks", "row_constraint"]
