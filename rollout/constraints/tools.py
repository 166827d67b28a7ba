"""Tool calls in the formats that chat models are trained on."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeAlias, cast

from rollout.constraints.automaton import Automaton
from rollout.constraints.base import Constraint, Context
from rollout.constraints.basic import JsonSchema
from rollout.constraints.composition import Part, Until, as_part, containing, part_term
from rollout.constraints.engine.index import Index
from rollout.constraints.languages.determinise import determinise
from rollout.constraints.languages.spelling import spell
from rollout.constraints.languages.syntax import parse
from rollout.constraints.terms import EMPTY, NOTHING, UNBOUNDED, Reserve, Term, alt, repeat, seq, span, text
from rollout.errors import ConstraintError

_OPEN, _CLOSE, _PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
_STRING_OR_BRACE = re.compile(r'"(?:[^"\\]++|\\.)*+"|[{}]')
_KEYS = {"hermes": "arguments", "llama3": "parameters", "json": "arguments"}

ToolFormat: TypeAlias = Literal["hermes", "llama3", "json"]


def tool_definition(tool: dict[str, Any] | Callable[..., Any]) -> dict[str, Any]:
    """An OpenAI-style definition, as chat templates take it, from a definition or a typed function."""
    if callable(tool):
        from pydantic import PydanticUserError, TypeAdapter

        try:
            parameters = TypeAdapter(cast(Any, tool)).json_schema()
        except (PydanticUserError, NameError) as error:
            raise ConstraintError(f"the signature of {tool!r} has no JSON Schema: {error}") from None
        if parameters.get("type") != "object":
            raise ConstraintError(f"{tool!r} must take all of its arguments by name")
        name = getattr(getattr(tool, "func", tool), "__name__", type(tool).__name__)
        function = {"name": name, "description": inspect.getdoc(tool) or "", "parameters": parameters}
    else:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
            raise ConstraintError(f"a tool is a function or a definition with a name, not {tool!r:.80}")
        if unknown := function.keys() - {"type", "name", "description", "parameters", "strict", "return"}:
            raise ConstraintError(
                f"tool {function['name']!r} has the unknown key {min(unknown)!r}; its schema belongs under 'parameters'"
            )
    return {"type": "function", "function": function}


class ToolCalls(Constraint):
    """Calls to the given tools.

    `choice` is "required", "auto" (plain text is valid too), "none" (only plain text is), or the name of the one
    tool to call. With `parallel`, a completion may hold several calls. With `preamble`, which "auto" implies, text may
    come before them in the hermes format.
    """

    kind = "tool_calls"

    def __init__(
        self,
        tools: Iterable[dict[str, Any] | Callable[..., Any]],
        *,
        choice: str | dict[str, Any] = "required",
        parallel: bool = False,
        format: ToolFormat = "hermes",
        preamble: bool = False,
        exact_length: bool = False,
    ) -> None:
        if not isinstance(tools, Iterable) or isinstance(tools, dict) or not isinstance(choice, str | dict):
            raise ConstraintError("ToolCalls takes a list of tools, and a choice that is a string")
        self.tools = [tool_definition(tool) for tool in tools]
        functions = {tool["function"]["name"]: tool["function"] for tool in self.tools}
        if not functions or len(functions) < len(self.tools):
            raise ConstraintError("ToolCalls needs at least one tool, and no two of the same name")
        if format not in ("hermes", "llama3", "json"):
            raise ConstraintError(f"format is 'hermes', 'llama3' or 'json', not {format!r}")
        if choice not in ("auto", "required", "none"):
            name = tool_definition(choice)["function"]["name"] if isinstance(choice, dict) else choice
            if name not in functions:
                raise ConstraintError(f"choice is 'auto', 'required', 'none' or one of {list(functions)}, not {name!r}")
            functions = {name: functions[name]}
        self._schemas = {name: _arguments_schema(function) for name, function in functions.items()}
        self.names = [] if choice == "none" else list(functions)  # of the tools that may be called
        self.optional, self.parallel, self.format = choice in ("auto", "none"), parallel, format
        self.preamble, self._key = preamble or self.optional, _KEYS[format]
        more = {"preamble": True} if preamble else {}
        super().__init__(exact_length, tools=self.tools, choice=choice, parallel=parallel, format=format, **more)

    def term(self, context: Context, follow: frozenset[int]) -> Term:
        named = []
        for name in self.names:
            try:
                arguments = self._schemas[name].term(context, frozenset(b"}"))
            except ConstraintError as error:
                raise ConstraintError(f"tool {name!r}: {error}") from None
            heading = f'{json.dumps(name, ensure_ascii=False)[1:]}, "{self._key}": '
            named.append(seq(text(heading, before=' "'), arguments, text("}")))
        call = seq(text('{"name": "'), alt(named))

        def further(*parts: Term) -> Term:
            return repeat(seq(*parts), 0, UNBOUNDED if self.parallel else 0)

        if self.format == "hermes":
            opening, body = context.literal(_OPEN), seq(text("\n"), call, text("\n"), context.literal(_CLOSE))
            before = Until(_OPEN).term(context, frozenset(b"\n")) if self.preamble else opening
            calls, plain = seq(before, body, further(text("\n"), opening, body)), ~containing(_OPEN)
        elif self.format == "llama3":
            tag = context.literal(_PYTHON_TAG) if _PYTHON_TAG in context.vocabulary.special_tokens else NOTHING
            calls = seq(alt([EMPTY, tag]), call, further(text("; "), call))
            plain = determinise(parse(r"(?s)(?!\s*\{).*")) - containing(_PYTHON_TAG)
        else:
            calls = seq(text("["), call, further(text(", "), call), text("]")) if self.parallel else call
            plain = determinise(parse(r"(?s)(?!\s*[{\[]).*"))
        if not self.optional:
            return calls
        if self.names:  # plain text is no clean stop where the budget kept the model from calling
            context.nearby = max(context.nearby, Automaton(calls, Index.of(context.vocabulary)).min_tokens)
        return alt([calls, span(spell(plain, follow=follow))])

    def parse(self, completion: str) -> tuple[str, list[dict[str, Any]]]:
        """A valid completion's plain text, and its calls as {"name": ..., "arguments": ...}."""
        plain, calls = self.split(completion)
        return plain, [{"name": name, "arguments": json.loads(arguments)} for name, arguments in calls]

    def split(self, completion: str) -> tuple[str, list[tuple[str, str]]]:
        """As `parse`, with each call as its name and the text of its arguments."""
        if (start := self._calls_start(completion)) < 0:
            return completion, []
        calls, depth, opened = [], 0, 0
        strings: list[str] = []  # of the calls themselves, where the name comes last but for the arguments' key
        for mark in _STRING_OR_BRACE.finditer(completion, start):
            depth += (mark[0] == "{") - (mark[0] == "}")
            if depth == 1 and mark[0] == "}":
                calls.append((json.loads(strings[-2]), completion[opened : mark.end()]))
            elif depth == 1:
                strings.append(mark[0])
            elif depth == 2 and mark[0] == "{":
                opened = mark.start()
        return completion[:start], calls

    def plain_start(self, unfinished: str) -> str:
        """The part of an unfinished completion that is plain text however it goes on."""
        if (start := self._calls_start(unfinished)) >= 0:
            return unfinished[:start]
        return before_marker(unfinished, _OPEN if self.format == "hermes" else _PYTHON_TAG)

    def _calls_start(self, completion: str) -> int:
        if self.format == "hermes":
            return completion.find(_OPEN)
        return 0 if completion.startswith(("{", _PYTHON_TAG) if self.format == "llama3" else ("{", "[")) else -1


class Leaving(Constraint):
    """`part`, ended while `tokens` of the budget are still left: the room for what an episode needs after a call."""

    kind = "leaving"

    def __init__(self, part: Part, tokens: int, *, exact_length: bool = False) -> None:
        if type(tokens) is not int or tokens < 0:
            raise ConstraintError(f"tokens is a number from 0, not {tokens!r}")
        self.part, self.tokens = as_part(part), tokens
        super().__init__(exact_length, part=self.part, tokens=tokens)

    def term(self, context: Context, follow: frozenset[int]) -> Term:
        return seq(part_term(self.part, context, follow), Reserve(EMPTY, self.tokens))


def before_marker(unfinished: str, marker: str) -> str:
    """The text without an ending that may yet turn out to be `marker`."""
    held = next((size for size in range(len(marker) - 1, 0, -1) if unfinished.endswith(marker[:size])), 0)
    return unfinished[: len(unfinished) - held]


def write_calls(calls: Iterable[tuple[str, Any]], format: ToolFormat) -> str:
    """Pairs of a name and its arguments, as a model would write them."""
    texts = [json.dumps({"name": name, _KEYS[format]: arguments}, ensure_ascii=False) for name, arguments in calls]
    if format == "hermes":
        return "\n".join(f"{_OPEN}\n{call}\n{_CLOSE}" for call in texts)
    return "; ".join(texts) if format == "llama3" or len(texts) == 1 else f"[{', '.join(texts)}]"


def _arguments_schema(function: dict[str, Any]) -> JsonSchema:
    schema = function.get("parameters") or {"properties": {}}
    if not isinstance(schema, dict):
        raise ConstraintError(f"tool {function['name']!r}: its parameters must be a JSON Schema object")
    schema = {**schema, "type": "object"}
    if "$ref" in schema and "allOf" not in schema:  # up to draft 7, it would hide the type beside it
        schema["allOf"] = [{"$ref": schema.pop("$ref")}]
    return JsonSchema(schema, extra_keys=False)
