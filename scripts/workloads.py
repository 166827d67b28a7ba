"""The benchmark workloads, from public data that the caller points to."""

import json
import re
from pathlib import Path

import rollout

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALLS_BUDGET, REASONING_BUDGET, GROUP_SIZE = 64, 128, 8
ANSWER = "[^#]*#### -?[0-9]{1,9}"
INSTRUCTION = "Reason briefly, then end with '#### ' and the number."


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def calls(path, offset=0):
    """Every 12th function call of the file, 16 in all."""
    return read_rows(path)[offset::12][:16]


def reasoning(path, offset=0):
    """Eight questions in a row."""
    return [
        {"prompt": [{"role": "user", "content": f"{row['question']}\n{INSTRUCTION}"}], "answer": row["answer"]}
        for row in read_rows(path)[8 * offset : 8 * offset + 8]
    ]


def task_of(row):
    if "schema" in row:
        return rollout.Task(row["prompt"], rollout.JsonSchema(row["schema"]), CALLS_BUDGET)
    return rollout.Task(row["prompt"], rollout.Regex(ANSWER), REASONING_BUDGET)


def is_valid(text, row):
    import jsonschema

    if "schema" not in row:
        return bool(re.fullmatch(ANSWER, text))
    try:
        jsonschema.validate(json.loads(text), row["schema"])
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def is_right(text, row):
    """For a call, whether every argument is among the accepted ones; "" there means that it may be left out."""
    if not is_valid(text, row):
        return False
    if "schema" not in row:
        return int(text.rpartition(" ")[2]) == int(row["answer"].rpartition(" ")[2].replace(",", ""))
    given, accepted = json.loads(text)["arguments"], row["accepted_arguments"]
    return all(given.get(name, "") in accepted.get(name, ()) for name in {*given, *accepted})
