"""Masks for an ending that falls exactly on the budget.

The lengths that a thread can still have need not be an interval, so one distance is not enough. This searches
for a witness of each (thread, length), over one token from each class of tokens that lead to the same threads.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from rollout.constraints.engine.machine import Machine, State
from rollout.constraints.engine.masks import Mask, Selection
from rollout.constraints.engine.threads import DONE, Thread
from rollout.constraints.languages.dfa import TooLargeError
from rollout.constraints.terms import Span

MAX_SEARCH_STEPS = 2_000_000
_MAX_KNOWN = 1_000_000


class _Successors(NamedTuple):
    listed: list[list[Thread]]  # for each of the offer's tokens
    bulk: list[list[Thread]]  # for each class of its bulk
    distinct: list[tuple[int, Thread]]  # with their distances, nearest first


class ExactLengths:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._known: dict[tuple[Thread, int], bool] = {}
        self._masks: LRUCache[tuple[State, int], Mask] = LRUCache(4096)

    def mask(self, state: State, remaining: int) -> Mask:
        """The tokens after which an ending of exactly `remaining` - 1 tokens exists."""
        mask = self._masks.get((state, remaining))
        if mask is None:
            if len(self._known) > _MAX_KNOWN:
                self._known.clear()
            tokens, selections = set(), []
            for atom in state.atoms:
                offer, successors = self._machine.offers.of(atom), self._successors(atom)
                fitting = {thread for _, thread in successors.distinct if self.fits(thread, remaining - 1)}
                tokens |= {
                    t for t, led in zip(offer.costs, successors.listed, strict=True) if fitting.intersection(led)
                }
                if offer.bulk:
                    wanted = bytes(not fitting.isdisjoint(led) for led in successors.bulk)
                    selections.append(Selection(offer.bulk.scan.classes[0], wanted, offer.bulk.without))
            mask = self._machine.index.masks.of(np.array(sorted(tokens), np.int32), selections)
            self._masks[state, remaining] = mask
        return mask

    def fits(self, thread: Thread, length: int) -> bool:
        """Whether the thread can end with its `length`-th token."""
        known, stack, steps = self._known, [(thread, length, iter(self._next(thread, length)))], 0
        while (thread, length) not in known:
            current, left, options = stack[-1]
            option = next(options, None)
            if (current is DONE and not left) or (option and known.get((option, left - 1))):
                known.update(((passed, count), True) for passed, count, _ in stack)
            elif option is None:
                known[current, left] = False
                stack.pop()
            elif (option, left - 1) not in known:
                stack.append((option, left - 1, iter(self._next(option, left - 1))))
            steps += 1
            if steps > MAX_SEARCH_STEPS or len(self._machine.threads) > MAX_SEARCH_STEPS // 4:
                raise TooLargeError(f"exact_length: no ending of {length} tokens was found in {steps} steps")
        return known[thread, length]

    def _next(self, thread: Thread, length: int) -> list[Thread]:
        if (thread, length) in self._known or self._machine.distances.of(thread) > length:
            return []
        pairs = [pair for atom in self._machine.threads.readers([thread]) for pair in self._successors(atom).distinct]
        return [option for distance, option in sorted(pairs, key=lambda pair: pair[0]) if distance < length]

    def _successors(self, atom: Thread) -> _Successors:
        machine = self._machine
        atom = machine.threads.planned(atom)
        if atom.successors is None:
            offer, bulk = machine.offers.of(atom), []
            listed = [list(machine.after(atom, token)) for token in offer.costs]
            if offer.bulk and type(atom.head) is Span:
                plain = machine.threads.push(atom.head.plain(), atom.then)
                examples = machine.index.table.token_ids[offer.bulk.scan.classes[1]].tolist()
                bulk = [list(machine.after(plain, token)) for token in examples]
            distances = {thread: machine.distances.of(thread) for led in listed + bulk for thread in led}
            distinct = sorted(((distance, thread) for thread, distance in distances.items()), key=lambda pair: pair[0])
            atom.successors = _Successors(listed, bulk, distinct)
        return atom.successors
