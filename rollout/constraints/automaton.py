"""A compiled constraint, and the cursor that follows one completion through it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rollout.constraints.engine.exact_length import ExactLengths
from rollout.constraints.engine.index import Index
from rollout.constraints.engine.kernels import FAR
from rollout.constraints.engine.machine import Machine, State
from rollout.constraints.engine.masks import Mask
from rollout.constraints.engine.threads import DONE, Threads
from rollout.constraints.languages.dfa import TooLargeError
from rollout.constraints.terms import NOTHING, Term
from rollout.errors import BudgetError, ConstraintError

FinishReason: TypeAlias = Literal["stop", "budget"]
_Squeeze: TypeAlias = "tuple[State, int, int, int, _Squeeze] | None"  # with the token before, and the one taken

MAX_BUDGET = 10_000_000
_NEARBY = 8  # a masked branch that is at most this much longer always counts as a way to go on


class Automaton:
    """A constraint compiled for one vocabulary. Safe to share between threads."""

    def __init__(
        self, term: Term, index: Index, exact_length: bool = False, narrowed: Sequence[str] = (), nearby: int = 0
    ) -> None:
        self.vocabulary = index.vocabulary
        self.narrowed = tuple(narrowed)  # where only a part of the valid outputs can be generated, and why
        self._term, self._index, self._nearby = term, index, max(nearby, _NEARBY)
        with index.lock:
            self._machine = Machine(term, index)
            self._exact = ExactLengths(self._machine) if exact_length else None
            self.min_tokens = self._machine.distances.of(self._machine.first)  # the end token included
        if self.min_tokens >= FAR:
            reasons = "".join(f"; {reason}" for reason in self.narrowed[:3])
            cause = "its parts contradict each other" if term is NOTHING else "it never ends, or no tokens can spell it"
            raise ConstraintError(f"no output satisfies the constraint: {cause}{reasons}")

    def accepts(self, text: str) -> bool:
        """Whether `text` satisfies the constraint, however it is split into tokens."""
        data, threads = text.encode(errors="surrogatepass"), Threads()
        with self._index.lock:
            current = [threads.push(self._term, DONE)]
            for start in range(0, len(data), 6):  # threads merge after each piece, which keeps this linear
                current = threads.merged(threads.read(current, data[start : start + 6], self.vocabulary.spelling))
            return DONE in threads.readers(current)

    def start(self, budget: int) -> Cursor:
        """A cursor before the first token of a completion of at most `budget` tokens."""
        if isinstance(budget, bool) or not isinstance(budget, Integral) or budget > MAX_BUDGET:
            raise BudgetError(f"a budget is a whole number of tokens up to {MAX_BUDGET}, not {budget!r}")
        if budget < self.min_tokens:
            raise BudgetError(f"budget {budget} is below the {self.min_tokens} tokens that the constraint needs")
        try:
            cursor = Cursor(self, self._machine.start, int(budget), self._mask(self._machine.start, int(budget)))
        except TooLargeError as error:
            raise BudgetError(str(error)) from None
        if not cursor.mask.count:
            raise BudgetError(f"exact_length: no output of exactly {budget} tokens can be generated")
        return cursor

    def replay(self, token_ids: Iterable[int], budget: int) -> Cursor:
        """The cursor after these tokens."""
        cursor = self.start(budget)
        for token in token_ids:
            cursor.advance(token)
        return cursor

    def shortest(self) -> list[int]:
        """The ids of one valid completion of `min_tokens` tokens."""
        cursor, tokens = self.start(self.min_tokens), []
        spellings = self.vocabulary.tokens
        while not cursor.done:
            options = cursor.mask.ids.tolist()
            tokens.append(min(options, key=lambda i: (len(spellings[i]), not spellings[i].isalnum())))
            cursor.advance(tokens[-1])
        return tokens

    def longest(self, limit: int) -> int:
        """The length of the longest valid completion that has at most `limit` tokens."""
        with self._index.lock:
            lengths = ExactLengths(self._machine)
            fitting = (n for n in range(limit, self.min_tokens, -1) if lengths.fits(self._machine.first, n))
            return next(fitting, self.min_tokens)

    def _mask(self, state: State, remaining: int) -> Mask:
        with self._index.lock:
            return self._exact.mask(state, remaining) if self._exact else state.mask(remaining)

    def _step(self, state: State, token: int) -> State:
        with self._index.lock:
            return self._machine.step(state, int(token))


class Cursor:
    """A position in a completion. `mask` holds the tokens that may come next, and `remaining` the budget left."""

    __slots__ = ("_automaton", "_budget", "_last", "_split", "_squeezes", "_state", "mask", "remaining")

    def __init__(self, automaton: Automaton, state: State, remaining: int, mask: Mask) -> None:
        self._automaton, self._state, self.remaining, self.mask = automaton, state, remaining, mask
        self._budget = remaining
        self._last = automaton.vocabulary.end_token_ids[0]  # which spells nothing
        self._split = False  # whether a token so far stopped inside a character
        self._squeezes: _Squeeze = None  # the steps at which the budget masked something, the latest first

    @property
    def done(self) -> bool:
        """Whether the end token has been read."""
        return not self._state.atoms

    def allowed(self) -> NDArray[np.bool_]:
        """A new array over token ids, True for those that may come next."""
        return self.mask.array()

    def advance(self, token_id: int) -> None:
        """Reads one token. If it is not allowed, raises ConstraintError and stays where it is."""
        state, automaton, mask = self._state, self._automaton, self.mask
        target = state.next.get(token_id)
        if (target is None or mask is not state.loose) and token_id not in mask:
            raise ConstraintError(self._refusal(token_id))
        if target is None:
            target = automaton._step(state, token_id)
        remaining = self.remaining - 1
        self.mask = (
            target.loose if remaining > target.worst and not automaton._exact else automaton._mask(target, remaining)
        )
        if mask is not state.loose:
            self._squeezes = (state, self.remaining, self._last, token_id, self._squeezes)
        if token_id in automaton._index.unfinished_ids:
            self._split = True
        self._state, self.remaining, self._last = target, remaining, token_id

    def copy(self) -> Cursor:
        twin = Cursor(self._automaton, self._state, self.remaining, self.mask)
        twin._budget, twin._split, twin._squeezes = self._budget, self._split, self._squeezes
        twin._last = self._last
        return twin

    @property
    def finish_reason(self) -> FinishReason | None:
        """None until done. Then "budget" if the budget masked a way in which the answer might have gone on.

        With no token to spare, or where brackets close on nothing, any masked token counts. Otherwise a branch counts
        if it adds no more tokens than the answer has, which is true of one more round of anything that the answer
        repeats. Tokens that stop inside a character count only if the answer has such a token itself.
        """
        if not self.done:
            return None
        reach, squeeze = max(self._budget - self.remaining, self._automaton._nearby), self._squeezes
        ignored = 0 if self._split or not self.remaining else self._automaton._index.unfinished.bits
        while squeeze:
            state, remaining, before, taken, squeeze = squeeze
            spelled = b"".join(map(self._automaton.vocabulary.tokens.__getitem__, (before, taken)))
            anything = not self.remaining or b"[]" in spelled or b"{}" in spelled
            with self._automaton._index.lock:
                wanted = state.loose if anything else state.mask(state.best + reach + 1)
            if (wanted.bits & ~(self._automaton._mask(state, remaining).bits | ignored)).any():
                return "budget"
        return "stop"

    def _refusal(self, token: int) -> str:
        vocabulary = self._automaton.vocabulary
        spelling = f" ({vocabulary.spelling(token)!r})" if 0 <= token < vocabulary.size else ""
        if self.done:
            reason = "the completion has ended"
        elif token in self._state.loose:
            reason = f"no valid ending fits in the {self.remaining - 1} tokens after it"
        else:
            reason = "the constraint forbids it"
        return f"token {token}{spelling} at position {self._budget - self.remaining} is not allowed: {reason}"


def stack_masks(cursors: Sequence[Cursor], out: NDArray[np.int32] | None = None) -> NDArray[np.int32]:
    """The cursors' masks, one a row, in the layout of vLLM's and xgrammar's bitmasks.

    `out` is a contiguous array of that shape to fill.
    """
    flat = None if out is None else out.view(np.uint32).reshape(-1, copy=False)
    return np.concatenate([cursor.mask.bits for cursor in cursors], out=flat).view(np.int32).reshape(len(cursors), -1)
