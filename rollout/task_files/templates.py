"""Makes a row's prompt from a Jinja template."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from jinja2 import StrictUndefined, TemplateSyntaxError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rollout.errors import InputError
from rollout.task_files.records import folded

TemplateText: TypeAlias = str | Sequence[Mapping[str, str]]  # a prompt, or chat messages whose contents are templates

_to_json = partial(json.dumps, ensure_ascii=False)


def _printed(value: Any) -> Any:
    if value is None:
        raise LookupError("it prints a value that is missing")
    return _to_json(value) if isinstance(value, list | dict) else value


_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=_printed, keep_trailing_newline=True)
_JINJA.filters["tojson"] = _to_json  # Jinja's own sorts the keys, and escapes for HTML


class PromptTemplate:
    def __init__(self, text: TemplateText) -> None:
        self._messages = None if isinstance(text, str) else list(text)
        if any(not {"role", "content"} <= message.keys() for message in self._messages or ()):
            raise InputError("each message of prompt_template needs a role and a content")
        sources = [text] if isinstance(text, str) else [message["content"] for message in text]
        try:
            self._templates = [_JINJA.from_string(source) for source in sources]
        except TemplateSyntaxError as error:
            raise InputError(f"prompt_template, line {error.lineno}: {error.message}") from None
        self.names = {name for source in sources for name in meta.find_undeclared_variables(_JINJA.parse(source))}

    def render(self, columns: Mapping[str, Any]) -> str | list[dict[str, str]]:
        """A missing column is None, which a template can test but not print."""
        any_case = {folded(name): value for name, value in columns.items()}
        found = {name: columns.get(name, any_case.get(folded(name))) for name in self.names}
        values = {name: value if value == value else None for name, value in found.items()}
        try:
            texts = [template.render(values) for template in self._templates]
        except Exception as error:  # an expression may raise anything
            missing = sorted(name for name, value in values.items() if value is None)
            detail = f"; it lacks {', '.join(missing)}, and has {list(columns)!r:.200}" if missing else ""
            raise InputError(f"prompt_template fails on it: {error}{detail}") from None
        if self._messages is None:
            return texts[0]
        return [{**message, "content": text} for message, text in zip(self._messages, texts, strict=True)]
