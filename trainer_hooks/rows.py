"""Reads the constraint of a row in a trainer's dataset."""

from collections.abc import Mapping
from typing import Any

from rollout.constraints import Constraint
from rollout.errors import InputError
from rollout.task_files import row_constraint

CONSTRAINT_COLUMNS = ("schema", "regex", "constraint")


def dataset_constraint(row: Mapping[str, Any]) -> Constraint | None:
    """From a "schema" (JSON text), a "regex", or a "constraint" (the text of `to_json()`)."""
    own = {name: row[name] for name in CONSTRAINT_COLUMNS if row.get(name) not in (None, "")}
    if len(own) > 1:
        raise InputError(f"a row has more than one constraint: {', '.join(own)}")
    for name, value in own.items():
        if not isinstance(value, str):
            raise InputError(f'the "{name}" column must be text: Arrow merges objects and fills in nulls')
    return Constraint.from_json(own["constraint"]) if "constraint" in own else row_constraint(own)
