"""Loads the model, picks the way to run it, and takes its weight updates."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedConfig

from rollout.backends.embedded.decoder import TreeDecoder
from rollout.backends.embedded.runners import PlainRunner, Runner, TreeRunner, UnsupportedError
from rollout.backends.embedded.sampler import Sampler
from rollout.backends.weights import checked_weights
from rollout.constraints import Vocabulary
from rollout.errors import InputError, ModelError, loading
from rollout.images.features import ImageFeatures
from rollout.models import (
    adapter_state,
    check_adapters,
    context_window,
    is_autocasting,
    model_class,
    processor_for,
    takes_trees,
    unwrap,
)
from rollout.tokenizing import load_tokenizer
from rollout.types import Sampling, is_count

if TYPE_CHECKING:
    from rollout.images.processing import Processor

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
        processor: Processor | None = None,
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
        self.model, self.tokenizer, self.processor, self.version = model, tokenizer, processor, 0
        self._snapshot: Any = None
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
        return min(context_window(self.model.config.get_text_config()), (slots, held))

    def _slots(self, runner: Runner) -> int:
        return int(self._kv_cache_gb * 2**30) // runner.bytes_per_token

    @classmethod
    def from_pretrained(
        cls,
        model: Any,
        *,
        tokenizer: Any = None,
        processor: Any = None,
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
        processor = processor_for(model.config, processor, model.name_or_path, revision)
        if tokenizer is None and processor:
            tokenizer = processor.tokenizer
        if tokenizer is None and not model.name_or_path:
            raise InputError("pass tokenizer=, since the model was not loaded from a name or a folder")
        if not hasattr(tokenizer, "get_vocab"):
            tokenizer = load_tokenizer(tokenizer or model.name_or_path, None if tokenizer else revision)
        return cls(model, tokenizer, processor=processor, **options)

    def check_sampling(self, sampling: Sampling) -> None:
        """It serves all settings."""

    @contextmanager
    def session(self, snapshot: bool = False) -> Iterator[TreeDecoder]:
        runner, step_tokens = self.runner, self._max_step_tokens or (1024 if self.model.device.type == "cpu" else 8192)
        slots = self._slots(runner)
        try:
            if snapshot:
                self._snapshot = copy.deepcopy(self.model)
                runner = type(runner)(self._snapshot)
            images = (
                ImageFeatures(self._snapshot if snapshot else self.model, self.processor) if self.processor else None
            )
            with runner.running(slots):
                yield TreeDecoder(
                    self.vocabulary,
                    runner,
                    Sampler(),
                    slots,
                    self._max_samples,
                    step_tokens,
                    lambda: self.version,
                    images,
                )
        finally:
            self._snapshot = None

    @torch.no_grad()
    def update_weights(self, state_dict: Mapping[str, Any] | None, version: int) -> None:
        if self._snapshot is not None:
            check_adapters(self.model, adapter_state(self._snapshot))
        if state_dict is not None:
            _load_weights(self.model, state_dict)
        if self._snapshot is not None:
            _load_weights(self._snapshot, self.model.state_dict())
        self.version = version

    def close(self) -> None:
        """It holds nothing between sessions but the model."""


def _load_weights(model: Any, state_dict: Mapping[str, Any]) -> None:
    own = model.state_dict(keep_vars=True)
    for name, value in checked_weights(own, state_dict).items():
        own[name].copy_(value)


def _load(name: Any, dtype: str | torch.dtype, device: str, revision: str | None) -> Any:
    with loading(f"{name} on {device}"):
        torch.empty(0, device=device)  # a missing device is found before the long wait
        kind = PreTrainedConfig.get_config_dict(name, revision=revision)[0].get("model_type")  # an adapter has none
        loaded: Any = model_class(kind).from_pretrained(name, dtype=dtype, revision=revision, output_loading_info=True)
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would be random")
    return model.to(device)
