"""The benchmark workloads, from public data that the caller points to."""

import json
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALLS_BUDGET, GROUP_SIZE = 64, 8


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def calls(path, offset=0):
    """Every 12th function call of the file, 16 in all."""
    return read_rows(path)[offset::12][:16]


def is_valid_call(text, row):
    import jsonschema

    try:
        jsonschema.validate(json.loads(text), row["schema"])
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def is_right_call(text, row):
    """Whether every argument is among the accepted ones; "" there means that it may be left out."""
    if not is_valid_call(text, row):
        return False
    given, accepted = json.loads(text)["arguments"], row["accepted_arguments"]
    return all(given.get(name, "") in accepted.get(name, ()) for name in {*given, *accepted})
