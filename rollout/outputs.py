"""Files that users ask for by name. None is ever overwritten."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from rollout.errors import InputError
from rollout.runs import new_file
from rollout.runs.files import SETTINGS_FILE, SHARDS


def unused(path: str | Path) -> Path:
    """The absolute path, in a folder that exists by now."""
    path = Path(path).expanduser().absolute()
    if path.exists() or path.is_symlink():
        raise InputError(f"{path} exists; nothing is overwritten, so choose another name")
    for folder in path.resolve().parents:
        if (folder / SETTINGS_FILE).is_file() and any(folder.glob(SHARDS)):
            raise InputError(f"{path} is inside the run {folder}, where it would be read as data; choose another place")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def new_output(path: str | Path) -> Iterator[IO[bytes]]:
    """Writes a file that appears whole or not at all."""
    with new_file(unused(path)) as file:
        yield file
        unused(path)  # another process may have taken the name meanwhile
