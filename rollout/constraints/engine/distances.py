"""Exact distances, in tokens, from any thread to the end.

Tokens do not respect the borders of terms, so costs do not simply add up. What does compose is a term's
*outcomes*: entered with some tails of the current token left, which tails can be left at its end, and after how
few tokens. Outcomes do not depend on what follows, so recursion needs only a fixed point over finitely many of
them, and a thread's distance is their product down its stack.
"""

from __future__ import annotations

from collections import Counter
from heapq import heappop, heappush

from rollout.constraints.engine.fixed_text import FixedText, merge
from rollout.constraints.engine.index import Index
from rollout.constraints.engine.kernels import FAR
from rollout.constraints.engine.lexemes import Outcomes
from rollout.constraints.engine.tails import Tails
from rollout.constraints.engine.threads import DONE, Fork, Thread, run
from rollout.constraints.languages.dfa import TooLargeError
from rollout.constraints.terms import Alt, Capture, Lazy, Repeat, Reserve, Seq, Span, Term, Text

MAX_EVALUATIONS = 1_000_000  # in one fixed point
_FEW = 4  # outcomes that are not worth pruning
_MAX_DEPTH = 60  # deeper evaluations wait in the queue, to spare Python's stack


class _Unknown:
    """Outcomes that may still improve, and the unknowns that were computed from them."""

    __slots__ = ("key", "order", "queued", "readers", "settled", "value")

    def __init__(self, key: tuple[Term, Tails]) -> None:
        self.key = key
        self.order = 0  # in which first evaluations end, so mostly after all that it reads
        self.value: Outcomes = {}
        self.readers: set[_Unknown] = set()
        self.queued = False
        self.settled = True  # until it reads another unknown


class Distances:
    def __init__(self, index: Index) -> None:
        self.index, self._whole = index, index.table.whole
        self.known: dict[tuple[Term, Tails], Outcomes] = {}
        self.texts: dict[bytes, FixedText] = {}
        self._unknown: dict[tuple[Term, Tails], _Unknown] = {}
        self._queue: list[tuple[int, int, _Unknown]] = []
        self._active: list[_Unknown] = []
        self._evaluations = 0
        self._position = (0, 0)  # the sweep under way, and the order reached in it

    def of(self, thread: Thread, tails: Tails | None = None) -> int:
        """The fewest tokens that finish `thread`, or FAR. With `tails`, the token under way counts as one."""
        if tails is None:
            tails = self._whole
        if thread is DONE:
            return 0 if tails is self._whole else FAR
        best = thread.distances.get(tails)
        if best is None:
            if type(thread) is Fork:
                best = min(self.of(option, tails) for option in thread.options)
            else:
                best = self.through(thread.head, thread.then, tails)
            thread.distances[tails] = best
        return best

    def through(self, term: Term | None, then: Thread, tails: Tails) -> int:
        """As `of`, for `term` and then `then`, which spares making a thread that may never be visited."""
        if term is None:
            return self.of(then, tails)
        best, known = FAR, then.distances
        for left, cost in self.outcomes(term, tails).items():
            cost += known.get(left) or self.of(then, left)
            if cost < best:
                best = cost
        return best

    def outcomes(self, term: Term, tails: Tails) -> Outcomes:
        if type(term) is Text:
            return self._text_outcomes(term, tails)
        found = self.known.get((term, tails))
        if found is not None:
            return found
        try:
            self._remembered(term, tails)
            while self._queue:  # in sweeps from the leaves to the root
                sweep, _, unknown = heappop(self._queue)
                if unknown.order:
                    self._position = (sweep, unknown.order)
                unknown.queued = False
                self._update(unknown)
            self.known.update((key, unknown.value) for key, unknown in self._unknown.items())
        finally:
            self._unknown, self._queue, self._active, self._evaluations = {}, [], [], 0
            self._position = (0, 0)
        return self.known[term, tails]

    def _read(self, term: Term, tails: Tails) -> Outcomes:
        """The best outcomes found so far. The caller is evaluated again if they improve."""
        if type(term) is Text:
            return self._text_outcomes(term, tails)
        if (
            type(term) is Seq
            and type(term.first) is Text
            and (type(term.rest) is not Seq or type(term.rest.first) is not Text)
        ):
            # Half of a grammar's terms are like this, most tails end in them, and their rest is remembered anyway.
            before = self._text_outcomes(term.first, tails)
            return self._then(before, term.rest) if before else before
        return self._remembered(term, tails)

    def _remembered(self, term: Term, tails: Tails) -> Outcomes:
        key = (term, tails)
        found = self.known.get(key)
        if found is not None:
            return found
        unknown = self._unknown.get(key)
        if unknown is None:
            unknown = self._unknown[key] = _Unknown(key)
            if len(self._active) >= _MAX_DEPTH:
                unknown.queued, self._evaluations = True, self._evaluations + 1
                heappush(self._queue, (-1, self._evaluations, unknown))
            else:
                self._update(unknown)
                if unknown.settled:
                    self.known[key] = self._unknown.pop(key).value
                    return unknown.value
        if self._active:
            unknown.readers.add(self._active[-1])
            self._active[-1].settled = False
        return unknown.value

    def fixed(self, data: bytes) -> FixedText:
        """Held here too, because one grammar may have more texts than the index keeps."""
        if data not in self.texts:
            self.texts[data] = self.index.fixed(data)
        return self.texts[data]

    def _text_outcomes(self, text: Text, tails: Tails) -> Outcomes:
        data, at, _ = text
        if not data:
            return {tails: 0}
        if not tails.after(data[at]):
            return {}
        if tails is self._whole:
            return self.fixed(data).outcomes(text, tails)
        found = self.known.get((text, tails))
        if found is None:
            found = self.known[text, tails] = self.fixed(data).outcomes(text, tails)
        return found

    def _schedule(self, unknown: _Unknown) -> None:
        if not unknown.queued:
            unknown.queued = True
            sweep, reached = self._position
            heappush(self._queue, (sweep + (unknown.order <= reached), unknown.order, unknown))

    def _update(self, unknown: _Unknown) -> None:
        if self._evaluations > MAX_EVALUATIONS:
            raise TooLargeError(f"its distances take more than {MAX_EVALUATIONS} steps to compute")
        self._active.append(unknown)
        value = self._evaluate(*unknown.key)
        self._active.pop()
        self._evaluations += 1
        unknown.order = unknown.order or self._evaluations
        if len(value) > _FEW or unknown.value:
            found, value = value, dict(unknown.value)
            merge(value, found, 0)
            value = self._useful(value)
        if value != unknown.value:
            unknown.value = value
            for reader in unknown.readers:
                self._schedule(reader)

    def _useful(self, outcomes: Outcomes) -> Outcomes:
        """Without the outcomes whose every tail another outcome leaves as cheaply. Earlier ones win ties."""
        return {tails: outcomes[tails] for tails in self.index.table.novel(sorted(outcomes, key=outcomes.__getitem__))}

    def _evaluate(self, term: Term, tails: Tails) -> Outcomes:
        if type(term) is Seq:
            return self._then(self._read(term.first, tails), term.rest)
        if type(term) is Alt:
            found: Outcomes = {}
            for option in term.options:
                if outcomes := self._read(option, tails):
                    merge(found, outcomes, 0)
            return found
        if type(term) is Span:
            return self._avoiding(term, tails) if term.avoid else self.index.scanner.outcomes(term, tails)
        if type(term) is Lazy:
            if term.follow is None:
                return self._read(term.term, tails)
            if self.index.shared is not self:
                return self._shared().outcomes(term, tails)
            found = {}
            for left, cost in self._read(term.term, tails).items():
                if kept := left.starting_with(term.follow):
                    merge(found, {kept: cost}, 0)
            return found
        if type(term) is Capture:
            return self._then(self._read(term.span, tails), term.plan)
        if type(term) is Repeat:
            return self._repeated(term, tails)
        if type(term) is Reserve:
            return {left: max(cost, term.tokens) for left, cost in self._read(term.body, tails).items()}
        return {tails: 1} if tails is self._whole else {}

    def _shared(self) -> Distances:
        if self.index.shared is None or len(self.index.shared.known) > MAX_EVALUATIONS:
            self.index.shared = Distances(self.index)
        return self.index.shared

    def _then(self, before: Outcomes, term: Term) -> Outcomes:
        found: Outcomes = {}
        for tails, cost in before.items():
            if later := self._read(term, tails):
                merge(found, later, cost)
        return found

    def _repeated(self, term: Repeat, tails: Tails) -> Outcomes:
        if term.least:
            return self._then(self._read(term.body, tails), term.after_one())
        found = newest = {tails: 0}
        for _ in range(term.most):  # ends as soon as one more round improves nothing
            newest = {left: cost for left, cost in self._then(newest, term.body).items() if cost < found.get(left, FAR)}
            if not newest:
                break
            found = found | newest
        return found

    def _avoiding(self, span: Span, tails: Tails) -> Outcomes:
        """A token that strays from all avoided words is at least as good as the others of its group, so only
        groups that have no such token need more than the plain span's outcomes."""
        banned, onward = exceptions(span, tails)
        scan = self.index.scanner.scan(span, tails)
        groups = scan.groups_of([*onward, *banned])
        lost = tuple(group for group, count in Counter(groups).items() if group >= 0 and count == scan.sizes[group])
        found = dict(self.index.scanner.outcomes(span.plain(), tails, lost))
        for consumed, group in zip(onward.values(), groups, strict=False):
            if group in lost and (rest := run(span, consumed, 0)[0]):
                merge(found, self._read(rest, self._whole), 1)
        return found


def exceptions(span: Span, tails: Tails) -> tuple[list[int], dict[int, bytes]]:
    """The labels of the tails that complete an avoided word, and of those that end inside one, with their bytes."""
    banned: list[int] = []
    onward: dict[int, bytes] = {}
    for word in span.avoid:
        for at, start, stop, longer in tails.along(word):
            if at == len(word):
                banned += range(start, stop + (len(longer) if longer else 0))
            else:
                for label in range(start, stop):
                    onward[label] = word[:at]
    return banned, onward
