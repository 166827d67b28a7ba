"""Resolves references and the boolean keywords, which leaves each set of rules as a union of shapes."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from rollout.constraints.json import keywords, numbers
from rollout.constraints.json.document import Node
from rollout.constraints.json.keywords import KEYWORDS
from rollout.constraints.json.shapes import (
    ANY,
    NUMBERS,
    Mode,
    Rule,
    Rules,
    Shape,
    identity,
    intersect,
    only,
    type_of,
)
from rollout.constraints.languages.dfa import EVERYTHING, TooLargeError
from rollout.constraints.terms import UNBOUNDED
from rollout.errors import ConstraintError

MAX_INTERSECTIONS = 300_000
MAX_COMBINATIONS = 64  # of two unions; the others are left out
_LOOKAHEAD = 3  # levels of required members that are searched for a contradiction

HOLDS, FAILS, MAY_HOLD = Mode.HOLDS, Mode.FAILS, Mode.MAY_HOLD
_RANKS = {name: rank for rank, name in enumerate(KEYWORDS)}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_LAST = ("not", "if", "dependencies", "dependentRequired", "dependentSchemas")


class _CircularError(ConstraintError):
    pass


class Logic:
    """The shapes of one document. `static` says that it has at most one dynamic anchor."""

    def __init__(self, static: bool) -> None:
        self.narrowed: dict[str, None] = {}
        self._static = static
        self._of_rule: dict[Rule, list[Shape]] = {}
        self._of_rules: dict[Rules, list[Shape]] = {}
        self._possible: dict[tuple[Rules, int], bool] = {}
        self._open: set[Rule] = set()
        self._work = 0

    def shapes(self, rules: Rules) -> list[Shape]:
        if rules not in self._of_rules:
            found, loose = [ANY], any(mode is MAY_HOLD for _, mode in rules)
            for node, mode in rules:
                found = self.both(found, self._rule(node, mode), node, "allOf", MAY_HOLD if loose else mode)
            self._of_rules[rules] = found
        return self._of_rules[rules]

    def direct(self, rules: Rules) -> Rules:
        """The same rules with bare references followed, so that all uses of a definition share one grammar."""
        found = []
        for node, mode in rules:
            for _ in range(16):
                if isinstance(node.schema, bool) or "$ref" not in node.schema or self._keywords(node, mode) != ["$ref"]:
                    break
                node = node.target("$ref")
            if mode is FAILS or not keywords.is_trivial(node):
                found.append((node, mode))
        return tuple(dict.fromkeys(found))

    def both(self, left: list[Shape], right: list[Shape], node: Node, keyword: str, mode: Mode) -> list[Shape]:
        found: list[Shape] = []
        limit = max(MAX_COMBINATIONS, len(left), len(right))
        for first in left:
            for second in right:
                self._work += 1
                if self._work > MAX_INTERSECTIONS:
                    raise node.error(keyword, f"the schema takes more than {MAX_INTERSECTIONS} combinations to resolve")
                if not first.types & second.types:
                    continue
                shape = intersect(first, second)
                if len(left) * len(right) > 1 and not self._inhabited(shape, _LOOKAHEAD):
                    continue
                if len(found) == limit:
                    if mode is MAY_HOLD:
                        return [ANY]
                    self.narrowed[node.note(keyword, f"only {limit} combinations of its alternatives are kept")] = None
                    return found
                found.append(shape)
        return found

    def _rule(self, node: Node, mode: Mode) -> list[Shape]:
        rule = (node, mode)
        if rule not in self._of_rule:
            if rule in self._open:
                raise _CircularError(node.note("$ref", "the schema refers to itself without reading any input"))
            self._open.add(rule)
            try:
                self._of_rule[rule] = self._translate(node, mode)
            finally:
                self._open.remove(rule)
        return self._of_rule[rule]

    def _keywords(self, node: Node, mode: Mode) -> list[str]:
        """The keywords that apply. One from another draft is obeyed, but a validator may not count on it."""
        found = []
        for name in ["$ref"] if "$ref" in node.schema and node.draft <= 7 else node.schema:
            if keyword := KEYWORDS.get(name):
                native = keyword.since <= node.draft <= keyword.until
                if not keyword.fits(node.schema[name]):
                    if native:
                        raise node.error(name, f"it must be {keyword.form}, not {node.schema[name]!r:.60}")
                elif (native or mode is HOLDS) and name not in ("minContains", "maxContains"):
                    found.append(name)
        return found

    def _translate(self, node: Node, mode: Mode) -> list[Shape]:
        if isinstance(node.schema, bool):
            return [ANY] if node.schema != (mode is FAILS) else []
        names = self._keywords(node, mode)
        if mode is FAILS:
            ways = [
                shape for name in sorted(names, key=_RANKS.__getitem__) for shape in self._keyword(node, name, mode)
            ]
            return [shape.undeclared() for shape in ways if shape.types]
        found = [ANY]
        for name in sorted(names, key=lambda name: (name.startswith("unevaluated"), name in _LAST, name == "oneOf")):
            if name.startswith("unevaluated"):
                found = [self._unevaluated(node, name, shape) for shape in found] if mode is HOLDS else found
            elif name == "oneOf" and mode is HOLDS:
                found = self._exactly_one(node, found)
            else:
                shapes = self._keyword(node, name, mode)
                if not KEYWORDS[name].since <= node.draft <= KEYWORDS[name].until:  # it evaluates nothing in this draft
                    shapes = [shape.undeclared() for shape in shapes]
                found = self.both(found, shapes, node, name, mode)
        return found

    def _keyword(self, node: Node, name: str, mode: Mode) -> list[Shape]:
        value = node.schema[name]
        if translate := KEYWORDS[name].translate:
            try:
                return translate(node, value, mode)
            except ConstraintError as error:
                if "attern" not in name or str(error).startswith(("the schema at", '"')):
                    raise
                raise node.error(
                    name, f"{value if name == 'pattern' else list(value)!r:.80} is refused: {error}"
                ) from None
        if name in _REFERENCES:
            if name != "$ref" and not self._static:
                raise node.error(name, "it is not supported in a document with several dynamic anchors")
            return self._rule(node.target(name), mode)
        if name.endswith("Of"):
            return self._combination(node, name, mode)
        if mode is MAY_HOLD or name.startswith("unevaluated"):
            return [] if mode is FAILS else [ANY]
        if name == "not":
            return [shape.undeclared() for shape in self._rule(node.child(name), mode.negated())]
        return self._conditional(node, mode) if name == "if" else self._dependencies(node, name, mode)

    def _all(self, unions: Iterable[list[Shape]], node: Node, keyword: str, mode: Mode) -> list[Shape]:
        found = [ANY]
        for union in unions:
            found = self.both(found, union, node, keyword, mode)
        return found

    def _combination(self, node: Node, name: str, mode: Mode) -> list[Shape]:
        options = [node.child(name, index) for index in range(len(node.schema[name]))]
        unions = [self._rule(option, mode) for option in options]
        if (name == "allOf") == (mode is FAILS):
            return [shape for union in unions for shape in union]
        found = self._all(unions, node, name, mode)
        if name == "oneOf":  # it also fails where two options hold
            for index, option in enumerate(options):
                for other in options[:index]:
                    found = found + self.both(self._rule(option, HOLDS), self._rule(other, HOLDS), node, name, mode)
        return found

    def _exactly_one(self, node: Node, context: list[Shape]) -> list[Shape]:
        options = [node.child("oneOf", index) for index in range(len(node.schema["oneOf"]))]
        outlines = [shape for option in options for shape in self._rule(option, MAY_HOLD)]
        listed = [value for shape in outlines for value in shape.values or ()]
        distinct = all(shape.values for shape in outlines) and len(set(listed)) == len(listed)  # a labelled enum
        found = []
        for index, option in enumerate(options):
            shapes = self.both(context, self._rule(option, HOLDS), node, "oneOf", HOLDS)
            for other in [] if distinct else options[:index] + options[index + 1 :]:
                rivals = self._rule(other, MAY_HOLD)
                overlap = [any(self._overlap(shape, rival) for rival in rivals) for shape in shapes]
                if any(overlap):
                    clear = [shape for shape, shared in zip(shapes, overlap, strict=True) if not shared]
                    unclear = [shape for shape, shared in zip(shapes, overlap, strict=True) if shared]
                    shapes = clear + self.both(unclear, self._rule(other, FAILS), node, "oneOf", HOLDS)
            found += shapes
        return found

    def _overlap(self, shape: Shape, rival: Shape) -> bool:
        if not shape.types & rival.types:
            return False
        if shape.values is not None and rival.values is not None and shape.values.keys().isdisjoint(rival.values):
            return False
        return self._inhabited(intersect(shape, rival), _LOOKAHEAD)

    def _conditional(self, node: Node, mode: Mode) -> list[Shape]:
        found = []
        for outcome, branch in ((HOLDS, "then"), (FAILS, "else")):
            consequence = node.child(branch) if branch in node.schema else node.made_up(True)
            found += self.both(self._rule(node.child("if"), outcome), self._rule(consequence, mode), node, "if", mode)
        return found

    def _dependencies(self, node: Node, name: str, mode: Mode) -> list[Shape]:
        unions = []
        for key, value in node.schema[name].items():
            if isinstance(value, list) and not KEYWORDS["required"].fits(value):
                raise node.error(name, f"the keys that {key!r} needs must be strings")
            needs = node.made_up({"required": value}) if isinstance(value, list) else node.child(name, key)
            present = self.both([only("object", required=(key,))], self._rule(needs, mode), node, name, mode)
            unions.append(present if mode is FAILS else [keywords.absent(node, key), *present])
        return [shape for union in unions for shape in union] if mode is FAILS else self._all(unions, node, name, mode)

    @staticmethod
    def _unevaluated(node: Node, name: str, shape: Shape) -> Shape:
        if name == "unevaluatedProperties":
            rest = keywords.other_keys(node, name, frozenset(shape.declared or ()), list(shape.declared_keys), HOLDS)
        elif shape.declared_items < UNBOUNDED:
            rest = keywords.items_from(node, name, shape.declared_items, HOLDS)
        else:
            return shape
        return intersect(shape, rest[0])

    def _inhabited(self, shape: Shape, depth: int) -> bool:
        """False only if the shape surely holds no value."""
        types = set(shape.types)
        if shape.low >= shape.high:
            types -= NUMBERS
        if shape.min_length > shape.max_length or (shape.strings is not EVERYTHING and shape.strings.empty):
            types.discard("string")
        if shape.values is not None:
            return any(
                type_of(value) in types and (not isinstance(value, str) or self.admits(shape, value))
                for value in shape.values.values()
            )
        if types - {"array", "object"}:
            return True
        if "array" in types and shape.min_items <= shape.max_items:
            needed = [*shape.items[: shape.min_items], *(count.hit for count in shape.counts if count.least)]
            if all(self._satisfiable(rules, depth) for rules in needed):
                return True
        return (
            "object" in types
            and max(shape.min_properties, len(shape.required)) <= shape.max_properties
            and all(self._satisfiable(witness.rules, depth) for witness in shape.witnesses)
            and all(self._satisfiable(shape.member(key), depth) for key in shape.required)
        )

    def _satisfiable(self, rules: Rules, depth: int) -> bool:
        if not rules or not depth:
            return True
        if (rules, depth) not in self._possible:
            self._possible[rules, depth] = True
            with suppress(_CircularError, TooLargeError):  # not decided yet, or not at all
                self._possible[rules, depth] = any(self._inhabited(shape, depth - 1) for shape in self.shapes(rules))
        return self._possible[rules, depth]

    def satisfies(self, rules: Rules, value: Any) -> bool:
        return any(self.admits(shape, value) for shape in self.shapes(rules))

    def admits(self, shape: Shape, value: Any) -> bool:
        kind = type_of(value)
        if kind not in shape.types or (shape.values is not None and identity(value) not in shape.values):
            return False
        if kind in NUMBERS:
            return numbers.admits(shape, value)
        if kind == "string":
            in_language = shape.strings is EVERYTHING or shape.strings.matches(value)
            return in_language and shape.min_length <= len(value) <= shape.max_length
        if kind == "array":
            return self._admits_array(shape, value)
        return kind != "object" or (
            shape.min_properties <= len(value) <= shape.max_properties
            and value.keys() >= set(shape.required)
            and all(self.satisfies(shape.names, k) and self.satisfies(shape.member(k), v) for k, v in value.items())
            and all(any(w.covers(k) and self.satisfies(w.rules, v) for k, v in value.items()) for w in shape.witnesses)
        )

    def _admits_array(self, shape: Shape, items: list[Any]) -> bool:
        for hit, miss, least, most, start in shape.counts:
            surely = sum(self.satisfies(hit, item) for item in items[start:])
            if surely < least or sum(not self.satisfies(miss, item) for item in items[start:]) > most:
                return False
        return (
            shape.min_items <= len(items) <= shape.max_items
            and (not shape.unique or len(set(map(identity, items))) == len(items))
            and all(self.satisfies(shape.item(index), item) for index, item in enumerate(items))
        )
