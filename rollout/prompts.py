"""Encodes a task's prompt. This is the only text that is ever encoded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from rollout.constraints import Choice, Constraint, ThinkThenAnswer, ToolCalls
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
        ids = _encode(prompt, tokenizer, add_special_tokens=True)
    elif all(is_count(token, 0) for token in prompt):
        ids = prompt
    else:
        ids = _encode(
            _render(prompt, task.constraint, tokenizer, template_options), tokenizer, add_special_tokens=False
        )
    if not len(ids):
        raise InputError("the prompt has no tokens")
    if max(ids) >= vocabulary_size:
        raise InputError(f"the prompt has token {max(ids)}, but the model has only {vocabulary_size}")
    return np.array(ids, np.int64)


def _encode(text: str, tokenizer: Any, add_special_tokens: bool) -> Any:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt has a lone surrogate at character {error.start}") from None
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def _render(messages: Sequence[Any], constraint: Constraint | None, tokenizer: Any, options: Mapping[str, Any]) -> Any:
    for message in messages:
        if not isinstance(message, Mapping) or "role" not in message or not {"content", "tool_calls"} & set(message):
            raise InputError(f"a chat message has a role and a content, unlike {message!r:.80}")
    if not tokenizer.chat_template:
        raise InputError("the tokenizer has no chat template, so the prompt must be a string")
    options = {
        "add_generation_prompt": not options.get("continue_final_message"),
        "tools": _tools(constraint),
        **options,
    }
    try:
        return tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"the chat template refused the messages: {error}") from None


def _tools(constraint: object) -> list[dict[str, Any]] | None:
    """The definitions of the tools that the constraint can call, which the model must be told about."""
    if isinstance(constraint, ThinkThenAnswer):
        return _tools(constraint.answer)
    if isinstance(constraint, Parts | Choice):
        parts = constraint.parts if isinstance(constraint, Parts) else constraint.options
        return list({tool["function"]["name"]: tool for part in parts for tool in _tools(part) or ()}.values()) or None
    return constraint.tools if isinstance(constraint, ToolCalls) else None
