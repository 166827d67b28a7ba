"""Runs of strings of which no two are equal: an object's undeclared keys, or an array's unique items."""

from __future__ import annotations

import json
from functools import lru_cache, partial
from itertools import islice, takewhile
from typing import NamedTuple

from rollout.constraints.languages.dfa import Dfa
from rollout.constraints.languages.spelling import Spelling, spell
from rollout.constraints.terms import NOTHING, UNBOUNDED, Capture, Lexeme, Seq, Span, Term, Text, alt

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
        spares = (
            (spelled(word), kind.after)
            for kind in self._kinds
            for word in takewhile(lambda word, kind=kind: len(word) <= kind.most, kind.dfa.examples(kind.least))  # type: ignore[misc]
            if spelled(word) not in taken
        )
        self._spares = list(dict(islice(spares, max(least - 1, 0))).items())
        self._onward = lru_cache(maxsize=256)(self._after)
        self.term = self._string(taken, 0) if len(self._spares) >= least - 1 and max(least, 1) <= most else NOTHING

    def _string(self, taken: frozenset[bytes], count: int) -> Term:
        """From just after an opening quote, with `count` strings before it."""
        spares = self._spares[count:]
        plan: Term = self._close
        for word, after in reversed(spares):  # Seq, not seq: the texts must be split as in the real continuation
            plan = Seq(self._separator, Seq(Text(word), Seq(after, plan)))
        avoid = taken.union(word for word, _ in spares)
        return alt(
            Capture(
                Span(kind.lexeme(Spelling.JSON_CANONICAL), avoid=avoid),
                partial(self._onward, kind.after, taken, count + 1),
                Seq(kind.after, plan),
            )
            for kind in self._kinds
        )

    def _after(self, after: Term, taken: frozenset[bytes], count: int, word: bytes) -> Term:
        more = Seq(self._separator, self._string(taken | {word}, count)) if count < self._most else NOTHING
        return Seq(after, alt([more, self._close if count >= self._least else NOTHING]))
