"""Reads a YAML or JSON file of settings."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.events import ScalarEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from rollout.errors import InputError

_MAY_HOLD_A_HASH = ("regex", "pattern", "delimiter", "const", "prompt_template", "content")
_MAY_HOLD_A_SWITCH = ("wandb", "backend_options", "chat_template_kwargs", "processor_kwargs")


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
    root = YAML(typ="safe", pure=True).compose(text)
    for key, value in root.value if isinstance(root, MappingNode) else ():
        if key.value in _MAY_HOLD_A_SWITCH:
            _refuse_switch_words(value)
    return YAML(typ="safe", pure=True).load(text)


def _refuse_switch_words(node: Node) -> None:
    """These were booleans in YAML 1.1. As text, `enable_thinking: no` would turn thinking on."""
    if isinstance(node, MappingNode):
        for _, value in node.value:
            _refuse_switch_words(value)
    elif isinstance(node, ScalarNode) and node.value.lower() in ("yes", "no", "on", "off") and not node.style:
        line = node.start_mark.line + 1
        raise ValueError(f"line {line}: {node.value} would be text; write true, false or null, or put it in quotes")
