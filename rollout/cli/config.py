"""The settings of a command: a YAML file, overridden by flags."""

from __future__ import annotations

import difflib
import json
import pkgutil
import runpy
import sys
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.events import ScalarEvent

from rollout.constraints import Constraint, JsonSchema, Regex
from rollout.errors import InputError
from rollout.rewards import RewardFunction
from rollout.types import MAX_GROUP_SIZE

UserPath = Annotated[Path, AfterValidator(Path.expanduser)]

_CONSTRAINT_KEYS = ("schema", "regex", "constraint")


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str
    revision: str | None = None
    backend: Literal["transformers"] = "transformers"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    device: str | None = Field(None, pattern=r"^(cpu|(cuda|xpu|mps)(:\d+)?)$")
    kv_cache_gb: PositiveFloat = Field(4.0, allow_inf_nan=False)
    max_samples: PositiveInt = 512

    prompts: UserPath | None = None
    limit: PositiveInt | None = None
    chat_template_kwargs: dict[str, Any] = {}
    output: UserPath | None = None

    json_schema: dict[str, Any] | UserPath | None = Field(None, alias="schema")
    regex: str | None = None
    constraint: dict[str, Any] | UserPath | None = None
    budget: PositiveInt = 256

    group_size: PositiveInt = Field(1, le=MAX_GROUP_SIZE)
    seed: int = 0
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    rewards: list[str] = []
    reward_weights: list[FiniteFloat] | None = None

    @classmethod
    def load(cls, path: str | None, flags: dict[str, Any]) -> Config:
        settings = _read_mapping(Path(path)) if path else {}
        if flags.keys() & _CONSTRAINT_KEYS:
            settings = {key: value for key, value in settings.items() if key not in _CONSTRAINT_KEYS}
        try:
            return cls.model_validate(settings | flags)
        except ValidationError as error:
            raise InputError("; ".join(_explain(problem) for problem in error.errors())) from None

    def default_constraint(self) -> Constraint | None:
        """The constraint of the rows that have none of their own."""
        if sum(value is not None for value in (self.json_schema, self.regex, self.constraint)) > 1:
            raise InputError("give only one of schema, regex and constraint")
        if self.json_schema is not None:
            return JsonSchema(
                _read_mapping(self.json_schema) if isinstance(self.json_schema, Path) else self.json_schema
            )
        if self.constraint is not None:
            spec = _read_mapping(self.constraint) if isinstance(self.constraint, Path) else self.constraint
            return Constraint.from_json(spec)
        return None if self.regex is None else Regex(self.regex)

    def reward_functions(self) -> list[RewardFunction]:
        """Imports each "package.module:function" or "file.py:function"."""
        if self.rewards and "" not in sys.path:
            sys.path.append("")  # a console script does not look in the current folder by itself
        functions = []
        for name in self.rewards:
            place, _, function = name.rpartition(":")
            try:
                functions.append(
                    runpy.run_path(place)[function] if place.endswith(".py") else pkgutil.resolve_name(name)
                )
            except Exception as error:
                raise InputError(f"the reward {name!r} cannot be imported: {type(error).__name__}: {error}") from None
        return functions


def _read_mapping(path: Path) -> Any:
    try:
        text = path.read_text(encoding="utf-8-sig")
        settings = json.loads(text) if path.suffix.lower() not in (".yaml", ".yml") else _parse_yaml(text)
    except (ValueError, YAMLError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    if not isinstance(settings, dict | None):
        raise InputError(f"{path} must hold an object: in YAML, lines of the form `key: value`")
    return settings or {}


def _parse_yaml(text: str) -> Any:
    """YAML 1.2, in which `no` and `12:30` are strings. A pattern that a comment may have cut is refused."""
    yaml, lines = YAML(typ="safe", pure=True), text.split("\n")
    for key, value in pairwise(event for event in yaml.parse(text) if isinstance(event, ScalarEvent)):
        end = value.end_mark if value.value else key.end_mark
        unquoted = key.value in ("regex", "pattern", "delimiter", "const") and not value.style
        if unquoted and lines[end.line][end.column :].lstrip(": \t").startswith("#"):
            raise ValueError(f"line {end.line + 1}: # starts a comment, so put the {key.value} in quotes")
    return YAML(typ="safe", pure=True).load(text)


def _explain(problem: Any) -> str:
    key = str(problem["loc"][0])
    if problem["type"] == "missing":
        return f"--{key} is required"
    if problem["type"] != "extra_forbidden":
        return f"{key}: {problem['msg']}, not {problem['input']!r:.80}"
    close = difflib.get_close_matches(
        key.lower(), [field.alias or name for name, field in Config.model_fields.items()], 1
    )
    return f"unknown setting {key!r}" + (f" (did you mean {close[0]!r}?)" if close else "")
