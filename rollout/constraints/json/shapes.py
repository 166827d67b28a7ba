"""Shapes: sets of JSON values that need no "or" at their top level. A schema becomes a union of shapes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from enum import Enum, auto
from math import inf
from typing import Any, NamedTuple, TypeAlias

from rollout.constraints.json.document import Node
from rollout.constraints.languages.dfa import EVERYTHING, Dfa
from rollout.constraints.terms import UNBOUNDED

NUMBERS = frozenset({"integer", "fraction"})  # a fraction is a number that is not whole
ALL_TYPES = NUMBERS | {"null", "boolean", "string", "array", "object"}


class Mode(Enum):
    """Validators disagree on some values, and some sets have no exact shape. Each mode errs on its safe side."""

    HOLDS = auto()  # only values that surely satisfy the schema
    FAILS = auto()  # only values that surely break it
    MAY_HOLD = auto()  # all values that might satisfy it

    def negated(self) -> Mode:
        return Mode.FAILS if self is Mode.HOLDS else Mode.HOLDS


Rule: TypeAlias = tuple[Node, Mode]
Rules: TypeAlias = tuple[Rule, ...]  # all apply


class KeyRule(NamedTuple):
    """Rules for the values of the keys that `keys` matches, other than `skipped`."""

    keys: Dfa
    skipped: frozenset[str]
    rules: Rules

    def covers(self, key: str) -> bool:
        return key not in self.skipped and (self.keys is EVERYTHING or self.keys.matches(key))


class Count(NamedTuple):
    """From index `start` on, between `least` and `most` items satisfy `hit`. `miss` is its opposite."""

    hit: Rules
    miss: Rules
    least: int
    most: int = UNBOUNDED
    start: int = 0


class Shape(NamedTuple):
    """Each field restricts only the values of the type that it is about."""

    types: frozenset[str] = ALL_TYPES
    values: dict[Hashable, Any] | None = None  # by `identity`

    low: tuple[float, bool] = (-inf, False)  # and whether it is excluded
    high: tuple[float, bool] = (inf, True)  # and whether it is included
    steps: tuple[float, ...] = ()
    not_steps: tuple[float, ...] = ()
    not_numbers: tuple[float, ...] = ()

    strings: Dfa = EVERYTHING
    min_length: int = 0
    max_length: int = UNBOUNDED

    items: tuple[Rules, ...] = ((),)  # by index; the last entry is for all further items
    min_items: int = 0
    max_items: int = UNBOUNDED
    unique: bool = False
    counts: tuple[Count, ...] = ()

    properties: dict[str, Rules] = {}  # noqa: RUF012 (never changed in place)
    required: tuple[str, ...] = ()
    key_rules: tuple[KeyRule, ...] = ()
    witnesses: tuple[KeyRule, ...] = ()  # each needs one key that it covers
    names: Rules = ()
    min_properties: int = 0
    max_properties: int = UNBOUNDED

    # What the schema has declared. It orders the keys, and tells the "unevaluated" keywords what is left.
    declared: tuple[str, ...] | None = None
    declared_keys: tuple[Dfa, ...] = ()
    declared_items: int = 0

    def item(self, index: int) -> Rules:
        return self.items[min(index, len(self.items) - 1)]

    def member(self, key: str) -> Rules:
        rules = self.properties.get(key, ())
        for rule in self.key_rules:
            if rule.covers(key):
                rules = joined(rules, rule.rules)
        return rules

    def keys(self) -> list[str]:
        """The keys that the shape names, in the order in which they are written."""
        return list(dict.fromkeys([*(self.declared or ()), *self.required, *self.properties]))

    def undeclared(self) -> Shape:
        return self._replace(declared=None, declared_keys=(), declared_items=0)


ANY = Shape()


def joined(left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(left + right)) if left and right else left or right


def _both_items(left: tuple[Rules, ...], right: tuple[Rules, ...]) -> tuple[Rules, ...]:
    indices = range(max(len(left), len(right)))
    return tuple(joined(left[min(i, len(left) - 1)], right[min(i, len(right) - 1)]) for i in indices)


_SPECIAL: dict[str, Callable[[Any, Any], Any]] = {
    "types": frozenset.intersection,
    "values": lambda left, right: {key: value for key, value in left.items() if key in right},
    "strings": Dfa.__and__,
    "items": _both_items,
    "properties": lambda left, right: left | {key: joined(left.get(key, ()), rules) for key, rules in right.items()},
    **dict.fromkeys(("low", "min_length", "min_items", "min_properties", "unique", "declared_items"), max),
    **dict.fromkeys(("high", "max_length", "max_items", "max_properties"), min),
}
_COMBINE = [_SPECIAL.get(field, joined) for field in Shape._fields]


def intersect(left: Shape, right: Shape) -> Shape:
    if left is ANY or right is ANY:
        return right if left is ANY else left
    fields: Any = zip(left, right, ANY, _COMBINE, strict=True)
    return Shape(*[a if b is default else b if a is default else combine(a, b) for a, b, default, combine in fields])


def type_of(value: Any) -> str:
    if isinstance(value, bool) or value is None:
        return "null" if value is None else "boolean"
    if isinstance(value, int | float):
        return "fraction" if value % 1 else "integer"
    return "string" if isinstance(value, str) else "array" if isinstance(value, list) else "object"


def identity(value: Any) -> Hashable:
    """Equal for the values that JSON Schema counts as equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return ("array", *map(identity, value))
    return ("boolean", value) if isinstance(value, bool) else value


def only(*types: str, **fields: Any) -> Shape:
    """A shape that holds values of these types alone."""
    return Shape(types=frozenset(types), **fields)
