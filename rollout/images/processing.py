"""A model's own processor, which turns an image into tokens and tensors."""

from __future__ import annotations

import hashlib
import json
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from cachetools import LRUCache

from rollout.constraints.vocabulary import IMAGE_TOKEN
from rollout.errors import InputError, ModelError, loading
from rollout.images.decoding import Image
from rollout.images.shown import ShownImage

_CACHE_BYTES = 256 * 2**20
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")

Tensors = dict[str, Any]


class Processor:
    """Thread-safe. Requests carry files, which are far smaller than tensors, so it keeps only the latest tensors."""

    def __init__(self, processor: Any) -> None:
        if not all(hasattr(processor, name) for name in ("image_processor", "tokenizer", "image_token")):
            raise ModelError(f"{type(processor).__name__} is not the processor of a vision-language model")
        self.original, self.tokenizer, self.name = processor, processor.tokenizer, str(processor.image_token)
        if not IMAGE_TOKEN.fullmatch(self.name) or self.name not in self.tokenizer.get_added_vocab():
            raise ModelError(f"the placeholder {self.name} is not known as an image token, so it might be sampled")
        self.token: int = self.tokenizer.convert_tokens_to_ids(self.name)
        self._lock = threading.Lock()
        self._latest: LRUCache[str, Tensors] = LRUCache(_CACHE_BYTES, _size)

    def __reduce__(self) -> tuple[Any, ...]:
        return Processor, (self.original,)

    @classmethod
    def load(cls, processor: Any, revision: str | None = None) -> Processor:
        """From a name, a folder or a loaded processor."""
        if not callable(processor):
            from transformers import AutoProcessor

            with loading(f"the processor of {processor}"):
                processor = AutoProcessor.from_pretrained(processor, revision=revision)
        return cls(processor)

    def checked_options(self, options: Mapping[str, Any]) -> str:
        """As JSON text. transformers would only warn of a misspelt one."""
        known = self.original.image_processor.valid_kwargs.__annotations__.keys() - {"return_tensors", "device"}
        if unknown := [name for name in options if name not in known]:
            raise InputError(f"the processor has no option {unknown[0]!r}; it has {', '.join(sorted(known))}")
        try:
            return json.dumps(dict(options), sort_keys=True)
        except TypeError as error:
            raise InputError(f"processor_kwargs must be JSON values: {error}") from None

    def show(self, image: Image, options: str, start: int) -> tuple[ShownImage, list[int]]:
        """Also the tokens that stand for it in a prompt, from position `start` on."""
        digest, ids, tensors = self._process(image, options)
        if _size(tensors) <= _CACHE_BYTES:
            with self._lock:
                self._latest[digest] = tensors
        return ShownImage(image, options, digest, self.token, ids.count(self.token), start, start + len(ids)), ids

    def tensors(self, shown: ShownImage) -> Tensors:
        """The model's inputs for the image. Raises unless they are, bit for bit, what it was shown."""
        with self._lock:
            if tensors := self._latest.get(shown.digest):
                return tensors
        digest, _, tensors = self._process(shown.image, shown.options)
        if digest != shown.digest:
            raise ModelError(
                "this processor does not give the pixels that were sampled with. Use the manager's `processor`, "
                "or one with its settings and its backend (PIL or torchvision)"
            )
        return tensors

    def _process(self, image: Image, options: str) -> tuple[str, list[int], Tensors]:
        try:
            made = self.original(
                text=[self.name],
                images=[[image.pil()]],
                add_special_tokens=False,
                return_tensors="pt",
                **json.loads(options),
            )
        except Exception as error:  # it has no error of its own
            size = "{} by {}".format(*image.size)
            raise InputError(f"the processor refuses an image of {size}: {type(error).__name__}: {error}") from None
        ids, whole = made["input_ids"][0].tolist(), hashlib.sha256()
        tensors = {name: made[name] for name in sorted(made) if name not in _TEXT_INPUTS}
        for tensor in tensors.values():
            whole.update(str(tuple(tensor.shape)).encode())
            whole.update(np.ascontiguousarray(tensor.numpy()).data)
        return whole.hexdigest()[:32], ids, tensors


def _size(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
