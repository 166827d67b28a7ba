"""Rebuilds the sampler's distributions from constraint, budget and tokens, and scores the tokens under them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollout.biases import Biases, narrow_bias, union_columns
from rollout.constraints import Mask, Vocabulary
from rollout.devices import to_device
from rollout.errors import ConstraintError, RolloutError
from rollout.models import NARROW
from rollout.types import Trajectory

MAX_LOGITS = 1 << 24  # held at once, in the forward pass and in the backward pass

# From hidden states and the wanted token ids, or None for all, to logits.
Project = Callable[[Tensor, Tensor | None], Tensor]


class Pick(NamedTuple):
    """One sampled token, and what made its distribution."""

    place: int  # of the hidden state that predicts it
    mask: Mask
    temperature: float
    kept: int  # by top-k or top-p, or 0 without them
    token: int


def rebuild_picks(trajectory: Trajectory, tokenizer: Any, width: int, places: Sequence[int]) -> list[Pick]:
    """A Pick for each sampled token. `places[i]` is where the hidden state at position i is."""
    picks, t = [], trajectory
    try:
        vocabulary = Vocabulary.from_tokenizer(tokenizer, t.end_token_ids, width)
        if vocabulary.end_token_ids != t.end_token_ids:
            raise ConstraintError(
                f"it was sampled with the end tokens {t.end_token_ids}, not {vocabulary.end_token_ids}"
            )
        sampled, kept = t.loss_mask.tolist(), [0] * len(t.token_ids) if t.kept is None else t.kept.tolist()
        for turn in t.spans:
            cursor = turn.constraint.compile(vocabulary).start(turn.budget)
            for at, token in enumerate(t.token_ids[turn.start : turn.stop].tolist(), turn.start):
                if cursor.done:
                    raise ConstraintError(f"it goes on after its end at position {at}, as an episode without its turns")
                mask = cursor.mask
                cursor.advance(token)
                if sampled[at]:
                    if mask.count == 1:
                        raise ConstraintError(f"position {at} was sampled, but its rebuilt mask has one token")
                    picks.append(Pick(places[at - 1], mask, turn.sampling.temperature, kept[at], token))
        if len(picks) != sum(sampled):
            raise ConstraintError("its loss mask has a 1 outside its turns")
    except RolloutError as error:
        where = f"task {t.task_id}, sample {t.sample}"
        raise ConstraintError(f"{where} does not fit its rebuilt masks: {error}. Is this its tokenizer?") from None
    return picks


def score(picks: list[Pick], hidden: Tensor, project: Project, entropy: bool) -> Tensor:
    """[pick, 2]: each one's logprob, and its distribution's entropy or 0. `hidden` is [place, channel]."""
    # Samples with one prefix share one distribution, unless truncation makes it depend on the token.
    rows: dict[Pick, list[int]] = {}
    for index, pick in enumerate(picks):
        rows.setdefault(pick if pick.kept else pick._replace(token=-1), []).append(index)
    narrow = [row for row in rows if row.mask.count <= NARROW]
    wide = [row for row in rows if row.mask.count > NARROW]
    chunks = []
    for part, columns in ((narrow, union_columns([row.mask for row in narrow]) if narrow else None), (wide, None)):
        if part:
            size = max(MAX_LOGITS // (part[0].mask.size if columns is None else len(columns)), 1)
            chunks += [(part[start : start + size], columns) for start in range(0, len(part), size)]

    biases, results, order = Biases(), [], []
    states = hidden[[row.place for part, _ in chunks for row in part]].split([len(part) for part, _ in chunks])
    for (part, columns), state in zip(chunks, states, strict=True):
        members = [(number, index) for number, row in enumerate(part) for index in rows[row]]
        tokens = np.array([picks[index].token for _, index in members])
        wanted = ([number for number, _ in members], tokens if columns is None else columns.searchsorted(tokens))
        arguments = (state, part, columns, wanted, project, biases, entropy)
        recompute = len(chunks) > 2 and torch.is_grad_enabled()
        results.append(
            checkpoint(_score_rows, *arguments, use_reentrant=False) if recompute else _score_rows(*arguments)
        )
        order += [index for _, index in members]
    return torch.cat(results)[np.argsort(order)]


def _score_rows(
    hidden: Tensor, rows: list[Pick], columns: Any, wanted: Any, project: Project, biases: Biases, entropy: bool
) -> Tensor:
    device, masks = hidden.device, [row.mask for row in rows]
    logits = project(hidden, None if columns is None else to_device(columns, device))
    device, width = logits.device, logits.shape[1]
    bias = biases.stack(masks, width, device) if columns is None else narrow_bias(masks, columns, width, device)
    scores = bias.addcdiv_(logits.float(), to_device(np.array([[row.temperature] for row in rows], np.float32), device))
    if any(row.kept for row in rows):
        scores = scores.masked_fill(_dropped(scores.detach(), [row.kept for row in rows], wanted), -torch.inf)
    logprobs = scores.log_softmax(-1)
    picked = logprobs[wanted]
    if not entropy:
        return torch.stack([picked, torch.zeros_like(picked)], 1)
    entropies = -(logprobs.exp() * logprobs.clamp_min(-1e4)).sum(-1)  # masked tokens add 0, and no NaN
    return torch.stack([picked, entropies[wanted[0]]], 1)


def _dropped(scores: Tensor, kept: list[int], wanted: Any) -> Tensor:
    """All but the `kept` likeliest tokens of each row. The sampled one stays, however the weights have moved."""
    ranking, counts = scores.clone(), to_device(np.array(kept), scores.device)[:, None]
    ranking[wanted] = torch.inf
    top = ranking.topk(max(kept)).indices
    dropped = torch.ones_like(scores, dtype=torch.bool)
    dropped.scatter_(1, top, torch.arange(top.shape[1], device=scores.device) >= counts)
    return dropped & (counts > 0)
