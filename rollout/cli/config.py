"""The settings of a command: a YAML file, overridden by flags."""

from __future__ import annotations

import difflib
import json
import pkgutil
import runpy
import sys
from collections.abc import Iterator
from importlib.metadata import version
from itertools import islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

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
from rollout.hashing import is_held_out
from rollout.rewards import RewardFunction, Rewards
from rollout.task_files import BadRow, count_rows, read_tasks
from rollout.types import MAX_GROUP_SIZE, Sampling, Task

if TYPE_CHECKING:
    from rollout.manager import RolloutManager
    from rollout.runs import RunWriter

UserPath = Annotated[Path, AfterValidator(Path.expanduser)]

_CONSTRAINT_KEYS = ("schema", "regex", "constraint")
_BACKEND_KEYS = {"revision", "dtype", "device", "kv_cache_gb", "max_samples", "server", "workers"}
_MAY_CHANGE = ("output", "device", "kv_cache_gb", "max_samples", "server", "workers")  # when a run is resumed


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str
    revision: str | None = None
    backend: Literal["transformers", "vllm", "ray"] = "transformers"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = None
    device: str | None = Field(None, pattern=r"^(cpu|(cuda|xpu|mps)(:\d+)?)$")
    kv_cache_gb: PositiveFloat | None = Field(None, allow_inf_nan=False)
    max_samples: PositiveInt | None = None
    server: str | None = Field(None, pattern=r"^https?://")
    workers: PositiveInt | None = None
    backend_options: dict[str, Any] = {}

    prompts: UserPath | None = None
    held_out: float = Field(0.0, ge=0, lt=1)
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

    def manager(self) -> RolloutManager:
        """Loads the model, after the rewards. Use it in a `with`, which stops the backend's engine or workers."""
        rewards = Rewards(self.reward_functions(), self.reward_weights)
        options = self.backend_options | self.model_dump(include=_BACKEND_KEYS, exclude_none=True)
        from rollout.manager import RolloutManager

        return RolloutManager.from_pretrained(
            self.model, self.backend, reward_funcs=rewards, chat_template_kwargs=self.chat_template_kwargs, **options
        )

    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p)

    def tasks(self, held_out: bool = False) -> Iterator[Task | BadRow]:
        """The rows to train on, or those held out. With no share held out, either is all of them.

        A mistake in the constraint, or prompts that cannot be read at all, raise at once.
        """
        if self.prompts is None:
            raise InputError("--prompts is required")
        constraint = self.default_constraint()
        if not self.prompts.is_file():
            raise InputError(f"there is no prompts file at {self.prompts}")
        count_rows(self.prompts)

        def wanted(row: Task | BadRow) -> bool:
            task_id = row.task_id if isinstance(row, BadRow) else str(row.id)
            return not self.held_out or is_held_out(task_id, self.held_out) == held_out

        return islice(filter(wanted, read_tasks(self.prompts, constraint, self.budget)), self.limit)

    def run_writer(self, **more: Any) -> RunWriter:
        """Opens `output`, and records this config and `more`. Raises if it holds a run that had other settings."""
        if self.output is None:
            raise InputError("--output is required")
        from rollout.runs import RunWriter

        versions = {name: version(name) for name in ("reach-rollout", "torch", "transformers", "tokenizers")}
        settings = {"config": self.model_dump(mode="json", by_alias=True), "versions": versions, **more}
        return RunWriter(self.output, settings, ["versions", *(f"config.{name}" for name in _MAY_CHANGE)])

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
