"""bfloat16 matrix products for CPUs that have AVX-512 BF16 and no AMX.

Matrix libraries rearrange the weights for every product, or keep a rearranged copy that an optimizer step makes
stale. This rearranges the few input rows instead, and reads the model's own weights where they are.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import njit, prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from rollout.backends.embedded.cpu.arrays import Array
from rollout.backends.embedded.cpu.simd import broadcast, prefetch_line, round_to_bfloat16, shuffle

LANES, ROWS = 16, 8  # a tile is up to twice 16 tokens by 8 rows of the weights; a larger one is slower
_PANEL_BYTES = 400_000  # of packed input at a time, which stay in a core's own cache

_FEATURES = binding.get_host_cpu_features()
AVAILABLE = _FEATURES.get("avx512bf16", False) and not _FEATURES.get("amx-bf16") and not numba.config.CPU_NAME

_INT, _LONG = ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)


@intrinsic
def _tile(_: Any, out: Any, packed: Any, weight: Any, bias: Any, block: Any, row: Any, blocks: Any) -> Any:
    """Computes `len(blocks)` blocks of tokens from `block` on, for the rows from `row` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, packed, weight, bias = (context.make_array(signature.args[i])(context, builder, args[i]) for i in range(4))
        block, row, depth = args[4], args[5], builder.extract_value(weight.shape, 1)
        kind = ir.FunctionType(_FLOATS, [_FLOATS, _INTS, _INTS])
        dot = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512")

        def line(array: Any, first: Any, offset: int, length: Any) -> Any:
            return builder.gep(array.data, [builder.mul(builder.add(first, _LONG(offset)), length)])

        spread = partial(broadcast, builder, width=LANES)
        inputs = [line(packed, block, b, builder.mul(depth, _LONG(LANES))) for b in range(len(blocks))]
        rows, following = [line(weight, row, r, depth) for r in range(ROWS)], line(weight, row, ROWS, depth)
        biases = [builder.zext(builder.load(line(bias, row, r, _LONG(1))), _INT) for r in range(ROWS)]
        starts = [builder.bitcast(spread(builder.shl(bits, _INT(16))), _FLOATS) for bits in biases]
        sums = [[cgutils.alloca_once_value(builder, start) for start in starts] for _ in inputs]
        with cgutils.for_range(builder, depth) as loop:
            prefetch_line(builder, builder.gep(following, [builder.mul(loop.index, _LONG(ROWS))]))
            tokens = [
                builder.load(builder.gep(builder.bitcast(first, _INTS.as_pointer()), [loop.index]), align=4)
                for first in inputs
            ]
            for r in range(ROWS):
                pair = spread(builder.load(builder.gep(rows[r], [loop.index])))
                for column, vector in zip(sums, tokens, strict=True):
                    builder.store(builder.call(dot, [builder.load(column[r]), vector, pair]), column[r])

        width, quad = builder.extract_value(out.shape, 1), ir.VectorType(_INT, ROWS // 2)
        for b, column in enumerate(sums):
            bits = [round_to_bfloat16(builder, builder.load(total)) for total in column]
            pairs = [builder.or_(bits[r], builder.shl(bits[r + 1], _INTS([16] * LANES))) for r in range(0, ROWS, 2)]
            low, high = (shuffle(builder, pairs[at], pairs[at + 1], range(2 * LANES)) for at in (0, 2))
            by_token = shuffle(builder, low, high, [t + LANES * p for t in range(LANES) for p in range(4)])
            for t in range(LANES):
                first = line(out, builder.mul(block, _LONG(LANES)), b * LANES + t, width)
                target = builder.bitcast(builder.gep(first, [builder.lshr(row, _LONG(1))]), quad.as_pointer())
                builder.store(shuffle(builder, by_token, by_token, range(4 * t, 4 * t + 4)), target, align=4)

    return types.none(out, packed, weight, bias, types.intp, types.intp, blocks), generate


@njit(cache=True, nogil=True)
def pack_block(packed: Array, pairs: Array, block: int) -> None:
    """From `pairs` as [token, pair of channels] to `packed` as [block, pair of channels, token in the block]."""
    count = min(LANES, len(pairs) - block * LANES)
    if count < LANES:
        packed[block] = 0
    for lane in range(count):
        for pair in range(pairs.shape[1]):
            packed[block, pair, lane] = pairs[block * LANES + lane, pair]


@njit(cache=True, parallel=True, nogil=True)
def pack(pairs: Array) -> Array:
    packed = new_packed(len(pairs), pairs.shape[1])
    for block in prange(len(packed)):
        pack_block(packed, pairs, np.intp(block))
    return packed


@njit(cache=True)
def new_packed(tokens: int, depth: int) -> Array:
    """Aligned to cache lines, since a load across two costs twice as much."""
    blocks = -(-tokens // LANES)
    raw = np.empty((blocks * depth + 1) * LANES, np.uint32)
    skip = -(np.intp(raw.ctypes.data) // 4) % LANES
    return raw[skip : skip + blocks * depth * LANES].reshape(blocks, depth, LANES)


@njit(cache=True, parallel=True, nogil=True)
def multiply(packed: Array, weight: Array, bias: Array, workers: int) -> Array:
    """[token, output] as bfloat16 bits, with the tokens padded to whole blocks. `weight` holds pairs."""
    blocks, tiles = len(packed), len(weight) // ROWS
    out = np.empty((blocks * LANES, len(weight) // 2), np.uint32)
    panels = -(-packed.nbytes // _PANEL_BYTES)
    panel = 2 * max(-(-blocks // (2 * panels)), 2)
    for worker in prange(workers):
        for first in range(0, blocks, panel):
            stop = min(first + panel, blocks)
            for tile in range(tiles * np.intp(worker) // workers, tiles * (np.intp(worker) + 1) // workers):
                for block in range(first, stop - 1, 2):
                    _tile(out, packed, weight, bias, block, tile * ROWS, (0, 0))
                if (stop - first) % 2:
                    _tile(out, packed, weight, bias, stop - 1, tile * ROWS, (0,))
    return out.view(np.uint16)
