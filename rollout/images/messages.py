"""Finds a task's images, in its messages and its columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rollout.columns import folded, is_blank
from rollout.errors import InputError
from rollout.images.decoding import Image

if TYPE_CHECKING:
    from rollout.types import Task

IMAGE_COLUMNS = ("image", "images")
MAX_IMAGES = 256  # in one prompt

_PART_TYPES = ("image", "image_url", "input_image")


def image_parts(prompt: Any) -> Iterator[Mapping[str, Any]]:
    for message in prompt if _is_chat(prompt) else ():
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            yield from filter(_is_image, message["content"])


def column_images(columns: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The image columns that are not empty, each as a list."""
    found = {name: value for name, value in columns.items() if folded(name) in IMAGE_COLUMNS}
    listed = {name: list(value) if isinstance(value, list | tuple) else [value] for name, value in found.items()}
    return {name: images for name, images in listed.items() if not all(map(is_blank, images))}


def has_images(task: Task) -> bool:
    """A column of text does not count, since it may name something else, such as a container's image."""
    return bool(next(image_parts(task.prompt), None) or _column_pixels(task))


def with_images(task: Task, load: Callable[[Any], Any]) -> Task:
    """The task with `{"type": "image", "image": load(source)}` for each image, and its image column loaded too.

    The column fills the parts that name no image. If there are no image parts, it opens the first user message.
    """
    parts, columns = list(image_parts(task.prompt)), column_images(task.columns)
    sources = list(map(_source, parts))
    gaps = [at for at, source in enumerate(sources) if source is None]
    if parts and not gaps:
        columns = {}
    if len(columns) > 1:
        raise InputError(f"it has two image columns: {' and '.join(columns)}")
    name, given = next(iter(columns.items()), ("", []))
    if not parts and not given:
        if unseen := [name for name, cell in task.columns.items() if _holds_pixels(cell)]:
            raise InputError(f'the model would not see its {unseen[0]!r}; rename that column to "image"')
        return task
    messages = task.prompt if parts else _opened(task.prompt, len(given))
    if not parts:
        sources, gaps = list(given), list(range(len(given)))
    if len(gaps) != len(given):
        raise InputError(f"{len(gaps)} image parts of its messages name no image, and its columns hold {len(given)}")
    if len(sources) > MAX_IMAGES:
        raise InputError(f"it has {len(sources)} images, and the limit is {MAX_IMAGES}")
    filled, images = dict(zip(gaps, given, strict=True)), []
    for at, source in enumerate(sources):
        try:
            images.append(load(filled.get(at, source)))
        except InputError as error:
            raise InputError(f"image {at + 1}: {error}") from None
    if not gaps and any(load(cell) not in images for cell in _column_pixels(task)):
        raise InputError(
            'the model would not see the image in its column; add a bare {"type": "image"} part for it, '
            "or rename the column if it is only for the rewards"
        )
    loaded = [images[at] for at in gaps]
    column = {name: loaded if isinstance(task.columns[name], list | tuple) else loaded[0]} if given else {}
    return replace(task, prompt=as_parts(messages, images), columns={**task.columns, **column})


def as_parts(messages: Sequence[Any], images: Sequence[Any] = ()) -> list[Any]:
    """Each content as a list of parts, as the templates of these models expect. Without `images`, parts are bare."""
    left = iter(images)

    def part(given: Any) -> Any:
        if _is_image(given):
            return {"type": "image", "image": next(left)} if images else {"type": "image"}
        if isinstance(given, Mapping) and given.get("type") == "text" and isinstance(given.get("text"), str):
            return given
        raise InputError(f"a part of a message is a text or an image, unlike {given!r:.80}")

    return [
        {**m, "content": list(map(part, _parts(m)))} if isinstance(m, Mapping) and m.get("content") is not None else m
        for m in messages
    ]


def _opened(prompt: Any, count: int) -> list[Any]:
    messages = (
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt if _is_chat(prompt) else ())
    )
    for at, message in enumerate(messages):
        if isinstance(message, Mapping) and message.get("role") == "user":
            messages[at] = {**message, "content": [*[{"type": "image"}] * count, *_parts(message)]}
            return messages
    raise InputError("a prompt with images is a string, or chat messages of which one is the user's")


def _parts(message: Mapping[str, Any]) -> Sequence[Any]:
    content = message.get("content") or ""
    return content if isinstance(content, list | tuple) else [{"type": "text", "text": content}]


def _source(part: Mapping[str, Any]) -> Any:
    """What a part names, in the forms of transformers and of OpenAI."""
    if isinstance(encoded := part.get("base64"), str):
        return encoded if encoded.startswith("data:") else f"data:;base64,{encoded}"
    found = next(
        (part[key] for key in ("image", "bytes", "path", "url", "image_url") if part.get(key) is not None), None
    )
    return found["url"] if isinstance(found, Mapping) and "url" in found else found


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _PART_TYPES


def _column_pixels(task: Task) -> list[Any]:
    return [cell for cells in column_images(task.columns).values() for cell in cells if _holds_pixels(cell)]


def _holds_pixels(cell: Any) -> bool:
    if isinstance(cell, list | tuple):
        return any(map(_holds_pixels, cell))
    if isinstance(cell, Mapping):
        return cell.keys() - {"path"} == {"bytes"}
    return isinstance(cell, bytes | Image) or hasattr(cell, "getexif")
