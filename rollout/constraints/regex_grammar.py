"""Translates a pattern's tree into terms: its literals become fixed text, and its long counts become counters."""

from __future__ import annotations

from itertools import groupby

from rollout.constraints.engine.threads import first_bytes
from rollout.constraints.languages import syntax
from rollout.constraints.languages.determinise import determinise, walk
from rollout.constraints.languages.dfa import TooLargeError
from rollout.constraints.languages.spelling import ALL_BYTES, spell
from rollout.constraints.languages.syntax import Chars, Concat, Either, Look, Loop, Node, parts_of
from rollout.constraints.terms import EMPTY, UNBOUNDED, Term, alt, repeat, seq, span, text

# Each state of an automaton can cost a pass over the vocabulary, so larger parts are taken apart.
_MAX_PART_STATES = 48
_MAX_UNROLLED = 8
MAX_REPEATS = 10_000


def regex_term(node: Node, follow: frozenset[int]) -> Term:
    """The term of the strings that `node` matches in full. `follow` holds the bytes that can come after them."""
    node = _without_anchors(node)
    if any(isinstance(part, Look) for part in walk(node)):
        return span(spell(determinise(node), follow=follow))
    return _term(node, follow)


def _without_anchors(node: Node) -> Node:
    """Drops the anchors at the two ends, which a full match implies."""
    if isinstance(node, Either):
        return Either(tuple(map(_without_anchors, node.options)))
    parts = parts_of(node)
    while parts and parts[0] == syntax.START:
        parts = parts[1:]
    while parts and parts[-1] in (syntax.END, syntax.END_OF_LAST_LINE):
        parts = parts[:-1]
    return Concat(parts)


def _term(node: Node, follow: frozenset[int]) -> Term:
    parts = parts_of(node)
    prefix = next((i for i, part in enumerate(parts) if not _is_literal(part)), len(parts))
    if 0 < prefix == len(parts) - 1 and isinstance(last := parts[-1], Either):
        # Python's parser moves the alternatives' common prefix out. Back in, each word is split as a whole.
        return alt(_term(Concat(parts[:prefix] + parts_of(option)), follow) for option in last.options)
    term: Term = EMPTY
    for kind, run in groupby(reversed(parts), _kind):
        backwards = tuple(run)
        if kind == "literal":
            term = seq(text("".join(chr(part.chars[0]) for part in backwards[::-1] if isinstance(part, Chars))), term)
        elif kind == "small" and (whole := _as_one(Concat(backwards[::-1]), first_bytes(term, follow))):
            term = seq(whole, term)
        else:
            for part in backwards:
                term = seq(_part(part, first_bytes(term, follow)), term)
    return term


def _part(node: Node, follow: frozenset[int]) -> Term:
    if _kind(node) == "small" and (whole := _as_one(node, follow)):
        return whole
    if isinstance(node, Either):
        return alt(_term(option, follow) for option in node.options)
    assert isinstance(node, Loop)
    most = UNBOUNDED if node.most is None else node.most
    if isinstance(node.body, Chars):
        return span(spell(determinise(Loop(node.body, 0, None)), follow=follow), node.least, most)
    if node.least > MAX_REPEATS:
        raise TooLargeError(f"a group may be required at most {MAX_REPEATS} times")
    return repeat(_term(node.body, follow if most == 1 else ALL_BYTES), node.least, most)


def _as_one(node: Node, follow: frozenset[int]) -> Term | None:
    try:
        return span(spell(determinise(node, _MAX_PART_STATES), follow=follow))
    except TooLargeError:
        return None


def _kind(node: Node) -> str:
    """One literal character, a part that may fit a small automaton, or a part to take apart."""
    if _is_literal(node):
        return "literal"
    for part in walk(node):
        if isinstance(part, Loop) and (part.most or part.least) > _MAX_UNROLLED:
            return "structured"
        if isinstance(part, Concat) and any(
            all(map(_is_literal, part.parts[i : i + 2])) for i in range(len(part.parts) - 1)
        ):
            return "structured"
    return "small"


def _is_literal(node: Node) -> bool:
    if not isinstance(node, Chars) or len(node.chars) != 2:
        return False
    return node.chars[1] - node.chars[0] == 1 and not 0xD800 <= node.chars[0] < 0xE000
