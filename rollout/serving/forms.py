"""The form that a request asks of its completions: their constraint, and how their text becomes a message."""

from __future__ import annotations

from typing import Any, NamedTuple

from rollout.agents.planning import Thinking, with_thinking
from rollout.constraints import Choice, Constraint, FreeText, JsonSchema, ThinkThenAnswer, ToolCalls, Vocabulary
from rollout.constraints.tools import ToolFormat, before_marker
from rollout.serving.protocol import ChatRequest

FORM_FIELDS = {"tools", "tool_choice", "parallel_tool_calls", "response_format"}  # all that a form depends on


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[tuple[str, str]]  # names, and arguments as they were sampled


class Form:
    def __init__(self, request: ChatRequest, vocabulary: Vocabulary, tool_format: ToolFormat, thinking: Thinking):
        self._vocabulary, self._thinking, wanted = vocabulary, thinking, request.response_format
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

    def parts(self, text: str) -> Parts:
        """Of a finished completion."""
        reasoning, rest = self._split(text)
        if self._calls is None or (self._either and not self._calls.compile(self._vocabulary).accepts(rest)):
            return Parts(reasoning, rest, [])
        return Parts(reasoning, *self._calls.split(rest))

    def parts_so_far(self, text: str) -> Parts:
        """What of an unfinished completion is sure to start its reasoning and its content."""
        if isinstance(self.constraint, ThinkThenAnswer) and self._thinking is not None:
            opening, delimiter = self._thinking.get("opening", ""), self.constraint.delimiter
            thought, closed, rest = text[len(opening) :].partition(delimiter)
            if not closed or len(rest) < len(self._thinking.get("separator", "")):
                return Parts(thought if closed else before_marker(thought, delimiter), "", [])
        reasoning, rest = self._split(text)
        return Parts(reasoning, "" if self._either else self._calls.plain_start(rest) if self._calls else rest, [])

    def _split(self, text: str) -> tuple[str, str]:
        return self.constraint.split(text) if isinstance(self.constraint, ThinkThenAnswer) else ("", text)
