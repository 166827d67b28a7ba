"""Describes a constrained request to vLLM."""

from __future__ import annotations

import json
from functools import lru_cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from rollout.constraints import Constraint, Vocabulary
from rollout.errors import InputError
from rollout.hashing import stable_hash
from rollout.tokenizing import tokens_digest
from rollout.types import Sampling
from rollout.vllm_plugin import ARGUMENT

if TYPE_CHECKING:
    from vllm import SamplingParams

# vLLM asks for a grammar only if a request has structured outputs. Without the plugin, the model says this.
PLACEHOLDER = "The reach-rollout plugin is not loaded."
TEMPERATURES = (0.01, 2.0)  # vLLM raises a lower one in silence, and refuses a higher one


@lru_cache(maxsize=8)
def fingerprint(vocabulary: Vocabulary) -> int:
    """Equal in two processes only if they build the same masks."""
    return stable_hash(version("reach-rollout"), tokens_digest(vocabulary), *vocabulary.end_token_ids)


def check_sampling(sampling: Sampling) -> None:
    if not TEMPERATURES[0] <= sampling.temperature <= TEMPERATURES[1]:
        raise InputError(f"vLLM takes temperatures in {list(TEMPERATURES)}, not {sampling.temperature}")
    if sampling.truncates and sampling.top_k is None:
        raise InputError("on vLLM, top_p needs a top_k too, so that the engine can report how many tokens it kept")


def request_fields(
    constraint: Constraint, budget: int, vocabulary: Vocabulary, sampling: Sampling, **spec: int | None
) -> dict[str, Any]:
    """SamplingParams as JSON values. It names all that a model's generation config could otherwise change."""
    fields = {
        "temperature": float(sampling.temperature),
        "top_k": min(int(sampling.top_k or 0), vocabulary.size),
        "top_p": float(sampling.top_p or 1),
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "logprobs": 0,
        "ignore_eos": True,
        "stop_token_ids": list(vocabulary.end_token_ids),
    }
    return _constrained(fields, constraint, budget, {"budget": budget, "fingerprint": fingerprint(vocabulary), **spec})


def _constrained(fields: dict[str, Any], constraint: Constraint, budget: int, spec: dict[str, Any]) -> dict[str, Any]:
    """The fields, with those that turn the plugin on."""
    extra = {**(fields.get("extra_args") or {}), ARGUMENT: json.dumps({"constraint": constraint.to_json(), **spec})}
    return fields | {"max_tokens": budget, "structured_outputs": {"choice": [PLACEHOLDER]}, "extra_args": extra}


def to_params(fields: dict[str, Any]) -> SamplingParams:
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    return SamplingParams(**fields | {"structured_outputs": StructuredOutputsParams(**fields["structured_outputs"])})


def sampling_params(constraint: Constraint, budget: int, **options: Any) -> SamplingParams:
    """For `vllm.LLM.generate`, without a manager. `options` are other SamplingParams."""
    return to_params(_constrained(options, constraint, budget, {}))
