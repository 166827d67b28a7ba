"""The deterministic automaton over tokens, built as far as it is visited."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from rollout.constraints.engine.distances import Distances
from rollout.constraints.engine.index import Index
from rollout.constraints.engine.kernels import FAR
from rollout.constraints.engine.masks import Mask, Masks, Selection
from rollout.constraints.engine.offers import Bulk, Offers, list_cheapest
from rollout.constraints.engine.threads import DONE, Thread, Threads, run
from rollout.constraints.terms import Span, Term, Text, Tokens

# Past the first size, roughly counted, a machine forgets its states, and rebuilds those that it meets again.
# Each time that a vocabulary's machines have together grown by the second, its cache of automata is emptied.
MAX_CACHE_KB, MAX_SHARED_CACHE_KB = 64_000, 1_000_000


class State:
    """A set of threads between two tokens. `best` and `worst` bound the distances that its tokens leave."""

    __slots__ = ("_bulks", "_costs", "_maker", "_masks", "atoms", "best", "loose", "next", "worst")

    def __init__(self, atoms: list[Thread], costs: dict[int, int], bulks: list[Bulk], maker: Masks) -> None:
        self.atoms, self._costs, self._bulks, self._maker = atoms, costs, bulks, maker
        self.best, self.worst = min(costs.values(), default=FAR), max(costs.values(), default=-1)
        for bulk in bulks:
            self.best, self.worst = min(self.best, bulk.best), max(self.worst, bulk.worst)
        self.next: dict[int, State] = {}
        self._masks: dict[int, Mask] = {}
        self.loose = self.mask(FAR)  # for any budget above `worst`

    def mask(self, remaining: int) -> Mask:
        """The tokens after which an ending fits, with `remaining` tokens left before them."""
        limit = min(remaining, self.worst + 1)
        mask = self._masks.get(limit)
        if mask is None:
            tokens = np.array(sorted([token for token, cost in self._costs.items() if cost < limit]), np.int32)
            selections = [
                Selection(bulk.scan, (bulk.costs < limit).tobytes(), bulk.without)
                for bulk in self._bulks
                if bulk.best < limit
            ]
            mask = self._masks[limit] = self._maker.of(tokens, selections)
        return mask


class Machine:
    """Its methods fill caches, so callers hold the index's lock."""

    def __init__(self, term: Term, index: Index) -> None:
        self.index, self.threads, self.distances = index, Threads(), Distances(index)
        self.offers = Offers(self.threads, self.distances)
        self._states: dict[frozenset[Thread], State] = {}
        self._transitions = 0
        self._reported = 0
        end = self.threads.push(Tokens(index.vocabulary.end_token_ids), DONE)
        self.first = self.threads.push(term, end)
        self.start = self._state([self.first])
        self._floor = self._cache_kb()  # what every use needs is never worth forgetting

    def step(self, state: State, token: int) -> State:
        index, size = self.index, self._cache_kb()
        index.grown_kb, self._reported = index.grown_kb + max(size - self._reported, 0), size
        if index.grown_kb > MAX_SHARED_CACHE_KB:
            index.automata.clear()
            index.grown_kb = 0
        if size > MAX_CACHE_KB + self._floor:
            self._forget()
        target = self._state([thread for atom in state.atoms for thread in self.after(atom, token)])
        state.next[token] = target
        self._transitions += 1
        return target

    def after(self, atom: Thread, token: int) -> Iterable[Thread]:
        """Where a token leads an atom that stands between two tokens."""
        head, data = atom.head, self.index.vocabulary.tokens[token]
        if type(head) is Tokens:
            return [atom.then] if token in head.ids else []
        if not data:
            return []
        if type(head) is Text:
            if data[0] != head.data[head.at]:
                return []
            if len(data) <= len(head.data) - head.at:
                steps = () if head.must_cross else self.distances.fixed(head.data).steps(head.at)
                return [self.threads.push(rest, atom.then) for step, rest in steps if step == token]
        elif type(head) is Span:
            inside, ends = run(head, data, 0)
            if not ends:  # as for most tokens
                return [self.threads.push(inside, atom.then)] if inside else []
        return self.threads.read([atom], data)

    def _state(self, threads: list[Thread]) -> State:
        key = frozenset(self.threads.merged(threads))
        state = self._states.get(key)
        if state is None:
            atoms, bulks = [], []
            costs: dict[int, int] = {}
            for atom in self.threads.merged(self.threads.readers(key)):
                listed, bulk = self.offers.of(atom)
                if listed or bulk:
                    atoms.append(atom)
                if bulk:
                    bulks.append(bulk)
                if costs:
                    list_cheapest(costs, listed, listed.values())
                else:
                    costs |= listed
            if (ends := self.index.vocabulary.end_token_ids)[0] in costs:
                costs |= dict.fromkeys(ends, self._owed(key))
            state = self._states[key] = State(atoms, costs, bulks, self.index.masks)
        return state

    def _owed(self, threads: Iterable[Thread]) -> int:
        """The tokens to be left after the end token. Another thread may have led past where they were to be kept."""
        return min(
            self.distances.of(atom) - 1
            for thread in threads
            for atom in self.threads.atoms(thread)
            if any(type(last.head) is Tokens and last.then is DONE for last in self.threads.readers([atom]))
        )

    def _cache_kb(self) -> int:
        counted = 4 * len(self._states) + len(self.threads) + len(self.distances.known) // 2
        return counted + self._transitions // 16 + self.offers.bytes_held // 1024

    def _forget(self) -> None:
        for state in (self.start, *self._states.values()):
            state.next = {}
        self._states.clear()
        self.threads.clear()
        self.distances.known.clear()
        self._transitions = self.offers.bytes_held = 0
