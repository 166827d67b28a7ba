"""A list of labelled boxes, each inside a frame and with a positive width and height."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial

from rollout.constraints.base import Constraint, Context
from rollout.constraints.languages import syntax
from rollout.constraints.languages.determinise import determinise
from rollout.constraints.languages.spelling import spell
from rollout.constraints.terms import NOTHING, Capture, Lexeme, Seq, Span, Term, alt, repeat, seq, text
from rollout.errors import ConstraintError
from rollout.types import is_count

GRID = (1000, 1000)
MAX_SIDE, MAX_BOXES, MAX_LABELS = 100_000, 1000, 10_000


class Boxes(Constraint):
    """JSON such as `[{"label": "cat", "box": [x1, y1, x2, y2]}]`, with 0 <= x1 < x2 <= width, and likewise for y.

    `frame` is that (width, height). It is laid over the whole image, so the default serves images of any size.
    """

    kind = "boxes"

    def __init__(
        self, labels: Iterable[str], *, frame: Sequence[int] = GRID, min_boxes: int = 0, max_boxes: int = 100
    ) -> None:
        names = list(labels) if isinstance(labels, Iterable) and not isinstance(labels, str) else []
        if not 0 < len(names) <= MAX_LABELS or not all(isinstance(name, str) and name for name in names):
            raise ConstraintError(f"labels are a list of 1 to {MAX_LABELS} names, not {labels!r:.80}")
        if not (isinstance(frame, Sequence) and len(frame) == 2 and all(is_count(n) and n <= MAX_SIDE for n in frame)):
            raise ConstraintError(f"a frame is (width, height), each from 1 to {MAX_SIDE}, not {frame!r:.80}")
        if not (is_count(min_boxes, 0) and is_count(max_boxes) and min_boxes <= max_boxes <= MAX_BOXES):
            raise ConstraintError(f"{min_boxes!r} to {max_boxes!r} boxes is not a range within 0 to {MAX_BOXES}")
        self.labels, self.frame = sorted(set(names)), (int(frame[0]), int(frame[1]))
        self.min_boxes, self.max_boxes = int(min_boxes), int(max_boxes)
        super().__init__(
            False, labels=self.labels, frame=self.frame, min_boxes=self.min_boxes, max_boxes=self.max_boxes
        )

    def term(self, context: Context, follow: frozenset[int]) -> Term:
        names = [json.dumps(label, ensure_ascii=False).encode(errors="backslashreplace") for label in self.labels]
        label = alt(text(name.decode()[1:] + ', "box": [', before='"') for name in names)
        box = Seq(label, _corners(*self.frame))
        more = repeat(Seq(text(']}, {"label": "'), box), max(self.min_boxes - 1, 0), self.max_boxes - 1)
        return alt([NOTHING if self.min_boxes else text("[]"), seq(text('[{"label": "'), box, more, text("]}]"))])


def _corners(width: int, height: int) -> Term:
    """`x1, y1, x2, y2`. There are too many pairs (x1, y1) to list, so what follows each is built when it is written."""

    def far_corner(x1: int, y1: bytes) -> Term:
        return Seq(_number(x1 + 1, width, " ", ","), _number(int(y1[:-1]) + 1, height, " ", ""))

    def after(x1: bytes) -> Term:
        x = int(x1[:-1])
        x2 = next(beyond for _, beyond in _bands(width) if beyond > x)
        return alt(Capture(span, partial(far_corner, x), plan) for span, plan in plans(x2))

    def plans(x2: int) -> Iterator[tuple[Span, Term]]:
        for least, y2 in _bands(height):
            yield _number(least, y2 - 1, " ", ","), Seq(_number(x2, x2, " ", ","), _number(y2, y2, " ", ""))

    after_x1 = lru_cache(maxsize=1024)(after)
    return alt(
        Capture(_number(least, x2 - 1, "", ","), after_x1, alt(Seq(*plan) for plan in plans(x2)))
        for least, x2 in _bands(width)
    )


def _bands(side: int) -> list[tuple[int, int]]:
    """Ranges of near edges: 0 to 9, 9 to 99 and so on. Each one's stop is a shortest far edge for all of the range."""
    stops = [*(10**digits - 1 for digits in range(1, len(str(side)))), side]
    return list(zip([0, *stops], stops, strict=False))


@lru_cache(maxsize=8192)
def _number(least: int, most: int, before: str, after: str) -> Span:
    within, above = (determinise(syntax.parse(f"{before}({_from(n)}){after}")) for n in (least, most + 1))
    return Span(Lexeme(spell(within - above)))


def _from(least: int) -> str:
    """A pattern for the whole numbers from `least` up."""
    digits = str(least)
    larger = [f"{digits[:i]}[{int(d) + 1}-9][0-9]{{{len(digits) - i - 1}}}" for i, d in enumerate(digits) if d != "9"]
    return "|".join([digits, *larger, f"[1-9][0-9]{{{len(digits)},}}"])
