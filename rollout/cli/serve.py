"""`rollout serve`: an agent harness's calls in, a run out."""

from __future__ import annotations

import logging
import os
import signal
import sys
from collections import Counter
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollout.cli.config import Config
from rollout.cli.serve_flags import KEY_VARIABLE
from rollout.errors import InputError
from rollout.serving.server import Server, listen

SAVE_SECONDS = 10

_SERVER_FLAGS = ("model_name", "tool_format", "thinking", "idle_seconds", "max_queue", "max_open")
_NOT_FOR_A_SERVER = {
    *("prompts", "held_out", "limit", "json_schema", "regex", "constraint", "group_size", "seed"),
    *("temperature", "top_k", "top_p", "rewards", "reward_weights"),
}


def run(
    config: str | None, host: str = "127.0.0.1", port: int = 8000, api_key_file: str | None = None, **flags: Any
) -> None:
    options = {name: flags.pop(name) for name in _SERVER_FLAGS if name in flags}
    settings = Config.load(config, flags)
    if unused := sorted(name.removeprefix("json_") for name in settings.model_fields_set & _NOT_FOR_A_SERVER):
        raise InputError(f"the config sets {', '.join(unused)}, but a server takes that from its clients")
    key = Path(api_key_file).read_text("utf-8-sig").strip() if api_key_file else os.environ.get(KEY_VARIABLE)
    listen(host, port, key).close()  # so that a mistake shows before the model loads
    options = {"model_name": settings.model, "budget": settings.budget, "host": host, "port": port} | options
    with settings.run_writer(command="serve") as writer, settings.manager() as manager:
        samples: Counter[str] = Counter()
        for row in writer.saved_rows(["task_id", "sample"]):
            samples[row["task_id"]] = max(samples[row["task_id"]], row["sample"] + 1)
        with Server(manager, api_key=key, snapshot=False, on_episode=writer.add, samples=samples, **options) as server:
            with suppress(KeyboardInterrupt):
                print(f"serving {options['model_name']} at {server.url}/v1", flush=True)
                while not wait([server.stopped], SAVE_SECONDS).done:
                    try:
                        writer.flush()
                    except OSError as error:
                        logging.getLogger(__name__).error("episodes are held, since they cannot be saved: %s", error)
            for stop in (signal.SIGINT, signal.SIGTERM):  # a second one would lose the open episodes
                signal.signal(stop, signal.SIG_IGN)
            print("stopping, and saving the open episodes", file=sys.stderr)
