import os
import signal
import time

import psutil
import ray

from rollout import Regex, Task

LONG = Regex("[a-z ]{300}")


def tasks(count, constraint=LONG, budget=301):
    return [Task(f"the answer is {i}", constraint, budget, id=f"task-{i}") for i in range(count)]


def inside(manager, function):
    """What the function returns for each `Worker`, in its process."""
    return ray.get([member.actor.__ray_call__.remote(function) for member in manager.backend.pool.members])


def pids(manager):
    return inside(manager, lambda _: os.getpid())


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def all_serving(manager):
    pool = manager.backend.pool
    until(lambda: len(pool.tend()) == len(pool.members))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
