"""Takes passwords and keys out of what is saved, logged or shown."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

_HIDDEN = "hidden"
BACKEND_SETTINGS = ("server", "backend_options")  # those that may hold secrets
_SECRET = r"(?:token|key|key[_-]?id|secret|password|passwd|[_-]pass|auth|authorization|credentials?|headers|cookies?)"
_SECRET_NAME = re.compile(rf"{_SECRET}$", re.IGNORECASE)
_USER = re.compile(r"(?<=://)(?:[^\s/:]*:\S*|[^\s/]*)@|(?<!\S)[^\s/:]+:[^\s/]*@")
_VALUE = re.compile(
    rf"""([?&][\w.-]+=|{_SECRET}(?:=["']?|["']: ["'])(?:Bearer |Basic )?|\bBearer )[^\s&"']+""", re.IGNORECASE
)


def redacted(value: Any) -> Any:
    """Without the users and query values of URLs, and without the values whose names are those of secrets."""
    if isinstance(value, Mapping):
        return {name: _HIDDEN if _SECRET_NAME.search(str(name)) else redacted(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_HIDDEN if _is_secret_flag(before) else redacted(item) for before, item in pairwise([None, *value])]
    return _VALUE.sub(rf"\1{_HIDDEN}", _USER.sub("", value)) if isinstance(value, str) else value


def redacted_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The other settings stay exact: a schema may well have a property called "key"."""
    return {name: redacted(value) if name in BACKEND_SETTINGS else value for name, value in config.items()}


def describe(error: BaseException) -> str:
    """An error of a user's code, fit to be saved."""
    try:
        text = str(error)
    except Exception:
        text = "its message cannot be printed"
    return f"{type(error).__name__}: {redacted(text[:10_000]):.2000}"


def _is_secret_flag(item: Any) -> bool:
    return isinstance(item, str) and item.startswith("-") and bool(_SECRET_NAME.search(item))
