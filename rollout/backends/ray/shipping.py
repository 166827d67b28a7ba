"""Models and weights in a form that Ray's object store holds once for each machine, whatever their device."""

import io
import warnings
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from ray import cloudpickle


class PackedTensor(NamedTuple):
    data: NDArray[np.uint8]  # Ray shares numpy arrays between processes, but pickles tensors
    dtype: torch.dtype
    shape: torch.Size

    def unpack(self) -> torch.Tensor:
        """A view of the object store, which must not be written to."""
        if not self.data.size:
            return torch.empty(self.shape, dtype=self.dtype)
        with warnings.catch_warnings(action="ignore"):
            return torch.from_numpy(self.data).view(self.dtype).view(self.shape)


def pack_tensor(tensor: torch.Tensor) -> PackedTensor:
    return PackedTensor(
        tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy(), tensor.dtype, tensor.shape
    )


def pack_model(model: torch.nn.Module) -> NDArray[np.uint8]:
    file = io.BytesIO()
    torch.save(model, file, pickle_module=cloudpickle)
    return np.frombuffer(file.getbuffer(), np.uint8)


def unpack_model(data: NDArray[np.uint8], device: str) -> torch.nn.Module:
    return torch.load(io.BytesIO(data.data), map_location=device, weights_only=False)
