"""The string formats that are enforced. Each pattern matches only valid strings, and nearly all that occur."""

from functools import cache

from rollout.constraints.json.shapes import ANY, Shape
from rollout.constraints.languages.determinise import determinise
from rollout.constraints.languages.syntax import parse

_HEX = "[0-9a-fA-F]"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    "(?!0000)([0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    f"|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DURATION = f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_HOURS})?|{_HOURS}|[0-9]+W)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = "|".join(
    [f"{_GROUP}(:{_GROUP}){{7}}", f"::([fF]{{4}}:)?{_IPV4}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))]
)

# A label has no "--" as its third and fourth characters, where it would have to be valid Punycode.
_LABEL = "(?![^.]{2}--)[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_WORD = "[A-Za-z0-9]+(-[A-Za-z0-9]+)*"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@{_WORD}(\.{_WORD})+"


def _uri_part(more: str) -> str:
    return f"([A-Za-z0-9._~!$&'()*+,;={more}-]|%{_HEX}{{2}})"


_SEGMENTS = f"(/{_uri_part(':@')}*)*"
_AUTHORITY = f"//({_uri_part(':')}*@)?{_uri_part('')}*(:[0-9]*)?{_SEGMENTS}"
_ENDING = rf"(\?{_uri_part(':@/?')}*)?(#{_uri_part(':@/?')}*)?"
_URI = f"[A-Za-z][A-Za-z0-9+.-]*:({_AUTHORITY}|/?({_uri_part(':@')}+{_SEGMENTS})?){_ENDING}"
_RELATIVE = f"({_AUTHORITY}|/({_uri_part(':@')}+{_SEGMENTS})?|{_uri_part('@')}+{_SEGMENTS})?{_ENDING}"
_POINTER = "(/([^/~]|~[01])*)*"
_VARIABLE = r"[A-Za-z0-9_]+(\.[A-Za-z0-9_]+)*\*?"
_TEMPLATE = rf"([A-Za-z0-9._~!$&()*+,;=:@/?#\[\]-]|%{_HEX}{{2}}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"
_REGEX_ITEM = r"([^\\^$.|?*+()\[\]{}]|\.|\\[dDwWsS\\^$.|?*+()\[\]{}/]|\[\^?(a-z|A-Z|0-9|[A-Za-z0-9_. ]|\\[dws])+-?\])"
_REGEX_RUN = rf"({_REGEX_ITEM}([*+?]|\{{[0-9]{{1,3}}\}})?|[|^$])*"
_REGEX = rf"{_REGEX_RUN}(\({_REGEX_RUN}\)[*+?]?{_REGEX_RUN})*"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": _HOSTNAME,
    "idn-hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "iri": _URI,
    "uri-reference": f"{_URI}|{_RELATIVE}",
    "iri-reference": f"{_URI}|{_RELATIVE}",
    "uri-template": _TEMPLATE,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in (1, 3, 4, 5)},
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9])(#|{_POINTER})",
    "regex": _REGEX,
}


def format_shape(name: str) -> Shape:
    """An unknown format is an annotation, and restricts nothing."""
    return _known(name) if name in FORMATS else ANY


@cache
def _known(name: str) -> Shape:
    strings = determinise(parse(FORMATS[name]))
    return Shape(strings=strings, max_length=253) if name.endswith("hostname") else Shape(strings=strings)
