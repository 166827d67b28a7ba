"""Turns a backend's samples into trajectories, and keeps trajectories in the trie."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np

from rollout.backends import Request, Sample
from rollout.constraints import Vocabulary
from rollout.errors import TrieFullError
from rollout.trie import Stored, TrajectoryTrie
from rollout.types import NO_VERSION, Result, Trajectory

_NOTED = tuple(field.name for field in fields(Trajectory) if field.name not in (*Stored._fields, "key"))

logger = logging.getLogger(__name__)


def to_trajectory(task_id: str, index: int, request: Request, sample: Sample, vocabulary: Vocabulary) -> Trajectory:
    context = len(request.prompt)

    def whole(values: Any, dtype: Any, fill: int = 0) -> Any:
        array = np.full(context + len(sample.token_ids), fill, dtype)
        array[context:] = values
        return array

    return Trajectory(
        task_id=task_id,
        sample=index,
        token_ids=np.concatenate([request.prompt, sample.token_ids], dtype=np.int64),
        logprobs=whole(sample.logprobs, np.float32),
        loss_mask=whole(np.array(sample.choices) > 0, np.int8),
        versions=whole(sample.versions, np.int32, NO_VERSION),
        prompt_length=context,
        text=vocabulary.text(sample.token_ids),
        finish_reason=sample.finish_reason,
        constraint=request.constraint,
        budget=request.budget,
        end_token_ids=vocabulary.end_token_ids,
        sampling=request.sampling,
        kept=whole(sample.choices, np.int32) if request.sampling.truncates else None,
        images=request.images,
    )


def record(trie: TrajectoryTrie, result: Result) -> Result:
    """Inserts the group, with all that `recorded` needs to give it back. The trajectories get their keys."""
    header, group = replace(result, group=[]), []
    for t in result.group:
        note = (header, *(getattr(t, name) for name in _NOTED))
        try:
            key = trie.insert(t.token_ids, t.logprobs, t.loss_mask, t.versions, note=note, images=t.images)
            group.append(replace(t, key=key))
        except TrieFullError as error:
            logger.warning("task %s is delivered, but not recorded: %s", t.task_id, error)
            group.append(t)
    return replace(result, group=group)


def recorded(trie: TrajectoryTrie) -> Iterator[Result]:
    """The groups that `record` inserted, the oldest first, each with those of its trajectories that are left."""
    groups: dict[int, tuple[Result, list[tuple[int, Any]]]] = {}
    for key in trie.keys():  # noqa: SIM118
        try:
            note = trie.note(key)
        except KeyError:  # another thread has collected it
            continue
        if isinstance(note, tuple) and note and isinstance(note[0], Result):
            groups.setdefault(id(note[0]), (note[0], []))[1].append((key, note[1:]))
    for header, members in groups.values():
        group = []
        for key, values in members:
            try:
                group.append(Trajectory(**trie.get(key)._asdict(), **dict(zip(_NOTED, values, strict=True)), key=key))
            except KeyError:
                continue
        if group:
            yield replace(header, group=group)
