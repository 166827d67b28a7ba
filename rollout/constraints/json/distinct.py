"""Runs of strings of which no two are equal: an object's undeclared keys, or an array's unique items."""

from __future__ import annotations

import json
from functools import lru_cache, partial
from typing import NamedTuple

from rollout.constraints.languages.dfa import Dfa
from rollout.constraints.languages.spelling import Spelling, spell
from rollout.constraints.terms import EMPTY, NOTHING, UNBOUNDED, Capture, Lexeme, Seq, Span, Term, Text, alt

AFTER_A_VALUE = frozenset(b",:]}\n")


class Strings(NamedTuple):
    """Some strings, and the term that follows each of them."""

    dfa: Dfa
    least: int
    most: int
    after: Term

    def lexeme(self, spelling: Spelling, follow: frozenset[int] = AFTER_A_VALUE) -> Lexeme:
        """The content and the closing quote, which counts as one more character."""
        least = self.least and self.least + 1
        return Lexeme(spell(self.dfa, spelling, follow), least, min(self.most + 1, UNBOUNDED))


def spelled(string: str) -> bytes:
    """What follows the opening quote."""
    return json.dumps(string, ensure_ascii=False)[1:].encode(errors="backslashreplace")


class Distinct:
    """Between `least` and `most` different strings, but at least one, that are not among `taken`.

    Distances must not depend on the string that is being written. So they assume that the run closes as soon as
    it may, and where more strings are required, that those are spares which the earlier ones may not use.
    """

    def __init__(
        self, kinds: list[Strings], taken: frozenset[bytes], least: int, most: int, separator: Text, close: Text
    ) -> None:
        self._kinds = [kind for kind in kinds if kind.after is not NOTHING and not kind.dfa.empty]
        self._least, self._most, self._separator, self._close = least, most, separator, close
        self._spares = self._shortest(taken, max(least - 1, 0))
        self._onward = lru_cache(maxsize=256)(self._after)
        self.term = self._string(taken, 0) if len(self._spares) >= least - 1 and max(least, 1) <= most else NOTHING

    def _shortest(self, taken: frozenset[bytes], count: int) -> list[tuple[bytes, Term]]:
        """Up to `count` short strings that are still free, each with the term that follows it."""
        found: dict[bytes, Term] = {}
        for kind in self._kinds if count else ():
            for word in kind.dfa.examples(kind.least):
                if len(word) > kind.most or len(found) == count:
                    break
                if spelled(word) not in taken:
                    found.setdefault(spelled(word), kind.after)
        return list(found.items())

    def _string(self, taken: frozenset[bytes], count: int) -> Term:
        """From just after an opening quote, with `count` strings before it."""
        plans = [self._spares[count:]]
        if not plans[0] and count + 1 < self._most and all(kind.after is EMPTY for kind in self._kinds):
            # One token often holds an item's closing quote and the comma, so a plan must go on too.
            # Whatever this string turns out to be, one of two spares is still free.
            plans += [[spare] for spare in self._shortest(taken, 2)]
        return alt(self._capture(kind, spares, taken, count) for kind in self._kinds for spares in plans)

    def _capture(self, kind: Strings, spares: list[tuple[bytes, Term]], taken: frozenset[bytes], count: int) -> Term:
        plan: Term = self._close
        for word, after in reversed(spares):  # Seq, not seq: the texts must be split as in the real continuation
            plan = Seq(self._separator, Seq(Text(word), Seq(after, plan)))
        span = Span(kind.lexeme(Spelling.JSON_CANONICAL), avoid=taken.union(word for word, _ in spares))
        return Capture(span, partial(self._onward, kind.after, taken, count + 1), Seq(kind.after, plan))

    def _after(self, after: Term, taken: frozenset[bytes], count: int, word: bytes) -> Term:
        more = Seq(self._separator, self._string(taken | {word}, count)) if count < self._most else NOTHING
        return Seq(after, alt([more, self._close if count >= self._least else NOTHING]))
