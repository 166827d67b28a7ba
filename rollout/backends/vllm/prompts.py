"""A prompt as vLLM takes it: it expands one placeholder for each image by itself."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rollout.errors import BackendError
from rollout.images.decoding import data_url

if TYPE_CHECKING:
    from collections.abc import Sequence

    from rollout.images import ShownImage


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    images: Sequence[ShownImage] = ()

    @property
    def unexpanded(self) -> list[int]:
        ids = list(self.token_ids)
        for shown in reversed(self.images):
            ids[shown.start : shown.stop] = [shown.token]
        return ids

    @property
    def options(self) -> dict[str, Any]:
        return json.loads(self.images[0].options) if self.images else {}

    @cached_property
    def for_engine(self) -> dict[str, Any]:
        if not self.images:
            return {"prompt_token_ids": self.token_ids}
        return {
            "prompt_token_ids": self.unexpanded,
            "multi_modal_data": {"image": [shown.image.pil() for shown in self.images]},
            "multi_modal_uuids": {"image": [shown.digest for shown in self.images]},  # or it hashes for each sample
            "mm_processor_kwargs": self.options,
        }

    @cached_property
    def for_server(self) -> dict[str, Any]:
        if not self.images:
            return {"token_ids": self.token_ids}
        parts = [{"type": "image_url", "url": data_url(s.image.data), "uuid": s.digest} for s in self.images]
        options = {"mm_processor_kwargs": self.options} if self.options else {}
        return {"token_ids": self.unexpanded, "content_parts": parts, "return_token_ids": True, **options}

    def check(self, expanded: Sequence[int] | None) -> None:
        if self.images and list(expanded or ()) != self.token_ids:
            raise BackendError(
                f"vLLM expanded a prompt's images to other tokens ({len(expanded or ())}, not {len(self.token_ids)}), "
                "so its processor has other settings; give them as processor_kwargs, and not to the engine"
            )
