"""Writes shapes as terms, in one fixed layout."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

from rollout.constraints.json import numbers
from rollout.constraints.json.distinct import AFTER_A_VALUE, Distinct, Strings, spelled
from rollout.constraints.json.document import Node
from rollout.constraints.json.logic import Logic
from rollout.constraints.json.shapes import ANY, NUMBERS, Mode, Rules, Shape, joined, only, type_of
from rollout.constraints.languages.dfa import EVERYTHING, TooLargeError, of_words
from rollout.constraints.languages.spelling import MAX_BYTE_STATES, ByteDfa, Spelling, spell
from rollout.constraints.terms import (
    EMPTY,
    NOTHING,
    UNBOUNDED,
    Lazy,
    Lexeme,
    Span,
    Term,
    Text,
    alt,
    repeat,
    seq,
    span,
    text,
)
from rollout.errors import ConstraintError

MAX_POSITIONS = 200_000  # members and items, each counted once for every count that matters before it
MAX_LEAST_SIZE = 10_000  # minLength, minItems and minProperties
MAX_INDENTED_DEPTH = 12
_MAX_DEPTH = 24  # deeper values are put off, to spare Python's stack
_SPARES = "a few of the shortest strings are kept for the last required places"
_QUOTE = text('"')


@dataclass(frozen=True)
class Layout:
    """As the arguments of json.dumps."""

    comma: str = ", "
    colon: str = ": "
    indent: int | None = None

    def line(self, depth: int) -> str:
        return "" if self.indent is None else "\n" + " " * (self.indent * depth)

    def dumps(self, value: Any, depth: int) -> bytes:
        written = json.dumps(value, ensure_ascii=False, indent=self.indent, separators=(self.comma, self.colon))
        return written.replace("\n", self.line(depth)).encode(errors="backslashreplace")


def json_term(document: str, layout: Layout, extra_keys: bool, follow: frozenset[int], narrowed: list[str]) -> Term:
    """The term of a schema, given as JSON text. Adds a note to `narrowed` wherever it leaves out much."""
    logic = Logic(static=document.count('"$dynamicAnchor"') + document.count('"$recursiveAnchor"') <= 1)
    writer = _Writer(logic, layout, extra_keys, follow | AFTER_A_VALUE)
    try:
        term = writer.value(((Node.root(json.loads(document)), Mode.HOLDS),), 0)
        for put_off in writer.put_off:  # so that every refusal comes now
            put_off.term  # noqa: B018
    except RecursionError:
        raise ConstraintError("the schema's references and combinators are nested too deeply") from None
    narrowed += logic.narrowed
    return term


@lru_cache(maxsize=256)
def _any_value(layout: Layout, depth: int, follow: frozenset[int]) -> Term:
    return Lazy(lambda: alt(_Writer(Logic(True), layout, True, follow).options(ANY, depth)), follow)


def _with_integers(value: Any) -> Any:
    """The value with each 1.0 as 1, which is an integer in draft 4 too."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_integers, value))
    return int(value) if type_of(value) == "integer" and abs(value) < 2**53 else value


class _Writer:
    def __init__(self, logic: Logic, layout: Layout, extra_keys: bool, follow: frozenset[int]) -> None:
        self.logic, self.layout, self.extra_keys, self.follow = logic, layout, extra_keys, follow
        self.put_off: list[Lazy] = []
        self._terms: dict[tuple[Rules, int], Term] = {}
        self._nodes: list[Node] = []  # the values being written, the innermost last
        self._automata: set[ByteDfa] = set()
        self._positions = self._states = 0

    def value(self, rules: Rules, depth: int) -> Term:
        key = rules, depth = self.logic.direct(rules), depth * (self.layout.indent is not None)
        if not rules:
            return _any_value(self.layout, depth, self.follow)
        if key not in self._terms:
            lazy = self._terms[key] = Lazy(lambda: self._value(rules, depth))
            if len(self._nodes) < _MAX_DEPTH:
                self._terms[key] = lazy.term
            else:
                self.put_off.append(lazy)
        return self._terms[key]

    def _value(self, rules: Rules, depth: int) -> Term:
        self._nodes.append(rules[0][0])
        try:
            options = [option for shape in self.logic.shapes(rules) for option in self.options(shape, depth)]
        except TooLargeError as error:
            raise ConstraintError(f"the schema at {rules[0][0].pointer} is too large: {error}") from None
        self._nodes.pop()
        if len(options) > 1 and all(type(option) is Text and option.data[0] == _QUOTE.data[0] for option in options):
            # With the quote outside, it joins the text before, and the tokens up to the choice are forced.
            return seq(_QUOTE, alt(Text(b" " + option.data, 2) for option in options if type(option) is Text))
        return alt(options)

    def _note(self, keyword: str, reason: str) -> str:
        return self._nodes[-1].note(keyword, reason)

    def _spend(self, keyword: str, positions: int, least: int = 0) -> None:
        self._positions += positions
        if least > MAX_LEAST_SIZE:
            raise ConstraintError(self._note(keyword, f"a least size above {MAX_LEAST_SIZE} is not supported"))
        if self._positions > MAX_POSITIONS:
            raise ConstraintError(self._note(keyword, f"the schema unfolds to more than {MAX_POSITIONS} positions"))

    def options(self, shape: Shape, depth: int) -> list[Term]:
        types = shape.types
        constants: list[Any] = [None, True, False] if shape.values is None else list(shape.values.values())
        options: list[Term] = [
            Text(self.layout.dumps(_with_integers(v), depth)) for v in constants if self.logic.admits(shape, v)
        ]
        if shape.values is not None:
            whole_floats = [v for v in constants if isinstance(v, float) and "fraction" in types and not v % 1]
            return options + [text(repr(v)) for v in whole_floats if self.logic.admits(shape, v)]
        if types & NUMBERS and shape.low < shape.high:
            if step := next(filter(numbers.is_inexact, shape.steps), None):
                reason = f"only those multiples of {step} are generated that float division also accepts"
                self.logic.narrowed[self._note("multipleOf", reason)] = None
            try:
                options.append(span(spell(numbers.number_dfa(shape), follow=self.follow)))
            except TooLargeError as error:
                raise ConstraintError(self._note("multipleOf", f"the step is too large: {error}")) from None
        if "string" in types and shape.min_length <= shape.max_length and not shape.strings.empty:
            self._spend("minLength", 0, shape.min_length)
            spelling = Spelling.JSON if shape.strings is EVERYTHING else Spelling.JSON_CANONICAL
            strings = Strings(shape.strings, shape.min_length, shape.max_length, EMPTY)
            options.append(seq(_QUOTE, Span(self._counted(strings.lexeme(spelling, self.follow), "pattern"))))
        if depth >= MAX_INDENTED_DEPTH:
            shape = shape._replace(max_items=min(shape.max_items, 0), max_properties=min(shape.max_properties, 0))
        if "array" in types and shape.min_items <= shape.max_items:
            options.append(self._array(shape, depth))
        if "object" in types and max(shape.min_properties, len(shape.required)) <= shape.max_properties:
            options += [self._object(variant, depth) for variant in self._witnessed(shape)]
        return [option for option in options if option is not NOTHING]

    def _strings(self, rules: Rules, after: Term) -> list[Strings]:
        """The strings that satisfy the rules."""
        found = []
        for shape in self.logic.shapes(rules):
            if shape.values is not None:
                words = [v for v in shape.values.values() if isinstance(v, str) and self.logic.admits(shape, v)]
                found.append(Strings(of_words(words), 0, UNBOUNDED, after))
            elif "string" in shape.types and shape.min_length <= shape.max_length:
                found.append(Strings(shape.strings, shape.min_length, shape.max_length, after))
        return found

    def _counted(self, lexeme: Lexeme, keyword: str) -> Lexeme:
        if lexeme.dfa not in self._automata:
            self._automata.add(lexeme.dfa)
            self._states += len(lexeme.dfa.table)
            if self._states > MAX_BYTE_STATES:
                raise ConstraintError(
                    self._note(keyword, f"the schema's patterns have more than {MAX_BYTE_STATES} states")
                )
        return lexeme

    def _array(self, shape: Shape, depth: int) -> Term:
        layout, least, most = self.layout, shape.min_items, shape.max_items
        self._spend("minItems", len(shape.items), least)
        opening, close = text("[" + layout.line(depth + 1)), text(layout.line(depth) + "]")
        comma = text(layout.comma + layout.line(depth + 1))
        empty = text("[]") if not least and not any(count.least for count in shape.counts) else NOTHING
        if shape.unique and most > 1:
            types = {name for item in self.logic.shapes(shape.items[0]) for name in item.types}
            if len(shape.items) == 1 and not shape.counts and "string" in types:
                if types != {"string"}:
                    self.logic.narrowed[self._note("uniqueItems", "only strings are generated as items")] = None
                separator = Text(comma.data + _QUOTE.data)
                if least > 1:
                    self.logic.narrowed[self._note("minItems", _SPARES)] = None
                run = Distinct(self._strings(shape.items[0], EMPTY), frozenset(), least, most, separator, close)
                return alt([empty, seq(opening, _QUOTE, run.term)])
            if least > 1:
                raise ConstraintError(self._note("uniqueItems", "two or more items are supported only for strings"))
            self.logic.narrowed[self._note("uniqueItems", "at most one item is generated, unless they are strings")] = (
                None
            )
            most = 1
        if not most:
            return empty
        if shape.counts:
            return alt([empty, seq(opening, self._counted_items(shape, most, comma, close, depth))])
        listed = min(max(len(shape.items) - 1, 1), most)
        further = seq(comma, self.value(shape.items[-1], depth + 1)) if most > listed else NOTHING
        rest = seq(repeat(further, max(least - listed, 0), most - listed * (most < UNBOUNDED)), close)
        for index in range(listed - 1, 0, -1):
            rest = alt(
                [seq(comma, self.value(shape.item(index), depth + 1), rest), close if index >= least else NOTHING]
            )
        return alt([empty, seq(opening, self.value(shape.item(0), depth + 1), rest)])

    def _counted_items(self, shape: Shape, most: int, comma: Text, close: Text, depth: int) -> Term:
        """One or more items under "contains": a state for each index and each tally that still matters."""
        counts = shape.counts
        last = most if most < UNBOUNDED else max(len(shape.items), shape.min_items, *(c.start for c in counts))
        states: dict[tuple[int, tuple[int, ...]], Lazy] = {}

        def item_at(index: int, tallies: tuple[int, ...]) -> Term:
            if (index, tallies) not in states:
                states[index, tallies] = Lazy(lambda: build(index, tallies))
                self.put_off.append(states[index, tallies])
            return states[index, tallies]

        def build(index: int, tallies: tuple[int, ...]) -> Term:
            self._nodes.append(node)
            self._spend("contains", 10 * 2 ** len(counts))
            options = []
            for hits in product((False, True), repeat=len(counts)):
                rules, after = shape.item(index), []
                for count, tally, hit in zip(counts, tallies, hits, strict=True):
                    bounded = count.most < UNBOUNDED
                    if hit and (index < count.start or tally >= (count.most if bounded else count.least)):
                        break
                    rules = joined(rules, count.hit if hit else count.miss if bounded else ())
                    after.append(tally + hit)
                else:
                    enough = index + 1 >= shape.min_items and all(
                        t >= c.least for t, c in zip(after, counts, strict=True)
                    )
                    more = seq(comma, item_at(min(index + 1, last), tuple(after))) if index + 1 < most else NOTHING
                    options.append(seq(self.value(rules, depth + 1), alt([more, close if enough else NOTHING])))
            self._nodes.pop()
            return alt(options)

        node = self._nodes[-1]
        return item_at(0, (0,) * len(counts))

    def _witnessed(self, shape: Shape) -> list[Shape]:
        """The shape with each of its witnesses pinned to a key that it names. Other witnesses are left out."""
        variants = [shape._replace(witnesses=())]
        for witness in shape.witnesses:
            keys = [key for key in shape.keys() if witness.covers(key)]  # noqa: SIM118
            pinned = [only("object", required=(key,), properties={key: witness.rules}) for key in keys]
            # A witness that takes any value is met by a key that is required already.
            free = all(self.logic.shapes((rule,)) == [Shape()] for rule in witness.rules)
            met = [variant for variant in variants if free and not set(keys).isdisjoint(variant.required)]
            unmet = [variant for variant in variants if not free or set(keys).isdisjoint(variant.required)]
            variants = met + self.logic.both(unmet, pinned, self._nodes[-1], "oneOf", Mode.HOLDS)
        return variants

    def _object(self, shape: Shape, depth: int) -> Term:
        layout, required, keys = self.layout, set(shape.required), shape.keys()
        if not shape.max_properties:
            return NOTHING if required else text("{}")  # a witness may have made a key required
        colon, close = text(layout.colon), text(layout.line(depth) + "}")
        separator = text(layout.comma + layout.line(depth + 1) + '"')
        values = {
            key: self.value(shape.member(key), depth + 1) if self.logic.satisfies(shape.names, key) else NOTHING
            for key in keys
        }
        members = [
            (seq(Text(b' "' + spelled(key), 2), colon, value), key in required)
            for key, value in values.items()
            if value is not NOTHING or key in required
        ]
        others = self._other_keys(shape, colon, depth)
        least = shape.min_properties if shape.min_properties > len(required) else 0
        most = shape.max_properties if others or shape.max_properties < len(members) else UNBOUNDED
        top = min(len(members), most if most < UNBOUNDED else least)  # higher counts need not be told apart
        self._spend("maxProperties" if top else "properties", (len(members) + 1) * (top + 1), least)
        if others and least > len(members) + 1:
            self.logic.narrowed[self._note("minProperties", _SPARES)] = None

        # From the last key to the first. `pick[n]` goes on after an opening quote, with n members before it.
        taken = frozenset(map(spelled, keys)) if others else frozenset()
        pick = [
            Distinct(others, taken, least - n, most - n, separator, close).term if others else NOTHING
            for n in range(top + 1)
        ]
        may_close = True
        for member, needed in reversed(members):
            after = [
                alt([seq(separator, pick[n]), close if may_close and n >= least else NOTHING]) for n in range(top + 1)
            ]
            pick = [
                alt([seq(member, after[min(n + 1, top)]) if n < most else NOTHING, NOTHING if needed else pick[n]])
                for n in range(top + 1)
            ]
            may_close = may_close and not needed
        some = seq(text("{" + layout.line(depth + 1) + '"'), pick[0])
        return alt([some, text("{}") if may_close and not least else NOTHING])

    def _other_keys(self, shape: Shape, colon: Text, depth: int) -> list[Strings]:
        """The keys that the shape does not name, divided by the rules that their values follow."""
        if not self.extra_keys and shape.declared is not None and not shape.declared_keys:
            return []
        regions: list[tuple[Any, Rules]] = [(EVERYTHING, ())]
        for rule in shape.key_rules:
            inside = [(keys & rule.keys, joined(rules, rule.rules)) for keys, rules in regions]
            regions = inside + [(keys - rule.keys, rules) for keys, rules in regions]
            regions = [(keys, rules) for keys, rules in regions if not keys.empty and self.logic.shapes(rules)]
            self._spend("patternProperties", len(regions) ** 2 // 8)
        found = []
        for keys, rules in regions:
            after = seq(colon, self.value(rules, depth + 1))
            found += [names._replace(dfa=names.dfa & keys) for names in self._strings(shape.names, after)]
        for kind in found if shape.key_rules or shape.names else ():
            self._counted(kind.lexeme(Spelling.JSON_CANONICAL), "patternProperties")
        return found
