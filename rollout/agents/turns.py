"""Reads a model's turn: its thinking, its plain text and its calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from rollout.agents.chat import call_message, read_arguments
from rollout.agents.planning import Thinking
from rollout.constraints import ThinkThenAnswer, ToolCalls


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[tuple[str, str]]  # names, and arguments as they were sampled

    def with_calls(self, action: ToolCalls) -> Parts:
        """With the calls taken out of the content."""
        return Parts(self.reasoning, *action.split(self.content))

    def message(self, call_ids: Sequence[str]) -> dict[str, Any]:
        calls = [(id_, name, read_arguments(text)) for id_, (name, text) in zip(call_ids, self.calls, strict=True)]
        return call_message(self.content, calls) | ({"reasoning_content": self.reasoning} if self.reasoning else {})


def split_thinking(text: str, thinking: Thinking) -> Parts:
    return Parts(*(("", text) if thinking is None else ThinkThenAnswer("", **thinking).split(text)), [])
