"""This process's connection to Ray, which all of its backends share.

This is the only file that uses Ray's private names. They are those of Ray 2.61, and a test fails if one moves.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import ray

from rollout.errors import BackendError, InputError

LOCAL = "local"

_lock = threading.Lock()
_users: set[object] = set()  # of the connection that was made here, if there is one
_address = LOCAL


@contextmanager
def connected(address: str | None = None) -> Iterator[bool]:
    """Uses the caller's connection, or else joins `address` or $RAY_ADDRESS, or else starts a private local Ray.

    Yields whether it is a private one. A connection that was made here ends with its last user.
    """
    global _address
    user = object()
    with _lock:
        if not ray.is_initialized():
            _users.clear()
            _address = address or os.getenv("RAY_ADDRESS") or LOCAL
            _connect(_address)
            _users.add(user)
        elif _users and address in (None, _address):
            _users.add(user)
        elif address not in (None, "auto"):
            raise InputError(f"this process is already connected to Ray, so it cannot join {address}; leave that out")
    try:
        yield user in _users and _address == LOCAL
    finally:
        with _lock:
            if _users == {user}:
                ray.shutdown(wait_for_processes=True)
            _users.discard(user)


def _connect(address: str) -> None:
    try:
        if address == LOCAL:
            _start_private()
        else:
            ray.init(address)
    except (ConnectionError, ValueError) as error:
        raise BackendError(f"Ray at {address} cannot be reached: {error}") from None


def _start_private() -> None:
    with (
        # Ray otherwise finds its address by pointing a socket at an outside one, and listens there.
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # that variable, as it was read on import
        # Without a dashboard, this process only serves usage reports. It asks cloud metadata even if they are off.
        patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            LOCAL,
            include_dashboard=False,
            resources={"TPU": 0},  # finding TPUs asks cloud metadata too
            _system_config={"worker_niceness": 0},  # at Ray's 15, a busy trainer starves the workers
        )
