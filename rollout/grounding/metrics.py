"""Precision, recall and mean average precision, as COCO defines them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollout.constraints import Vocabulary
from rollout.constraints.boxes import MAX_BOXES, Boxes
from rollout.grounding.boxes import BOX, Box, Truth, endings
from rollout.outcomes import outcomes
from rollout.types import Result, Trajectory


class Image(NamedTuple):
    true: Sequence[Box]
    found: Sequence[Box]
    scores: Sequence[float]  # of the found boxes; the highest is matched first


class Detections:
    """Gathers the answers of the tasks that ask for boxes and have true ones. Each sample counts as an image."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._images: dict[tuple[int, int], Image] = {}

    def add(self, result: Result) -> None:
        if not result.group or "boxes" not in result.task.columns:
            return
        if not all(isinstance(ending, Boxes) for ending in endings(result.task.constraint)):
            return
        truth = Truth.of(result.task.columns)
        for t in (sample.trajectories[-1] for sample in outcomes(result.group)):
            found = truth.answer(t.text)
            self._images[result.index, t.sample] = Image(truth.boxes, found, self._scores(t, len(found)))

    def metrics(self) -> dict[str, float]:
        # In the tasks' order, since that of the images decides among equal scores.
        return detection_metrics(image for _, image in sorted(self._images.items())) if self._images else {}

    def _scores(self, t: Trajectory, count: int) -> list[float]:
        """A language model states no confidence, so a box's is the geometric mean probability of its sampled tokens."""
        pieces = [self._vocabulary.spelling(token) for token in t.completion_ids[:-1].tolist()]
        ends = np.cumsum([len(piece) for piece in pieces])
        logprobs, sampled = t.logprobs[t.prompt_length :], t.loss_mask[t.prompt_length :]
        boxes = list(re.finditer(BOX.encode(), b"".join(pieces)))
        # From the label to the last digit: the tokens around them decide how many boxes there are.
        places = (np.searchsorted(ends, [box.start() + len('{"label": "'), box.end() - 3], "right") for box in boxes)
        means = [logprobs[a : b + 1].sum() / max(sampled[a : b + 1].sum(), 1) for a, b in places]
        return np.exp(means[len(means) - count :]).tolist()


def detection_metrics(images: Iterable[Image]) -> dict[str, float]:
    """Precision and recall are over all boxes, at an IoU of 0.5. A metric that would divide by 0 is left out."""
    from faster_coco_eval import COCO, COCOeval_faster

    images = list(images)
    labels = sorted({box.label for image in images for box in (*image.true, *image.found)})
    numbers = {label: number for number, label in enumerate(labels, 1)}
    counts = Counter(box.label for image in images for box in image.true)
    found = sum(len(image.found) for image in images)
    if not counts:
        return {"precision": 0.0} if found else {}

    def coco(boxes: Iterable[tuple[int, Box, float]]) -> Any:
        annotations = [
            {"id": number, "image_id": image, "category_id": numbers[label], "score": score, "iscrowd": 0}
            | {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
            for number, (image, (label, x1, y1, x2, y2), score) in enumerate(boxes, 1)
        ]
        listed = {"images": range(len(images)), "categories": numbers.values()}
        return COCO({name: [{"id": i} for i in ids] for name, ids in listed.items()} | {"annotations": annotations})

    judge = COCOeval_faster(
        coco((i, box, 1.0) for i, image in enumerate(images) for box in image.true),
        coco((i, *scored) for i, image in enumerate(images) for scored in zip(image.found, image.scores, strict=True)),
        "bbox",
    )
    judge.params.maxDets, judge.params.areaRng, judge.params.areaRngLbl = [MAX_BOXES], [[0, np.inf]], ["all"]
    judge.evaluate()
    judge.accumulate()
    # The axes are IoU threshold, recall level (of precision only), label, area range and most boxes an image.
    present = [label in counts for label in labels]
    precision, recall = judge.eval["precision"][:, :, present, 0, 0], judge.eval["recall"][0, present, 0, 0]
    hits = round(recall @ [counts[label] for label in sorted(counts)])
    return ({"precision": hits / found} if found else {}) | {
        "recall": hits / counts.total(),
        "mAP50": float(precision[0].mean()),
        "mAP50-95": float(precision.mean()),
    }
