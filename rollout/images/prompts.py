"""Encodes the prompts of a vision-language model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rollout.constraints import Vocabulary
from rollout.errors import InputError
from rollout.images.decoding import load_image
from rollout.images.messages import as_parts, image_parts, with_images
from rollout.images.shown import ShownImage
from rollout.prompts import any_of, encode_escaped, encode_prompt, escape, render_chat, tools_of
from rollout.types import Task, is_count

if TYPE_CHECKING:
    from rollout.images.processing import Processor


class ImagePrompts:
    def __init__(
        self,
        processor: Processor,
        tokenizer: Any,
        vocabulary: Vocabulary,
        longest_side: int | None = None,
        image_folder: str | Path | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if longest_side is not None and not is_count(longest_side):
            raise InputError(f"longest_side must be a whole number of pixels from 1, or None, not {longest_side!r}")
        if vocabulary.image_tokens.get(processor.name) != processor.token:
            raise InputError(f"the tokenizer and the processor do not agree on the token {processor.name}")
        self._processor, self._tokenizer, self._size = processor, tokenizer, vocabulary.size
        self._options = processor.checked_options(processor_kwargs or {})
        self._load = partial(load_image, longest_side=longest_side, folder=image_folder or "")
        self._names = any_of(vocabulary.image_tokens)

    def loaded(self, task: Task) -> Task:
        return with_images(task, self._load)

    def encode(self, task: Task, options: Mapping[str, Any]) -> tuple[NDArray[np.int64], tuple[ShownImage, ...]]:
        """Of a `loaded` task. Text that spells an image token stays text."""
        prompt: Any = task.prompt
        tokenizer, processor = self._tokenizer, self._processor
        encode = partial(encode_escaped, tokenizer=tokenizer, lead=processor.name)
        if isinstance(prompt, str):
            task = replace(task, prompt=encode(escape(prompt, self._names), add_special_tokens=True))
        elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            messages, tools = escape([as_parts(prompt), tools_of(task.constraint)], self._names)
            options = {"chat_template": processor.original.chat_template, **options}
            text = render_chat(messages, tools, tokenizer, options, with_images=True)
            has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)  # the processors' own rule
            task = replace(task, prompt=encode(text, add_special_tokens=not has_start))
        ids = encode_prompt(task, tokenizer, self._size, options)
        places, images = np.flatnonzero(ids == processor.token), [part["image"] for part in image_parts(prompt)]
        if len(places) != len(images):
            raise InputError(f"the prompt has {len(images)} images, but its tokens have {len(places)} {processor.name}")
        pieces, shown = np.split(ids, places), []
        for at, image in enumerate(images, 1):
            view, tokens = processor.show(image, self._options, sum(map(len, pieces[:at])))
            pieces[at] = np.append(tokens, pieces[at][1:])
            shown.append(view)
        return np.concatenate(pieces), tuple(shown)
