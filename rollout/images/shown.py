"""An image as one model was shown it, and the keys that tell its placeholders from another image's."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rollout.errors import InputError

if TYPE_CHECKING:
    from rollout.images.decoding import Image


@dataclass(frozen=True)
class ShownImage:
    """With the model's processor, it rebuilds the tensors that the model saw."""

    image: Image
    options: str  # the processor's, as JSON text
    digest: str  # of those tensors
    token: int  # the placeholder, at whose positions the model sees the image
    count: int  # of placeholders
    start: int  # the tokens `start` to `stop` stand for the image: its placeholders, and the marks around them
    stop: int

    def keys(self) -> NDArray[np.int64]:
        """A negative number for each placeholder."""
        stream = hashlib.shake_128(self.digest.encode()).digest(8 * self.count)
        return np.frombuffer(stream, "<i8") | np.int64(-(2**63))


def prefix_keys(token_ids: NDArray[np.int64], images: Sequence[ShownImage]) -> NDArray[np.int64]:
    """The ids, with each image's keys in place of its placeholders. Equal prefixes of these have equal states."""
    if not images:
        return token_ids
    keys, own = token_ids.astype(np.int64), np.concatenate([image.keys() for image in images])
    places = np.flatnonzero(keys == images[0].token)
    if len(places) != len(own):
        raise InputError(f"the tokens have {len(places)} placeholders, but their images take {len(own)}")
    keys[places] = own
    return keys
