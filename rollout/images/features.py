"""The embeddings that a vision tower gives an image's placeholders. The sampler and the trainers share them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rollout.errors import ModelError

if TYPE_CHECKING:
    from rollout.images.processing import Processor
    from rollout.images.shown import ShownImage


class ImageFeatures:
    """Encodes an image when it is first needed, and only once while it is held."""

    def __init__(self, model: Any, processor: Processor) -> None:
        self.model, self._processor, self.token = model, processor, processor.token
        self._held: dict[str, ShownImage] = {}
        self._places: dict[int, tuple[str, int]] = {}  # from a placeholder's key to its image and its row there
        self._encoded: dict[str, Tensor] = {}

    def hold(self, images: Iterable[ShownImage]) -> None:
        """Forgets all others."""
        held = {image.digest: image for image in images}
        for digest in self._held.keys() - held.keys():
            self._encoded.pop(digest, None)
            for key in self._held[digest].keys().tolist():
                del self._places[key]
        for digest in held.keys() - self._held.keys():
            self._places.update((key, (digest, row)) for row, key in enumerate(held[digest].keys().tolist()))
        self._held = held

    def token_ids(self, keys: Tensor) -> Tensor:
        return keys.masked_fill(keys < 0, self.token)

    def fill(self, embeddings: Tensor, keys: Tensor) -> Tensor:
        """The embeddings of `token_ids(keys)`, with the images' own at the placeholders."""
        placeholders = keys < 0
        places = [self._places[key] for key in keys[placeholders].tolist()]
        if not places:
            return embeddings
        starts, parts, total = {}, [], 0
        for digest in dict.fromkeys(digest for digest, _ in places):
            if digest not in self._encoded:
                self._encoded[digest] = self._encode(self._held[digest])
            parts.append(self._encoded[digest])
            starts[digest], total = total, total + len(parts[-1])
        rows = torch.cat(parts)[[starts[digest] + row for digest, row in places]]
        return embeddings.index_put((placeholders.to(embeddings.device),), rows.to(embeddings))

    def _encode(self, image: ShownImage) -> Tensor:
        model = self.model
        inputs = {
            name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
            for name, tensor in self._processor.tensors(image).items()
        }
        parts = model.get_image_features(**inputs, return_dict=True).pooler_output
        features = torch.cat([part.flatten(0, -2) for part in parts])
        if len(features) != image.count:
            raise ModelError(f"the processor gives an image {image.count} placeholders, and the model {len(features)}")
        return features
