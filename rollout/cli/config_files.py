"""Reads a YAML or JSON file of settings."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.events import ScalarEvent

from rollout.errors import InputError

_MAY_HOLD_A_HASH = ("regex", "pattern", "delimiter", "const", "prompt_template", "content")


def read_mapping(path: Path) -> Any:
    try:
        text = path.read_text(encoding="utf-8-sig")
        settings = json.loads(text) if path.suffix.lower() not in (".yaml", ".yml") else _parse_yaml(text)
    except (ValueError, TypeError, YAMLError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold an object: in YAML, lines of the form `key: value`")
    return settings


def _parse_yaml(text: str) -> Any:
    """YAML 1.2, in which `no` and `12:30` are strings. A pattern that a comment may have cut is refused."""
    yaml, lines = YAML(typ="safe", pure=True), text.split("\n")
    for key, value in pairwise(event for event in yaml.parse(text) if isinstance(event, ScalarEvent)):
        end = value.end_mark if value.value else key.end_mark
        unquoted = key.value in _MAY_HOLD_A_HASH and not value.style
        if unquoted and lines[end.line][end.column :].lstrip(": \t").startswith("#"):
            raise ValueError(f"line {end.line + 1}: # starts a comment, so put the {key.value} in quotes")
    return YAML(typ="safe", pure=True).load(text)
