"""A chat with tools, as one model's template renders it and its tokenizer encodes it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from pydantic_core import from_json

from rollout.constraints import Vocabulary
from rollout.constraints.tools import ToolFormat, write_calls
from rollout.errors import InputError, ModelError
from rollout.prompts import any_of, encode_escaped, escape, render_chat

Message: TypeAlias = Mapping[str, Any]  # as chat templates take it: a call's arguments are an object, not JSON text
Tools: TypeAlias = Sequence[Mapping[str, Any]] | None

_ASKED, _SAID = {"role": "user", "content": "Ping?"}, {"role": "assistant", "content": "Pong!"}


def call_message(content: str, calls: Iterable[tuple[str, str, Any]]) -> dict[str, Any]:
    """An assistant's message, from its text and the id, name and arguments of each call."""
    made = [{"id": id_, "type": "function", "function": {"name": name, "arguments": args}} for id_, name, args in calls]
    return {"role": "assistant", "content": content} | ({"tool_calls": made} if made else {})


def read_arguments(text: str) -> Any:
    """A call's arguments. They stay text where Python cannot hold them, as with a number of 5,000 digits."""
    try:
        json.dumps(arguments := from_json(text), allow_nan=False)
    except ValueError:
        return text
    return arguments


class _Written(dict[str, Any]):
    """A turn of the model whose text is escaped already: the special tokens' names left in it were sampled as such."""


class ChatFormat:
    """Whatever the template leaves out (the tools, the calls or their results) is put into the messages' text."""

    def __init__(
        self, tokenizer: Any, vocabulary: Vocabulary, options: Mapping[str, Any], tool_format: ToolFormat = "hermes"
    ) -> None:
        if not tokenizer.chat_template:
            raise ModelError("episodes need a tokenizer with a chat template")
        self._tokenizer, self._options, self.tool_format = tokenizer, options, tool_format
        self._vocabulary = vocabulary
        ends = [vocabulary.spelling(token).decode() for token in vocabulary.end_token_ids]
        self._end = max(ends, key=len)
        plain = render_chat([_ASKED, _SAID, _ASKED], None, tokenizer, options)
        if "Ping?" not in plain:
            raise ModelError("the chat template drops a content that is a string, so episodes cannot use it")
        self._closer = re.compile(rf"\s*(?:{any_of(ends).pattern})")
        if not self._closer.match(plain.partition("Pong!")[2]):
            self._closer = re.compile("")
        self._names = any_of(vocabulary.special_tokens | vocabulary.image_tokens)
        tool = {"name": "zq_tool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
        result = {"role": "tool", "content": "zq_result", "tool_call_id": "a00000000", "name": "a"}
        self._shows_tools = self._shows("zq_tool", [_ASKED], [{"type": "function", "function": tool}])
        called = call_message("", [("a00000000", "zq_tool", {})])
        self._shows_calls = self._shows("zq_tool", [_ASKED, called])
        # Two rounds, since some templates count the turns between a user's messages, all but those with `tool_calls`.
        as_written, as_parsed = (self._shows("zq_result", [_ASKED, *[turn, result] * 2]) for turn in (_SAID, called))
        self._needs_calls = self._shows_calls and as_parsed and not as_written
        self._shows_results = as_written or self._needs_calls

    def render(self, messages: Sequence[Message], tools: Tools) -> str:
        """The text up to the assistant's next turn. Only `encode` may encode it."""
        shown: list[dict[str, Any]] = []
        tools = escape(tools, self._names)
        for before, original in zip([{}, *messages], messages, strict=False):
            message = dict(original) if isinstance(original, _Written) else escape(original, self._names)
            if not self._shows_calls and (calls := message.pop("tool_calls", None)):
                pairs = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
                message["content"] = (message.get("content") or "") + write_calls(pairs, self.tool_format)
            if not self._shows_results and message["role"] == "tool":
                earlier = shown.pop()["content"] + "\n" if before.get("role") == "tool" else ""
                content = f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"
                message = {"role": "user", "content": content}
            shown.append(message)
        if tools and not self._shows_tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            example = write_calls([("...", {})], self.tool_format)
            manual = f"You can call these tools:\n{listed}\nWrite a call like this:\n{example}"
            shown[0]["content"] = f"{manual}\n\n{shown[0].get('content') or ''}"
        return render_chat(shown, tools or None, self._tokenizer, self._options)

    def shown(self, message: Message, token_ids: Sequence[int]) -> Message:
        """A sampled turn for `render`: as it was written, or as `message` where the template insists on its calls."""
        if self._needs_calls and "tool_calls" in message:
            return message
        return _Written(role="assistant", content=self.as_rendered(token_ids))

    def as_rendered(self, token_ids: Sequence[int]) -> str:
        """A completion's text as `render` gives it, if the template leaves it alone."""
        vocabulary, pieces = self._vocabulary, []
        for is_text, run in groupby(token_ids[:-1], lambda token: bool(vocabulary.tokens[token])):
            text = b"".join(map(vocabulary.spelling, run)).decode(errors="replace")
            pieces.append(escape(text, self._names) if is_text else text)
        return "".join(pieces)

    def after_turn(self, text: str, at: int) -> int | None:
        """Where the text goes on after the end token at `at`, or None if no turn ends there."""
        return closer.end() if (closer := self._closer.match(text, at)) else None

    def between_turns(self, message: Message) -> str:
        """What the template puts between an assistant's end token and its next turn, around this message."""
        text = self.render([_ASKED, _SAID, message], None).partition("Pong!")[2]
        return text[self.after_turn(text, 0) :]

    def encode(self, text: str, at_start: bool) -> list[int]:
        """The ids of rendered text, which starts the chat or follows an end token."""
        return encode_escaped(text, self._tokenizer, self._end, at_start)

    def _shows(self, word: str, messages: list[Any], tools: Tools = None) -> bool:
        try:
            return word in render_chat(messages, tools, self._tokenizer, self._options)
        except InputError:
            return False
