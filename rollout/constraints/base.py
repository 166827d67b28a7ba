"""What all constraints have in common."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from rollout.constraints.automaton import Automaton
from rollout.constraints.engine.index import Index
from rollout.constraints.terms import Term, Tokens, text
from rollout.constraints.vocabulary import Vocabulary
from rollout.errors import ConstraintError


@dataclass
class Context:
    """What a constraint needs to know, and what it reports, while it is translated."""

    vocabulary: Vocabulary
    narrowed: list[str] = field(default_factory=list)
    nearby: int = 0  # a masked branch that is up to this many tokens longer makes the finish reason "budget"

    def literal(self, string: str) -> Term:
        """Fixed text, or the special token of exactly that name."""
        if string in self.vocabulary.special_tokens:
            return self.tokens([self.vocabulary.special_tokens[string]])
        try:
            return text(string)
        except UnicodeEncodeError:
            raise ConstraintError(f"{string!r} holds a lone surrogate, which no token can spell") from None

    def tokens(self, ids: list[int]) -> Term:
        for token in ids:
            if token in self.vocabulary.end_token_ids:
                raise ConstraintError(f"token {token} is an end token, which comes only after the whole constraint")
            if not 0 <= token < self.vocabulary.size or not self.vocabulary.spelling(token):
                raise ConstraintError(f"token {token} is not in the vocabulary")
        return Tokens(tuple(ids))


class Constraint(ABC):
    """An immutable description of the valid completions. Constraints with the same `to_json()` are equal."""

    _kinds: ClassVar[dict[str, type[Constraint]]] = {}
    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        Constraint._kinds.setdefault(cls.kind, cls)

    def __init__(self, exact_length: bool, **arguments: Any) -> None:
        """`arguments` rebuild the constraint when they are passed to its constructor."""
        self.exact_length = exact_length
        spec = {"type": self.kind, **arguments, **({"exact_length": True} if exact_length else {})}
        try:
            self._json = json.dumps(spec, allow_nan=False, default=_nested)
        except (TypeError, ValueError, RecursionError) as error:
            raise ConstraintError(f"{type(self).__name__} needs arguments that JSON can hold: {error}") from None

    @abstractmethod
    def term(self, context: Context, follow: frozenset[int]) -> Term:
        """The grammar of the valid texts. `follow` holds the bytes that can come right after one."""

    def compile(self, tokenizer: Any) -> Automaton:
        """The automaton for a transformers tokenizer or a Vocabulary. The most recent ones are cached."""
        vocabulary = tokenizer if isinstance(tokenizer, Vocabulary) else Vocabulary.from_tokenizer(tokenizer)
        index = Index.of(vocabulary)
        with index.lock:
            automaton: Automaton | None = index.automata.get(self._json)
            if automaton is None:
                context = Context(vocabulary)
                term = self.term(context, frozenset())
                automaton = index.automata[self._json] = Automaton(
                    term, index, self.exact_length, context.narrowed, context.nearby
                )
            return automaton

    def to_json(self) -> str:
        return self._json

    @staticmethod
    def from_json(spec: str | dict[str, Any]) -> Constraint:
        """The constraint that `to_json` described, from that text or its parsed form."""
        try:
            arguments = dict(json.loads(spec) if isinstance(spec, str) else spec)
            kind = arguments.pop("type", None)
            if kind not in Constraint._kinds:
                raise ConstraintError(f"a constraint's type is one of {sorted(Constraint._kinds)}, not {kind!r}")
            return Constraint._kinds[kind]._from_arguments(arguments)
        except ConstraintError:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise ConstraintError(f"not a constraint: {error}") from None

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Constraint:
        return cls(**arguments)

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        """A private copy, which the caller's later changes to a schema cannot reach."""
        return json.loads(self._json)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constraint) and self._json == other._json

    def __hash__(self) -> int:
        return hash(self._json)

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r:.200}" for name, value in self._arguments.items() if name != "type")
        return f"{type(self).__name__}({shown})"


def _nested(value: Any) -> Any:
    if isinstance(value, Constraint):
        return value._arguments
    raise TypeError(f"{value!r:.80} is a {type(value).__name__}")
