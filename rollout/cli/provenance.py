"""What a run records of how it was made, so that it is resumed only with the same ingredients."""

from __future__ import annotations

import ast
import hashlib
import inspect
import re
from contextlib import suppress
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollout.cli.config import Config
from rollout.errors import InputError
from rollout.images.decoding import file_digest, read_bytes
from rollout.images.messages import image_parts, with_images
from rollout.rewards import import_reward
from rollout.runs import RunWriter
from rollout.tokenizing import digest, tokens_digest
from rollout.types import Task

if TYPE_CHECKING:
    from rollout.manager import RolloutManager

_MODEL_FILES = re.compile(r".*(\.safetensors|_model.*\.bin|config\.json|\.jinja)|(tokenizer|chat_template)\.json")
_BLOCKS, _BLOCK_BYTES = 256, 2**14
# These leave a run's samples as they are, so they may change when it is resumed. The prompts count by their content.
_MAY_CHANGE = (
    *("output", "prompts", "image_folder", "save_seconds", "wandb", "reward_timeout", "reward_threads"),
    *("device", "kv_cache_gb", "max_samples", "server", "workers", "limit", "max_failed_groups"),
)


def open_run(settings: Config, **more: Any) -> RunWriter:
    """Opens `output`, and records the config and `more`. Raises if it holds a run that had other settings."""
    if settings.output is None:
        raise InputError("--output is required")
    settings.check_outside_prompts(settings.output)
    recorded = {"config": settings.recorded(), "versions": _library_versions(settings.backend), **more}
    may_change = ["versions", *(f"config.{name}" for name in _MAY_CHANGE)]
    return RunWriter(settings.output, recorded, may_change, settings.save_seconds)


def _library_versions(backend: str) -> dict[str, str]:
    libraries = ["reach-rollout", "torch", "transformers", "tokenizers", "numpy"]
    if backend != "transformers":  # a client of a vLLM server need not have vLLM
        libraries += packages_distributions().get(backend, [])
    return {name: version(name) for name in libraries}


def reward_code(name: str) -> str:
    """A digest of the function's or its class's own source, and of what its module assigns to its name."""
    function, parts = import_reward(name), []
    function = getattr(function, "func", function)  # of a partial
    function = getattr(function, "__self__", function)  # of a method
    with suppress(OSError, TypeError):  # compiled code has no source
        parts.append(inspect.getsource(function if hasattr(function, "__name__") else type(function)))
    place, _, attribute = name.rpartition(":" if ":" in name else ".")
    with suppress(InputError, OSError, SyntaxError, ValueError):  # a built-in reward's name has no module
        for statement in ast.parse(Path(str(import_reward(f"{place}:__file__"))).read_bytes()).body:
            targets = getattr(statement, "targets", [getattr(statement, "target", None)])
            if attribute.split(".")[0] in [getattr(target, "id", None) for target in targets]:
                parts.append(ast.unparse(statement))
    return digest("".join(parts))


def loaded(settings: Config, manager: RolloutManager) -> dict[str, Any]:
    """What identifies the model and the tokenizer that have loaded."""
    vocabulary = manager.vocabulary
    tokenizer = {
        "size": vocabulary.size,
        "end_token_ids": vocabulary.end_token_ids,
        "tokens": tokens_digest(vocabulary),
        "chat_template": digest(manager.tokenizer.chat_template),
    }
    model = model_files(settings.model) or {"commit": _commit(settings.model, settings.revision)}
    return {"model": model, "tokenizer": tokenizer}


def check_images(task: Task, saved: list[str], folder: Path) -> None:
    """Raises unless the task's images are still those with these `source` digests. A path does not show that."""
    try:
        now = with_images(task, lambda source: file_digest(read_bytes(source, folder)))
        if [part["image"] for part in image_parts(now.prompt)] != saved:
            raise InputError("a file has changed")
    except InputError as error:
        raise InputError(
            f"the run holds task {task.id} with other images: {error}. Restore them to resume it"
        ) from None


def model_files(model: str) -> dict[str, Any]:
    """What identifies a model in a folder. It is empty for a name on the hub."""
    return {"files": _sampled_digest(Path(model))} if Path(model).is_dir() else {}


def _commit(model: str, revision: str | None) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(model, "config.json", revision=revision)  # in a folder named after its commit
    return Path(cached).parent.name if isinstance(cached, str) else None


def _sampled_digest(folder: Path) -> str:
    """Reads 4 MiB spread over each file. Training changes far more than could slip between the blocks."""
    whole = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if _MODEL_FILES.fullmatch(path.name)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
                file.seek(offset)
                whole.update(file.read(_BLOCK_BYTES))
    return whole.hexdigest()[:32]
