"""What a thread offers: each token that it can read, with the distance that is left after that token."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rollout.constraints.engine import kernels
from rollout.constraints.engine.distances import Distances, exceptions
from rollout.constraints.engine.kernels import FAR
from rollout.constraints.engine.lexemes import Moves, Scan
from rollout.constraints.engine.tails import Tails
from rollout.constraints.engine.threads import Thread, Threads, run
from rollout.constraints.languages.dfa import Ints
from rollout.constraints.terms import Reserve, Span, Text, Tokens

_LISTED = 64  # tokens up to which a span's offer is listed one by one


class Bulk(NamedTuple):
    """Tokens priced by their group in a scan. Those in `without` are priced elsewhere, or not offered."""

    scan: Scan
    costs: Ints
    without: bytes
    best: int
    worst: int  # among the costs below FAR


@dataclass(slots=True)
class Offer:
    """A token may be listed more than once; its lowest cost holds."""

    tokens: list[int] = field(default_factory=list)
    costs: list[int] = field(default_factory=list)
    bulk: Bulk | None = None


class Offers:
    def __init__(self, threads: Threads, distances: Distances) -> None:
        self._threads, self._distances, self._index = threads, distances, distances.index
        self._token_ids = distances.index.table.token_ids
        self._building_table = False
        self.bytes_held = 0  # roughly, in the caches of threads

    def of(self, atom: Thread) -> Offer:
        """The offer of an atom between two tokens."""
        atom = self._threads.planned(atom)
        offer: Offer | None = atom.offer
        if offer is None:
            offer, head, then = Offer(), atom.head, atom.then
            if type(head) is Text:
                self._offer_text(offer, head, then)
            elif type(head) is Span:
                self._offer_span(offer, head, then)
            elif type(head) is Tokens and head.ids and (cost := self._distances.of(then)) < FAR:
                offer = Offer(list(head.ids), [cost] * len(head.ids))
            atom.offer = offer
            self.bytes_held += 100 * len(offer.tokens) + (400 * len(head.avoid) if type(head) is Span else 0)
        return offer

    def _offer_text(self, offer: Offer, text: Text, then: Thread) -> None:
        fixed = self._distances.fixed(text.data)
        for token, rest in () if text.must_cross else fixed.steps(text.at):
            if (cost := self._distances.of(self._threads.push(rest, then))) < FAR:
                offer.tokens.append(token)
                offer.costs.append(cost)
        if text.at in fixed.crossings:
            first, tails = fixed.crossings[text.at]
            if (costs := self._prices(then, tails)) is not None:
                labels = np.flatnonzero(costs < FAR)
                offer.tokens += self._token_ids[first + labels].tolist()
                offer.costs += costs[labels].tolist()

    def _offer_span(self, offer: Offer, span: Span, then: Thread) -> None:
        whole = self._index.table.whole
        scan = self._index.scanner.scan(span, whole)
        costs, special = self._move_costs(span, scan, then), self._exception_costs(span, whole, then)
        tokens = self._token_ids[list(special)]
        for token, cost in zip(tokens.tolist(), special.values(), strict=True):
            if cost < FAR:
                offer.tokens.append(token)
                offer.costs.append(cost)
        if len(scan.labels) > _LISTED or special:
            if len(live := costs[costs < FAR]):
                offer.bulk = Bulk(scan, costs, tokens.tobytes(), int(live.min()), int(live.max()))
        else:
            open_ = costs[scan.groups] < FAR
            offer.tokens += self._token_ids[scan.labels[open_]].tolist()
            offer.costs += costs[scan.groups[open_]].tolist()

    def _prices(self, thread: Thread, tails: Tails) -> Ints | None:
        """The distance left after each of the tails, or None if all are dead ends."""
        if tails not in thread.prices:
            costs = np.full(len(tails), FAR, np.int32)
            for atom in map(self._threads.planned, self._threads.atoms(thread)):
                head = atom.head
                if type(head) is Text:
                    self._price_text(costs, head, atom.then, tails)
                elif type(head) is Span:
                    self._price_span(costs, head, atom.then, tails)
                elif type(head) is Reserve:
                    inner = self._prices(self._threads.push(head.body, atom.then), tails)
                    if inner is not None:
                        np.minimum(costs, np.maximum(inner, self._distances.of(atom, tails) - 1), out=costs)
            thread.prices[tails] = costs if costs.min() < FAR else None
            self.bytes_held += 0 if thread.prices[tails] is None else costs.nbytes
        return thread.prices[tails]

    def _price_text(self, costs: Ints, text: Text, then: Thread, tails: Tails) -> None:
        for at, start, stop, longer in tails.along(text.data, text.at):
            rest = Text(text.data, at) if at < len(text.data) else None
            if start < stop:
                cost = self._distances.of(self._threads.push(rest, then))
                for label in range(start, stop):
                    costs[label] = min(costs[label], cost)
            if rest is None and longer is not None and (later := self._prices(then, longer)) is not None:
                part = costs[stop : stop + len(later)]
                np.minimum(part, later, out=part)

    def _price_span(self, costs: Ints, span: Span, then: Thread, tails: Tails) -> None:
        scan = self._index.scanner.scan(span, tails)
        if len(scan.labels):
            special = self._exception_costs(span, tails, then)
            labels = list(special)
            before = costs[labels]
            kernels.lower(costs, scan.labels, scan.groups, self._move_costs(span, scan, then))
            if special:
                costs[labels] = np.minimum(before, list(special.values()))

    def _exception_costs(self, span: Span, tails: Tails, then: Thread) -> dict[int, int]:
        """The labels that an avoided word sets apart from their groups, with their own costs."""
        banned, onward = exceptions(span, tails)
        costs = dict.fromkeys(banned, FAR)
        for label, consumed in onward.items():
            rest = run(span, consumed, 0)[0]
            costs[label] = self._distances.of(self._threads.push(rest, then)) if rest else FAR
        return costs

    def _exit_costs(self, moves: Moves, then: Thread) -> Ints:
        costs = np.full(1 + len(moves.suffixes), FAR, np.int32)
        costs[0] = self._distances.of(then)
        if moves.exits is not None and (later := self._prices(then, moves.exits)) is not None:
            costs[1:] = later
        return costs

    def _move_costs(self, span: Span, scan: Scan, then: Thread) -> Ints:
        """The distance after each move of a scan, from a table of the whole lexeme where there can be one.

        A table needs the prices of the tokens that leave its lexeme, and these may enter another lexeme, or the
        same one again. To break that circle, moves are searched one by one while a table is being built.
        """
        lexeme = dfa, least, most = span.lexeme
        exits = self._exit_costs(scan, then)
        if then.table is None:
            then.table = {}
        if lexeme not in then.table and not self._building_table:
            self._building_table = True
            try:
                all_exits = self._exit_costs(self._index.scanner.graph(lexeme)[1], then)
            finally:
                self._building_table = False
            then.table[lexeme] = self._index.scanner.distances(lexeme, all_exits)
            self.bytes_held += then.table[lexeme].nbytes
        if lexeme in then.table:
            return kernels.move_costs(then.table[lexeme], exits, scan.targets, scan.counts, span.used, least, most)
        dead_ends = np.full((least + 1, len(dfa.table)), FAR, np.int32)
        costs = kernels.move_costs(dead_ends, exits, scan.targets, scan.counts, span.used, least, most)
        for move in np.flatnonzero(scan.inside).tolist():
            if span.used + (count := int(scan.counts[move])) < most:
                rest = Span(*span[:3]).moved(int(scan.targets[move]), count)
                costs[move] = self._distances.of(self._threads.push(rest, then))
        return costs
