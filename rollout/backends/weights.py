"""Checks a weight update before any of it is used."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rollout.errors import ModelError


def checked_weights(own: Mapping[str, Tensor], given: Mapping[str, Any]) -> dict[str, Tensor]:
    """The new value of each tensor in `own`, a model's `state_dict(keep_vars=True)`, which may be on "meta".

    Tied names need only one value, and it is returned under the first of them.
    """
    if unknown := [name for name in given if name not in own]:
        raise ModelError(f"the model has no weight called {unknown[0]!r} ({len(unknown)} such names)")
    values: dict[int, Tensor] = {}
    for name, value in given.items():
        target = own[name]
        if not isinstance(value, Tensor) or value.shape != target.shape:
            raise ModelError(f"{name} must be a tensor of shape {tuple(target.shape)}")
        if value.numel() and not torch.stack(value.detach().aminmax()).to(target.dtype).isfinite().all():
            raise ModelError(f"{name} has values that are not finite in {target.dtype}")
        twin = values.setdefault(id(target), value)
        if twin is not value and not torch.equal(twin, value):
            raise ModelError(f"{name} is tied to another weight in the model, but their new values differ")
    if missing := [name for name, target in own.items() if id(target) not in values]:
        raise ModelError(f"the update lacks {missing[0]!r} ({len(missing)} weights are missing)")
    return {name: values.pop(id(target)).detach() for name, target in own.items() if id(target) in values}
