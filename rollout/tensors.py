"""Converts a state dict without untying its weights."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from rollout.errors import ModelError

T = TypeVar("T")


def map_tensors(state_dict: Mapping[str, Any], convert: Callable[[Tensor], T]) -> dict[str, T]:
    """Names that share their memory are converted once, and get the same object."""
    converted: dict[str, T] = {}
    by_memory: dict[object, T] = {}
    for name, value in state_dict.items():
        if type(value) not in (Tensor, nn.Parameter) or value.is_meta:
            raise ModelError(f"{name} must be a tensor that is in memory, and neither sharded nor quantized")
        if (key := (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())) not in by_memory:
            by_memory[key] = convert(value)
        converted[name] = by_memory[key]
    return converted
