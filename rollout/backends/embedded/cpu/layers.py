"""Puts the kernels into a model's twin: whole layers of the Llama family, and any other linear layer.

A stock layer takes some fifty torch calls, which at the sizes of decoding cost as much as its products. The kernels
round where the stock layer does.
"""

from __future__ import annotations

from functools import cache, partial
from threading import Lock
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache, cached
from numba import njit, prange
from torch import Tensor, nn

from rollout.backends.embedded.cpu import products
from rollout.backends.embedded.cpu.arrays import Array, as_array, as_tensor, borrow, count_workers
from rollout.backends.embedded.cpu.products import new_packed, pack_block
from rollout.backends.embedded.cpu.simd import add, load, multiply, multiply_add, rounded, spread, store, total
from rollout.models import is_hooked

_FAMILY = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_FUSED = {f"transformers.models.{kind}.modeling_{kind}.{name}DecoderLayer" for kind, name in _FAMILY.items()}
_WIDTH = 16
_V = (0,) * _WIDTH


def accelerate(twin: nn.Module) -> None:
    """The kernels hold views of the weights. They follow changes in place, but not a weight that moves."""
    for module in twin.children():
        if _can_fuse(module):
            module.forward = _FusedLayer(module)
        elif _is_plain_linear(module):
            module.forward = partial(_linear, module, _operands(module))
        else:
            accelerate(module)


def _is_plain(module: nn.Module) -> bool:
    weights = module.parameters(recurse=False)
    return not is_hooked(module) and all(
        type(w) is nn.Parameter and w.dtype in products.DTYPES and w.is_cpu and w.is_contiguous() for w in weights
    )


def _is_plain_linear(module: Any) -> bool:
    if type(module) is not nn.Linear or not _is_plain(module):
        return False
    weight, bias = module.weight, module.bias
    fits = bias is None or (bias.dtype, bias.shape) == (weight.dtype, weight.shape[:1])
    return fits and not (weight.shape[1] % 2 or weight.shape[0] % products.ROWS)


def _can_fuse(layer: Any) -> bool:
    family = type(layer).__module__
    if f"{family}.{type(layer).__name__}" not in _FUSED or not all(map(_is_plain, layer.modules())):
        return False
    for name, module in layer.named_modules():
        if name.endswith("_proj"):
            stock = _is_plain_linear(module)
        elif name == "mlp.act_fn":
            stock = type(module).__module__.startswith(("transformers.", "torch.nn.")) and not [*module.parameters()]
        else:
            stock = type(module).__module__ == family
        if not stock:
            return False
    uneven = layer.self_attn.head_dim % (2 * _WIDTH) or any(n % _WIDTH for n in layer.mlp.down_proj.weight.shape)
    return not uneven and len({weight.dtype for weight in layer.parameters()}) == 1


@cache
def _zeros(count: int, dtype: torch.dtype) -> Array:
    return borrow(torch.zeros(count, dtype=dtype, device="cpu"))


def _operands(linear: Any) -> tuple[Array, Array]:
    weight = linear.weight
    return borrow(weight), _zeros(len(weight), weight.dtype) if linear.bias is None else borrow(linear.bias)


def _computes_in(dtype: torch.dtype, *inputs: Tensor) -> bool:
    """Whether torch would multiply these inputs by weights of that type without converting either."""
    converts = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") != dtype
    return not converts and all(part.dtype == dtype for part in inputs)


def _linear(module: Any, operands: tuple[Array, Array], inputs: Tensor) -> Tensor:
    if not _computes_in(module.weight.dtype, inputs) or not inputs.numel():
        return nn.Linear.forward(module, inputs)
    rows, workers = as_array(inputs.reshape(-1, inputs.shape[-1]).contiguous()), count_workers()
    out = products.multiply(products.pack(rows), *operands, workers)
    return as_tensor(out[: len(rows)]).view(*inputs.shape[:-1], -1)


@cached(LRUCache(8), key=lambda activation: (type(activation), repr(activation)), lock=Lock())
def _activation_table(activation: nn.Module) -> Array:
    """The activation of every bfloat16 value, as torch computes it."""
    return as_array(activation(as_tensor(np.arange(1 << 16, dtype=np.uint16))))


class _FusedLayer:
    def __init__(self, layer: Any) -> None:
        attention, mlp, self._stock = layer.self_attn, layer.mlp, layer.forward
        self._dtype, self._activation = mlp.up_proj.weight.dtype, mlp.act_fn
        self._query_key_value = [_operands(getattr(attention, f"{name}_proj")) for name in "qkv"]
        self._output, self._gate, self._up, self._down = map(
            _operands, (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
        )
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        absent = (_zeros(0, self._dtype), 0.0)
        self._norms = [(borrow(n.weight), n.variance_epsilon) if n else absent for n in norms]
        self._table = _activation_table(mlp.act_fn) if self._dtype == torch.bfloat16 else None
        self._width, self._scale = attention.head_dim, attention.scaling
        fixed = attention.config.sliding_window if attention.config.model_type == "mistral" else None
        self._window = getattr(attention, "sliding_window", fixed) or 0

    def __call__(self, hidden: Tensor, *, position_embeddings: Any, tree_step: Any, **others: Any) -> Tensor:
        if not _computes_in(self._dtype, hidden, *position_embeddings):
            return self._stock(hidden, position_embeddings=position_embeddings, tree_step=tree_step, **others)
        stream, workers = as_array(hidden[0].contiguous()), count_workers()
        count, (cos, sin) = len(stream), (as_array(part[0].contiguous()) for part in position_embeddings)

        def times(packed: Array, operands: tuple[Array, Array]) -> Array:
            return products.multiply(packed, *operands, workers)[:count]

        packed = _normalise(stream, *self._norms[0])
        query, key, value = (times(packed, operands) for operands in self._query_key_value)
        _rotate(query, cos, sin, *self._norms[2])
        _rotate(key, cos, sin, *self._norms[3])
        heads = (as_tensor(part.reshape(count, -1, self._width)) for part in (query, key, value))
        mixed = as_array(tree_step.attend(*heads, self._scale, self._window, 0.0)).reshape(count, -1)
        stream = _add_to(times(products.pack(mixed), self._output), stream)
        packed = _normalise(stream, *self._norms[1])
        gates = times(packed, self._gate)
        if self._table is None:
            gates = as_array(self._activation(as_tensor(gates)))
        packed = _gate(gates, times(packed, self._up), self._table)
        return as_tensor(_add_to(times(packed, self._down), stream)[None])


@njit(cache=True, nogil=True)
def _add_to(target: Array, values: Array) -> Array:
    for at in range(0, target.size, _WIDTH):
        store(target, at, add(load(target, at, _V), load(values, at, _V)))
    return target


@njit(cache=True, nogil=True, error_model="numpy")
def _rms_norm(out: Array, values: Array, start: int, weight: Array, epsilon: float) -> None:
    """Of as many values as there are weights, from `start` on, into the same place of `out`."""
    squares = spread(0, _V)
    for at in range(start, start + len(weight), _WIDTH):
        squares = multiply_add(load(values, at, _V), load(values, at, _V), squares)
    factor = spread(1 / np.sqrt(total(squares) / len(weight) + epsilon), _V)
    for at in range(0, len(weight), _WIDTH):
        scaled = rounded(multiply(load(values, start + at, _V), factor), out)
        store(out, start + at, multiply(scaled, load(weight, at, _V)))


@njit(cache=True, parallel=True, nogil=True)
def _normalise(stream: Array, weight: Array, epsilon: float) -> Array:
    count, width = stream.shape
    normed, packed = np.empty_like(stream), new_packed(stream)
    for block in prange(len(packed)):
        first = np.intp(block) * packed.shape[2]
        for token in range(first, min(first + packed.shape[2], count)):
            _rms_norm(normed, stream, token * width, weight, epsilon)
        pack_block(packed, normed, np.intp(block))
    return packed


@njit(cache=True, nogil=True)
def _rotate(heads: Array, cos: Array, sin: Array, weight: Array, epsilon: float) -> None:
    """In place, after each head's norm if there is a `weight`."""
    width, half, minus = cos.shape[1], cos.shape[1] // 2, spread(-1, _V)
    for token in range(len(heads)):
        for start in range(token * heads.shape[1], (token + 1) * heads.shape[1], width):
            if len(weight):
                _rms_norm(heads, heads, start, weight, epsilon)
            for at in range(0, half, _WIDTH):
                low, high, angle = load(heads, start + at, _V), load(heads, start + half + at, _V), token * width + at
                turned = rounded(multiply(multiply(high, minus), load(sin, angle, _V)), heads)
                store(heads, start + at, add(rounded(multiply(low, load(cos, angle, _V)), heads), turned))
                turned = rounded(multiply(low, load(sin, angle + half, _V)), heads)
                kept = rounded(multiply(high, load(cos, angle + half, _V)), heads)
                store(heads, start + half + at, add(kept, turned))


@njit(cache=True, parallel=True, nogil=True)
def _gate(gates: Array, values: Array, table: Array | None) -> Array:
    """Without a `table`, the gates have been through the activation."""
    count, width = gates.shape
    packed, flat = new_packed(gates), gates.reshape(-1)
    for block in prange(len(packed)):
        first = np.intp(block) * packed.shape[2]
        start, stop = first * width, min(first + packed.shape[2], count) * width
        if table is not None:
            part = flat[start:stop]
            for at in range(len(part)):
                part[at] = table[part[at]]
        for at in range(start, stop, _WIDTH):
            store(flat, at, multiply(load(flat, at, _V), load(values, at, _V)))
        pack_block(packed, gates, np.intp(block))
    return packed
