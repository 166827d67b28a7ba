"""The reachability mask for plain `model.generate`."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessor

from rollout.biases import Biases
from rollout.constraints import Constraint, Cursor, FreeText, Mask, Vocabulary
from rollout.errors import ConstraintError, InputError, RolloutError

_GENERATE = inspect.unwrap(GenerationMixin.generate).__code__


class ReachabilityLogitsProcessor(LogitsProcessor):
    """Masks logits so that every row is valid and ends within its budget.

    `constraint` and `budget` are one for all prompts, or a list with one for each. Give `generate` a
    `max_new_tokens` of at least `self.max_new_tokens`. With `model`, its generation config's end tokens count too.
    """

    def __init__(
        self,
        tokenizer: Any,
        constraint: Constraint | Sequence[Constraint | None] | None,
        budget: int | Sequence[int],
        *,
        model: Any = None,
        end_token_ids: Iterable[int] = (),
    ) -> None:
        constraints = list(constraint) if isinstance(constraint, list | tuple) else [constraint]
        budgets: Any = [budget] if isinstance(budget, Integral) or not isinstance(budget, Iterable) else list(budget)
        prompts = max(len(constraints), len(budgets))
        if {len(constraints), len(budgets)} - {1, prompts} or not prompts:
            raise InputError(f"{len(constraints)} constraints do not match {len(budgets)} budgets")
        if model is not None:
            known = Vocabulary.for_model(tokenizer, model)
            self.vocabulary = Vocabulary.from_tokenizer(tokenizer, [*known.end_token_ids, *end_token_ids], known.size)
        else:
            self.vocabulary = Vocabulary.from_tokenizer(tokenizer, end_token_ids)
        self._starts = []
        for row in range(prompts):
            chosen = constraints[row % len(constraints)]
            try:
                if not isinstance(chosen, Constraint | None):
                    raise InputError(f"{chosen!r:.80} is not a constraint; wrap it in JsonSchema, Regex or Choice")
                self._starts.append((chosen or FreeText()).compile(self.vocabulary).start(budgets[row % len(budgets)]))
            except RolloutError as error:
                raise type(error)(f"row {row}: {error}") from None
        self.max_new_tokens = max(cursor.remaining for cursor in self._starts)
        # A row that has ended gets one end token only, and if possible one at which `generate` stops.
        stops = [] if model is None else np.ravel(model.generation_config.eos_token_id).tolist()
        ends = self.vocabulary.end_token_ids
        end = next(i for i in (*stops, tokenizer.eos_token_id, *ends) if i in ends)
        self._ended, self._pad = Mask(self.vocabulary.size, ids=np.array([end], np.int32)), tokenizer.pad_token_id
        self._biases = Biases()
        self.reset()

    def reset(self) -> None:
        """Takes the next input as new prompts. `generate` needs no reset; a decoding loop of your own may."""
        self._call: object = None
        self._prompts = np.empty((0, 0), np.int64)
        self._latest: dict[tuple[int, bytes], Cursor | None] = {}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        ids, (call, speculative) = input_ids.cpu().numpy(), _current_call()
        if len(ids) % len(self._starts):
            raise InputError(f"{len(ids)} rows cannot be shared among {len(self._starts)} constraints or budgets")
        if scores.shape[1] < self.vocabulary.size:
            raise InputError(
                f"the logits cover {scores.shape[1]} of {self.vocabulary.size} tokens. Pass model= if the tokenizer "
                "is wider than the model. An assistant model must have the same vocabulary."
            )
        if call is not self._call or not np.array_equal(ids[:, : self._prompts.shape[1]], self._prompts):
            self._call, self._prompts, self._latest = call, ids.copy(), {}

        # Beams and returned sequences of one prompt are neighbours. Beams change places, so rows are known by content.
        completions, each = ids[:, self._prompts.shape[1] :], len(ids) // len(self._starts)
        cursors = [self._cursor(row, row // each, tokens, speculative) for row, tokens in enumerate(completions)]
        self._latest = {(row // each, completions[row].tobytes()): cursor for row, cursor in enumerate(cursors)}

        masks = [cursor.mask if cursor else self._ended for cursor in cursors]
        masked = self._biases.stack(masks, scores.shape[1], scores.device)
        over = [row for row, cursor in enumerate(cursors) if cursor is None]
        ended = masked[over]
        masked += scores
        masked[over] = ended
        if stuck := (masked.amax(-1) == -torch.inf).nonzero().flatten().tolist():
            raise ConstraintError(
                f"row {stuck[0]}, new token {completions.shape[1]}: another logits processor has removed all "
                f"{masks[stuck[0]].count} tokens that the constraint and budget allow. "
                "Look for min_new_tokens, no_repeat_ngram_size, bad_words_ids or suppress_tokens."
            )
        return masked.to(scores.dtype)

    def _cursor(self, row: int, prompt: int, tokens: np.ndarray, speculative: bool) -> Cursor | None:
        """The cursor after a row's new tokens, or None if the row has ended or is about to be discarded."""
        key = (prompt, tokens[:-1].tobytes())
        known, unread = (
            (self._latest[key], tokens[-1:]) if len(tokens) and key in self._latest else (self._starts[prompt], tokens)
        )
        if known is None:
            return None
        cursor = known.copy()
        for token in unread.tolist():
            try:
                cursor.advance(token)
            except ConstraintError as error:
                if speculative or (token == self._pad and self._ended.forced in cursor.mask.ids):
                    return None
                raise ConstraintError(
                    f"row {row}: {error}. Did a stopping criterion cut the row, "
                    "or a later logits processor remove all allowed tokens?"
                ) from None
            if cursor.done:
                return None
        return cursor


def _current_call() -> tuple[object, bool]:
    """A mark of the outermost `generate` call under way, and whether it tries tokens that it may discard.

    transformers tells a processor neither. And the ids cannot: a second call's prompt may be the first one's output.
    """
    frame, outermost, speculative = inspect.currentframe(), None, False
    below = ""
    while frame is not None:
        if frame.f_code is _GENERATE:
            outermost, speculative = frame, "beam" in below or "assisted" in below
        below = frame.f_code.co_name
        frame = frame.f_back
    return (outermost.f_locals.setdefault("_reach_rollout_call", object()) if outermost else None), speculative
