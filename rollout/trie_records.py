"""What the trie holds of one trajectory besides its tokens."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollout.errors import InputError
from rollout.images import ShownImage
from rollout.radix import Node
from rollout.types import NO_VERSION, is_count

# Copies of one answer add no tokens, but each has its own values. So these are capped too, at this multiple of
# `max_tokens`, with each trajectory counted as at least this many, and each four bytes of its images as one.
VALUES_PER_TOKEN = 16
INT32_LIMIT = 2**31


class Record:
    """A trajectory's own values. They are zero, and not stored, before position `start`."""

    __slots__ = (
        "context",
        "images",
        "length",
        "logprobs",
        "loss_mask",
        "node",
        "note",
        "pins",
        "start",
        "version",
        "versions",
    )
    images: tuple[ShownImage, ...]
    node: Node
    note: Any

    def __init__(self, length: int, logprobs: ArrayLike, loss_mask: ArrayLike, version: Any, context: int | None):
        values, mask = np.asarray(logprobs, np.float32), np.asarray(loss_mask)
        if values.shape != (length,) or mask.shape != (length,):
            raise InputError(
                f"{length} token ids need as many logprobs and mask entries, not {values.shape} and {mask.shape}"
            )
        trained = mask.astype(np.bool_)
        if mask.dtype != np.bool_ and np.count_nonzero(trained != mask):
            raise InputError("loss_mask must hold only 0 and 1")
        if np.count_nonzero(np.isfinite(values)) < length:
            raise InputError("logprobs must be finite")
        first_trained, first_value = _first(trained), _first(values != 0)
        self.length, self.pins, self.start = length, 0, min(first_trained, first_value)
        self.logprobs, self.loss_mask = values[self.start :].tobytes(), np.packbits(trained[self.start :]).tobytes()
        self.context = first_trained if context is None else context
        if context is not None and not (is_count(context, 0) and context <= first_trained):
            raise InputError(
                f"prompt_length {context!r} must lie between 0 and the first trained token, {first_trained}"
            )
        self.versions: bytes | None = None
        if type(version) is not int and np.ndim(version):
            version = self._take_versions(np.asarray(version), trained)
        if not (type(version) is int or is_count(version, 0)) or not 0 <= version < INT32_LIMIT:
            raise InputError(f"a version is a whole number from 0, not {version!r}")
        self.version = int(version)  # the oldest

    def _take_versions(self, versions: NDArray[Any], trained: NDArray[np.bool_]) -> int:
        if versions.shape != trained.shape or versions.dtype.kind not in "iu" or versions.max() >= INT32_LIMIT:
            raise InputError(f"versions must be {self.length} whole numbers")
        generated = versions != NO_VERSION
        if not generated.any() or (trained & ~generated).any():
            raise InputError("versions must give a version to every trained token, and to at least one token")
        self.context, oldest = _first(generated), int(versions[generated].min())
        if (versions[self.context :] != oldest).any():
            self.versions = versions[self.context :].astype(np.int32).tobytes()
        return oldest

    @property
    def weight(self) -> int:
        values = max(self.length - min(self.start, self.context), VALUES_PER_TOKEN)
        return values + sum(len(shown.image.data) for shown in self.images) // 4 if self.images else values

    def arrays(self) -> tuple[NDArray[np.float32], NDArray[np.int8], NDArray[np.int32]]:
        logprobs, loss_mask = np.zeros(self.length, np.float32), np.zeros(self.length, np.int8)
        logprobs[self.start :] = np.frombuffer(self.logprobs, np.float32)
        loss_mask[self.start :] = np.unpackbits(np.frombuffer(self.loss_mask, np.uint8), count=self.length - self.start)
        versions = np.full(self.length, NO_VERSION, np.int32)
        versions[self.context :] = self.version if self.versions is None else np.frombuffer(self.versions, np.int32)
        return logprobs, loss_mask, versions


def _first(flags: NDArray[np.bool_]) -> int:
    """The index of the first True, or the length."""
    index = int(flags.argmax())
    return index if flags[index] else len(flags)
