"""Trusts nothing that vLLM returns: the probe at start-up, and the check of every result."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from pathlib import Path

import torch

from rollout.backends import Sample
from rollout.backends.vllm.engines import MINUS_INFINITY, Completion, Engine, RefusedError
from rollout.backends.vllm.params import request_fields
from rollout.backends.vllm.prompts import Prompt
from rollout.constraints import Cursor, Regex, Vocabulary
from rollout.errors import BackendError, ConstraintError
from rollout.models import model_class
from rollout.types import Sampling
from rollout.vllm_plugin import NEWEST, OLDEST

_MAX_RELOAD_GAP = 0.3  # far above the rounding of 16-bit types


async def probe(engine: Engine, vocabulary: Vocabulary) -> None:
    """Asks for the likeliest digit. Only the mask gives a digit, and only processed logprobs make it certain."""
    digit = Regex("[0-9]")
    automaton = digit.compile(vocabulary)
    prompt, budget = Prompt(automaton.shortest()[:1]), automaton.min_tokens

    async def ask(**spec: None) -> Completion:
        fields = request_fields(digit, budget, vocabulary, Sampling(top_p=1e-3), **spec)
        reply = await engine.generate(prompt, fields | {"logprobs": 16, "seed": 0, "detokenize": False})
        if reply.finish_reason == "error":
            raise RefusedError("the request failed")
        return reply

    try:
        reply = await ask(fingerprint=None)
    except RefusedError as error:
        raise BackendError(f"vLLM refused the probe, and its log says why: {error}") from None
    if len(reply.token_ids) != budget or not automaton.accepts(vocabulary.text(reply.token_ids)):
        releases = " to ".join(".".join(map(str, release)) for release in (OLDEST, NEWEST))
        raise BackendError(
            f"vLLM did not apply the mask. Install reach-rollout beside vLLM ({releases}), give the engine the "
            "model's tokenizer, and if VLLM_PLUGINS is set, add reach_rollout to it"
        )
    # Tokens that tie with the likeliest may be kept too, and then share its probability.
    kept, logprob = reply.kept[0], reply.logprobs[0]
    if kept >= automaton.start(budget).mask.count or abs(logprob + math.log(kept or 1)) > 1e-3:
        raise BackendError(
            "vLLM's logprobs are not those sampled from; start it with --logprobs-mode processed_logprobs"
        )
    try:
        await ask()
    except RefusedError:
        raise BackendError(
            "vLLM would build other masks than this process: it has another tokenizer, or another release of "
            "reach-rollout"
        ) from None


async def check_reload(engine: Engine, vocabulary: Vocabulary, model_type: str, path: Path) -> None:
    """Compares the engine with transformers on a checkpoint that it has reloaded. vLLM's reload can go wrong unseen."""
    text = Regex("([a-z]+ ){4,}")
    automaton = text.compile(vocabulary)
    prompt, budget = automaton.shortest()[:-1], automaton.min_tokens + 8
    fields = request_fields(text, budget, vocabulary, Sampling()) | {"seed": 0, "detokenize": False}
    reply = await engine.generate(Prompt(prompt), fields)

    @torch.no_grad()
    def gap() -> float:
        model = model_class(model_type).from_pretrained(path)
        rows = model(torch.tensor([prompt + reply.token_ids])).logits[0, len(prompt) - 1 :].float()
        cursor, gaps = automaton.start(budget), [0.0]
        for token, logprob, row in zip(reply.token_ids, reply.logprobs, rows, strict=False):
            gaps.append(abs(logprob - float(row[token] - row[torch.from_numpy(cursor.allowed())].logsumexp(0))))
            cursor.advance(token)
        return sum(gaps) / len(gaps)

    if not (found := await asyncio.to_thread(gap)) < _MAX_RELOAD_GAP:
        raise BackendError(
            f"after reloading, vLLM's logprobs differ from transformers' by {found:.2g} on average, so this build "
            "cannot update this model; start it again from a saved checkpoint"
        )


def checked_sample(
    start: Cursor, forced: list[int], reply: Completion, versions: Sequence[int], listed: bool
) -> Sample:
    """`start` is the cursor after the `forced` tokens. `listed` is whether the reply lists all that top-k kept."""
    if not len(reply.token_ids) == len(reply.logprobs) == len(versions):
        raise BackendError("vLLM did not return a logprob and a weight version for each token")
    cursor, logprobs, choices = start.copy(), [0.0] * len(forced), [0] * len(forced)
    for token, logprob, kept in zip(reply.token_ids, reply.logprobs, reply.kept, strict=True):
        count = cursor.mask.count
        try:
            cursor.advance(token)
        except ConstraintError as error:
            raise BackendError(f"vLLM broke the constraint: {error}") from None
        if not (-1e-4 if count == 1 else MINUS_INFINITY) < logprob < 1e-4:
            raise BackendError(f"vLLM gave the logprob {logprob} to a token that was one of {count} allowed")
        logprobs.append(0.0 if count == 1 else logprob)
        choices.append(0 if count == 1 else kept if listed else count)
    if cursor.finish_reason is None:
        raise BackendError(f"vLLM ended a completion early ({reply.finish_reason}); its log says why")
    whole = [*versions[:1]] * len(forced) + list(versions)
    return Sample(forced + reply.token_ids, logprobs, choices, whole, cursor.finish_reason)
