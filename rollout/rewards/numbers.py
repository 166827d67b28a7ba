"""Reads the number that a text gives as its answer. A formula such as 2π is no number, and raises ValueError."""

import re
from fractions import Fraction
from itertools import accumulate

_DIGITS = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMBER = re.compile(
    rf"((?:(?<![\w)])-)?(?<![\d.]){_DIGITS}(?:e[-+]?\d{{1,3}}(?!\d))?)(?:/({_DIGITS}))?(?: ?({'|'.join(_SCALES)}))?"
)
# What only changes how a number looks, and what it becomes.
_LOOKS = [
    (re.compile(pattern), plain)
    for pattern, plain in {
        "[\N{MINUS SIGN}\N{EN DASH}]": "-",
        r"\{,\}": ",",
        r"\\[,!]|\\?[$€£%]|\^\{?\\circ\}?|\\(?:left|right|displaystyle)\b|(?<=\d)[\xa0\u2009\u202f](?=\d{3})": "",
        r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}": r" \1",
        r"\\(?:approx|rightarrow|implies|to)\b": "=",
        r"\\(?:[][()\\;: ]|q?quad\b|end\{[\w*]+\})|[^\S\n]": " ",
        r" +": " ",
        r"(\d ?(?:[cmk]?m|ft|in|units)) ?(?:\^\{?[23]\}?|[²³])": r"\1",
        rf"(?<!\d)(?<!\d )\\[dt]?frac\{{(-?{_DIGITS})\}}\{{({_DIGITS})\}}": r"\1/\2",
    }.items()
]
_SYMBOL = re.compile(r" ?([\^√π²³]|\\[a-z]+|\b(?:pi|sqrt|log|ln|sin|cos|tan)\b) ?")
_FORMULA = re.compile(r"§|\d[abiknxyz]\b")


def last_number(text: str) -> Fraction:
    """The only number in the last \\boxed{}, or without one, the text's last."""
    if "\\boxed{" in text:
        return only_number(text)
    text = _plain(text)
    *_, number = _NUMBER.finditer(text)
    before = re.split(r"[\s=]", text[: number.start()])[-1]
    return _value(number, before + number[0] + re.split(r"\s", text[number.end() :])[0])


def only_number(text: str) -> Fraction:
    if "\\boxed{" in text:
        text = text.rpartition("\\boxed{")[2]
        depths = list(accumulate((mark == "{") - (mark == "}") for mark in text))
        text = text[: depths.index(-1)].rpartition("=")[2]
    text = _plain(text).strip().replace("- ", "-", 1)
    (number,) = _NUMBER.finditer(text)
    return _value(number, text)


def _plain(text: str) -> str:
    """In the result, each symbol of a formula is a § that touches its operands."""
    text = text.lower()
    for pattern, plain in _LOOKS:
        text = pattern.sub(plain, text)
    return _SYMBOL.sub("§", text)


def _value(number: re.Match[str], term: str) -> Fraction:
    if _FORMULA.search(term):
        raise ValueError("it is a formula")
    numerator, denominator = (Fraction(part.replace(",", "")) for part in (number[1], number[2] or "1"))
    return numerator / denominator * _SCALES.get(number[3], 1)
