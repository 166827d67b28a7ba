"""Threads: the ways in which a text can go on, each a stack of terms. Reading bytes moves a set of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rollout.constraints.terms import EMPTY, NOTHING, Alt, Capture, Lazy, Repeat, Reserve, Seq, Span, Term, Text, Tokens


class Thread:
    """`head`, and then the thread `then`. The other slots are caches that belong to the modules that fill them."""

    __slots__ = ("atoms", "distances", "head", "offer", "prices", "successors", "table", "then")

    def __init__(self, head: Term, then: Thread) -> None:
        self.head, self.then = head, then
        self.atoms: list[Thread] | None = None
        self.distances: dict[Any, int] = {}
        self.prices: dict[Any, Any] = {}
        self.offer: Any = None
        self.successors: Any = None
        self.table: dict[Any, Any] | None = None


DONE = Thread(Tokens(()), None)  # type: ignore[arg-type]


class Fork(Thread):
    """Any one of several threads. Stacks that share their top fork below it, so ambiguity does not multiply them."""

    __slots__ = ("options",)

    def __init__(self, options: frozenset[Thread]) -> None:
        super().__init__(NOTHING, DONE)
        self.options = options


class Threads:
    """Interns threads. Interning only saves work, so `clear` is safe at any time."""

    def __init__(self) -> None:
        self._interned: dict[tuple[Term, Thread], Thread] = {}
        self._unions: dict[frozenset[Thread], Thread] = {}

    def __len__(self) -> int:
        return len(self._interned) + len(self._unions)

    def clear(self) -> None:
        for thread in (*self._interned.values(), *self._unions.values()):
            thread.atoms = thread.offer = thread.successors = thread.table = None
            thread.prices = {}
        self._interned.clear()
        self._unions.clear()

    def merged(self, threads: Iterable[Thread]) -> list[Thread]:
        """The same language as threads with distinct heads."""
        threads = list(threads)
        if len(threads) == 1 and type(threads[0]) is Thread:
            return threads
        if len({t.head for t in threads if type(t) is Thread and type(t.head) is not Repeat}) == len(threads):
            return threads
        thens: dict[Term, set[Thread]] = {}
        for thread in threads:
            for option in thread.options if type(thread) is Fork else (thread,):
                thens.setdefault(option.head, set()).add(option.then)
        found = [DONE if head is DONE.head else self.push(head, self._union(rest)) for head, rest in thens.items()]
        repeats: dict[tuple[Term, Thread], list[Repeat]] = {}
        for thread in found:
            if type(thread.head) is Repeat:
                repeats.setdefault((thread.head.body, thread.then), []).append(thread.head)
        if not repeats:
            return found
        return [t for t in found if type(t.head) is not Repeat or not _is_covered(t.head, repeats[t.head.body, t.then])]

    def _union(self, threads: set[Thread]) -> Thread:
        if len(threads) == 1:
            return next(iter(threads))
        key = frozenset(threads)
        if key not in self._unions:
            options = self.merged(key)
            self._unions[key] = options[0] if len(options) == 1 else Fork(frozenset(options))
        return self._unions[key]

    def push(self, head: Term | None, then: Thread) -> Thread:
        if head is None or head == EMPTY:
            return then
        thread = self._interned.get((head, then))
        if thread is None:
            thread = self._interned[head, then] = Thread(head, then)
        return thread

    def planned(self, atom: Thread) -> Thread:
        """The atom as distances see it: a capture becomes its span and its plan."""
        head = atom.head
        return self.push(head.span, self.push(head.plan, atom.then)) if type(head) is Capture else atom

    def atoms(self, thread: Thread) -> list[Thread]:
        """The same language as threads whose heads are a Text, Span, Capture, Tokens or Reserve."""
        if thread.atoms is None:
            atoms, seen, stack, push = [], set(), [thread], self.push
            repeats: dict[tuple[Term, Thread], list[Repeat]] = {}
            while stack:
                current = stack.pop()
                if current in seen:
                    continue
                seen.add(current)
                head, then = current.head, current.then
                if type(current) is Fork:
                    stack += current.options
                elif type(head) is Seq:
                    stack.append(push(head.first, push(head.rest, then)))
                elif type(head) is Alt:
                    stack += [push(option, then) for option in head.options]
                elif type(head) is Repeat:
                    opened = repeats.setdefault((head.body, then), [])
                    if _is_covered(head, opened[-1:]):  # a body that can be empty would count down to 0 here
                        continue
                    opened.append(head)
                    stack.append(push(head.body, push(head.after_one(), then)))
                    if not head.least:
                        stack.append(then)
                elif type(head) is Lazy:
                    stack.append(push(head.term, then))
                else:
                    atoms.append(current)
            thread.atoms = self.merged(atoms)
        return thread.atoms

    def readers(self, threads: Iterable[Thread]) -> Iterator[Thread]:
        """The atoms of the threads, with each Reserve opened."""
        for thread in threads:
            for atom in self.atoms(thread):
                if type(atom.head) is Reserve:
                    yield from self.readers([self.push(atom.head.body, atom.then)])
                else:
                    yield atom

    def read(self, threads: Iterable[Thread], data: bytes, spell: Callable[[int], bytes] | None = None) -> set[Thread]:
        """The threads after `data`, however it is split into tokens. Token ids match only through `spell`."""
        reached, size = set(), len(data)
        stack = [(thread, 0) for thread in threads]
        seen = set()
        while stack:
            item = thread, at = stack.pop()
            if at == size:
                reached.add(thread)
                continue
            if item in seen:
                continue
            seen.add(item)
            for atom in self.readers([thread]):
                head = atom.head
                if type(head) is Text:
                    piece = head.data[head.at : head.at + size - at]
                    if data.startswith(piece, at):
                        stop = head.at + len(piece)
                        rest = Text(head.data, stop) if stop < len(head.data) else None
                        stack.append((self.push(rest, atom.then), at + len(piece)))
                elif type(head) is Span:
                    inside, ends = run(head, data, at)
                    stack += [(atom.then, end) for end in ends]
                    if inside:
                        reached.add(self.push(inside, atom.then))
                elif type(head) is Capture:
                    inside, ends = run(head.span, data, at)
                    stack += [(self.push(head.then(head.spelled + data[at:end]), atom.then), end) for end in ends]
                    if inside:
                        reached.add(
                            self.push(Capture(inside, head.then, head.plan, head.spelled + data[at:]), atom.then)
                        )
                elif type(head) is Tokens and spell:
                    stack += [(self.push(Text(spell(token)), atom.then), at) for token in head.ids]
        return reached


def _is_covered(repeat: Repeat, others: list[Repeat]) -> bool:
    return any(other != repeat and other.least <= repeat.least and repeat.most <= other.most for other in others)


def first_bytes(term: Term, follow: frozenset[int]) -> frozenset[int]:
    """The bytes that can open `term`, when one of `follow` comes after it."""
    threads, found = Threads(), set[int]()
    for atom in map(threads.planned, threads.readers([threads.push(term, DONE)])):
        if atom is DONE:
            found |= follow
        elif type(atom.head) is Text:
            found.add(atom.head.data[atom.head.at])
        elif type(atom.head) is Span:
            dfa = atom.head.lexeme.dfa
            found.update((dfa.table[atom.head.state, dfa.columns] >= 0).nonzero()[0].tolist())
    return frozenset(found)


def run(span: Span, data: bytes, start: int) -> tuple[Span | None, list[int]]:
    """What is left of the span after `data[start:]`, if anything, and the offsets at which it can end."""
    dfa, least, most = span.lexeme
    table, width, columns, accepting, whole, continues = dfa.views
    state, count, ends = span.state, span.used, list[int]()
    for at in range(start, len(data)):
        state = table[state * width + columns[data[at]]]
        if state < 0:
            return None, ends
        count += whole[state]
        if accepting[state] and least <= count <= most and data[start : at + 1] not in span.avoid:
            ends.append(at + 1)
    return span.moved(state, count - span.used, data[start:]) if continues[state] and count < most else None, ends
