"""Builds the automaton of a pattern, look-arounds included.

A run is a state of the nondeterministic automaton with the look-aheads that it still owes. Each look-behind has
its own automaton that reads along from the start of the text.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import TypeAlias

from rollout.constraints.languages.charsets import ANY, CharSet
from rollout.constraints.languages.dfa import MAX_STATES, Alphabet, Dfa, TooLargeError, explore
from rollout.constraints.languages.syntax import ANYTHING, Chars, Concat, Either, Look, Loop, Node
from rollout.errors import ConstraintError

MAX_STEPS = 3_000_000

Run: TypeAlias = tuple[int, "frozenset[tuple[bool, Runs]]"]
Runs: TypeAlias = frozenset[Run]
_State: TypeAlias = tuple[Runs, tuple[Runs, ...]]

_FINAL, _SINK = 0, 1  # the sink matches any rest, and so settles a look-ahead
_FREE: frozenset[tuple[bool, Runs]] = frozenset()


@lru_cache(maxsize=1024)
def determinise(node: Node, limit: int = MAX_STATES) -> Dfa:
    """The automaton of the strings that `node` matches in full."""
    return _Nfa(node, limit).dfa()


def walk(node: Node) -> Iterator[Node]:
    """The node and all nodes under it."""
    stack = [node]
    while stack:
        yield (node := stack.pop())
        if isinstance(node, Concat | Either):
            stack += node.parts if isinstance(node, Concat) else node.options
        elif not isinstance(node, Chars):
            stack.append(node.body)


class _Nfa:
    def __init__(self, node: Node, limit: int) -> None:
        self.limit, self.steps = limit, 0
        sets: list[CharSet] = list({ANY} | {part.chars for part in walk(node) if isinstance(part, Chars)})
        self.alphabet, members = Alphabet.separating(sets)
        self.classes = dict(zip(sets, members, strict=True))
        self.reads: dict[int, tuple[list[int], int]] = {_SINK: (self.classes[ANY], _SINK)}
        self.forks: dict[int, list[int]] = {}
        self.looks: dict[int, tuple[Look, int, int]] = {}  # with its start, or its place in `behind`, and the next
        self.behind: dict[Node, tuple[int, int]] = {}  # inner look-behinds come first
        self.size = 2
        self.start = self.add(node, _FINAL)

    def new(self) -> int:
        self.size += 1
        if self.size > 10 * self.limit:
            raise TooLargeError(f"its automaton has more than {self.limit} states")
        return self.size - 1

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS * self.limit // MAX_STATES + 10_000:
            raise TooLargeError("its automaton takes too long to build")

    def add(self, node: Node, then: int) -> int:
        """A state that matches `node` and goes on to `then`."""
        state = self.new()
        if isinstance(node, Chars):
            self.reads[state] = (self.classes[node.chars], then)
        elif isinstance(node, Concat):
            for part in reversed(node.parts):
                then = self.add(part, then)
            return then
        elif isinstance(node, Either):
            self.forks[state] = [self.add(option, then) for option in node.options]
        elif isinstance(node, Loop):
            self.forks[state] = [self.add(node.body, state), then] if node.most is None else [then]
            for _ in range((node.most or node.least) - node.least):
                state, later = self.new(), state
                self.forks[state] = [self.add(node.body, later), then]
            for _ in range(node.least):
                state = self.add(node.body, state)
        elif node.ahead:
            self.looks[state] = (node, self.add(node.body, _SINK), then)
        else:
            if any(isinstance(part, Look) and part.ahead for part in walk(node.body)):
                raise ConstraintError("a look-ahead, $ or \\b inside a look-behind is not supported")
            if node.body not in self.behind:
                start = self.add(Concat((ANYTHING, node.body)), _FINAL)
                self.behind[node.body] = (len(self.behind), start)
            self.looks[state] = (node, self.behind[node.body][0], then)
        return state

    def close(self, runs: Iterable[Run], behind: list[Runs]) -> Runs:
        """Follows forks and look-arounds, and drops the look-aheads that are settled."""
        seen: set[Run] = set()
        stack = []
        for state, owed in runs:
            if owed:
                stack += self.owing(state, _FREE, [(positive, self.close(inner, behind)) for positive, inner in owed])
            else:
                stack.append((state, owed))
        while stack:
            run = state, owed = stack.pop()
            if run in seen:
                continue
            seen.add(run)
            if owed:
                self.spend(len(owed))
            if state in self.forks:
                stack += [(target, owed) for target in self.forks[state]]
            elif state in self.looks:
                look, inner_start, then = self.looks[state]
                if look.ahead:
                    stack += self.owing(then, owed, [(look.positive, self.close([(inner_start, _FREE)], behind))])
                elif ((_FINAL, _FREE) in behind[inner_start]) == look.positive:
                    stack.append((then, owed))
        self.spend(len(seen) + 2)
        if (_SINK, _FREE) in seen:
            return frozenset([(_SINK, _FREE)])
        return frozenset([run for run in seen if run[0] in self.reads or run[0] == _FINAL])

    @staticmethod
    def owing(state: int, owed: frozenset[tuple[bool, Runs]], more: list[tuple[bool, Runs]]) -> list[Run]:
        """The run with these look-aheads added, or no run if one of them has failed."""
        for positive, inner in more:
            if inner and (_SINK, _FREE) not in inner:
                owed |= {(positive, inner)}
            elif bool(inner) != positive:
                return []
        return [(state, owed)]

    def read(self, runs: Runs) -> list[Runs]:
        """The runs after a character of each class, not yet closed."""
        moved: list[list[Run]] = [[] for _ in range(self.alphabet.size)]
        for state, owed in runs:
            if state != _FINAL:
                classes, then = self.reads[state]
                later = [(positive, self.read(inner)) for positive, inner in owed]
                self.spend(len(classes) * len(owed) + 1)
                for c in classes:
                    moved[c].append((then, frozenset([(p, inner[c]) for p, inner in later]) if owed else owed))
        return list(map(frozenset, moved))

    def accepts(self, runs: Runs) -> bool:
        return any(
            state <= _SINK and all(self.accepts(inner) == positive for positive, inner in owed) for state, owed in runs
        )

    def dfa(self) -> Dfa:
        @lru_cache(maxsize=None)  # noqa: UP033
        def settle(runs: Runs, *watchers: Runs) -> _State:
            behind: list[Runs] = []
            for watcher in watchers:
                behind.append(self.close(watcher, behind))
            return self.close(runs, behind), tuple(behind)

        def successors(state: _State) -> list[_State | None]:
            moved = zip(*map(self.read, (state[0], *state[1])), strict=True)
            return [settle(*step) if step[0] else None for step in moved]

        starts = [self.start, *(start for _, start in self.behind.values())]
        start = settle(*(frozenset([(state, _FREE)]) for state in starts))
        return explore(self.alphabet, start, successors, lambda state: self.accepts(state[0]), self.limit)
