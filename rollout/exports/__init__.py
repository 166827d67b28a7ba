"""A run, or the live trie, as a dataset for RL, SFT or preference training."""

from __future__ import annotations

import atexit
import logging
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal

from rollout.errors import InputError
from rollout.exports.selection import CUT, Selection
from rollout.exports.writers import Writer, write_arrow, write_json_lines, write_parquet
from rollout.outputs import new_output, unused
from rollout.runs import read_rows
from rollout.runs.rows import SCHEMA, Row, to_rows
from rollout.sources import ResultSource, Rollouts

if TYPE_CHECKING:
    from datasets import Dataset

_WRITERS = {".jsonl": write_json_lines, ".parquet": write_parquet}
_OPTIONS = {
    "rl": (),
    "sft": ("best", "min_reward", "keep_cut", "distinct", "text_only"),
    "preference": ("min_reward", "min_margin", "keep_cut", "text_only"),
}

logger = logging.getLogger(__name__)


class Export:
    """`source` is a run's folder, a manager (for what its trie holds), or Result objects.

    Each of `dataset`, `save` and `push` reads it anew, and then sets `rows` and `left_out` (samples, by cause).
    """

    def __init__(
        self,
        source: Rollouts,
        format: Literal["rl", "sft", "preference"] = "rl",
        *,
        best: int | None = None,
        min_reward: float | None = None,
        min_margin: float | None = None,
        keep_cut: bool = False,
        distinct: bool = False,
        text_only: bool = False,
        tokenizer: Any = None,
    ) -> None:
        if format not in _OPTIONS:
            raise InputError(f"the format is one of {list(_OPTIONS)}, not {format!r}")
        self._selection = Selection(best, min_reward, min_margin, keep_cut, distinct)
        for name, value in (vars(self._selection) | {"text_only": text_only}).items():
            if name not in (*_OPTIONS[format], "left_out") and value is not None and value is not False:
                raise InputError(f"{name} does not apply to the {format} format")
        self._source, self._format, self._text_only = ResultSource(source, tokenizer), format, text_only
        self.rows = 0
        self.left_out: Counter[str] = self._selection.left_out

    def dataset(self) -> Dataset:
        """Mapped from a temporary file, which lasts as long as this process."""
        folder = tempfile.mkdtemp(prefix="rollout-export-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        dataset = self._mapped(folder)
        if self.left_out[CUT] or not self.rows:
            logger.warning("%s", self.summary())
        return dataset

    def save(self, path: str | Path) -> None:
        """To a new `.jsonl` or `.parquet` file, or with no suffix, to a new folder for `datasets.load_from_disk`."""
        path = unused(path)
        if write := _WRITERS.get(path.suffix.lower()):
            with new_output(path) as file:
                self._write(file, write)
                self._require_rows()
        elif path.suffix:
            raise InputError(f"{path} should end in .jsonl or .parquet, or have no suffix for a saved dataset")
        else:
            with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch:
                dataset = self._mapped(scratch)
                self._require_rows()
                dataset.save_to_disk(Path(scratch, "saved"))
                Path(scratch, "saved").rename(unused(path))

    def push(self, repository: str, *, private: bool = True) -> str:
        """To a new dataset repository on the hub. Returns its full name."""
        from huggingface_hub import HfApi

        with tempfile.TemporaryDirectory(prefix="rollout-export-") as scratch:
            dataset = self._mapped(scratch)
            self._require_rows()
            try:  # push_to_hub alone would replace an existing repository's data, and leave a public one public
                name = HfApi().create_repo(repository, repo_type="dataset", private=private).repo_id
                dataset.push_to_hub(name)
            except Exception as error:  # the hub's client raises those of its HTTP library too
                raise InputError(f"{repository} cannot be created and filled: {error}") from error
        return name

    def summary(self) -> str:
        causes = ", ".join(f"{count} {cause}" for cause, count in self.left_out.most_common())
        return f"{self.rows} {self._format} rows" + (f"; samples left out: {causes}" if causes else "")

    def _require_rows(self) -> None:
        if not self.rows:
            raise InputError(f"there is nothing to export: {self.summary()}")

    def _mapped(self, folder: str) -> Dataset:
        from datasets import Dataset

        with Path(folder, "rows.arrow").open("wb") as file:
            self._write(file, write_arrow)
        return Dataset.from_file(file.name)

    def _write(self, file: IO[bytes], write: Writer) -> None:
        if self._format == "rl":
            rows = (row for group, result in enumerate(self._source) for row in to_rows(result, group))
            write(file, self._counted(read_rows(self._source.folder) if self._source.folder else rows), SCHEMA)
            return
        from rollout.exports.layouts import HasImagesError, Layout, NotChatError

        def write_as(chat: bool, images: bool) -> None:
            layout = Layout(self._source, chat, not self._text_only, images)
            if self._format == "sft":
                chosen = self._selection.examples(self._source)
                rows, features = (row for pick in chosen for row in layout.examples(*pick)), layout.example_features()
            else:
                pairs = ((result.task, self._selection.pair(result)) for result in self._source)
                rows, features = (layout.pair(task, *pair) for task, pair in pairs if pair), layout.pair_features()
            write(file, self._counted(rows), features.arrow_schema)

        chat, images = True, False
        while True:
            try:
                return write_as(chat, images)
            except NotChatError:
                chat = False
            except HasImagesError:
                images = True
            file.seek(0)
            file.truncate()

    def _counted(self, rows: Iterable[Row]) -> Iterator[Row]:
        self.rows = 0
        self.left_out.clear()
        for row in rows:
            self.rows += 1
            yield row
