"""The rule for tokens inside fixed text. It depends on the position in the text alone.

From a position, these tokens are allowed:

- the next token of the tokenizer's usual split;
- any token that runs past the end of the text;
- a token that stops where one of those can start. That one must then follow.

The last two are there because what comes after the text can change how its end is split.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from functools import cached_property

from rollout.constraints.engine.lexemes import Outcomes
from rollout.constraints.engine.tails import Tails, TailTable
from rollout.constraints.terms import Text
from rollout.constraints.vocabulary import Vocabulary


class FixedText:
    def __init__(self, data: bytes, vocabulary: Vocabulary, table: TailTable) -> None:
        self.data, self._vocabulary, self._table = data, vocabulary, table
        self._steps: dict[int, list[tuple[int, Text | None]]] = {}
        self._onward: dict[int, Outcomes] = {len(data): {table.whole: 0}}

    @cached_property
    def crossings(self) -> dict[int, tuple[int, Tails]]:
        """For each position where tokens start that run past the end: their first label, and what is left of them."""
        tokens, found = self._table.sorted_tokens, {}
        for at in range(max(len(self.data) - self._table.longest, 0), len(self.data)):
            rest = self.data[at:]
            label = bisect_right(tokens, rest)
            if label < len(tokens) and tokens[label].startswith(rest):
                *_, (_, _, _, longer) = self._table.whole.along(rest)
                assert longer is not None
                found[at] = (label, longer)
        return found

    @cached_property
    def _usual(self) -> dict[int, int]:
        """The token that starts at each position of the whole text's usual split."""
        found, at = {}, 0
        for token in self._vocabulary.usual_split(self.data) or ():
            found[at] = token
            at += len(self._vocabulary.tokens[token])
        return found

    def steps(self, at: int) -> list[tuple[int, Text | None]]:
        """The allowed tokens that stay within the text, each with the text that is left after it."""
        steps = self._steps.get(at)
        if steps is None:
            data, spellings = self.data, self._vocabulary.tokens
            stops = {token: at + len(spellings[token]) for token in self._usual_tokens(at)}
            steps = [(token, Text(data, stop) if stop < len(data) else None) for token, stop in stops.items()]
            for stop in self.crossings:
                if stop > at and stop not in stops.values():
                    steps += [(token, Text(data, stop, True)) for token in self._spelled(data[at:stop])]
            self._steps[at] = steps
        return steps

    def _usual_tokens(self, at: int) -> list[int]:
        if at in self._usual:
            return [self._usual[at]]
        # An earlier token ended inside a usual one. The rest may be split afresh, or rejoin the usual split.
        rejoin = next((start for start in self._usual if start > at), len(self.data))
        splits = [self._vocabulary.usual_split(self.data[at:stop]) for stop in {rejoin, len(self.data)}]
        if any(splits):
            return [split[0] for split in splits if split]
        labels = (label for _, start, stop, _ in self._table.whole.along(self.data, at) for label in range(start, stop))
        return [int(self._table.token_ids[label]) for label in labels]

    def _spelled(self, data: bytes) -> list[int]:
        tokens = self._table.sorted_tokens
        label = bisect_left(tokens, data)
        if label == len(tokens) or tokens[label] != data:
            return []
        return self._table.token_ids[label : bisect_right(tokens, data, label)].tolist()

    def outcomes(self, text: Text, tails: Tails) -> Outcomes:
        _, first, must_cross = text
        if must_cross:
            return {self.crossings[first][1]: 0}
        if tails is self._table.whole:
            return self._onward.get(first) or self._from_boundary(first)
        found: Outcomes = {}
        for at, start, stop, longer in tails.along(self.data, first):
            if start < stop:
                merge(found, self._from_boundary(at), 1)
            if at == len(self.data) and longer is not None:
                found[longer] = 0
        return found

    def _from_boundary(self, first: int) -> Outcomes:
        onward, crossings, stack = self._onward, self.crossings, [first]
        while stack:
            at, waiting = stack[-1], len(stack)
            if at not in onward:
                found = {crossings[at][1]: 0} if at in crossings else {}
                for _, rest in self.steps(at):
                    _, stop, must_cross = rest or (None, len(self.data), False)
                    later = {crossings[stop][1]: 0} if must_cross else onward.get(stop)
                    if later is None:
                        stack.append(stop)
                    else:
                        merge(found, later, 1)
                if len(stack) > waiting:
                    continue
                onward[at] = found
            stack.pop()
        return onward[first]


def merge(into: Outcomes, outcomes: Outcomes, spent: int) -> None:
    """Adds outcomes that are reached after `spent` tokens, and keeps the cheaper of two equal ones."""
    for tails, cost in outcomes.items():
        cost += spent
        if tails not in into or cost < into[tails]:
            into[tails] = cost
