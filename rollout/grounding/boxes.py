"""Reads answers and true boxes, in the pixels of the original image."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rollout.columns import is_blank
from rollout.constraints import Choice, Constraint, ThinkThenAnswer
from rollout.constraints import Sequence as Parts
from rollout.constraints.boxes import GRID, Boxes
from rollout.errors import InputError
from rollout.images.messages import image_parts
from rollout.types import Task

# A label is a JSON string, so it cannot hold the bare quotes with which a box or a list begins.
BOX = r'\{"label": "(?:[^"\\]|\\.)*", "box": \[[0-9, ]+\]\}'
_LIST = re.compile(rf"\[(?:{BOX}(?:, {BOX})*)?\]\Z")
_OVERHANG = 0.05  # true boxes often stick out of their image a little; more than this share is another convention


class Box(NamedTuple):
    label: str
    x1: float
    y1: float
    x2: float
    y2: float


def read_boxes(answer: str, width: float, height: float, frame: Sequence[int] = GRID) -> list[Box]:
    """The list that ends `answer`, mapped from the constraint's frame to an image of that size.

    The frame covers the whole image, so it makes no difference at which size the model was shown it.
    """
    found = _LIST.search(answer)
    if not found:
        raise InputError(f"the answer does not end in a list of boxes: {answer[-80:]!r}")
    boxes = []
    for item in json.loads(found[0]):
        x1, y1, x2, y2 = item["box"]
        if x2 > frame[0] or y2 > frame[1]:
            raise InputError(f"{item} is outside the frame {list(frame)}")
        xs, ys = [x * width / frame[0] for x in (x1, x2)], [y * height / frame[1] for y in (y1, y2)]
        boxes.append(Box(item["label"], xs[0], ys[0], xs[1], ys[1]))
    return boxes


class Truth(NamedTuple):
    """What a task's columns say about its image."""

    boxes: list[Box]
    width: float
    height: float
    frame: tuple[int, ...]

    @classmethod
    def of(cls, columns: Mapping[str, Any]) -> Truth:
        """Each value may also be JSON text, as it is in a CSV file."""
        try:
            boxes, width, height = (_parsed(columns[name]) for name in ("boxes", "width", "height"))
            frame = GRID if columns.get("frame") is None else tuple(_parsed(columns["frame"]))
            truth = cls([Box(box["label"], *map(float, box["box"])) for box in boxes], width, height, frame)
            sized = len(frame) == 2 and all(0 < side < math.inf for side in (width, height, *frame))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                'grounding needs the columns width, height and boxes, a list of {"label": ..., "box": [x1, y1, x2, y2]}'
                f" ({type(error).__name__}: {error})"
            ) from None
        if not sized:
            raise InputError(f"an image of {width} by {height} with the frame {list(frame)} has no size")
        for box in truth.boxes:
            if not isinstance(box.label, str):
                raise InputError(f"a true box's label is a name, not {box.label!r}")
            if not (_within(box.x1, box.x2, width) and _within(box.y1, box.y2, height)):
                raise InputError(f"the true {box} is not corners in the pixels of a {width} by {height} image")
        if truth.boxes and max(max(box.x2, box.y2) for box in truth.boxes) <= 1 < min(width, height):
            raise InputError(
                f"the true {truth.boxes[0]} is in shares of the image; give pixels, of {width} by {height}"
            )
        return truth

    def answer(self, text: str) -> list[Box]:
        return read_boxes(text, self.width, self.height, self.frame)


def with_geometry(task: Task) -> Task:
    """A task that asks for boxes, with its constraint's frame and its one image's original size among its columns."""
    frames = {ending.frame for ending in endings(task.constraint) if isinstance(ending, Boxes)}
    if not frames:
        return task
    if len(frames) > 1:
        raise InputError(f"its constraint has several frames, {sorted(frames)}, so an answer cannot be mapped back")
    (frame,) = frames
    columns, images = dict(task.columns), [part["image"] for part in image_parts(task.prompt)]
    if not is_blank(columns.get("frame")):
        if _numbers(columns["frame"]) != list(frame):
            raise InputError(f"its constraint's frame is {list(frame)}, but its `frame` column is another")
    elif frame != GRID or "frame" in columns:
        columns["frame"] = list(frame)
    if len(images) == 1:
        (width, height), given = images[0].original_size, [columns.get("width"), columns.get("height")]
        if all(map(is_blank, given)):
            columns |= {"width": width, "height": height}
        elif width != height and _numbers(given) == [height, width]:
            raise InputError(f"its image is {width} by {height} once upright, but its columns say {height} by {width}")
    return replace(task, columns=columns)


def endings(constraint: Constraint | str | None) -> list[Constraint | str | None]:
    """The parts with which an answer can end."""
    if isinstance(constraint, ThinkThenAnswer):
        return endings(constraint.answer)
    if isinstance(constraint, Parts):
        return endings(constraint.parts[-1])
    if isinstance(constraint, Choice):
        return [ending for option in constraint.options for ending in endings(option)]
    return [constraint]


def _numbers(value: Any) -> list[float] | None:
    try:
        return list(map(float, _parsed(value)))
    except (TypeError, ValueError):
        return None


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _within(near: float, far: float, side: float) -> bool:
    return -_OVERHANG * side <= near < far <= (1 + _OVERHANG) * side
