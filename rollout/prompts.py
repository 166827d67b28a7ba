"""Renders and encodes prompts. Sampled text is never encoded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from rollout.constraints import Choice, ThinkThenAnswer, ToolCalls
from rollout.constraints import Sequence as Parts
from rollout.errors import InputError
from rollout.types import Task, is_count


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


def check_messages(messages: Sequence[Any]) -> None:
    for message in messages:
        if not isinstance(message, Mapping) or "role" not in message or not {"content", "tool_calls"} & set(message):
            raise InputError(f"a chat message has a role and a content, unlike {message!r:.80}")


def render_chat(messages: Sequence[Any], tools: Any, tokenizer: Any, options: Mapping[str, Any]) -> str:
    check_messages(messages)
    if not tokenizer.chat_template:
        raise InputError("the tokenizer has no chat template, so the prompt must be a string")
    options = {
        "add_generation_prompt": not options.get("continue_final_message"),
        "tools": tools,
        **options,
    }
    try:
        return tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"the chat template refused the messages: {error}") from None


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
