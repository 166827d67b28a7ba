"""A run on disk: Parquet shards with a row a trajectory, beside the run's settings and its refused tasks."""

from rollout.runs.files import FAILURES_FILE, SETTINGS_FILE, new_file
from rollout.runs.reading import read_failures, read_results, read_rows, read_run, read_settings
from rollout.runs.rows import FORMAT_VERSION
from rollout.runs.writing import RunWriter

__all__ = [
    "FAILURES_FILE",
    "FORMAT_VERSION",
    "SETTINGS_FILE",
    "RunWriter",
    "new_file",
    "read_failures",
    "read_results",
    "read_rows",
    "read_run",
    "read_settings",
]
