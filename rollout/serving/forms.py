"""The form that a request asks of its completions: their constraint, and how their text becomes a message."""

from __future__ import annotations

from typing import Any

from rollout.agents.planning import Thinking, with_thinking
from rollout.agents.turns import Parts, split_thinking
from rollout.constraints import Choice, Constraint, FreeText, JsonSchema, ThinkThenAnswer, ToolCalls, Vocabulary
from rollout.constraints.tools import ToolFormat, before_marker
from rollout.serving.protocol import ChatRequest

FORM_FIELDS = {"tools", "tool_choice", "parallel_tool_calls", "response_format"}  # all that a form depends on


class Form:
    def __init__(self, request: ChatRequest, vocabulary: Vocabulary, tool_format: ToolFormat, thinking: Thinking):
        self._vocabulary, self._thinking, wanted = vocabulary, thinking, request.response_format
        self.key = request.model_dump_json(include=FORM_FIELDS)
        self.tools = [tool.model_dump() for tool in request.tools]
        answer: Constraint | None = None
        if wanted.type != "text":
            answer = JsonSchema(wanted.json_schema.document if wanted.type == "json_schema" else {"type": "object"})
        choice: Any = request.tool_choice if isinstance(request.tool_choice, str) else request.tool_choice.model_dump()
        self._calls, self._either = None, False  # with `_either`, a completion is calls or else a JSON answer
        if self.tools and not (answer and choice == "none"):
            self._either = answer is not None and choice == "auto"
            self._calls = ToolCalls(
                self.tools,
                choice="required" if self._either else choice,
                parallel=request.parallel_tool_calls and isinstance(choice, str),
                format=tool_format,
            )
        bare = Choice([self._calls, answer]) if self._either else self._calls or answer or FreeText()  # type: ignore[list-item]
        self.constraint = with_thinking(bare, thinking)
        self.constraint.compile(vocabulary)
        self._is_call = self._calls.compile(vocabulary).accepts if self._calls and self._either else None

    def parts(self, text: str) -> Parts:
        """Of a finished completion."""
        parts = split_thinking(text, self._thinking)
        if self._calls is None or (self._is_call and not self._is_call(parts.content)):
            return parts
        return parts.with_calls(self._calls)

    def parts_so_far(self, text: str) -> Parts:
        """What of an unfinished completion is sure to start its reasoning and its content."""
        if isinstance(self.constraint, ThinkThenAnswer) and self._thinking is not None:
            opening, delimiter = self._thinking.get("opening", ""), self.constraint.delimiter
            thought, closed, rest = text[len(opening) :].partition(delimiter)
            if not closed or len(rest) < len(self._thinking.get("separator", "")):
                return Parts(thought if closed else before_marker(thought, delimiter), "", [])
        reasoning, rest, _ = split_thinking(text, self._thinking)
        return Parts(reasoning, "" if self._either else self._calls.plain_start(rest) if self._calls else rest, [])
