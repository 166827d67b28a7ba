"""Finds a reward function by its name."""

import pkgutil
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

from rollout.errors import InputError
from rollout.hashing import stable_hash
from rollout.rewards.matches import BUILT_IN
from rollout.rewards.scoring import RewardFunction


def import_reward(name: str) -> RewardFunction:
    """A built-in reward, "package.module:function" or "file.py:function"."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    if not {":", "."} & set(name):
        raise InputError(f"a reward is module:function, file.py:function or one of {', '.join(BUILT_IN)}; not {name!r}")
    if "" not in sys.path:
        sys.path.append("")  # a console script does not look in the current folder by itself
    place, _, function = name.rpartition(":")
    try:
        if place.endswith(".py"):
            path = Path(place).expanduser().resolve()
            return getattr(_module(path, path.read_bytes()), function)
        return pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"the reward {name!r} cannot be imported: {type(error).__name__}: {error}") from None


@cache
def _module(path: Path, source: bytes) -> ModuleType:
    """A file runs once, however many of its functions are named: it may load a judge."""
    name = f"{path.stem}_{stable_hash(str(path)):x}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # as for a script, the files beside it can be imported
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module
