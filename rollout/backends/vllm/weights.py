"""Gets new weights into vLLM, and knows which version each of its tags stands for."""

from __future__ import annotations

import asyncio
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch

from rollout.backends.vllm.engines import Engine
from rollout.backends.weights import checked_weights
from rollout.errors import BackendError, InputError
from rollout.models import model_class

AS_STARTED = "default"  # vLLM's tag for the weights that it loaded itself


class Checkpoints:
    """Writes updates as the model's checkpoints, whose names are not always those of its state dict."""

    def __init__(self, config: Any, parent: str | Path | None) -> None:
        if parent is not None and not Path(parent).is_dir():
            raise InputError(f"weights_dir {parent} is not a folder")
        self._config, self._parent = config, parent and Path(parent).absolute()
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._skeleton: Any = None

    def write(self, state_dict: Mapping[str, Any]) -> Path:
        if self._folder is None:
            with torch.device("meta"):
                self._skeleton = model_class(self._config.model_type).from_config(self._config)
            self._folder = tempfile.TemporaryDirectory(prefix="reach-rollout-", dir=self._parent)
        own = self._skeleton.state_dict(keep_vars=True)
        weights = {name: value.cpu() for name, value in checked_weights(own, state_dict).items()}
        path = Path(self._folder.name, uuid4().hex)
        try:
            self._skeleton.save_pretrained(path, state_dict=weights)
        except Exception as error:
            shutil.rmtree(path, ignore_errors=True)
            raise BackendError(f"the weights cannot be written under {self._folder.name}: {error}") from error
        return path

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()


class EngineWeights:
    """The engine tags every token with the weights that made it, so a restart or another client cannot go unseen."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._name, self._lock = engine, f"reach-rollout-{uuid4().hex[:12]}", asyncio.Lock()
        self._versions = {AS_STARTED: 0}
        self._path: Path | None = None
        self._tag = AS_STARTED
        self.version = 0

    async def update(self, path: Path, version: int, check: Callable[[Path], Awaitable[None]] | None) -> None:
        """`check` runs on the first update that the engine takes. No token of it is delivered before that."""
        async with self._lock:
            tag = f"{self._name}-{path.name}"
            try:
                if version <= self.version:
                    raise BackendError(f"an interrupted update has become version {version}; update again")
                await self._load(path, tag, version)
                if check and not self._path:
                    await check(path)
            except BaseException:
                self._versions.pop(tag, None)
                shutil.rmtree(path)
                raise
            if self._path:
                shutil.rmtree(self._path)
            self._path, self._tag, self.version = path, tag, version

    async def versions(self, tags: list[str], oldest: int) -> list[int] | None:
        """The version of each tag, for a request sent at version `oldest`.

        None if the engine had lost its weights. It has them again then, and the request must be sent again.
        """
        async with self._lock:  # an update under way is settled first
            versions = [self._versions.get(tag, -1) for tag in tags]
            if min(versions, default=oldest) >= oldest and versions == sorted(versions):
                return versions
            tag = await self._engine.tag()
            if tag != self._tag:
                if self._path is None or not (tag == AS_STARTED or tag.startswith(self._name)):
                    raise BackendError(
                        f"vLLM holds other weights ({tag!r}) than version {self.version} of this manager; "
                        "call update_weights, or start the server again"
                    )
                await self._load(self._path, self._tag, self.version)
            return None

    async def _load(self, path: Path, tag: str, version: int) -> None:
        engine, unsettled = self._engine, f"{self._name}-loading"
        try:
            await engine.pause()  # running requests keep their tokens, and lose their KV with the prefix cache
            before = await engine.tag()
            await engine.set_tag(unsettled)
            refusals = await engine.reload(str(path))
            if all(refusals):
                await engine.set_tag(before)
            if any(refusals):
                raise BackendError(f"{next(filter(None, refusals))}; set weights_dir to a folder that both can see")
            if await engine.tag() != unsettled:
                raise BackendError("vLLM was restarted, or updated by another client, during the update")
            self._versions[tag] = version
            await engine.set_tag(tag)
        finally:
            await engine.resume()
