"""The built-in rewards: 1 if a completion gives the row's answer, else 0.

A blank answer does not apply. One that cannot be read raises, since that is no fault of the model's.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any, TypeAlias

from rollout.columns import Cell, is_blank
from rollout.errors import RewardError
from rollout.rewards.numbers import last_number, only_number

Scores: TypeAlias = list[float | None]

_WHOLE = re.compile(r"-?\d+(?=\.0$)")  # pandas writes a column of integers as floats once it has a gap
_CALL_KEYS = {"name", "arguments", "parameters", "id", "type", "index"}
_FENCED = re.compile(r"```(?:json)?(.*?)```", re.DOTALL)
_BETWEEN_CALLS = re.compile(r"(?:[\s;]|</?tool_call>|<\|python_tag\|>)*")
_TOLERANCE = Fraction(1, 10**6)


def exact_match(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> Scores:
    """The final texts are equal, but for the space around them. A list holds several right answers."""

    def accepted(value: Any) -> list[str]:
        options = value if isinstance(value, list) else [value, *_listed(value)]
        texts = [_final(option) if isinstance(option, str) else json.dumps(option) for option in options]
        return texts + [whole[0] for whole in map(_WHOLE.match, texts) if whole]

    return _scores(completions, answer, accepted, lambda text, options: _final(text) in options)


def numeric_match(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> Scores:
    """The completion's last number is the answer: exactly if that is whole, and else to one part in a million."""

    def read(value: Any) -> Fraction:
        if isinstance(value, Cell) and "," in value:
            raise RewardError(f"the row's answer {value!r:.200} may have a decimal comma; write it without a comma")
        return only_number(_final(str(value)))

    def matches(text: str, expected: Fraction) -> bool:
        gap = abs(last_number(_final(text)) - expected)
        return gap <= (0 if expected.denominator == 1 else abs(expected) * _TOLERANCE)

    return _scores(completions, answer, read, matches)


def json_match(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> Scores:
    """The completion is the same JSON value as the answer, which may be JSON text."""
    return _scores(completions, answer, _parsed, lambda text, expected: _same(_document(text, json.loads), expected))


def call_match(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> Scores:
    """The completion makes the answer's call, or its list of calls in any order, and no other."""

    def matches(text: str, expected: list[Any]) -> bool:
        made = _calls(_document(text, _values))
        for call in expected:
            del made[[_same(other, call) for other in made].index(True)]
        return not made

    return _scores(completions, answer, lambda value: _calls(_parsed(value)), matches)


def arguments_match(completions: Sequence[Any], accepted_arguments: Sequence[Any], **_: Any) -> Scores:
    """The completion is one call, and each argument is among those listed for it. "" lets one be left out.

    This is how the Berkeley Function Calling Leaderboard lists its answers.
    """

    def listed(value: Any) -> dict[str, Any]:
        accepted = dict(_parsed(value))
        if not all(isinstance(options, list | None) for options in accepted.values()):
            raise ValueError("each argument needs a list of values")
        return accepted

    def matches(text: str, accepted: dict[str, Any]) -> bool:
        (call,) = _calls(_document(text, _values))
        return _is_accepted(call["arguments"], accepted)

    return _scores(completions, accepted_arguments, listed, matches)


BUILT_IN: dict[str, Callable[..., Scores]] = {
    function.__name__: function for function in (exact_match, numeric_match, json_match, call_match, arguments_match)
}

_UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def _scores(
    completions: Sequence[Any], answers: Sequence[Any], read: Callable[[Any], Any], matches: Callable[[str, Any], bool]
) -> Scores:
    def score(completion: Any, answer: Any) -> float:
        try:
            expected = read(answer)
        except _UNREADABLE:
            raise RewardError(
                f"the row's answer is not of the kind that this reward compares: {answer!r:.200}"
            ) from None
        text = completion if isinstance(completion, str) else _message_text(completion[-1])
        try:
            return float(matches(text, expected))
        except _UNREADABLE:
            return 0.0

    pairs = zip(completions, answers, strict=True)
    return [None if is_blank(answer) else score(completion, answer) for completion, answer in pairs]


def _message_text(message: Any) -> str:
    return json.dumps(message["tool_calls"]) if message.get("tool_calls") else message["content"] or ""


def _final(text: str) -> str:
    """What follows the thinking."""
    return text.rpartition("</think>")[2].rpartition("####")[2].strip()


def _listed(value: Any) -> list[str]:
    """The strings of a list in a table's cell, which is JSON or, from pandas, Python."""
    if isinstance(value, Cell):
        with suppress(SyntaxError, *_UNREADABLE):
            items = ast.literal_eval(value) if value.startswith("['") else json.loads(value)
            return items if all(isinstance(item, str) for item in items) else []
    return []


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _document(text: str, parse: Callable[[str], Any]) -> Any:
    """Parses the whole text if it can, since a marker may be inside a JSON string, and else what follows one."""
    answer = text.split("</think>", 1)[-1]
    calls = "".join(answer.partition("<tool_call>")[1:])
    for candidate in (text, answer, answer.partition("####")[2], calls, *_FENCED.findall(answer)[-1:]):
        try:
            if candidate:
                return parse(candidate)
        except ValueError:
            continue
    if parse is _values and not calls:
        return []  # plain text, which makes no call
    raise ValueError("no JSON")


def _values(text: str) -> Any:
    """The JSON values of a text that has only the marks of tool calls between them."""
    values, at = [], 0
    while (at := _BETWEEN_CALLS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        value, at = json.JSONDecoder().raw_decode(text, at)
        values += value if isinstance(value, list) else [value]
    return values


def _calls(value: Any) -> list[dict[str, Any]]:
    functions = [call.get("function", call) for call in (value if isinstance(value, list) else [value])]
    if any(f.keys() - _CALL_KEYS and not f.keys() & {"arguments", "parameters"} for f in map(_filled, functions)):
        raise ValueError("the arguments may be under another key")
    return [{"name": f["name"], "arguments": _parsed(f.get("arguments", f.get("parameters")) or {})} for f in functions]


def _filled(members: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in members.items() if value is not None}


def _same(a: Any, b: Any) -> bool:
    """1 is 1.0 but not true. A null member is an absent one, since Arrow cannot tell them apart."""
    if isinstance(a, dict) and isinstance(b, dict):
        return all(_same(a.get(key), b.get(key)) for key in a | b)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    return a == b and isinstance(a, bool) == isinstance(b, bool)


def _is_accepted(value: Any, accepted: Any) -> bool:
    if isinstance(value, dict) and isinstance(accepted, dict):
        options = {key: listed if isinstance(listed, list) else [listed] for key, listed in accepted.items() if listed}
        return value.keys() <= options.keys() and all(
            any(_is_accepted(value.get(key, ""), option) for option in listed) for key, listed in options.items()
        )
    if isinstance(value, list) and isinstance(accepted, list):
        return len(value) == len(accepted) and all(map(_is_accepted, value, accepted))
    return _same(value, accepted)
