"""The spellings of the numbers in a shape.

A spelling is allowed only if it is valid both as an exact decimal and as the float that a parser makes of it.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache, reduce
from itertools import pairwise

from rollout.constraints.json.shapes import Shape
from rollout.constraints.languages.determinise import determinise
from rollout.constraints.languages.dfa import Dfa, explore, of_words, symbol_alphabet
from rollout.constraints.languages.syntax import parse

LISTED_MULTIPLES = 10_000
_TINY = 1e-30  # stands in for the float next to 0, which has 324 decimals
_EXACT = 10**15  # below this, floats hold whole numbers and small binary fractions exactly

_WHOLE = "(0|[1-9][0-9]*)"
_INTEGER = "0|-?[1-9][0-9]*"
_DECIMAL = rf"-?{_WHOLE}\.[0-9]+"
_NOT_WHOLE = r"-?(0|[1-9][0-9]{0,6})\.[0-9]{0,7}[1-9]"
_NUMBER = rf"-?{_WHOLE}(\.[0-9]+)?([eE][+-]?([0-9]{{1,2}}|[0-2][0-9]{{2}}))?"
_ALPHABET, _SYMBOLS = symbol_alphabet("-.0123456789")

_Cut = tuple[float, bool]


def admits(shape: Shape, value: float) -> bool:
    return (
        shape.low <= (value, False)
        and (value, True) <= shape.high
        and value not in shape.not_numbers
        and all(_divides(step, value) == {True} for step in shape.steps)
        and all(_divides(step, value) == {False} for step in shape.not_steps)
    )


def is_inexact(step: float) -> bool:
    """Whether float division misjudges some multiples of the step, as it does 0.07 for 0.01."""
    return _written(step) != Fraction(step)


def number_dfa(shape: Shape) -> Dfa:
    whole, fractions = "integer" in shape.types, "fraction" in shape.types
    holes = sorted(n for n in set(shape.not_numbers) if shape.low <= (n, False) and (n, True) <= shape.high)
    cuts = [shape.low, *[(hole, after) for hole in holes for after in (False, True)], shape.high]
    ranges = list(pairwise(cuts))[::2]
    return reduce(
        Dfa.__or__, [_range(low, high, whole, fractions, shape.steps, shape.not_steps) for low, high in ranges]
    )


@lru_cache(maxsize=1024)
def _range(
    low: _Cut, high: _Cut, whole: bool, fractions: bool, steps: tuple[float, ...], not_steps: tuple[float, ...]
) -> Dfa:
    if any(isinstance(step, float) for step in steps + not_steps) or (fractions and steps + not_steps):
        low, high = max(low, (-_EXACT, True)), min(high, (_EXACT, False))
    if whole and fractions and (low[0], high[0]) == (-math.inf, math.inf):
        return _pattern(_NUMBER)
    found = _between(_pattern(_INTEGER if whole else "(?!)"), _least_integer(low), _mirrored(_least_integer, high))
    if fractions:
        least, most = _least_float(low), _mirrored(_least_float, high)
        # A step is judged on the float, so the spelling must be short enough to survive parsing.
        found |= _between(_pattern(_DECIMAL if whole and not not_steps else _NOT_WHOLE), least, most)
        if whole and not steps + not_steps:
            found |= _scientific(least, most)
    for step in steps:
        found &= _multiples(step, low[0], high[0]) if is_inexact(step) else _divisible(_written(step))
    for step in not_steps:
        found -= _divisible(_written(step))
    return found


def _written(number: float) -> Fraction:
    return Fraction(repr(number))


def _divides(step: float, value: float) -> set[bool]:
    """The verdicts of exact arithmetic and of floats."""
    exact = _written(value) % _written(step) == 0
    if abs(value) >= _EXACT:
        return {exact} if isinstance(step, int) and isinstance(value, int) else {True, False}
    return {exact, (value / step % 1 if isinstance(step, float) else value % step) == 0}


def _least_integer(low: _Cut) -> Fraction | None:
    bound, excluded = low
    if bound == -math.inf:
        return None
    strictest = max(Fraction(bound), _written(bound))
    return Fraction(math.floor(strictest) + 1 if excluded else math.ceil(strictest))


def _least_float(low: _Cut) -> Fraction | None:
    bound, excluded = low
    if bound == -math.inf:
        return None
    least = float(max(min(bound, sys.float_info.max), -sys.float_info.max))
    if (least, False) < (bound, excluded) and least < sys.float_info.max:
        least = math.nextafter(least, math.inf) if least else _TINY
    return max(_written(least), _written(bound) + (excluded and least >= sys.float_info.max))


def _mirrored(least: Callable[[_Cut], Fraction | None], high: _Cut) -> Fraction | None:
    """The upper limit, from the function that finds a lower one."""
    limit = least((-high[0], not high[1]))
    return None if limit is None else -limit


def _between(spellings: Dfa, least: Fraction | None, most: Fraction | None) -> Dfa:
    if least is not None:
        spellings &= _one_side(least, 1)
    return spellings if most is None else spellings & _one_side(most, -1)


@lru_cache(maxsize=1024)
def _one_side(bound: Fraction, side: int) -> Dfa:
    """The plain decimals that are at least (side 1) or at most (side -1) the bound."""
    head, _, tail = _digits(abs(bound)).partition(".")
    # A state is (sign, after the point, digits read there, how they compare with the bound's).
    State = tuple[int, bool, int, int]

    def compared(state: State) -> int:
        _, pointed, read, order = state
        return order if pointed or read == len(head) else 1 if read > len(head) else -1

    def step(state: State, symbol: str) -> State | None:
        sign, pointed, read, order = state
        if symbol == "-":
            return None if side > 0 and bound >= 0 else (-1, False, 0, 0)
        if symbol == ".":
            return (sign, True, 0, compared(state))
        digits = tail if pointed else head
        other = digits[read] if read < len(digits) else "0"
        order = order or (symbol > other) - (symbol < other)
        return (sign, pointed, 0 if pointed and order else min(read + 1, len(digits) + 1), order)

    def accepts(state: State) -> bool:
        sign, pointed, read, _ = state
        if bound and (sign > 0) != (bound > 0):
            return sign == side
        magnitude = compared(state) or -bool(tail[read if pointed else 0 :])
        return sign * magnitude * side >= 0

    return explore(_ALPHABET, (1, False, 0, 0), lambda s: [step(s, c) if c else None for c in _SYMBOLS], accepts)


def _digits(number: Fraction) -> str:
    """A terminating decimal in full, without trailing zeros."""
    places = _places(number)
    sign, digits, _ = Decimal(int(number * 10**places)).as_tuple()
    return format(Decimal((sign, digits, -places)), "f")


def _places(number: Fraction) -> int:
    return next(places for places in range(2000) if 10**places % number.denominator == 0)


def _scientific(least: Fraction | None, most: Fraction | None) -> Dfa:
    """The spellings with an exponent, as json.dumps writes them, for the powers of ten that lie wholly inside."""
    options = ["(?!)"]
    for sign, prefix in ((1, ""), (-1, "-")):
        inside = [
            f"[{'-' if power < 0 else '+'}]{abs(power):02}"
            for power in (*range(-30, -4), *range(16, 40))
            if all(
                (least is None or least <= end) and (most is None or end <= most)
                for end in (sign * float(f"0.99e{power}"), sign * float(f"10.1e{power}"))
            )
        ]
        if inside:
            options.append(rf"{prefix}[1-9](\.[0-9]+)?e({'|'.join(inside)})")
    return _pattern("|".join(options))


@lru_cache(maxsize=64)
def _divisible(step: Fraction) -> Dfa:
    """The plain decimals that are multiples of the step."""
    places = _places(step)
    modulus, zeros = int(step * 10**places), 0
    while not places and modulus % 10 == 0 and modulus > 100:  # trailing zeros need no remainders
        modulus, zeros = modulus // 10, zeros + 1
    # A state is (decimals read or -1, the remainder without the last zeros, how many those are).
    State = tuple[int, int, int]

    def move(state: State, symbol: str) -> State | None:
        read, rest, held = state
        if symbol in "-.":
            return (0, rest, held) if symbol == "." else state
        if read == places:
            return state if symbol == "0" else None
        if symbol == "0" and held < zeros:
            return (read, rest, held + 1)
        return (
            read + (read >= 0),
            (rest * 10 ** (1 if symbol == "0" else held + 1) + int(symbol)) % modulus,
            held * (symbol == "0"),
        )

    def accepts(state: State) -> bool:
        read, rest, held = state
        return held == zeros and rest * 10 ** (places - max(read, 0)) % modulus == 0

    return explore(_ALPHABET, (-1, 0, zeros), lambda s: [move(s, c) if c else None for c in _SYMBOLS], accepts)


def _multiples(step: float, low: float, high: float) -> Dfa:
    """For an inexact step: the multiples nearest to 0 that floats judge rightly, and those that they always do."""
    exact = _written(step)
    first = math.ceil(Fraction(max(low, min(high - LISTED_MULTIPLES * step, -LISTED_MULTIPLES * step / 2))) / exact)
    found = _listed(step, first - 1)
    if abs(Fraction(step) - exact) <= exact / 2**54:  # then a float that is a true multiple divides exactly
        found |= _divisible(Fraction(exact.numerator, math.gcd(exact.denominator, 8)))
    return found


@lru_cache(maxsize=64)
def _listed(step: float, first: int) -> Dfa:
    exact, unit = _written(step), Decimal(repr(step))
    words = []
    for index in range(first, first + LISTED_MULTIPLES + 2):
        if float(multiple := unit * index) / step % 1 == 0:
            word = format(multiple, "f")
            words += [word, word.rstrip("0").rstrip(".")] if exact.denominator > 1 else [word]
    return of_words(words)


@lru_cache(maxsize=256)
def _pattern(pattern: str) -> Dfa:
    return determinise(parse(pattern))
