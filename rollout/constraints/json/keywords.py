"""The keywords that speak of one value or of its members, each as the shapes where it holds or fails."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any, NamedTuple, TypeAlias

from rollout.constraints.json.document import Node
from rollout.constraints.json.formats import format_shape
from rollout.constraints.json.shapes import (
    ALL_TYPES,
    ANY,
    NUMBERS,
    Count,
    KeyRule,
    Mode,
    Rules,
    Shape,
    identity,
    only,
    type_of,
)
from rollout.constraints.languages import syntax
from rollout.constraints.languages.determinise import determinise
from rollout.constraints.languages.dfa import EVERYTHING, Dfa, of_words
from rollout.constraints.languages.syntax import ANYTHING, Chars, Concat, Dialect, Look, Loop
from rollout.constraints.terms import UNBOUNDED

Translate: TypeAlias = Callable[[Node, Any, Mode], list[Shape]]
FAILS = Mode.FAILS


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_FORMS: dict[str, Callable[[Any], bool]] = {
    "anything": lambda value: True,
    "a boolean": lambda value: isinstance(value, bool),
    "a number": _is_number,
    "a number or a boolean": lambda value: isinstance(value, int | float),
    "a number above 0": lambda value: _is_number(value) and value > 0,
    "a whole number from 0": lambda value: _is_number(value) and value >= 0 and not value % 1,
    "a string": lambda value: isinstance(value, str),
    "an array": lambda value: isinstance(value, list),
    "an array of strings": _is_names,
    "an object": lambda value: isinstance(value, dict),
    "a type or an array of types": lambda value: isinstance(value, str) or _is_names(value),
}


class Keyword(NamedTuple):
    form: str  # what its value must be
    translate: Translate | None = None  # None if it is handled together with other keywords
    since: int = 4
    until: int = 2020

    def fits(self, value: Any) -> bool:
        return _FORMS[self.form](value)


def rules(node: Node, mode: Mode, *path: str | int) -> Rules:
    """The rule for a subschema, or none if it cannot rule out anything."""
    child = node.child(*path)
    return () if is_trivial(child) and mode is not FAILS else ((child, mode),)


def is_trivial(node: Node) -> bool:
    return node.schema is True or (node.schema is not False and KEYWORDS.keys().isdisjoint(node.schema))


def absent(node: Node, key: str) -> Shape:
    return Shape(properties={key: ((node.made_up(False), Mode.HOLDS),)})


def _type(node: Node, value: str | list[str], mode: Mode) -> list[Shape]:
    types: set[str] = set()
    for name in [value] if isinstance(value, str) else value:
        if name == "fraction" or name not in ALL_TYPES | {"number"}:
            raise node.error("type", f"{name!r} is not a JSON Schema type")
        types |= NUMBERS if name == "number" else {name}
    return [only(*(ALL_TYPES - types if mode is FAILS else types))]


def _enum(node: Node, values: list[Any], mode: Mode) -> list[Shape]:
    if mode is not FAILS:
        return [only(*map(type_of, values), values={identity(value): value for value in values})]
    by_type = {name: [value for value in values if type_of(value) == name] for name in ALL_TYPES}
    constants = {identity(v): v for v in (None, False, True) if not any(v is value for value in values)}
    scalars = only(
        *(NUMBERS | {"string"} | {name for name in ("array", "object") if not by_type[name]}),
        not_numbers=tuple(by_type["integer"] + by_type["fraction"]),
        strings=~of_words(by_type["string"]),
    )
    found = [scalars, only(*map(type_of, constants.values()), values=constants)]
    # Containers that differ in size from all the listed ones. Other differences are left out.
    for name, least, most in (("array", "min_items", "max_items"), ("object", "min_properties", "max_properties")):
        if sizes := [len(value) for value in by_type[name]]:
            found += [only(name, **{least: max(sizes) + 1}), only(name, **{most: min(sizes) - 1})]
    return found


def _bound(keyword: str, lower: bool) -> Translate:
    """minimum and its kin. In draft 4, the exclusive keyword is a boolean beside the other."""
    exclusive = "exclusiveMinimum" if lower else "exclusiveMaximum"

    def translate(node: Node, value: float, mode: Mode) -> list[Shape]:
        if isinstance(value, bool):
            return [] if mode is FAILS else [ANY]
        flag = node.schema.get(exclusive) is True and (node.draft == 4 or mode is Mode.HOLDS)
        cut = (value, (keyword == exclusive or flag) == lower)
        if mode is FAILS:
            return [only(*NUMBERS, high=cut) if lower else only(*NUMBERS, low=cut)]
        return [Shape(low=cut) if lower else Shape(high=cut)]

    return translate


def _size(kind: str, field: str, lower: bool) -> Keyword:
    def translate(node: Node, value: float, mode: Mode) -> list[Shape]:
        size = min(int(value), UNBOUNDED)
        if mode is FAILS:
            return [only(kind, **({f"max_{field}": size - 1} if lower else {f"min_{field}": size + 1}))]
        bound: dict[str, Any] = {f"min_{field}" if lower else f"max_{field}": size}
        return [Shape(**bound)]

    return Keyword("a whole number from 0", translate)


def _multiple_of(node: Node, value: float, mode: Mode) -> list[Shape]:
    return [
        only(*NUMBERS, not_steps=(value,)) if mode is FAILS else Shape(steps=(value,)) if mode is Mode.HOLDS else ANY
    ]


@lru_cache(maxsize=1024)
def _searching(pattern: str, surely: bool) -> Dfa:
    """The strings in which the pattern surely finds a match, or in which it might."""
    parts = syntax.parts_of(syntax.parse(pattern, Dialect.BOTH if surely else Dialect.EITHER))
    parts = parts[1:] if parts[:1] == (syntax.START,) else (ANYTHING, *parts)
    return determinise(Concat(parts[:-1] if parts[-1:] == (syntax.END,) else (*parts, ANYTHING)))


def _pattern(node: Node, value: str, mode: Mode) -> list[Shape]:
    if mode is FAILS:
        return [only("string", strings=~_searching(value, False))]
    match syntax.parse(value, Dialect.BOTH):
        case Concat((syntax.START, *parts, syntax.END)) if mode is Mode.HOLDS:
            loops = [part for part in parts if not isinstance(part, Chars | Look)]
            if len(loops) == 1 and isinstance(loop := loops[0], Loop) and isinstance(loop.body, Chars):
                # Its one count follows from the string's length, which needs no state for each value.
                strings = determinise(Concat(tuple(Loop(loop.body, 0, None) if p is loop else p for p in parts)))
                others = sum(isinstance(part, Chars) for part in parts)
                most = UNBOUNDED if loop.most is None else others + loop.most
                return [Shape(strings=strings, min_length=others + loop.least, max_length=most)]
    return [Shape(strings=_searching(value, mode is Mode.HOLDS))]


def _format(node: Node, value: str, mode: Mode) -> list[Shape]:
    """A validator need not check formats, so no value surely breaks one."""
    return [] if mode is FAILS else [format_shape(value) if mode is Mode.HOLDS else ANY]


def _positional(keyword: str) -> Translate:
    def translate(node: Node, value: list[Any], mode: Mode) -> list[Shape]:
        items = [rules(node, mode, keyword, index) for index in range(len(value))]
        if mode is FAILS:
            return [only("array", min_items=i + 1, items=(*[()] * i, item, ())) for i, item in enumerate(items)]
        return [Shape(items=(*items, ()), declared_items=len(items))]

    return translate


def items_from(node: Node, keyword: str, start: int, mode: Mode) -> list[Shape]:
    if mode is FAILS:
        return [only("array", counts=(Count(rules(node, mode, keyword), (), 1, start=start),))]
    return [Shape(items=(*[()] * start, rules(node, mode, keyword)), declared_items=UNBOUNDED)]


def _items(node: Node, value: Any, mode: Mode) -> list[Shape]:
    if isinstance(value, list):
        return _positional("items")(node, value, mode)
    return items_from(node, "items", len(node.schema.get("prefixItems", ())) if node.draft == 2020 else 0, mode)


def _additional_items(node: Node, value: Any, mode: Mode) -> list[Shape]:
    if isinstance(listed := node.schema.get("items"), list):
        return items_from(node, "additionalItems", len(listed), mode)
    return [] if mode is FAILS else [ANY]


def _contains(node: Node, value: Any, mode: Mode) -> list[Shape]:
    if mode is Mode.MAY_HOLD:
        return [ANY]
    counted = node.schema if node.draft >= 2019 else {}
    least, most = int(counted.get("minContains", 1)), int(counted.get("maxContains", UNBOUNDED))
    hit, miss = rules(node, Mode.HOLDS, "contains"), rules(node, FAILS, "contains")
    if mode is FAILS:
        counts = [Count(hit, miss, 0, least - 1)] * (least > 0) + [Count(hit, miss, most + 1)] * (most < UNBOUNDED)
        return [only("array", counts=(count,)) for count in counts]
    return [Shape(counts=(Count(hit, miss, least, most),))]


def _unique_items(node: Node, value: bool, mode: Mode) -> list[Shape]:
    return [] if mode is FAILS else [Shape(unique=value)]


def _properties(node: Node, value: dict[str, Any], mode: Mode) -> list[Shape]:
    properties = {key: rules(node, mode, "properties", key) for key in value}
    if mode is FAILS:
        return [only("object", required=(key,), properties={key: rule}) for key, rule in properties.items()]
    return [Shape(properties=properties, declared=tuple(value))]


def _required(node: Node, value: list[str], mode: Mode) -> list[Shape]:
    if mode is FAILS:
        return [absent(node, key)._replace(types=frozenset({"object"})) for key in value]
    return [Shape(required=tuple(dict.fromkeys(value)))]


def _pattern_properties(node: Node, value: dict[str, Any], mode: Mode) -> list[Shape]:
    found = [
        KeyRule(
            _searching(pattern, mode is not Mode.HOLDS), frozenset(), rules(node, mode, "patternProperties", pattern)
        )
        for pattern in value
    ]
    if mode is FAILS:
        return [only("object", witnesses=(rule,)) for rule in found]
    return [Shape(key_rules=tuple(found), declared_keys=tuple(_searching(pattern, True) for pattern in value))]


def other_keys(node: Node, keyword: str, names: frozenset[str], patterns: list[Dfa], mode: Mode) -> list[Shape]:
    rule = KeyRule(reduce(Dfa.__sub__, patterns, EVERYTHING), names, rules(node, mode, keyword))
    if mode is FAILS:
        return [only("object", witnesses=(rule,))]
    return [Shape(key_rules=(rule,) if rule.rules else (), declared_keys=(EVERYTHING,))]


def _additional_properties(node: Node, value: Any, mode: Mode) -> list[Shape]:
    patterns = [_searching(pattern, mode is Mode.HOLDS) for pattern in node.schema.get("patternProperties", ())]
    return other_keys(node, "additionalProperties", frozenset(node.schema.get("properties", ())), patterns, mode)


def _property_names(node: Node, value: Any, mode: Mode) -> list[Shape]:
    return [] if mode is FAILS else [Shape(names=rules(node, mode, "propertyNames"))]


# In the order in which failures are preferred, when there are too many ways to fail to keep them all.
KEYWORDS: dict[str, Keyword] = {
    "type": Keyword("a type or an array of types", _type),
    "required": Keyword("an array of strings", _required),
    "enum": Keyword("an array", _enum),
    "const": Keyword("anything", lambda node, value, mode: _enum(node, [value], mode), since=6),
    "minimum": Keyword("a number", _bound("minimum", True)),
    "maximum": Keyword("a number", _bound("maximum", False)),
    "exclusiveMinimum": Keyword("a number or a boolean", _bound("exclusiveMinimum", True)),
    "exclusiveMaximum": Keyword("a number or a boolean", _bound("exclusiveMaximum", False)),
    "multipleOf": Keyword("a number above 0", _multiple_of),
    "minLength": _size("string", "length", True),
    "maxLength": _size("string", "length", False),
    "pattern": Keyword("a string", _pattern),
    "format": Keyword("a string", _format),
    "minItems": _size("array", "items", True),
    "maxItems": _size("array", "items", False),
    "prefixItems": Keyword("an array", _positional("prefixItems"), since=2020),
    "items": Keyword("anything", _items),
    "additionalItems": Keyword("anything", _additional_items),
    "contains": Keyword("anything", _contains, since=6),
    "minContains": Keyword("a whole number from 0"),
    "maxContains": Keyword("a whole number from 0"),
    "uniqueItems": Keyword("a boolean", _unique_items),
    "minProperties": _size("object", "properties", True),
    "maxProperties": _size("object", "properties", False),
    "additionalProperties": Keyword("anything", _additional_properties),
    "properties": Keyword("an object", _properties),
    "patternProperties": Keyword("an object", _pattern_properties),
    "propertyNames": Keyword("anything", _property_names, since=6),
    # These combine whole schemas; see logic.py.
    "$ref": Keyword("a string"),
    "$dynamicRef": Keyword("a string", since=2020),
    "$recursiveRef": Keyword("a string", since=2019, until=2019),
    "allOf": Keyword("an array"),
    "anyOf": Keyword("an array"),
    "oneOf": Keyword("an array"),
    "not": Keyword("anything"),
    "if": Keyword("anything", since=7),
    "dependencies": Keyword("an object", until=7),
    "dependentRequired": Keyword("an object", since=2019),
    "dependentSchemas": Keyword("an object", since=2019),
    "unevaluatedItems": Keyword("anything", since=2019),
    "unevaluatedProperties": Keyword("anything", since=2019),
}
