"""The data that flows through the engine: tasks in, trajectories out."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rollout.errors import InputError, RolloutError

if TYPE_CHECKING:
    from rollout.constraints import Constraint
    from rollout.constraints.automaton import FinishReason
    from rollout.images import ShownImage

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int]

MAX_GROUP_SIZE = 1_000_000
NO_VERSION = -1  # the version of a context token


class Source(IntEnum):
    CONTEXT = 0
    SAMPLED = 1
    FORCED = 2  # the mask allowed nothing else


def is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


@dataclass(frozen=True)
class Task:
    """A prompt (text, chat messages that may hold images, or token ids) and what its completions must satisfy.

    `budget` is the most tokens in a completion, the end token included. `columns` go to the reward functions.
    """

    prompt: Prompt
    constraint: Constraint | None = None
    budget: int = 256
    id: str | int | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Sampling:
    """Applied in this order, after the mask. Top-k and top-p keep the tokens that tie with the last one."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, Real) or not 1e-6 <= self.temperature < math.inf:
            raise InputError(f"temperature must be at least 1e-6, not {self.temperature!r}; top_k=1 is greedy")
        if self.top_k is not None and not (is_count(self.top_k) and self.top_k < 2**31):
            raise InputError(f"top_k must be a whole number from 1 to 2**31 - 1, or None, not {self.top_k!r}")
        if self.top_p is not None and not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, or None, not {self.top_p!r}")

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or (self.top_p or 1) < 1


@dataclass(frozen=True)
class Turn:
    """The tokens `start` to `stop` of a trajectory: one completion, and what rebuilds its distributions."""

    start: int
    stop: int
    constraint: Constraint
    budget: int
    sampling: Sampling
    finish_reason: FinishReason


@dataclass(frozen=True, eq=False)
class Trajectory:
    """One sample. The arrays are aligned over the prompt and the completion, and belong to this object alone."""

    task_id: str
    sample: int  # its index in its group
    token_ids: NDArray[np.int64]
    logprobs: NDArray[np.float32]  # under the distribution sampled from; 0 on context and forced tokens
    loss_mask: NDArray[np.int8]  # 1 on sampled tokens
    versions: NDArray[np.int32]  # NO_VERSION on context tokens
    prompt_length: int
    text: str  # the completion, without its end token
    finish_reason: FinishReason

    # With the tokenizer, these rebuild the distribution behind each token.
    constraint: Constraint
    budget: int
    end_token_ids: tuple[int, ...]
    sampling: Sampling
    kept: NDArray[np.int32] | None = None  # tokens that top-k or top-p kept; 0 where nothing was sampled

    reward: float | None = None
    rewards: Mapping[str, float | None] = field(default_factory=dict)  # by function, before weights
    error: str | None = None  # why the reward failed
    key: int | None = None  # in the manager's trie, or None if it did not fit

    # An episode has several completions with context between them. `prompt_length` is then where the first of
    # `turns` starts, `finish_reason` and the rewards are the whole episode's, and the rest describes the last turn.
    turns: tuple[Turn, ...] = ()
    info: Mapping[str, Any] = field(default_factory=dict)  # what else is recorded of an episode, as JSON values
    images: tuple[ShownImage, ...] = ()  # in the order of their placeholders in the prompt

    @property
    def spans(self) -> tuple[Turn, ...]:
        """Its completions: the turns of an episode, or the only one."""
        whole = (self.prompt_length, len(self.token_ids))
        return self.turns or (Turn(*whole, self.constraint, self.budget, self.sampling, self.finish_reason),)

    @property
    def oldest_version(self) -> int:
        return int(self.versions[self.versions != NO_VERSION].min())

    @property
    def completion_ids(self) -> NDArray[np.int64]:
        return self.token_ids[self.prompt_length :]

    @property
    def sources(self) -> NDArray[np.int8]:
        """Each token's Source."""
        generated = np.where(self.loss_mask, Source.SAMPLED, Source.FORCED)
        return np.where(self.versions == NO_VERSION, Source.CONTEXT, generated).astype(np.int8)


@dataclass(frozen=True)
class Result:
    """What became of one task: its group of trajectories, or the error that refused it."""

    index: int  # of the task among those given
    task_id: str
    task: Task
    group: list[Trajectory]
    error: RolloutError | None = None

    def accepted(self) -> Result:
        """Itself. If its task was refused, raises the error with the task's id."""
        if self.error:
            raise type(self.error)(f"task {self.task_id}: {self.error}") from self.error.__cause__
        return self


def groups_in_order(results: Iterable[Result]) -> list[list[Trajectory]]:
    """In the order of their tasks. Raises as soon as it reads a task that was refused."""
    return [result.group for result in sorted(map(Result.accepted, results), key=lambda result: result.index)]
