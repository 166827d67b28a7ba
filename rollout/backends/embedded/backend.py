"""Loads the model, picks the way to run it, and takes its weight updates."""

from __future__ import annotations

import logging
from collections.abc import Generator, Iterable, Mapping
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout.backends import Request, Sample
from rollout.backends.embedded.decoder import TreeDecoder
from rollout.backends.embedded.runners import PlainRunner, Runner, TreeRunner, UnsupportedError
from rollout.backends.embedded.sampler import Sampler
from rollout.constraints import Vocabulary
from rollout.constraints.automaton import MAX_BUDGET
from rollout.errors import InputError, ModelError
from rollout.models import is_autocasting, loading, takes_trees, unwrap
from rollout.types import is_count

_DTYPES = ("auto", "float32", "bfloat16", "float16")

logger = logging.getLogger(__name__)


class EmbeddedBackend:
    """Shares `model`'s weights, and never changes its mode, its config or its modules.

    Keys and values take at most `kv_cache_gb` GiB, and are freed when a call ends. At most `max_samples` samples
    are under way at once, and a forward pass takes at most `max_step_tokens` tokens.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        kv_cache_gb: float = 4.0,
        max_samples: int = 512,
        max_step_tokens: int | None = None,
    ) -> None:
        model = unwrap(model)
        if model.config.is_encoder_decoder or not model.can_generate():
            raise ModelError(f"{type(model).__name__} is not a decoder-only language model")
        if (
            not kv_cache_gb > 0
            or not is_count(max_samples)
            or not (max_step_tokens is None or is_count(max_step_tokens))
        ):
            raise InputError("kv_cache_gb, max_samples and max_step_tokens must be above 0")
        self.model, self.tokenizer = model, tokenizer
        self.vocabulary = Vocabulary.for_model(tokenizer, model)
        self._kv_cache_gb, self._max_samples, self._max_step_tokens = kv_cache_gb, max_samples, max_step_tokens
        self._runners: dict[object, Runner] = {}
        self.runner  # noqa: B018 (so that a warning comes at start-up)

    @property
    def runner(self) -> Runner:
        """The way to run the model as it is now. Its owner may have moved or converted it since the last call."""
        model = self.model
        if model.config.get_text_config().vocab_size != self.vocabulary.size:
            raise ModelError("the model's vocabulary has been resized, so it needs a new manager")
        form = (model.dtype, model.device, is_autocasting(), takes_trees(model))
        if form not in self._runners:
            try:
                self._runners[form] = TreeRunner(model)
            except UnsupportedError as reason:
                logger.warning("%s, so each token takes a full forward pass. That is exact, but slow.", reason)
                self._runners[form] = PlainRunner(model)
        return self._runners[form]

    @property
    def length_limit(self) -> tuple[int, str]:
        slots = self._slots(self.runner)
        held = f"the {slots} tokens that kv_cache_gb={self._kv_cache_gb} holds"
        return min(_context_window(self.model.config.get_text_config()), (slots, held))

    def _slots(self, runner: Runner) -> int:
        return int(self._kv_cache_gb * 2**30) // runner.bytes_per_token

    @classmethod
    def from_pretrained(
        cls,
        model: Any,
        *,
        tokenizer: Any = None,
        dtype: str | torch.dtype = "auto",
        device: str | None = None,
        revision: str | None = None,
        **options: Any,
    ) -> EmbeddedBackend:
        """Loads a model by name, onto the GPU if there is one. A loaded model is used where and as it is."""
        kind = str(dtype).removeprefix("torch.")
        if kind not in _DTYPES:
            raise InputError(f"dtype is one of {_DTYPES}, not {dtype!r}")
        model = unwrap(model)
        if not isinstance(model, torch.nn.Module):
            model = _load(model, dtype, device or ("cuda" if torch.cuda.is_available() else "cpu"), revision)
        elif kind not in ("auto", str(model.dtype)[6:]) or (device and not str(model.device).startswith(str(device))):
            raise InputError(f"the model is loaded as {model.dtype} on {model.device}; convert it before passing it")
        if tokenizer is None and not model.name_or_path:
            raise InputError("pass tokenizer=, since the model was not loaded from a name or a folder")
        if not hasattr(tokenizer, "get_vocab"):
            with loading(f"the tokenizer of {tokenizer or model.name_or_path}"):
                tokenizer = AutoTokenizer.from_pretrained(
                    tokenizer or model.name_or_path, revision=None if tokenizer else revision
                )
        return cls(model, tokenizer, **options)

    def sample(self, requests: Iterable[Request]) -> Generator[tuple[Request, list[Sample]], None, None]:
        runner, step_tokens = self.runner, self._max_step_tokens or (1024 if self.model.device.type == "cpu" else 8192)
        decoder = TreeDecoder(self.vocabulary, runner, Sampler(), self._slots(runner), self._max_samples, step_tokens)
        with runner.running(self._slots(runner)):
            yield from decoder.run(iter(requests))

    @torch.no_grad()
    def update_weights(self, state_dict: Mapping[str, Any] | None) -> None:
        if state_dict is not None:
            for target, source in _pairs(self.model.state_dict(keep_vars=True), state_dict):
                target.copy_(source)


def _load(name: Any, dtype: str | torch.dtype, device: str, revision: str | None) -> Any:
    with loading(f"{name} on {device}"):
        torch.empty(0, device=device)  # a missing device is found before the long wait
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, revision=revision, output_loading_info=True
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would be random")
    return model.to(device)


def _context_window(config: Any) -> tuple[int, str]:
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") == "longrope":  # past this length, it changes the logprobs of earlier tokens
            limit = parameters["original_max_position_embeddings"]
            return limit, f"the {limit} tokens up to which the model's LongRoPE positions stay fixed"
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    limit = next((value for name in names if (value := getattr(config, name, None) or 0) > 0), MAX_BUDGET)
    return limit, f"the model's context window of {limit} tokens"


def _pairs(own: Mapping[str, Any], given: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Each of the model's tensors with its new value, once all have been checked. Tied names need only one value."""
    if unknown := [name for name in given if name not in own]:
        raise ModelError(f"the model has no weight called {unknown[0]!r} ({len(unknown)} such names)")
    pairs: dict[int, tuple[Any, Any]] = {}
    for name, value in given.items():
        target = own[name]
        if not isinstance(value, torch.Tensor) or value.shape != target.shape:
            raise ModelError(f"{name} must be a tensor of shape {tuple(target.shape)}")
        if value.numel() and not torch.stack(value.aminmax()).to(target.dtype).isfinite().all():
            raise ModelError(f"{name} has values that are not finite in {target.dtype}")
        twin = pairs.setdefault(id(target), (target, value))[1]
        if twin is not value and not torch.equal(twin, value):
            raise ModelError(f"{name} is tied to another weight in the model, but their new values differ")
    if missing := [name for name, target in own.items() if id(target) not in pairs]:
        raise ModelError(f"the update lacks {missing[0]!r} ({len(missing)} weights are missing)")
    return list(pairs.values())
