"""How the tokens of one vocabulary move through one lexeme. Shared by all constraints that use the lexeme."""

from __future__ import annotations

from bisect import bisect_left
from functools import cached_property
from itertools import count, pairwise
from typing import TypeAlias

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from rollout.constraints.engine import kernels
from rollout.constraints.engine.kernels import COUNT_BITS, COUNT_MASK, FAR, Arrays
from rollout.constraints.engine.tails import Tails, TailTable
from rollout.constraints.languages.dfa import Ints, TooLargeError
from rollout.constraints.languages.spelling import ByteDfa
from rollout.constraints.terms import UNBOUNDED, Lexeme, Span

# For each set of tails that can be left when a term ends, the fewest tokens completed on the way.
# The table's `whole` stands for an end between two tokens.
Outcomes: TypeAlias = dict[Tails, int]

MAX_SCAN_WORK = 600_000_000  # roughly in tokens looked at, over all states of a lexeme
MAX_COUNTING_WORK = 300_000_000  # moves, times the least length
_BATCH = 64  # states that share a pass over the vocabulary

_serials = count()


class Moves:
    """Moves with their exits numbered: target `states` is the end of the token, and the later ones are `exits`."""

    def __init__(self, table: TailTable, states: int, packed: NDArray[np.int64]) -> None:
        self.targets = (packed >> COUNT_BITS).astype(np.int32)
        self.counts = (packed & COUNT_MASK).astype(np.int32)
        crossing = self.targets > states
        self.suffixes, numbers = np.unique(self.targets[crossing] - states, return_inverse=True)
        self.targets[crossing] = states + 1 + numbers
        self.exits = table.of_suffixes(self.suffixes) if len(numbers) else None
        self.inside = self.targets < states


class Grouping:
    """Record i puts string `labels[i]` in group `groups[i]`. Labels rise, and may repeat."""

    def __init__(self, labels: Ints, groups: Ints) -> None:
        self.labels, self.groups = labels, groups
        self.serial = next(_serials)  # a key that does not keep the arrays alive


class Scan(Moves, Grouping):
    """A set of tails run from one state, and grouped by their moves."""

    def __init__(self, table: TailTable, states: int, packed: NDArray[np.int64], labels: Ints, groups: Ints) -> None:
        Moves.__init__(self, table, states, packed)
        Grouping.__init__(self, labels, groups)

    @cached_property
    def classes(self) -> tuple[Grouping, Ints]:
        """The strings grouped by all of their moves together, and one label of each such class."""
        labels, starts = np.unique(self.labels, return_index=True)
        numbers: dict[bytes, int] = {}
        groups, bounds = self.groups.tobytes(), [*(4 * starts).tolist(), None]
        classes = np.array([numbers.setdefault(groups[a:b], len(numbers)) for a, b in pairwise(bounds)], np.int32)
        return Grouping(labels, classes), labels[np.unique(classes, return_index=True)[1]]

    @cached_property
    def sizes(self) -> list[int]:
        return np.bincount(self.groups).tolist()

    def groups_of(self, labels: list[int]) -> list[int]:
        """The group of each label, or -1, in a lexeme where no string has two moves."""
        known, groups = self.labels.data, self.groups.data
        places = [bisect_left(known, label) for label in labels]
        return [
            groups[i] if i < len(known) and known[i] == label else -1 for i, label in zip(places, labels, strict=True)
        ]


class Scanner:
    """Runs tails through lexemes, and keeps the most recent results within a fixed size."""

    def __init__(self, table: TailTable) -> None:
        self.table = table
        room = 2 * len(table.text) + 1
        self._space: Arrays = (
            np.empty(room, np.int32),
            np.empty(room, np.int32),
            np.empty(room, np.int64),
            np.full(1 << room.bit_length(), -1, np.int32),
            np.empty((3, table.longest + 1), np.int32),
        )
        self._scans: LRUCache[object, Scan] = LRUCache(12_000_000, lambda scan: 200 + len(scan.labels))
        self._graphs: LRUCache[object, tuple[Arrays, Moves]] = LRUCache(
            MAX_SCAN_WORK // 15, lambda graph: 50_000 + len(graph[1].targets)
        )
        self._outcomes: LRUCache[object, Outcomes] = LRUCache(
            8_000_000, lambda found: 500 + sum(len(tails) for tails in found if tails is not table.whole)
        )

    def scan(self, span: Span, tails: Tails) -> Scan:
        dfa, counted = span.lexeme.dfa, span.lexeme.counted
        key = (dfa, counted, span.state, tails)
        scan = self._scans.get(key)
        if scan is None:
            table, (labels, groups, moves, *_) = self.table, self._space
            records, distinct = kernels.scan(
                table.text, table.suffix_ids, tails.trie, _arrays(dfa, counted), span.state, True, self._space
            )
            scan = Scan(table, len(dfa.table), moves[:distinct], labels[:records].copy(), groups[:records].copy())
            self._scans[key] = scan
        return scan

    def graph(self, lexeme: Lexeme) -> tuple[Arrays, Moves]:
        """The moves of whole tokens from every state."""
        key = (lexeme.dfa, lexeme.counted)
        graph = self._graphs.get(key)
        if graph is None:
            table, found = self.table, self._moves_by_state(*key)
            offsets = np.cumsum([0, *map(len, found)])
            moves = Moves(table, len(found), np.concatenate(found))
            widest = np.array([table.longest if lexeme.counted else 0])
            graph = self._graphs[key] = ((offsets, moves.targets, moves.counts, widest), moves)
        if lexeme.least * (len(graph[1].targets) + len(lexeme.dfa.table)) > MAX_COUNTING_WORK:
            raise TooLargeError(f"a least length of {lexeme.least} characters is too large for its pattern")
        return graph

    def _moves_by_state(self, dfa: ByteDfa, counted: bool) -> list[NDArray[np.int64]]:
        """Each state's distinct moves. States inside a character read few tokens, so they are batched apart."""
        table, arrays, space, work = self.table, _arrays(dfa, counted), self._space, 0
        kinds = np.flatnonzero(dfa.whole), np.flatnonzero(1 - dfa.whole)
        found = {}
        for origins in (kind[at : at + _BATCH] for kind in kinds for at in range(0, len(kind), _BATCH)):
            effects, onward = kernels.effects(table.text, table.whole.trie, arrays, origins, space)
            accepting = np.append(dfa.accepting, False)[effects >> COUNT_BITS].any(axis=1)
            numbers = np.arange(len(effects), dtype=np.int32)
            together = (onward, dfa.columns, accepting, np.ones_like(accepting), numbers, dfa.follow)
            records, distinct = kernels.scan(table.text, table.suffix_ids, table.whole.trie, together, 0, False, space)
            joint = space[2][:distinct].copy()
            work += 2 * records + effects.size
            for origin, own in zip(origins.tolist(), np.ascontiguousarray(effects.T), strict=True):
                found[origin] = kernels.moves_from(own, joint, arrays, space)
                work += distinct // 8 + 16 * len(found[origin])
                if work > MAX_SCAN_WORK:
                    raise TooLargeError("a pattern has too many states that accept most of the vocabulary")
        return [found[state] for state in range(len(found))]

    def outcomes(self, span: Span, tails: Tails, without: tuple[int, ...] = ()) -> Outcomes:
        """The outcomes of a span that avoids nothing, where the first token is in none of the groups `without`."""
        key = (span, tails, without)
        found = self._outcomes.get(key)
        if found is None:
            found = self._outcomes[key] = self._search(span, self.scan(span, tails), without)
        return found

    def _search(self, span: Span, scan: Scan, without: tuple[int, ...]) -> Outcomes:
        (dfa, least, most), table = span.lexeme, self.table
        usable = scan.counts <= min(most - span.used, COUNT_MASK)
        usable[list(without)] = False
        seeds = usable & scan.inside
        leaving = usable & ~scan.inside & (scan.counts >= least - span.used)
        at_once = np.full(1 + len(scan.suffixes), FAR, np.int32)
        at_once[scan.targets[leaving] - len(dfa.table)] = 0
        levels = [(scan.suffixes, at_once)]
        if seeds.any():
            graph, moves = self.graph(span.lexeme)
            later = kernels.forward(
                graph, 1 + len(moves.suffixes), scan.targets[seeds], scan.counts[seeds], span.used, least, most
            )
            levels.append((moves.suffixes, later))
        found: Outcomes = {}
        for suffixes, costs in levels:
            if costs[0] < FAR:
                found.setdefault(table.whole, int(costs[0]) + 1)
            for cost in np.bincount(costs[1:][costs[1:] < FAR]).nonzero()[0].tolist():
                found.setdefault(table.of_suffixes(suffixes[costs[1:] == cost]), cost)
        return found

    def distances(self, lexeme: Lexeme, exit_costs: Ints) -> Ints:
        """The table for `kernels.move_costs`, given the distance after each exit of the lexeme's graph."""
        return kernels.backward(self.graph(lexeme)[0], exit_costs, lexeme.least, lexeme.most, UNBOUNDED)


def _arrays(dfa: ByteDfa, counted: bool) -> Arrays:
    steps = dfa.whole if counted else np.zeros_like(dfa.whole)
    return dfa.table, dfa.columns, dfa.accepting, dfa.continues, steps, dfa.follow
