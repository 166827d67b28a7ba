"""The constraints that stand alone: free text, a pattern, a JSON Schema."""

from __future__ import annotations

import json
import re
from typing import Any, Literal

from rollout.constraints.base import Constraint, Context
from rollout.constraints.json.grammar import Layout, json_term
from rollout.constraints.json.keywords import KEYWORDS
from rollout.constraints.languages import syntax
from rollout.constraints.languages.dfa import EVERYTHING
from rollout.constraints.languages.spelling import spell
from rollout.constraints.regex_grammar import regex_term
from rollout.constraints.terms import Term, span
from rollout.errors import ConstraintError

MAX_SCHEMA_BYTES = 2_000_000
MAX_SCHEMA_NESTING = 200
_FLAGS = {re.ASCII: "a", re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x"}


class FreeText(Constraint):
    """Any valid UTF-8, without special tokens. This is what a task without a constraint gets."""

    kind = "free_text"

    def __init__(self, *, exact_length: bool = False) -> None:
        super().__init__(exact_length)

    def term(self, context: Context, follow: frozenset[int]) -> Term:
        return span(spell(EVERYTHING, follow=follow))


class Regex(Constraint):
    """The texts that `re.fullmatch(pattern, text)` accepts."""

    kind = "regex"

    def __init__(self, pattern: str | re.Pattern[str], *, exact_length: bool = False) -> None:
        if isinstance(pattern, re.Pattern) and isinstance(pattern.pattern, str):
            flags = "".join(letter for flag, letter in _FLAGS.items() if pattern.flags & flag)
            pattern = f"(?{flags})" * bool(flags) + pattern.pattern
        if not isinstance(pattern, str):
            raise ConstraintError(f"a pattern is a string, not {pattern!r:.80}")
        super().__init__(exact_length, pattern=pattern)
        self.pattern = pattern

    def term(self, context: Context, follow: frozenset[int]) -> Term:
        try:
            return regex_term(syntax.parse(self.pattern), follow)
        except (ConstraintError, RecursionError) as error:
            reason = "its groups are nested too deeply" if isinstance(error, RecursionError) else error
            raise ConstraintError(f"the pattern {self.pattern!r:.80} is refused: {reason}") from None


class JsonSchema(Constraint):
    """The JSON documents that satisfy a schema: a dict, its JSON text, or a pydantic model.

    `layout` is "default" (as json.dumps), "compact" or "indented" (by `indent` spaces).
    With `extra_keys=False`, an object that declares properties gets no others unless its schema asks for them.
    That is the default for a pydantic model.
    """

    kind = "json_schema"

    def __init__(
        self,
        schema: Any,
        *,
        layout: Literal["default", "compact", "indented"] = "default",
        indent: int | None = None,
        extra_keys: bool | None = None,
        exact_length: bool = False,
    ) -> None:
        is_model = hasattr(schema, "model_json_schema")
        self._extra_keys = not is_model if extra_keys is None else extra_keys
        if indent is not None and layout == "default":
            layout = "indented"
        layouts = {"default": Layout(), "compact": Layout(",", ":"), "indented": Layout(",", ": ", indent or 2)}
        if layout not in list(layouts):
            raise ConstraintError(f"layout is one of {list(layouts)}, not {layout!r}")
        if indent is not None and (layout != "indented" or type(indent) is not int or not 0 < indent < 9):
            raise ConstraintError(f"indent is for the indented layout and runs from 1 to 8, not {indent!r}")
        self._layout = layouts[layout]
        schema = parse_schema(schema.model_json_schema() if is_model else schema)
        super().__init__(exact_length, schema=schema, layout=layout, indent=indent, extra_keys=self._extra_keys)
        if len(self.to_json()) > MAX_SCHEMA_BYTES:
            raise ConstraintError(f"the schema has more than {MAX_SCHEMA_BYTES} bytes")

    @property
    def schema(self) -> Any:
        """A copy of the schema."""
        return json.loads(self.to_json())["schema"]

    def term(self, context: Context, follow: frozenset[int]) -> Term:
        document = json.dumps(self._arguments["schema"])
        return json_term(document, self._layout, self._extra_keys, follow, context.narrowed)


def parse_schema(schema: Any) -> Any:
    """The schema as a dict or a boolean, within the limit on nesting."""
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError) as error:
            raise ConstraintError(f"the schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict | bool):
        raise ConstraintError(f"a schema is an object, a boolean or a pydantic model, not {schema!r:.80}")
    if isinstance(schema, dict) and KEYWORDS.keys().isdisjoint(schema) and "name" in schema:
        for key in schema.keys() & {"schema", "parameters", "input_schema"}:
            raise ConstraintError(f'this is a named wrapper, which would allow any JSON; pass what is under "{key}"')
    level: list[Any] = [schema] if isinstance(schema, dict) else []
    count = 0
    for _ in range(MAX_SCHEMA_NESTING):
        children = (item for node in level for item in (node.values() if isinstance(node, dict) else node))
        level = [item for item in children if isinstance(item, dict | list)]
        count += len(level)
        if not level:
            return schema
        if count > MAX_SCHEMA_BYTES // 2:
            raise ConstraintError(f"the schema has more than {MAX_SCHEMA_BYTES} bytes")
    raise ConstraintError(f"the schema is nested more than {MAX_SCHEMA_NESTING} levels deep")
