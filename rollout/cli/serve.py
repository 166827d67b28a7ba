"""`rollout serve`: an agent harness's calls in, a run out."""

from __future__ import annotations

import logging
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rollout.cli import provenance
from rollout.cli.config import Config
from rollout.cli.serve_flags import KEY_VARIABLE
from rollout.errors import InputError
from rollout.serving.server import Server, listen

_SAVE_SECONDS = 10
_SERVER_FLAGS = ("model_name", "tool_format", "thinking", "idle_seconds", "max_queue", "max_open")
_UNUSED_SETTINGS = {
    *("prompts", "subset", "split", "columns", "prompt_template", "held_out", "limit", "wandb", "group_size", "seed"),
    *("json_schema", "regex", "constraint", "temperature", "top_k", "top_p", "rewards", "reward_weights"),
}


def run(
    config: str | None, host: str = "127.0.0.1", port: int = 8000, api_key_file: str | None = None, **flags: Any
) -> None:
    options: dict[str, Any] = {name: flags.pop(name) for name in _SERVER_FLAGS if name in flags}
    settings = Config.load(config, flags)
    if unused := sorted(name.removeprefix("json_") for name in settings.model_fields_set & _UNUSED_SETTINGS):
        raise InputError(f"the config sets {', '.join(unused)}, which a server does not use; its clients decide")
    key = _read_key(api_key_file)
    listen(host, port, key).close()  # so that a mistake shows before the model loads
    options = {"model_name": settings.model, "budget": settings.budget, "host": host, "port": port, **options}
    seconds = max(settings.save_seconds, 0.1) if "save_seconds" in settings.model_fields_set else _SAVE_SECONDS
    with (
        ExitStack() as handlers,
        provenance.open_run(settings, command="serve") as writer,
        settings.manager() as manager,
    ):
        writer.record(provenance.loaded(settings, manager))
        samples: Counter[str] = Counter()
        for row in writer.saved_rows(["task_id", "sample"]):
            samples[row["task_id"]] = max(samples[row["task_id"]], row["sample"] + 1)
        add = partial(_saving, writer.add)
        with Server(manager, api_key=key, snapshot=False, on_episode=add, samples=samples, **options) as server:
            with suppress(KeyboardInterrupt):
                print(f"serving {options['model_name']} at {server.url}/v1", flush=True)
                while not wait([server.stopped], seconds).done:
                    _saving(writer.flush)
            for stop in (signal.SIGINT, signal.SIGTERM):  # a second one would lose the open episodes
                handlers.callback(signal.signal, stop, signal.signal(stop, signal.SIG_IGN))
            print("stopping, and saving the open episodes", file=sys.stderr)


def _saving(write: Callable[..., None], *arguments: Any) -> None:
    """The writer holds what it cannot save, so delivering an episode again would double it."""
    try:
        write(*arguments)
    except OSError as error:
        logging.getLogger(__name__).error("episodes are held, since they cannot be saved: %s", error)


def _read_key(path: str | None) -> str | None:
    key = os.environ.get(KEY_VARIABLE) if path is None else Path(path).read_text("utf-8-sig", "replace")
    return key and key.strip()
