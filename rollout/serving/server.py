"""Runs the endpoint on a thread of its own, and sees that every episode is delivered."""

from __future__ import annotations

import asyncio
import logging
import re
import socket
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import uvicorn

from rollout import recording
from rollout.agents.chat import ChatFormat
from rollout.agents.planning import Thinking, with_thinking
from rollout.constraints import FreeText
from rollout.constraints.tools import ToolFormat
from rollout.errors import InputError, RolloutError
from rollout.manager import RolloutManager
from rollout.redaction import describe
from rollout.serving.ledger import Ledger
from rollout.serving.routes import create_app, is_loopback
from rollout.serving.service import Service
from rollout.types import Result, is_count

_GRACE_SECONDS = 10  # for the requests under way when the server stops

logger = logging.getLogger(__name__)


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise InputError("the API key is empty, or is not one word of ASCII characters")
    if api_key is None and not is_loopback(host):
        raise InputError(f"{host!r} is not a loopback address, so listening there needs an API key")
    if not is_count(port, 0) or port > 65535:
        raise InputError(f"a port is a number from 0 to 65535, not {port!r}")
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio leaves it off on such a socket
    return listener


class Server:
    """Serves while it is open as a context manager. With port 0, `url` has the port that the system chose.

    `on_episode` gets each finished episode, on the server's thread; by default they go to the manager's trie.
    If it raises, the episode stays open, and it gets it again later.
    `samples` says how many episodes each task has had before, so that their numbers go on from there.
    """

    def __init__(
        self,
        manager: RolloutManager,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        api_key: str | None = None,
        model_name: str = "policy",
        budget: int = 256,
        tool_format: ToolFormat = "hermes",
        thinking: Thinking = None,
        idle_seconds: float = 3600.0,
        max_queue: int = 1024,
        max_open: int = 10_000,
        snapshot: bool = True,
        on_episode: Callable[[Result], object] | None = None,
        samples: Mapping[str, int] | None = None,
    ) -> None:
        if not all(map(is_count, (budget, max_queue, max_open))) or not idle_seconds > 0:
            raise InputError("budget, max_queue, max_open and idle_seconds must be above 0")
        with_thinking(FreeText(), thinking).compile(manager.vocabulary)
        chat = ChatFormat(manager.tokenizer, manager.vocabulary, manager.preparer.template_options, tool_format)
        self._ledger = Ledger(on_episode or partial(recording.record, manager.trie), Counter(samples), max_open)
        self._idle_seconds = idle_seconds
        with ExitStack() as stack:
            listener = stack.enter_context(listen(host, port, api_key))
            self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            loop = stack.enter_context(manager.background(snapshot))
            self._service = Service(
                manager,
                loop,
                chat,
                self._ledger,
                model_name=model_name,
                budget=budget,
                thinking=thinking,
                max_queue=max_queue,
            )
            config = uvicorn.Config(
                create_app(self._service, api_key),
                log_config=None,
                access_log=False,
                lifespan="off",
                proxy_headers=False,
                timeout_keep_alive=75,  # longer than clients keep idle connections, so none is closed as it is reused
                timeout_graceful_shutdown=_GRACE_SECONDS,
            )
            self._uvicorn = uvicorn.Server(config)
            thread = stack.enter_context(ThreadPoolExecutor(1, "server"))
            self.stopped: Future[None] = thread.submit(asyncio.run, self._serve(listener))
            self._resources = stack.pop_all()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Lets the requests under way end, and finishes the open episodes without a reward.

        Raises if `on_episode` failed for any, once it has had all the others.
        """
        with self._resources:
            self._uvicorn.should_exit = True
            self.stopped.result()

    async def _serve(self, listener: socket.socket) -> None:
        sweeper = asyncio.create_task(self._sweep())
        try:
            await self._uvicorn.serve([listener])
        finally:
            sweeper.cancel()
            self._service.stop()
            errors = self._finish(-1, "shutdown")
        if errors:
            raise RolloutError(f"{len(errors)} episodes could not be delivered: {describe(errors[0])}") from errors[0]

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(min(self._idle_seconds, 1))
            self._finish(self._idle_seconds, "idle")

    def _finish(self, idle_seconds: float, ended_by: str) -> list[Exception]:
        errors = []
        for conversation in self._ledger.overdue(idle_seconds):
            try:
                self._ledger.expire(conversation, ended_by)
            except Exception as error:
                logger.exception("task %s: an episode could not be delivered", conversation.task.id)
                errors.append(error)
        return errors
