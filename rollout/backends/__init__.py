"""Backends take tokens and return tokens. They know no text, no reward and no trie."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rollout.constraints import Constraint, Vocabulary
from rollout.constraints.automaton import FinishReason
from rollout.errors import InputError
from rollout.types import Sampling

if TYPE_CHECKING:
    from rollout.images import ShownImage
    from rollout.images.processing import Processor

BACKENDS = {
    "transformers": "rollout.backends.embedded:EmbeddedBackend",
    "vllm": "rollout.backends.vllm.backend:VllmBackend",
    "ray": "rollout.backends.ray.backend:RayBackend",
}


@dataclass(frozen=True, eq=False)
class Request:
    """One sample for each seed. The constraint compiles, and the budget fits it and the backend."""

    prompt: NDArray[np.int64]
    constraint: Constraint
    budget: int
    sampling: Sampling
    seeds: tuple[int, ...] = ()
    route: str = ""  # the task's id, which picks the worker; an episode's turns all have the same
    continues: bool = False  # whether a later prompt may extend the samples, so that their KV is worth keeping
    # Gets a sample's index and its next tokens and logprobs, on the session's thread. A backend may call it for any
    # part of a sample's start, or never. Only the result is final.
    on_tokens: Callable[[int, list[int], list[float]], None] | None = None
    images: tuple[ShownImage, ...] = ()  # in the order of their placeholders in the prompt


@dataclass(frozen=True)
class Sample:
    """A completion, its end token included. Equal samples may be one object."""

    token_ids: list[int]
    logprobs: list[float]
    choices: list[int]  # how many tokens each was drawn from, or 0 if the mask forced it
    versions: list[int]
    finish_reason: FinishReason


# The samples in the order of the seeds, or an error that concerns this request alone.
Finished: TypeAlias = tuple[Request, list[Sample] | BaseException]
Take: TypeAlias = Callable[[], Request | None]  # the next request, or None if there is none now


class Session(Protocol):
    """Requests under way. One thread drives it."""

    def step(self, take: Take) -> list[Finished]:
        """Takes requests as it has room, and works or waits for a moment. Each request is returned once."""

    def cancel(self, request: Request) -> None:
        """Drops a request, if it is under way. After a step has raised, cancelling all makes the session usable."""

    def interrupt(self) -> None:
        """Comes before a weight update. The samples keep their tokens, and go on at the next step with new KV."""


class Backend(Protocol):
    tokenizer: Any
    processor: Processor | None  # None if it takes no images
    vocabulary: Vocabulary
    version: int

    @property
    def length_limit(self) -> tuple[int, str]:
        """The most tokens in a prompt and its budget, and what sets that limit."""

    def check_sampling(self, sampling: Sampling) -> None:
        """Raises InputError if it cannot sample so and report exact logprobs."""

    def session(self, snapshot: bool = False) -> AbstractContextManager[Session]:
        """One at a time. With `snapshot`, changes to a shared model reach it only through `update_weights`."""

    def update_weights(self, state_dict: Mapping[str, Any] | None, version: int) -> None:
        """Takes all of the weights or none, and keeps nothing that the old ones computed."""

    def close(self) -> None:
        """Frees the processes and connections that it holds."""


def load_backend(name: str, model: Any, **options: Any) -> Backend:
    if name not in BACKENDS:
        raise InputError(f"there is no backend {name!r}; choose one of {', '.join(BACKENDS)}")
    try:
        kind = pkgutil.resolve_name(BACKENDS[name])
    except ModuleNotFoundError as error:
        raise InputError(f"the {name} backend needs the `{name}` extra of reach-rollout: {error}") from None
    return kind.from_pretrained(model, **options)
