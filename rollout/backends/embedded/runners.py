"""Two ways to get logits from a model: over a tree of cached keys and values, or by plain forward passes."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from rollout.backends.embedded import attention
from rollout.backends.embedded.attention import KeyValues, Segment, Step
from rollout.backends.embedded.cpu.arrays import DTYPES
from rollout.backends.embedded.cpu.layers import accelerate
from rollout.backends.embedded.sampler import Wanted
from rollout.devices import to_device
from rollout.images.features import ImageFeatures
from rollout.models import evaluating, head_logits, takes_trees


class UnsupportedError(Exception):
    """The tree cannot serve this model exactly."""


class PlainRunner:
    """Keeps nothing between steps, so it is exact for any causal model."""

    bytes_per_token = 4  # only the number of its slot

    def __init__(self, model: Any) -> None:
        self._model = model

    def running(self, slots: int) -> AbstractContextManager[None]:
        return nullcontext()

    def logits(
        self,
        segments: list[Segment],
        ready: list[int],
        wanted: list[Wanted],
        touched: int,
        images: ImageFeatures | None = None,
    ) -> list[Tensor]:
        """Runs the segments. Row r of `wanted` is the last token of `segments[ready[r]]`."""
        if not ready:
            return []
        rows = self.last_logits([segments[index].tokens for index in ready], images)
        return [rows[indices] if columns is None else rows[indices][:, columns] for indices, columns in wanted]

    def last_logits(self, sequences: list[list[int]], images: ImageFeatures | None = None) -> Tensor:
        model, rows = self._model, []
        options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        # Outside inference mode, so that whatever the model caches can still take part in training.
        with torch.inference_mode(False), evaluating(model):
            for tokens in sequences:
                ids = torch.tensor([tokens], device=model.device)
                output = model(**_inputs(ids, images), attention_mask=torch.ones_like(ids), use_cache=False, **options)
                rows.append(output.logits[0, -1].clone())
        return torch.stack(rows)


class _WantedHead(nn.Module):
    """Stands in for the output layer, and computes only the wanted logits, in one flat row.

    The model's own forward then scales or caps them as it does all logits.
    """

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.head, self._narrowed = head, partial(head_logits, copy.copy(head))  # the copy gets no kernel
        self.wanted: list[tuple[Tensor, Tensor | None]] = []

    def forward(self, hidden: Tensor) -> Tensor:
        parts = [
            self.head(hidden[0, rows]) if columns is None else self._narrowed(hidden[0, rows], columns)
            for rows, columns in self.wanted
        ]
        flat = [part.flatten() for part in parts] or [hidden.new_empty(0)]
        return (torch.cat(flat) if len(flat) > 1 else flat[0])[None, None]


class TreeRunner:
    """Runs a twin of the model: the same tensors in other modules, which it is free to set up for sampling."""

    def __init__(self, model: Any) -> None:
        if not takes_trees(model):
            raise UnsupportedError(f"Tree decoding is not verified for this {model.config.model_type} model")
        self._model, self._store = model, KeyValues(0)
        self._width, self._device = model.config.get_text_config().vocab_size, model.device
        self.use_kernel = model.device.type == "cpu" and model.dtype in DTYPES
        self.bytes_per_token = self._probe()

    @contextmanager
    def running(self, slots: int) -> Iterator[None]:
        """The twin is made anew for each call, so that it follows the model's adapters and modules."""
        self._make_twin()
        self._store = KeyValues(slots)
        try:
            yield
        finally:
            self._store = KeyValues(0)

    def _make_twin(self) -> None:
        config = self._model.config.get_text_config()
        self._twin = _twin(self._model, config, copy.copy(config))
        base = self._twin.get_base_model() if hasattr(self._twin, "get_base_model") else self._twin
        (base if config is self._model.config else base.get_decoder()).set_attn_implementation(attention.NAME)
        self._head = _WantedHead(base.get_output_embeddings())
        base.set_output_embeddings(self._head)
        if self.use_kernel:
            accelerate(self._twin)
        self._owners = [module._parameters for module in self._model.modules()] if self.use_kernel else []
        self._viewed = self._addresses()

    def _addresses(self) -> list[int]:
        return [weight.data_ptr() for own in self._owners for weight in own.values() if type(weight) is nn.Parameter]

    def logits(
        self,
        segments: list[Segment],
        ready: list[int],
        wanted: list[Wanted],
        touched: int,
        images: ImageFeatures | None = None,
    ) -> list[Tensor]:
        if self._addresses() != self._viewed:  # as after `share_memory()`, or loading with `assign=True`
            self._make_twin()
        device = self._device
        step = Step(segments, self._store, touched, device, self.use_kernel)
        last = step.ends[ready] - 1
        self._head.wanted = [
            (to_device(last[rows], device), None if columns is None else to_device(columns, device))
            for rows, columns in wanted
        ]
        flat = self._twin(
            **_inputs(step.tokens[None], images), position_ids=step.positions[None], use_cache=False, tree_step=step
        ).logits[0, 0]
        shapes = [(len(rows), self._width if columns is None else len(columns)) for rows, columns in wanted]
        parts = flat.split([height * width for height, width in shapes]) if wanted else ()
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    @torch.no_grad()
    def _probe(self) -> int:
        """Checks a small forked tree against plain forward passes. Returns the bytes that a token's state takes."""
        tokens = np.random.default_rng(0).integers(self._width, size=9).tolist()
        trunk, fork = tokens[:7], tokens[:4] + tokens[7:]
        first, second = np.arange(7, dtype=np.int32), np.array([0, 1, 2, 3, 7, 8], np.int32)
        with self.running(len(tokens)):
            try:
                self.logits([Segment(trunk, first, 0, 4, 0)], [], [], 4)
                segments = [Segment(trunk, first, 4, 7, 0), Segment(fork, second, 4, 6, 0)]
                (found,) = self.logits(segments, [0, 1], [Wanted([0, 1], None)], len(tokens))
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
                raise UnsupportedError(f"Tree decoding fails on this model ({error})") from error
            size = sum(store[0].nbytes for layer in self._store.layers for store in layer)
        expected = PlainRunner(self._model).last_logits([trunk, fork]).float().log_softmax(-1)
        gap = float((found.float().log_softmax(-1) - expected).std() / expected.std())
        mixed_precision = hasattr(self._model, "_original_forward")  # accelerate has put it under autocast
        if not size or gap > (1e-3 if found.dtype == torch.float32 and not mixed_precision else 0.25):
            raise UnsupportedError("Tree decoding disagrees with this model's plain forward pass")
        return size


def _inputs(keys: Tensor, images: ImageFeatures | None) -> dict[str, Tensor]:
    if not images or not (keys < 0).any():
        return {"input_ids": keys}
    # The model itself, not a twin: transformers hooks a vision tower the first time that it wants its hidden states.
    with torch.inference_mode(False), evaluating(images.model):
        return {"inputs_embeds": images.fill(images.model.get_input_embeddings()(images.token_ids(keys)), keys)}


def _twin(module: Any, config: Any, own_config: Any) -> Any:
    """A copy of the module tree in eval mode, with `own_config` in place of `config`. All else is shared."""
    twin = copy.copy(module)
    state = vars(twin)
    state["training"] = False
    state["_modules"] = {
        name: None if m is None else _twin(m, config, own_config) for name, m in module._modules.items()
    }
    if state.get("config") is config:
        state["config"] = own_config
    if "forward" in state:
        if hasattr(module, "generate") or "_hf_hook" in state:  # trainers' wrappers, which call the original
            del state["forward"]
        elif getattr(state["forward"], "__self__", None) is module:
            state["forward"] = MethodType(state["forward"].__func__, twin)
    return twin


Runner: TypeAlias = TreeRunner | PlainRunner
