"""A cursor in the shape of vLLM's StructuredOutputGrammar. It runs in the engine's scheduler."""

from __future__ import annotations

import json
import logging
from collections import deque
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from rollout.backends.vllm.params import fingerprint
from rollout.constraints import Constraint, Cursor, Vocabulary
from rollout.errors import BudgetError, ConstraintError, InputError, ModelError

_MAX_ROLLBACK = 256  # vLLM takes back only the draft tokens of one step
_KEYS = {"constraint", "budget", "prompt_length", "fingerprint"}

_constraint = lru_cache(maxsize=256)(Constraint.from_json)  # a group's requests come one by one


class ReachGrammar(StructuredOutputGrammar):  # type: ignore[misc]
    """It sees only accepted tokens, so preemption and async scheduling do not concern it."""

    def __init__(self, start: Cursor, end_token_ids: tuple[int, ...]) -> None:
        self._start, self.end_token_ids = start, end_token_ids
        self.reset()

    @classmethod
    def parse(
        cls, spec: str, tokenizer: Any, width: int, stops: set[int], prompt: Sequence[int] | None, room: int
    ) -> ReachGrammar:
        """`spec` is a request's argument, and `room` the most tokens that vLLM will let it generate."""
        arguments = json.loads(spec)
        if not isinstance(arguments, dict) or "constraint" not in arguments or arguments.keys() - _KEYS:
            raise InputError(f"the argument must be a JSON object with a constraint, and only the keys {sorted(_KEYS)}")
        vocabulary = Vocabulary.from_tokenizer(tokenizer, stops, width)
        if arguments.get("fingerprint") not in (None, fingerprint(vocabulary)):
            raise ModelError("the client has another tokenizer or another release of reach-rollout")
        written = prompt[arguments.get("prompt_length", len(prompt)) :] if prompt else ()
        described = arguments["constraint"]
        automaton = _constraint(described if isinstance(described, str) else json.dumps(described)).compile(vocabulary)
        cursor = automaton.replay(written, arguments.get("budget", len(written) + room))
        if cursor.done or cursor.remaining > room:
            raise BudgetError(f"{cursor.remaining} tokens of the budget are left, and vLLM allows {room}")
        return cls(cursor, vocabulary.end_token_ids)

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        cursors = self._follow(tokens)
        accepted = len(cursors) == len(tokens)
        if accepted:
            self._history.extend(cursors)
        return accepted

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return tokens[: len(self._follow(tokens))]

    def rollback(self, num_tokens: int) -> None:
        for _ in range(num_tokens):
            self._history.pop()

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        bitmask.numpy()[batch_index] = self._history[-1].mask.bits.view(np.int32)

    def is_terminated(self) -> bool:
        return self._history[-1].done

    def reset(self) -> None:
        self._history = deque([self._start], _MAX_ROLLBACK + 1)

    def _follow(self, tokens: Iterable[int]) -> list[Cursor]:
        """The cursor after each token, up to the first that is not allowed."""
        cursors = [self._history[-1]]
        for token in tokens:
            cursor = cursors[-1].copy()
            try:
                cursor.advance(token)
            except ConstraintError:
                break
            except Exception:  # raising here would stop the engine, and everyone's requests with it
                logging.getLogger("vllm").exception("reach-rollout cannot go on with a request")
                break
            cursors.append(cursor)
        return cursors[1:]
