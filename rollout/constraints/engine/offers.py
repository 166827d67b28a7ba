"""What a thread offers: each token that it can read, with the distance that is left after that token."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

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

# The distance left after each tail, for ranges (start, stop) of labels. Ranges may overlap, and the lowest cost
# holds. The tails in none of them are dead ends.
Prices: TypeAlias = dict[tuple[int, int], Ints]


class Bulk(NamedTuple):
    """Tokens priced by their group in a scan. Those in `without` are priced elsewhere, or not offered."""

    scan: Scan
    costs: Ints
    without: bytes
    best: int
    worst: int  # among the costs below FAR


class Offer(NamedTuple):
    costs: dict[int, int]  # by token, and all below FAR
    bulk: Bulk | None = None


class Offers:
    def __init__(self, threads: Threads, distances: Distances) -> None:
        self._threads, self._distances, self._index = threads, distances, distances.index
        self._token_ids, self._whole = distances.index.table.token_ids, distances.index.table.whole
        self._leaving = False  # whether the tokens that leave a lexeme are being priced
        self.bytes_held = 0  # roughly, in the caches of threads

    def of(self, atom: Thread) -> Offer:
        """The offer of an atom between two tokens."""
        atom = self._threads.planned(atom)
        offer: Offer | None = atom.offer
        if offer is None:
            head, then = atom.head, atom.then
            if type(head) is Text:
                offer = self._offer_text(head, then)
            elif type(head) is Span:
                offer = self._offer_span(head, then)
            elif type(head) is Tokens and head.ids and (cost := self._distances.of(then)) < FAR:
                offer = Offer(dict.fromkeys(head.ids, cost))
            else:
                offer = Offer({})
            atom.offer = offer
            self.bytes_held += 100 * len(offer.costs) + (400 * len(head.avoid) if type(head) is Span else 0)
        return offer

    def _offer_text(self, text: Text, then: Thread) -> Offer:
        fixed, costs = self._distances.fixed(text.data), dict[int, int]()
        for token, rest in () if text.must_cross else fixed.steps(text.at):
            if (cost := self._distances.through(rest, then, self._whole)) < costs.get(token, FAR):
                costs[token] = cost
        if text.at in fixed.crossings:
            first, tails = fixed.crossings[text.at]
            for (start, stop), prices in self._prices(then, tails).items():
                list_cheapest(costs, self._token_ids[first + start : first + stop].tolist(), prices.tolist())
        return Offer(costs)

    def _offer_span(self, span: Span, then: Thread) -> Offer:
        scan = self._index.scanner.scan(span, self._whole)
        costs, listed = self._move_costs(span, self._whole, scan, then), dict[int, int]()
        if special := self._exception_costs(span, self._whole, then):
            without = self._token_ids[list(special)]
            list_cheapest(listed, without.tolist(), special.values())
        elif len(scan.labels) <= _LISTED:
            list_cheapest(listed, self._token_ids[scan.labels].tolist(), costs[scan.groups].tolist())
            return Offer(listed)
        best, worst = kernels.extremes(costs)
        return Offer(
            listed, Bulk(scan, costs, without.tobytes() if special else b"", best, worst) if best < FAR else None
        )

    def _prices(self, thread: Thread, tails: Tails) -> Prices:
        prices: Prices | None = thread.prices.get(tails)
        if prices is None:
            prices = {}
            for atom in map(self._threads.planned, self._threads.atoms(thread)):
                head = atom.head
                if type(head) is Text:
                    self._price_text(prices, head, atom.then, tails)
                elif type(head) is Span:
                    self._price_span(prices, head, atom.then, tails)
                elif type(head) is Reserve:
                    for (start, _), inner in self._prices(self._threads.push(head.body, atom.then), tails).items():
                        _add(prices, start, np.maximum(inner, self._distances.of(atom, tails) - 1))
            thread.prices[tails] = prices
            for costs in prices.values():
                self.bytes_held += 200 + costs.nbytes
        return prices

    def _price_text(self, prices: Prices, text: Text, then: Thread, tails: Tails) -> None:
        for at, start, stop, longer in tails.along(text.data, text.at):
            rest = Text(text.data, at) if at < len(text.data) else None
            if start < stop and (cost := self._distances.through(rest, then, self._whole)) < FAR:
                _add(prices, start, np.array([cost] * (stop - start), np.int32))
            if rest is None and longer is not None:
                for (offset, _), later in self._prices(then, longer).items():
                    _add(prices, stop + offset, later)

    def _price_span(self, prices: Prices, span: Span, then: Thread, tails: Tails) -> None:
        scan = self._index.scanner.scan(span, tails)
        if len(scan.labels):
            start = int(scan.labels[0])
            costs = kernels.label_costs(scan.labels, scan.groups, self._move_costs(span, tails, scan, then))
            for label, cost in self._exception_costs(span, tails, then).items():
                if 0 <= label - start < len(costs):
                    costs[label - start] = cost
            _add(prices, start, costs)

    def _exception_costs(self, span: Span, tails: Tails, then: Thread) -> dict[int, int]:
        """The labels that an avoided word sets apart from their groups, with their own costs."""
        if not span.avoid:
            return {}
        banned, onward = exceptions(span, tails)
        costs = dict.fromkeys(banned, FAR)
        for label, consumed in onward.items():
            rest = run(span, consumed, 0)[0]
            costs[label] = self._distances.through(rest, then, self._whole) if rest else FAR
        return costs

    def _exit_costs(self, moves: Moves, then: Thread) -> Ints:
        costs = np.full(1 + len(moves.suffixes), FAR, np.int32)
        costs[0] = self._distances.of(then)
        outer, self._leaving = self._leaving, True
        try:
            prices = {} if moves.exits is None else self._prices(then, moves.exits)
        finally:
            self._leaving = outer
        for (start, stop), later in prices.items():
            part = costs[1 + start : 1 + stop]
            np.minimum(part, later, out=part)
        return costs

    def _move_costs(self, span: Span, tails: Tails, scan: Scan, then: Thread) -> Ints:
        """The distance after each move of a scan, from a table of the whole lexeme where there can be one.

        A table needs the prices of the tokens that leave its lexeme, and these may enter another lexeme, or the
        same one again. To break that circle, no table is built for such tokens.
        """
        lexeme, scanner = span.lexeme, self._index.scanner
        if then.table is None:
            then.table = {}
        if lexeme not in then.table:
            if self._leaving:
                return self._searched(span, scan, then)
            moves = scanner.graph(lexeme)[1]
            exits = self._exit_costs(moves, then)
            then.table[lexeme] = kept = scanner.distances(lexeme, exits), exits, moves.suffixes
            self.bytes_held += sum(array.nbytes for array in kept)
        table, exits, suffixes = then.table[lexeme]
        if tails is not self._whole:
            exits = self._exit_costs(scan, then)
        elif len(scan.suffixes) < len(suffixes):  # one state's exits are among those of all
            exits = np.concatenate((exits[:1], exits[1:][suffixes.searchsorted(scan.suffixes)]))
        return kernels.move_costs(table, exits, scan.targets, scan.counts, span.used, lexeme.least, lexeme.most)

    def _searched(self, span: Span, scan: Scan, then: Thread) -> Ints:
        """As `_move_costs`, with a search for each move that stays inside."""
        (dfa, least, most), exits = span.lexeme, self._exit_costs(scan, then)
        costs = kernels.exit_costs(len(dfa.table), exits, scan.targets, scan.counts, span.used, least, most)
        for move in np.flatnonzero(scan.inside).tolist():
            if span.used + (count := int(scan.counts[move])) < most:
                rest = span.plain().moved(int(scan.targets[move]), count)
                costs[move] = self._distances.through(rest, then, self._whole)
        return costs


def list_cheapest(into: dict[int, int], tokens: Iterable[int], costs: Iterable[int]) -> None:
    """Adds the tokens that are no dead ends, each at the lowest of its costs."""
    for token, cost in zip(tokens, costs, strict=True):
        if cost < FAR and cost < into.get(token, FAR):
            into[token] = cost


def _add(prices: Prices, start: int, costs: Ints) -> None:
    labels = (start, start + len(costs))
    prices[labels] = np.minimum(prices[labels], costs) if labels in prices else costs
