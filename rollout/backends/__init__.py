"""Backends take tokens and return tokens. They know no text, no reward and no trie."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rollout.constraints import Constraint, Vocabulary
from rollout.constraints.automaton import FinishReason
from rollout.errors import InputError
from rollout.types import Sampling


@dataclass(frozen=True, eq=False)
class Request:
    """One sample for each seed. The constraint compiles, and the budget fits it and the backend."""

    prompt: NDArray[np.int64]
    constraint: Constraint
    budget: int
    sampling: Sampling
    seeds: tuple[int, ...] = ()


@dataclass(frozen=True)
class Sample:
    """A completion, its end token included. Equal samples may be one object."""

    token_ids: list[int]
    logprobs: list[float]
    choices: list[int]  # how many tokens each was drawn from, or 0 if the mask forced it
    finish_reason: FinishReason


class Backend(Protocol):
    tokenizer: Any
    vocabulary: Vocabulary

    @property
    def length_limit(self) -> tuple[int, str]:
        """The most tokens in a prompt and its budget, and what sets that limit."""

    def sample(self, requests: Iterable[Request]) -> Generator[tuple[Request, list[Sample]], None, None]:
        """Yields each request once, with its samples in the order of its seeds. Reads requests as it has room."""

    def update_weights(self, state_dict: Mapping[str, Any] | None) -> None:
        """Takes all of the weights or none, and keeps nothing that the old ones computed."""


def load_backend(name: str, model: Any, **options: Any) -> Backend:
    if name != "transformers":
        raise InputError(f"there is no backend {name!r}; the one available is 'transformers'")
    from rollout.backends.embedded import EmbeddedBackend

    return EmbeddedBackend.from_pretrained(model, **options)
