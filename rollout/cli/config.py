"""The settings of a command: a YAML file, overridden by flags."""

from __future__ import annotations

import difflib
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from rollout.cli.config_files import read_mapping
from rollout.constraints import Constraint, JsonSchema, Regex
from rollout.errors import InputError
from rollout.redaction import redacted_config
from rollout.rewards import DEFAULT_TIMEOUT, Rewards, import_reward
from rollout.task_files import CONSTRAINT_COLUMNS, Source, open_source
from rollout.types import MAX_GROUP_SIZE, Sampling

if TYPE_CHECKING:
    from rollout.manager import RolloutManager

UserPath = Annotated[Path, AfterValidator(Path.expanduser)]

# A flag also takes the place of these settings of the file, which belong to the value that it overrides.
_REPLACES = {**dict.fromkeys(CONSTRAINT_COLUMNS, CONSTRAINT_COLUMNS), "rewards": ("reward_weights",)}
_BACKEND_KEYS = {"revision", "dtype", "device", "kv_cache_gb", "max_samples", "server", "workers"}


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: Annotated[str, AfterValidator(os.path.expanduser)]
    revision: str | None = None
    backend: Literal["transformers", "vllm", "ray"] = "transformers"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = None
    device: str | None = Field(None, pattern=r"^(cpu|(cuda|xpu|mps)(:\d+)?)$")
    kv_cache_gb: PositiveFloat | None = Field(None, allow_inf_nan=False)
    max_samples: PositiveInt | None = None
    server: str | None = Field(None, pattern=r"^https?://")
    workers: PositiveInt | None = None
    backend_options: dict[str, Any] = {}

    prompts: str | None = None
    subset: str | None = None
    split: str | None = None
    columns: dict[str, str] = {}
    prompt_template: str | list[dict[str, str]] | None = None
    held_out: float = Field(0.0, ge=0, lt=1)
    limit: PositiveInt | None = None
    chat_template_kwargs: dict[str, Any] = {}
    image_folder: UserPath | None = None
    longest_side: PositiveInt | None = None
    processor_kwargs: dict[str, Any] = {}

    output: UserPath | None = None
    save_seconds: NonNegativeFloat = 60.0
    max_failed_groups: PositiveInt = 32
    wandb: str | None = None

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
    reward_timeout: PositiveFloat | None = DEFAULT_TIMEOUT
    reward_threads: NonNegativeInt = 0

    @classmethod
    def load(cls, path: str | None, flags: dict[str, Any]) -> Config:
        settings = read_mapping(Path(path)) if path else {}
        replaced = [key for flag, keys in _REPLACES.items() if flag in flags for key in keys]
        replaced += ["subset", "split"] if "prompts" in flags.keys() & settings.keys() else []
        settings = {key: value for key, value in settings.items() if key not in replaced}
        if "columns" in flags and isinstance(settings.get("columns"), dict):
            flags = flags | {"columns": settings["columns"] | flags["columns"]}
        try:
            config = cls.model_validate(settings | flags)
        except ValidationError as error:
            raise InputError("; ".join(map(_explain, _deepest(error.errors())))) from None
        config.sampling()
        if taken := config.chat_template_kwargs.keys() & {"tokenize", "conversation"}:
            raise InputError(f"chat_template_kwargs may not set {min(taken)}")
        for key, backend in (("server", "vllm"), ("workers", "ray")):
            if getattr(config, key) and config.backend == "transformers":
                raise InputError(f"{key} is not for the transformers backend; set backend to {backend}")
        return config

    def manager(self) -> RolloutManager:
        """Loads the model, after the rewards. Use it in a `with`, which stops the backend's engine or workers."""
        rewards = self.scoring
        options = self.backend_options | self.model_dump(include=_BACKEND_KEYS, exclude_none=True)
        from rollout.manager import RolloutManager

        try:
            return RolloutManager.from_pretrained(
                self.model,
                self.backend,
                reward_funcs=rewards,
                chat_template_kwargs=self.chat_template_kwargs,
                longest_side=self.longest_side,
                image_folder=self.images_at,
                processor_kwargs=self.processor_kwargs,
                **options,
            )
        except TypeError as error:
            if unknown := [name for name in options if f"keyword argument {name!r}" in str(error)]:
                raise InputError(f"the {self.backend} backend has no option {unknown[0]!r}") from None
            raise

    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p)

    @cached_property
    def source(self) -> Source:
        if self.prompts is None:
            raise InputError("--prompts is required")
        return open_source(self.prompts, self.subset, self.split)

    @property
    def images_at(self) -> Path:
        """Where the relative paths of images start: by default, beside the prompts."""
        return self.image_folder or (self.source.folder if self.prompts else None) or Path()

    def check_outside_prompts(self, output: Path) -> None:
        if self.prompts and output.resolve().is_relative_to(Path(self.prompts).expanduser().resolve()):
            raise InputError(f"{output} is inside {self.prompts}, where it would be read as prompts")

    def recorded(self) -> dict[str, Any]:
        """The settings as JSON values, without the backend's passwords and keys."""
        return redacted_config(self.model_dump(mode="json", by_alias=True))

    def default_constraint(self) -> Constraint | None:
        """The constraint of the rows that have none of their own."""
        if sum(value is not None for value in (self.json_schema, self.regex, self.constraint)) > 1:
            raise InputError("give only one of schema, regex and constraint")
        if self.json_schema is not None:
            return JsonSchema(
                read_mapping(self.json_schema) if isinstance(self.json_schema, Path) else self.json_schema
            )
        if self.constraint is not None:
            spec = read_mapping(self.constraint) if isinstance(self.constraint, Path) else self.constraint
            return Constraint.from_json(spec)
        return None if self.regex is None else Regex(self.regex)

    @cached_property
    def scoring(self) -> Rewards:
        functions = [import_reward(name) for name in self.rewards]
        return Rewards(functions, self.reward_weights, timeout=self.reward_timeout, threads=self.reward_threads)


def _deepest(problems: list[Any]) -> list[Any]:
    """A setting of several types fails once for each. The type that got furthest is the one that was meant."""
    depths = dict(sorted((str(problem["loc"][0]), len(problem["loc"])) for problem in problems))
    return [problem for problem in problems if len(problem["loc"]) == depths[str(problem["loc"][0])]]


def _explain(problem: Any) -> str:
    key = str(problem["loc"][0])
    if problem["type"] == "missing":
        return f"--{key} is required"
    if problem["type"] != "extra_forbidden":
        place = ".".join(part for part in map(str, problem["loc"]) if part != "str" and "[" not in part)  # no types
        return f"{place}: {problem['msg']}, not {redacted_config({key: problem['input']})[key]!r:.80}"
    close = difflib.get_close_matches(
        key.lower(), [field.alias or name for name, field in Config.model_fields.items()], 1
    )
    return f"unknown setting {key!r}" + (f" (did you mean {close[0]!r}?)" if close else "")
