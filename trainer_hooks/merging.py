"""One policy from several learners, by federated averaging."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor

from rollout.backends.weights import checked_weights
from rollout.errors import InputError, ModelError
from rollout.hashing import stable_hash
from rollout.manager import RolloutManager
from rollout.tensors import map_tensors
from rollout.types import is_count
from trainer_hooks.lora import Update, is_adapter, read_adapter


@dataclass(frozen=True)
class Round:
    """What a finished round was made of."""

    version: int  # of the weights after it
    samples: Mapping[str, int]  # of each learner that reported
    losses: Mapping[str, float]  # each weighted by samples, over the learners that reported it
    missing: tuple[str, ...]  # chosen, but not heard from


@dataclass
class _Tally:
    """A round so far. Running means, unlike sums, leave a weight that nobody changed exactly as it was."""

    layout: Mapping[str, Tensor] = field(default_factory=dict)  # names, shapes, dtypes and ties
    means: dict[int, Tensor] = field(default_factory=dict)  # by the id of the tensor in the layout
    samples: dict[str, int] = field(default_factory=dict)
    losses: dict[str, list[tuple[float, int]]] = field(default_factory=dict)


class WeightMerger:
    """Forms the sample-weighted mean of the learners' weights, a round at a time. Thread-safe.

    `base` is the state dict of `version`, which the learners start from. It is copied, and LoRA needs it. With
    `learners`, each round takes only a seeded `fraction` of them. Submissions are not kept, and all is on the CPU.
    """

    def __init__(
        self,
        base: Mapping[str, Tensor] | None = None,
        *,
        version: int = 0,
        learners: Iterable[str] | None = None,
        fraction: float = 1.0,
        seed: int = 0,
    ) -> None:
        if not is_count(version, 0) or not is_count(seed, 0):
            raise InputError(f"version and seed must be whole numbers from 0, not {version!r} and {seed!r}")
        self._learners = None if learners is None else sorted(set(map(str, learners)))
        if isinstance(learners, str) or self._learners == []:
            raise InputError(f"learners must be a list of names, not {learners!r}")
        if not 0 < fraction <= 1 or (fraction < 1 and learners is None):
            raise InputError(f"fraction must be above 0 and at most 1, and below 1 needs learners=; got {fraction!r}")
        self.version: int = version
        self._fraction, self._seed = float(fraction), int(seed)
        self.last_round: Round | None = None
        self._weights: dict[str, Tensor] = map_tensors(base or {}, lambda tensor: tensor.detach().to("cpu", copy=True))
        self._rounds: int = 0
        self._counted: dict[str, set[bytes]] = {}  # the digests of each learner's submissions
        self._tally: _Tally = _Tally()
        self._lock = threading.Lock()

    @property
    def chosen(self) -> tuple[str, ...]:
        """The learners of this round, or none if the merger takes anyone."""
        ranked = sorted(self._learners or (), key=lambda name: stable_hash("learner", self._seed, self._rounds, name))
        return tuple(sorted(ranked[: max(1, round(self._fraction * len(ranked)))]))

    def submit(
        self,
        learner: str,
        weights: Mapping[str, Any],
        samples: int,
        *,
        losses: Mapping[str, float] | None = None,
        base_version: int | None = None,
        lora: Any = None,
    ) -> bool:
        """Adds a learner to this round. Returns False if it has been counted already. A refusal changes nothing.

        `weights` is a whole state dict or, with the adapter's config as `lora`, peft's state dict of the adapter.
        """
        learner = str(learner)
        with self._lock:
            try:
                if base_version is not None and base_version != self.version:
                    raise InputError(f"it is stale: it started from version {base_version!r}, not {self.version}")
                if self._learners and learner not in self.chosen:
                    raise InputError("it is not among those chosen for this round")
                if learner in self._tally.samples:
                    return False
                if not is_count(samples):
                    raise InputError(f"samples must be a whole number from 1, not {samples!r}")
                numbers = _checked_losses(losses or {})
                checked, digest = self._checked(weights, lora), _digest(weights)
                # Without a version, only its content shows that a submission was counted in an earlier round.
                if base_version is None and digest in self._counted.get(learner, ()):
                    return False
                self._add(learner, int(samples), *checked)
                self._counted.setdefault(learner, set()).add(digest)
            except (InputError, ModelError) as error:
                raise type(error)(f"learner {learner!r}: {error}") from None
            for name, number in numbers.items():
                self._tally.losses.setdefault(name, []).append((number, int(samples)))
            return True

    def merge(self) -> dict[str, Tensor]:
        """Ends the round, and returns the next version's weights. After an empty one, they and the version stay.

        The tensors are also the base of the next round, so copy them, as `load_state_dict` does, before training.
        """
        with self._lock:
            self._end_round(self._mean())
            return dict(self._weights)

    def publish(self, manager: RolloutManager) -> Round:
        """As `merge`, and the result becomes the manager's next version. If that fails, the round stays open."""
        with self._lock:
            if manager.version != self.version:
                raise InputError(f"the manager is at version {manager.version}, but this round is of {self.version}")
            if merged := self._mean():
                manager.update_weights(merged)
            return self._end_round(merged)

    def _checked(
        self, weights: Mapping[str, Any], lora: Any
    ) -> tuple[Mapping[str, Tensor], dict[str, Tensor], dict[str, Update]]:
        """The layout, a value for each of its distinct tensors, and LoRA's updates to those values."""
        if not isinstance(weights, Mapping) or not weights:
            raise ModelError(f"the weights must be a state dict, not {weights!r:.40}")
        weights = map_tensors(weights, Tensor.detach)
        updates: dict[str, Update] = {}
        if lora is not None or is_adapter(weights):
            if lora is None or not self._weights:
                raise ModelError("LoRA factors cannot be averaged alone: pass lora=config, and give the merger a base")
            whole, updates = read_adapter(weights, lora, self._weights)
            weights = self._weights | whole
        # A first submission cannot tell tied weights from equal ones, so without a base none counts as tied.
        layout = self._weights or self._tally.layout or {name: value.to("meta") for name, value in weights.items()}
        values = checked_weights(layout, weights)
        for name, value in values.items():
            if value.is_floating_point() != layout[name].is_floating_point():
                raise ModelError(f"{name} is {value.dtype}, but must be like {layout[name].dtype}")
        for name, update in updates.items():  # one at a time, and again when they are added, to spare memory
            checked_weights({name: layout[name]}, {name: update.added_to(values[name], _precision(layout[name]))})
        return layout, values, updates

    def _add(
        self,
        learner: str,
        samples: int,
        layout: Mapping[str, Tensor],
        values: Mapping[str, Tensor],
        updates: Mapping[str, Update],
    ) -> None:
        tally = self._tally
        tally.layout, tally.samples[learner] = layout, samples
        share = samples / sum(tally.samples.values())
        leads = learner == min(tally.samples, key=lambda name: (-tally.samples[name], name))
        for name, value in values.items():
            key, precision = id(layout[name]), _precision(layout[name])
            if name in updates:
                value = updates[name].added_to(value, precision)
            if key in tally.means and value.is_floating_point():
                tally.means[key].lerp_(value.to("cpu", precision), share)
            elif leads:  # integers have no mean, so they are those of the learner with the most samples
                tally.means[key] = value.to("cpu", precision, copy=True)

    def _mean(self) -> dict[str, Tensor]:
        layout, means = self._tally.layout, self._tally.means
        rounded = {key: means[key].to(like.dtype) for key, like in {id(like): like for like in layout.values()}.items()}
        return {name: rounded[id(like)] for name, like in layout.items()}

    def _end_round(self, merged: dict[str, Tensor]) -> Round:
        tally = self._tally
        if merged:
            self._weights, self.version = merged, self.version + 1
        losses = {
            name: math.fsum(loss * count for loss, count in reports) / sum(count for _, count in reports)
            for name, reports in tally.losses.items()
        }
        missing = tuple(name for name in self.chosen if name not in tally.samples)
        self.last_round = Round(self.version, tally.samples, losses, missing)
        self._rounds, self._tally = self._rounds + 1, _Tally()
        return self.last_round


def _digest(weights: Mapping[str, Tensor]) -> bytes:
    digest = sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _precision(like: Tensor) -> torch.dtype:
    return torch.float32 if like.is_floating_point() and like.dtype != torch.float64 else like.dtype


def _checked_losses(losses: Mapping[str, Any]) -> dict[str, float]:
    try:
        numbers = {name: float(loss) for name, loss in losses.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(f"losses must map names to numbers, not be {losses!r:.80}") from None
    if bad := [name for name, number in numbers.items() if not math.isfinite(number)]:
        raise InputError(f"the loss {bad[0]!r} is not finite")
    return numbers
