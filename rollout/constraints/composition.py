"""Constraints made of others. Wherever a part is a string, it is fixed text or the special token of that name."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

from rollout.constraints.automaton import Automaton
from rollout.constraints.base import Constraint, Context
from rollout.constraints.engine.index import Index
from rollout.constraints.engine.threads import first_bytes
from rollout.constraints.languages import charsets
from rollout.constraints.languages.determinise import determinise
from rollout.constraints.languages.dfa import Dfa
from rollout.constraints.languages.spelling import spell
from rollout.constraints.languages.syntax import ANYTHING, Chars, Concat, Loop
from rollout.constraints.terms import EMPTY, Reserve, Term, Tokens, alt, seq, span
from rollout.errors import ConstraintError

Part: TypeAlias = Constraint | str | dict[str, Any]  # a dict is a constraint's parsed JSON

MAX_DELIMITER_LENGTH = 200
DEFAULT_SLACK = 32


def as_part(part: Part) -> Constraint | str:
    if isinstance(part, dict):
        part = Constraint.from_json(part)
    if not isinstance(part, Constraint | str):
        raise ConstraintError(f"a part is a string or a constraint, not {part!r:.80}")
    if isinstance(part, Constraint) and part.exact_length:
        raise ConstraintError("exact_length belongs on the outermost constraint, not on a part")
    return part


def part_term(part: Constraint | str, context: Context, follow: frozenset[int]) -> Term:
    return context.literal(part) if isinstance(part, str) else part.term(context, follow)


def _as_parts(parts: Iterable[Part], owner: str) -> list[Constraint | str]:
    if isinstance(parts, str | dict | set | frozenset) or not isinstance(parts, Iterable):
        raise ConstraintError(f"{owner} takes a list, not {parts!r:.80}")
    found = [as_part(part) for part in parts]
    if not found:
        raise ConstraintError(f"{owner} needs at least one entry")
    return found


class Choice(Constraint):
    """Any one of the options."""

    kind = "choice"

    def __init__(self, options: Iterable[Part], *, exact_length: bool = False) -> None:
        self.options = _as_parts(options, "Choice")
        super().__init__(exact_length, options=self.options)

    def term(self, context: Context, follow: frozenset[int]) -> Term:
        return alt(part_term(option, context, follow) for option in self.options)


class Sequence(Constraint):
    """The parts, one after the other."""

    kind = "sequence"

    def __init__(self, parts: Iterable[Part], *, exact_length: bool = False) -> None:
        self.parts = _as_parts(parts, "Sequence")
        super().__init__(exact_length, parts=self.parts)

    def term(self, context: Context, follow: frozenset[int]) -> Term:
        term: Term = EMPTY
        for part in reversed(self.parts):
            term = seq(part_term(part, context, follow if isinstance(part, str) else first_bytes(term, follow)), term)
        return term


class Until(Constraint):
    """Free text up to and including the first `delimiter`, which is a text or the name of a special token."""

    kind = "until"

    def __init__(self, delimiter: str, *, exact_length: bool = False) -> None:
        if not isinstance(delimiter, str) or not 0 < len(delimiter) <= MAX_DELIMITER_LENGTH:
            raise ConstraintError(f"a delimiter has 1 to {MAX_DELIMITER_LENGTH} characters, not {delimiter!r:.80}")
        super().__init__(exact_length, delimiter=delimiter)
        self.delimiter = delimiter

    def term(self, context: Context, follow: frozenset[int]) -> Term:
        closing = context.literal(self.delimiter)
        if isinstance(closing, Tokens):  # the name may not be spelled out either, or the text would be ambiguous
            return seq(span(spell(~containing(self.delimiter), follow=frozenset())), closing)
        ending = _ending_with(self.delimiter)
        overrun = Concat((ending, Loop(Chars(charsets.ANY), 1, None)))
        return span(spell(determinise(ending) - determinise(overrun), follow=follow))


def containing(marker: str) -> Dfa:
    return determinise(Concat((_ending_with(marker), ANYTHING)))


def _ending_with(marker: str) -> Concat:
    return Concat((ANYTHING, *(Chars(charsets.of(character)) for character in marker)))


class ThinkThenAnswer(Constraint):
    """`opening`, free thinking up to `delimiter`, `separator`, and the answer.

    The thinking is closed while `reserve` tokens are left for the separator and the answer, besides the end token.
    The default is twice their shortest form or 32 tokens more than it, whichever is more. In the second case,
    it is no more than they can use.
    """

    kind = "think_then_answer"

    def __init__(
        self,
        answer: Part,
        *,
        delimiter: str = "</think>",
        reserve: int | None = None,
        opening: str = "",
        separator: str = "",
        exact_length: bool = False,
    ) -> None:
        if reserve is not None and (type(reserve) is not int or reserve < 0):
            raise ConstraintError(f"reserve is a number of tokens, not {reserve!r}")
        self.answer, self.delimiter, self.reserve = as_part(answer), delimiter, reserve
        self._thinking, self._answering = Sequence([opening, Until(delimiter)]), Sequence([separator, self.answer])
        super().__init__(
            exact_length, answer=self.answer, delimiter=delimiter, reserve=reserve, opening=opening, separator=separator
        )

    def term(self, context: Context, follow: frozenset[int]) -> Term:
        answer, reserve = self._answering.term(context, follow), self.reserve
        if reserve is None:
            alone = Automaton(answer, Index.of(context.vocabulary))
            shortest = alone.min_tokens - 1
            reserve = 2 * shortest if shortest > DEFAULT_SLACK else alone.longest(shortest + DEFAULT_SLACK + 1) - 1
        return seq(self._thinking.term(context, first_bytes(answer, follow)), Reserve(answer, reserve))

    def split(self, text: str) -> tuple[str, str]:
        """A completion's thinking and its answer."""
        opening, separator = self._arguments["opening"], self._arguments["separator"]
        thinking, _, answer = text.removeprefix(opening).partition(self.delimiter)
        return thinking, answer.removeprefix(separator)
