"""A constraint that the user draws as a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from numbers import Integral
from typing import Any, TypeAlias

from rollout.constraints.base import Constraint, Context
from rollout.constraints.composition import as_part, part_term
from rollout.constraints.languages.spelling import ALL_BYTES
from rollout.constraints.terms import EMPTY, NOTHING, Lazy, Term, alt, seq
from rollout.errors import ConstraintError

Name: TypeAlias = str | int

MAX_TRANSITIONS = 100_000


class StateMachine(Constraint):
    """The paths from `start` to any of `goals`.

    `transitions` is {state: {label: next state}} or a list of (state, label, next state). A label is a token id,
    a text, or a constraint. A label may lead from one state to several.
    """

    kind = "state_machine"

    def __init__(
        self,
        transitions: Mapping[Name, Mapping[Any, Name]] | Iterable[tuple[Name, Any, Name]],
        start: Name,
        goals: Iterable[Name] | Name,
        *,
        exact_length: bool = False,
    ) -> None:
        try:
            triples: Any = transitions
            if isinstance(transitions, Mapping):
                triples = [(state, *edge) for state, leaving in transitions.items() for edge in leaving.items()]
            edges = [(_name(source), _label(label), _name(target)) for source, label, target in triples]
        except ConstraintError:
            raise
        except (AttributeError, TypeError, ValueError):
            raise ConstraintError("transitions are {state: {label: state}} or (state, label, state) triples") from None
        if len(edges) > MAX_TRANSITIONS:
            raise ConstraintError(f"a state machine has at most {MAX_TRANSITIONS} transitions, not {len(edges)}")
        self.transitions, self.start = edges, _name(start)
        self.goals = sorted(
            {_name(goal) for goal in ([goals] if isinstance(goals, str) or not isinstance(goals, Iterable) else goals)},
            key=repr,
        )
        states = {state for source, _, target in edges for state in (source, target)} or {self.start}
        for state in (self.start, *self.goals):
            if state not in states:
                raise ConstraintError(f"the state {state!r} is in no transition")
        super().__init__(exact_length, transitions=edges, start=self.start, goals=self.goals)

    def term(self, context: Context, follow: frozenset[int]) -> Term:
        options: dict[Name, list[Term]] = {goal: [EMPTY] for goal in self.goals}
        token_edges: dict[tuple[Name, Name], list[int]] = {}
        states: dict[Name, Lazy] = {}

        def state(name: Name) -> Lazy:
            return states.setdefault(name, Lazy(partial(lambda name: alt(options.get(name, [NOTHING])), name)))

        for source, label, target in self.transitions:
            if isinstance(label, int):
                token_edges.setdefault((source, target), []).append(label)
            else:
                options.setdefault(source, []).append(seq(part_term(label, context, ALL_BYTES), state(target)))
        for (source, target), ids in token_edges.items():
            options.setdefault(source, []).append(seq(context.tokens(ids), state(target)))
        return state(self.start)


def _name(state: Any) -> Name:
    if isinstance(state, bool) or not isinstance(state, str | Integral):
        raise ConstraintError(f"a state is named by a string or an integer, not {state!r:.80}")
    return state if isinstance(state, str) else int(state)


def _label(label: Any) -> int | str | Constraint:
    return int(label) if isinstance(label, Integral) and not isinstance(label, bool) else as_part(label)
