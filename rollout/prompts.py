"""Renders and encodes prompts. Sampled text is never encoded."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from rollout.constraints import Choice, ThinkThenAnswer, ToolCalls
from rollout.constraints import Sequence as Parts
from rollout.errors import InputError
from rollout.images.messages import image_parts
from rollout.types import Task, is_count

# Stands inside a special token's name where that is only text. No valid text has it, as it is a lone surrogate.
_BREAK = "\udfff"
_SURROGATE = re.compile("[\ud800-\udfff]")


def encode_prompt(
    task: Task, tokenizer: Any, vocabulary_size: int, template_options: Mapping[str, Any]
) -> NDArray[np.int64]:
    prompt: Any = task.prompt.tolist() if isinstance(task.prompt, np.ndarray) else task.prompt
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
        raise InputError(f"a prompt is a string, a list of chat messages or a list of token ids, not {prompt!r:.80}")
    if isinstance(prompt, str):
        ids = encode_text(prompt, tokenizer, add_special_tokens=True)
    elif _are_ids(prompt):
        ids = list(prompt)
    else:
        ids = encode_text(render_chat(prompt, tools_of(task.constraint), tokenizer, template_options), tokenizer)
    if not len(ids):
        raise InputError("the prompt has no tokens")
    if max(ids) >= vocabulary_size:
        raise InputError(f"the prompt has token {max(ids)}, but the model has only {vocabulary_size}")
    return np.array(ids, np.int64)


def _are_ids(prompt: Sequence[Any]) -> bool:
    if set(map(type, prompt)) == {int}:  # as in every turn of an episode, where `is_count` would be too slow
        return min(prompt) >= 0
    return all(is_count(token, 0) for token in prompt)


def encode_text(text: str, tokenizer: Any, add_special_tokens: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt has a lone surrogate at character {error.start}") from None
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def encode_escaped(
    text: str, tokenizer: Any, lead: str, at_start: bool = True, add_special_tokens: bool = False
) -> list[int]:
    """The ids of text that may hold what `escape` broke up. `lead` is the name of any special token."""
    ids: list[int] = []
    for piece in text.split(_BREAK):
        # SentencePiece would put a space before the piece, if it took it for the start of a text.
        first = at_start and not ids
        ids += encode_text(piece, tokenizer, add_special_tokens) if first else encode_text(lead + piece, tokenizer)[1:]
    return ids


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True))) or "(?!)")


def escape(value: Any, names: re.Pattern[str]) -> Any:
    """The value with those names broken up in all of its strings, so that they are encoded as text."""
    if isinstance(value, str):
        return names.sub(
            lambda name: name[0][0] + _BREAK + name[0][1:], value if value.isascii() else valid_text(value)
        )
    if isinstance(value, Mapping):
        return {escape(key, names): escape(item, names) for key, item in value.items()}
    return [escape(item, names) for item in value] if isinstance(value, list | tuple) else value


def valid_text(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)


def check_messages(messages: Sequence[Any]) -> None:
    for message in messages:
        if not isinstance(message, Mapping) or "role" not in message or not {"content", "tool_calls"} & set(message):
            raise InputError(f"a chat message has a role and a content, unlike {message!r:.80}")


def render_chat(
    messages: Sequence[Any], tools: Any, tokenizer: Any, options: Mapping[str, Any], with_images: bool = False
) -> str:
    check_messages(messages)
    if not with_images and next(image_parts(messages), None):
        raise InputError("episodes, `rollout serve` and the TRL and verl hooks do not take images")
    if not (tokenizer.chat_template or options.get("chat_template")):
        raise InputError("the tokenizer has no chat template, so the prompt must be a string")
    options = {
        "add_generation_prompt": not options.get("continue_final_message"),
        "tools": tools,
        **options,
    }
    try:
        render = partial(tokenizer.apply_chat_template, tokenize=False, **options)
        if not with_images and any(isinstance(message.get("content"), list) for message in messages):
            messages = messages if _reads_parts(render) else list(map(_joined, messages))
        return render(list(messages))
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"the chat template refused the messages: {error}") from None


def _reads_parts(render: Callable[[list[Any]], str]) -> bool:
    """Whether the template takes a list of parts as content. Most would print it as Python does."""
    try:
        text = render([{"role": "user", "content": [{"type": "text", "text": "Ping?"}]}])
    except (TemplateError, TypeError):
        return False
    return "Ping?" in text and "'Ping?'" not in text


def _joined(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(parts := message.get("content"), list):
        return message
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise ValueError(f"it takes only text, unlike {parts!r:.80}")
    return {**message, "content": "\n".join(part["text"] for part in parts)}


def tools_of(constraint: object) -> list[dict[str, Any]] | None:
    """The definitions of the tools that the constraint can call, which the model must be told about."""
    if isinstance(constraint, ThinkThenAnswer):
        return tools_of(constraint.answer)
    if isinstance(constraint, Parts | Choice):
        parts = constraint.parts if isinstance(constraint, Parts) else constraint.options
        return (
            list({tool["function"]["name"]: tool for part in parts for tool in tools_of(part) or ()}.values()) or None
        )
    return constraint.tools if isinstance(constraint, ToolCalls) else None
