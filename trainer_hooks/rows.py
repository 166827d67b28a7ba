"""Reads the constraint of a row in a trainer's dataset."""

from collections.abc import Mapping
from typing import Any

from rollout.constraints import Constraint
from rollout.errors import InputError
from rollout.task_files import CONSTRAINT_COLUMNS, row_constraint

__all__ = ["CONSTRAINT_COLUMNS", "dataset_constraint"]


def dataset_constraint(row: Mapping[str, Any]) -> Constraint | None:
    """From a "schema" (JSON text), a "regex", or a "constraint" (the text of `to_json()`)."""
    for name in CONSTRAINT_COLUMNS:
        if not isinstance(row.get(name), str | None):
            raise InputError(f'the "{name}" column must be text: Arrow merges objects and fills in nulls')
    return row_constraint(row)
