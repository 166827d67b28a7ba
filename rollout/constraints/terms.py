"""The grammar that every constraint is translated into.

Terms are immutable. The ones that change as text is consumed are named tuples, so equal positions compare equal;
the others compare by identity, so hashing never descends into a grammar.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from rollout.constraints.languages.spelling import ByteDfa

UNBOUNDED = 1 << 40


class Text(NamedTuple):
    """The fixed text `data[at:]`. Earlier bytes only tell the tokenizer how to split it."""

    data: bytes
    at: int = 0
    must_cross: bool = False  # only a token that runs past the end of the text may come next


class Lexeme(NamedTuple):
    """A regular language with bounds on its length in characters."""

    dfa: ByteDfa
    least: int = 0
    most: int = UNBOUNDED

    @property
    def counted(self) -> bool:
        return self.least > 0 or self.most < UNBOUNDED


class Span(NamedTuple):
    """One or more bytes that finish a lexeme from `state`, and that spell none of `avoid`.

    `avoid` is only for lexemes that end with a delimiter, so that no word is the start of another.
    """

    lexeme: Lexeme
    state: int = 0
    used: int = 0  # characters so far
    avoid: frozenset[bytes] = frozenset()

    def plain(self) -> Span:
        """The span that avoids nothing."""
        return Span(self.lexeme, self.state, self.used)

    def moved(self, state: int, characters: int, consumed: bytes = b"") -> Span:
        lexeme, avoid = self.lexeme, self.avoid
        used = self.used + characters
        if lexeme.most == UNBOUNDED:
            used = min(used, lexeme.least)
        if avoid:
            avoid = frozenset([word[len(consumed) :] for word in avoid if word.startswith(consumed)])
        return Span(lexeme, state, used, avoid)


class Capture(NamedTuple):
    """A span whose spelling decides what follows it, as a key does that may not come again.

    Distances are computed for `plan`, whose token sequences must be among those of `then(spelling)` for every
    spelling.
    """

    span: Span
    then: Callable[[bytes], Term]
    plan: Term
    spelled: bytes = b""


class Tokens(NamedTuple):
    """Exactly one of these token ids."""

    ids: tuple[int, ...]


class Repeat(NamedTuple):
    body: Term
    least: int
    most: int

    def after_one(self) -> Term:
        return repeat(self.body, max(self.least - 1, 0), self.most - (self.most < UNBOUNDED))


@dataclass(eq=False, slots=True)
class Seq:
    first: Term
    rest: Term
    # The same language as (opening text, middle, closing text), which lets `seq` join neighbouring texts.
    peeled: tuple[Text, Term, Text] | None = None


@dataclass(eq=False, slots=True)
class Alt:
    options: tuple[Term, ...]


@dataclass(eq=False)
class Lazy:
    """A term that is built on first use, and so may contain itself.

    One that knows the bytes that can `follow` it is part of many grammars, so its distances are kept with the
    vocabulary.
    """

    build: Callable[[], Term]
    follow: frozenset[int] | None = None

    @cached_property
    def term(self) -> Term:
        return self.build()


@dataclass(eq=False, slots=True)
class Reserve:
    """`body`, for which everything before it must leave at least `tokens` tokens."""

    body: Term
    tokens: int


Term: TypeAlias = Text | Span | Capture | Tokens | Repeat | Seq | Alt | Lazy | Reserve

EMPTY = Text(b"")
NOTHING = Alt(())


def text(data: str, before: str = "") -> Text:
    """Fixed text that the tokenizer would meet right after `before`."""
    context = before.encode() if data else b""
    return Text(context + data.encode(), len(context))


def span(dfa: ByteDfa, least: int = 0, most: int = UNBOUNDED) -> Term:
    """The words of `dfa` that have between `least` and `most` characters."""
    if least > most:
        return NOTHING
    some = Span(Lexeme(dfa, least, most)) if dfa.continues[0] and most else NOTHING
    return alt([EMPTY, some]) if dfa.accepting[0] and not least else some


def alt(options: Iterable[Term]) -> Term:
    kept = tuple(dict.fromkeys(option for option in options if option is not NOTHING))
    return NOTHING if not kept else kept[0] if len(kept) == 1 else Alt(kept)


def repeat(body: Term, least: int, most: int) -> Term:
    if least > most or (body is NOTHING and least):
        return NOTHING
    if not most or body is NOTHING or body == EMPTY:
        return EMPTY
    return body if least == most == 1 else Repeat(body, least, most)


def seq(*parts: Term) -> Term:
    """The parts in order. Neighbouring texts become one, so that they are split into tokens as a whole."""
    opening, closing = EMPTY, EMPTY
    middle: Term = EMPTY
    for part in reversed(parts):
        if part is NOTHING:
            return NOTHING
        if type(part) is Text:
            opening = _join(part, opening)
            continue
        head, body, tail = part.peeled if type(part) is Seq and part.peeled else (EMPTY, part, EMPTY)
        if middle is EMPTY:
            middle, closing = body, _join(tail, opening)
        else:
            middle = Seq(body, _pair(_join(tail, opening), middle))
        opening = head
    if middle is EMPTY:
        return opening
    whole = _pair(opening, _pair(middle, closing))
    if whole is not middle and isinstance(whole, Seq):
        whole.peeled = (opening, middle, closing)
    return whole


def _join(left: Text, right: Text) -> Text:
    if not left.data or not right.data:
        return left if left.data else right
    return Text(left.data + right.data[right.at :], left.at)


def _pair(first: Term, rest: Term) -> Term:
    return rest if first == EMPTY else first if rest == EMPTY else Seq(first, rest)
