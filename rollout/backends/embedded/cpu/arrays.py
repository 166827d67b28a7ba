"""Hands torch's tensors and threads to numba."""

from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]

DTYPES = (torch.float32, torch.bfloat16)


def as_array(tensor: Tensor) -> Array:
    """The same memory, with bfloat16 as uint16."""
    return _bits(tensor).numpy()


def borrow(weight: Tensor) -> Array:
    """As `as_array`, for the model's own tensors: `numpy()` would forbid resizing them for good, which FSDP does."""
    return np.from_dlpack(_bits(weight.detach()))


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor


def as_tensor(array: Array) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor


def count_workers() -> int:
    """Gives numba as many threads as torch has."""
    threads = torch.get_num_threads()
    workers = min(threads, numba.config.NUMBA_NUM_THREADS)
    if numba.get_num_threads() != workers:
        numba.set_num_threads(workers)
    if torch.get_num_threads() != threads:  # when numba starts, it resets the OpenMP pool that it shares with torch
        torch.set_num_threads(threads)
    return workers
