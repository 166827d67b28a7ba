"""The rows of SFT and preference exports, in TRL's dataset formats."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
from datasets import Features, Image, Json, List, Value

from rollout.errors import InputError
from rollout.images.messages import as_parts
from rollout.outcomes import Outcome
from rollout.prompts import tools_of
from rollout.runs.rows import Row, image_cells
from rollout.sources import ResultSource
from rollout.types import NO_VERSION, Task, Trajectory

IGNORED = -100  # the label of a token that does not train

_TEXT, _IDS, _NUMBER, _REWARD = Value("string"), List(Value("int32")), Value("int32"), Value("float64")


class NotChatError(Exception):
    """A column has one type, so one prompt that is no chat makes the whole export plain text."""


class HasImagesError(Exception):
    """TRL takes any dataset with an `images` column for a vision model's, so only an export with images has one."""


class Layout:
    """Prompts and answers as chat messages, or else as the text that the model saw and wrote."""

    def __init__(self, source: ResultSource, chat: bool, token_ids: bool, images: bool) -> None:
        self._source, self._chat, self._token_ids = source, chat, token_ids
        self._options = dict(source.template_options)
        # Json, since Arrow would merge differing messages into one struct, and templates would see the nulls.
        self._text = List(Json()) if chat else _TEXT
        self._template = {"tools": _TEXT} if chat else {}
        if chat and self._options:
            self._template["chat_template_kwargs"] = Json()
        if images:
            self._template["images"] = List(Image())

    def example_features(self) -> Features:
        about = {"task_id": _TEXT, "sample": _NUMBER, "reward": _REWARD, "finish_reason": _TEXT}
        ids = dict.fromkeys(("input_ids", "labels") if self._token_ids else (), _IDS)
        return Features(about | dict.fromkeys(("prompt", "completion"), self._text) | self._template | ids)

    def examples(self, task: Task, sample: Outcome) -> Iterator[Row]:
        """A row a trajectory. Without labels nothing could skip an episode's context, so then it is a row a turn."""
        for t in sample.trajectories:
            turns = range(len(t.spans))
            for part in _stretches(t) if self._token_ids else [turns[i : i + 1] for i in turns]:
                prompt, completion = self._split(task, t, part)
                cut = any(t.spans[i].finish_reason == "budget" for i in part)
                row = {"task_id": t.task_id, "sample": t.sample, "reward": sample.reward}
                row |= {"finish_reason": "budget" if cut else "stop", "prompt": prompt, "completion": completion}
                row |= self._template_columns(t)
                if self._token_ids:
                    labels = np.where(t.versions == NO_VERSION, IGNORED, t.token_ids)
                    labels[: t.spans[part[0]].start] = IGNORED
                    stop = t.spans[part[-1]].stop
                    row |= {"input_ids": t.token_ids[:stop], "labels": labels[:stop]}
                yield row

    def pair_features(self) -> Features:
        texts = dict.fromkeys(("prompt", "chosen", "rejected"), self._text)
        about = {"chosen_sample": _NUMBER, "chosen_reward": _REWARD}
        about |= {"rejected_sample": _NUMBER, "rejected_reward": _REWARD}
        ids = dict.fromkeys(("prompt_ids", "chosen_ids", "rejected_ids") if self._token_ids else (), _IDS)
        return Features({"task_id": _TEXT} | texts | about | self._template | ids)

    def pair(self, task: Task, chosen: Outcome, rejected: Outcome) -> Row:
        row: Row = {"task_id": chosen.trajectories[0].task_id}
        for name, sample in (("chosen", chosen), ("rejected", rejected)):
            (t,) = sample.trajectories
            if self._chat and self._token_ids and _uses_tools(t):
                raise NotChatError  # an episode shows what a template omits of tools, and DPOTrainer would not
            row["prompt"], row[name] = self._split(task, t, range(1))
            row |= {f"{name}_sample": t.sample, f"{name}_reward": sample.reward} | self._template_columns(t)
            if self._token_ids:
                (turn,) = t.spans
                row |= {"prompt_ids": t.token_ids[: turn.start], f"{name}_ids": t.token_ids[turn.start : turn.stop]}
        return row

    def _template_columns(self, t: Trajectory) -> Row:
        if t.images and not self._chat:
            raise InputError(f"task {t.task_id} has images, so all of the export's prompts must be chat messages")
        if t.images and "images" not in self._template:
            raise HasImagesError
        if not self._chat:
            return {}
        tools = t.info.get("tools") or tools_of(t.spans[0].constraint)
        columns: Row = {"tools": json.dumps(tools) if tools else None, "images": image_cells(t)}
        return columns | ({"chat_template_kwargs": self._options} if self._options else {})

    def _split(self, task: Task, t: Trajectory, turns: range) -> tuple[Any, Any]:
        """What came before those turns, and the turns themselves with what lies between them."""
        spans = t.spans
        if self._chat:
            messages = self._messages(task, t)
            said = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
            own = t.info.get("turn_messages") or said[-len(spans) :]
            if len(own) < len(spans):
                raise NotChatError
            return messages[: own[turns[0]]], messages[own[turns[0]] : own[turns[-1]] + 1]
        if isinstance(task.prompt, str) and not t.turns:
            return task.prompt, t.text
        start, stop = spans[turns[0]].start, spans[turns[-1]].stop
        stop -= int(t.token_ids[stop - 1] == self._source.tokenizer.eos_token_id)  # TRL adds that one, but no other
        prompt = self._decode(t.token_ids[:start])  # decoded alone, a SentencePiece answer would lose its first space
        return prompt, self._decode(t.token_ids[:stop])[len(prompt) :]

    def _messages(self, task: Task, t: Trajectory) -> list[Any]:
        if "messages" in t.info:
            return list(map(_exact, t.info["messages"]))
        prompt: Sequence[Any] = task.prompt
        if len(t.spans) > 1 or not isinstance(prompt[0], Mapping) or self._options.get("continue_final_message"):
            raise NotChatError
        return [*map(_exact, as_parts(prompt) if t.images else prompt), {"role": "assistant", "content": t.text}]

    def _decode(self, ids: Any) -> str:
        return self._source.tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)


def _stretches(t: Trajectory) -> list[range]:
    """Its turns, parted where a harness wrote an assistant's message, which no completion may hold."""
    starts = [
        turn
        for turn, (before, own) in enumerate(pairwise(t.info.get("turn_messages", ())), 1)
        if any(message["role"] == "assistant" for message in t.info["messages"][before + 1 : own])
    ]
    return [range(*ends) for ends in pairwise([0, *starts, len(t.spans)])]


def _exact(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """`datasets` cannot read a whole number past 64 bits, and rounds others. Such a call's arguments become text."""

    def exact(call: Any) -> Any:
        if not isinstance(arguments := call.get("function", {}).get("arguments"), Mapping):
            return call
        text = json.dumps(arguments, ensure_ascii=False, default=str)
        with suppress(ValueError):
            if Json().decode_example(text) == arguments:
                return call
        return {**call, "function": {**call["function"], "arguments": text}}

    return {**message, "tool_calls": list(map(exact, calls))} if (calls := message.get("tool_calls")) else message


def _uses_tools(t: Trajectory) -> bool:
    messages = t.info.get("messages", ())
    return bool(t.info.get("tools")) or any(
        message["role"] == "tool" or "tool_calls" in message for message in messages
    )
