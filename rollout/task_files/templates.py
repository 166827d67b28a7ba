"""Makes a row's prompt from a Jinja template."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, meta, nodes
from jinja2.defaults import DEFAULT_NAMESPACE
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range

from rollout.columns import is_blank, spelled
from rollout.errors import InputError

TemplateText: TypeAlias = str | Sequence[Mapping[str, str]]  # a prompt, or chat messages whose contents are templates

_FUNCTIONS = DEFAULT_NAMESPACE | {"range": safe_range}


class _Absent(StrictUndefined):
    """Can be tested, but not printed."""

    __slots__ = ()
    __bool__ = Undefined.__bool__  # type: ignore[assignment]


class _Method(partial[Any]):
    """Can be called, but not printed. `row.items` is a method wherever the row has no such key."""

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        raise TypeError(f"it prints the method {self.func.__name__}")


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        return self.getitem(obj, attribute)  # which prefers a key to a method

    def getitem(self, obj: Any, argument: Any) -> Any:
        value = super().getitem(obj, argument)
        return _Method(value) if not isinstance(value, Undefined) and inspect.isroutine(value) else value


def _without_nulls(value: Any) -> Any:
    """A filter or `~` would make a null the text "None"."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    return _Absent("it uses a null") if is_blank(value) and value != "" else value


def _to_json(value: Any, **options: Any) -> str:
    def null(item: Any) -> None:
        if item is value or not isinstance(item, Undefined):
            raise TypeError(f"{item} is no JSON value")

    return json.dumps(value, **{"ensure_ascii": False, "default": null, **options})


def _printed(value: Any) -> Any:
    if not isinstance(value, Undefined) and (value is None or callable(value) or isinstance(value, Iterator)):
        raise TypeError(f"it prints {value!r:.80}")
    return _to_json(value) if isinstance(value, list | dict) else value


_JINJA = _Environment(undefined=_Absent, finalize=_printed, keep_trailing_newline=True)
_JINJA.globals.clear()  # or a column called `range` would not count as one
_JINJA.filters["tojson"] = _to_json  # Jinja's own sorts the keys, and escapes for HTML
_JINJA.tests["none"] = lambda value: value is None or isinstance(value, Undefined)


class PromptTemplate:
    def __init__(self, text: TemplateText) -> None:
        self._messages = None if isinstance(text, str) else list(text)
        if any(not {"role", "content"} <= message.keys() for message in self._messages or ()):
            raise InputError("each message of prompt_template needs a role and a content")
        sources = [text] if isinstance(text, str) else [message["content"] for message in text]
        try:
            calls = [call for source in sources for call in _JINJA.parse(source).find_all(nodes.Call)]
            called = {call.node.name for call in calls if isinstance(call.node, nodes.Name)}
            functions = {name: _FUNCTIONS[name] for name in called & _FUNCTIONS.keys()}
            self._templates = [_JINJA.from_string(source, functions) for source in sources]
        except TemplateSyntaxError as error:
            raise InputError(f"prompt_template, line {error.lineno}: {error.message}") from None
        names = {name for source in sources for name in meta.find_undeclared_variables(_JINJA.parse(source))}
        self.names = names - functions.keys()

    def render(self, columns: Mapping[str, Any]) -> str | list[dict[str, str]]:
        found = {name: columns.get(spelled(name, columns)) for name in self.names}
        values = {name: _without_nulls(value) for name, value in found.items() if not is_blank(value)}
        try:
            texts = [template.render(values) for template in self._templates]
        except Exception as error:  # an expression may raise anything
            missing = sorted(self.names - values.keys())
            detail = f"; it lacks {', '.join(missing)}, and has {list(columns)!r:.200}" if missing else ""
            raise InputError(f"prompt_template fails on it: {error}{detail}") from None
        if self._messages is None:
            return texts[0]
        return [{**message, "content": text} for message, text in zip(self._messages, texts, strict=True)]
