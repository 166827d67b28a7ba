"""Matrix products in bfloat16 and float32 for x86 CPUs.

Matrix libraries rearrange the weights for every product, or keep a rearranged copy that an optimizer step makes
stale. This rearranges the few input rows instead, and reads the model's own weights where they are.

The work is done on 32-bit words. With AVX-512 BF16, a word holds two bfloat16 channels. Otherwise it is a float32.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from rollout.backends.embedded.cpu import simd
from rollout.backends.embedded.cpu.arrays import Array
from rollout.backends.embedded.cpu.simd import FEATURES, LANES, add, load, shuffle, store

_PAIRS = FEATURES.get("avx512bf16", False)
_FASTER = {torch.float32} if FEATURES.get("amx-bf16") else {torch.float32, torch.bfloat16}  # than torch's products
DTYPES = _FASTER if FEATURES.get("avx2") and FEATURES.get("fma") else set()

ROWS = 8  # of the weights, in a tile
_BLOCKS = 3  # of LANES tokens, the most in a tile
_SUMS = 24 if LANES == 16 else 12  # registers
_PANEL_BYTES = 400_000 if LANES == 16 else 250_000  # of packed input at a time, which stay in a core's own cache
_FEW = 4  # tokens, which would leave most of a block empty
_FOUR, _V = (0,) * 4, (0,) * 16

_INT, _LONG = ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)


def _accumulate(builder: Any, total: Any, left: Any, right: Any, paired: bool) -> Any:
    if paired:
        kind = ir.FunctionType(_FLOATS, [_FLOATS, _INTS, _INTS])
        dot = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512")
        return builder.call(dot, [total, left, right])
    return simd.fuse(builder, builder.bitcast(left, _FLOATS), builder.bitcast(right, _FLOATS), total)


def _in_order(builder: Any, total: Any) -> Any:
    """No instruction, but LLVM moves nothing across it. It would load every row's word first, and spill the sums."""
    return builder.asm(ir.FunctionType(_FLOATS, [_FLOATS]), "", "=v,0", [total], side_effect=True)


def _store_by_token(builder: Any, sums: list[Any], targets: list[Any], narrow: bool) -> None:
    """`sums` has a vector of tokens for each row, and `targets` a pointer for each token."""
    if narrow:
        bits = [simd.round_to_bfloat16(builder, total) for total in sums]
        sums = [builder.or_(bits[r], builder.shl(bits[r + 1], _INTS([16] * LANES))) for r in range(0, len(bits), 2)]
    count, by_word = len(sums), simd.concatenate(builder, sums)
    by_token = shuffle(builder, by_word, by_word, [t + LANES * word for t in range(LANES) for word in range(count)])
    for token, target in enumerate(targets):
        words = shuffle(builder, by_token, by_token, range(count * token, count * (token + 1)))
        builder.store(words, builder.bitcast(target, words.type.as_pointer()), align=4)


@intrinsic
def _tile(_: Any, out: Any, packed: Any, words: Any, weight: Any, bias: Any, block: Any, row: Any, blocks: Any) -> Any:
    """Computes `len(blocks)` blocks of tokens from `block` on, for the rows from `row` on, which `words` holds."""
    narrow = out.dtype == types.uint16
    height = ROWS if len(blocks) * ROWS <= _SUMS else ROWS // 2

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        arrays = (context.make_array(signature.args[i])(context, builder, args[i]) for i in range(5))
        out, packed, words, weight, bias = arrays
        block, row = args[5:7]
        depth, channels, width = (builder.extract_value(array.shape, 1) for array in (packed, weight, out))

        def line(array: Any, first: Any, offset: int, length: Any) -> Any:
            return builder.gep(array.data, [builder.mul(builder.add(first, _LONG(offset)), length)])

        spread = partial(simd.broadcast, builder, width=LANES)
        inputs = [line(packed, block, b, builder.mul(depth, _LONG(LANES))) for b in range(len(blocks))]
        for top in range(0, ROWS, height):
            rows = [line(words, _LONG(top), r, depth) for r in range(height)]
            following = line(weight, row, ROWS + top, channels)
            biases = [builder.load(line(bias, row, top + r, _LONG(1))) for r in range(height)]
            if narrow:
                biases = [builder.shl(builder.zext(bits, _INT), _INT(16)) for bits in biases]
            starts = [builder.bitcast(spread(bits), _FLOATS) for bits in biases]
            sums = [[cgutils.alloca_once_value(builder, start) for start in starts] for _ in inputs]
            with cgutils.for_range(builder, depth) as loop:
                ahead = builder.mul(loop.index, _LONG(height * (2 if narrow and _PAIRS else 1)))
                simd.prefetch_line(builder, builder.gep(following, [ahead]))
                tokens = [
                    builder.load(builder.gep(builder.bitcast(first, _INTS.as_pointer()), [loop.index]), align=4)
                    for first in inputs
                ]
                for r in range(height):
                    word = spread(builder.load(builder.gep(rows[r], [loop.index])))
                    for column, vector in zip(sums, tokens, strict=True):
                        total = _accumulate(builder, builder.load(column[r]), vector, word, narrow and _PAIRS)
                        builder.store(_in_order(builder, total), column[r])
            for b, column in enumerate(sums):
                firsts = (line(out, builder.mul(block, _LONG(LANES)), b * LANES + t, width) for t in range(LANES))
                targets = [builder.gep(first, [builder.add(row, _LONG(top))]) for first in firsts]
                _store_by_token(builder, [builder.load(total) for total in column], targets, narrow)

    return types.none(out, packed, words, weight, bias, types.intp, types.intp, blocks), generate


@njit(cache=True, inline="always")
def _widens(values: Array) -> bool:
    return values.itemsize == 2 and not _PAIRS


@njit(cache=True)
def _depth(rows: Array) -> int:
    """The words in a row."""
    return rows.shape[1] // 2 if rows.itemsize == 2 and _PAIRS else rows.shape[1]


@njit(cache=True, nogil=True)
def _interleave(target: Array, rows: Array, shift: int) -> None:
    if len(rows) < target.shape[1]:
        target[:] = 0
    for lane in range(len(rows)):
        for at in range(rows.shape[1]):
            target[at, lane] = rows[lane, at] << shift


@njit(cache=True, nogil=True)
def pack_block(packed: Array, rows: Array, block: int) -> None:
    """From `rows` as [token, channel] to `packed` as [block, word, token in the block]."""
    part = rows[block * packed.shape[2] : (block + 1) * packed.shape[2]]
    if _widens(rows):
        _interleave(packed[block], part.view(np.uint16), 16)
    else:
        _interleave(packed[block], part.view(np.uint32), 0)


@njit(cache=True, parallel=True, nogil=True)
def pack(rows: Array) -> Array:
    packed = new_packed(rows)
    for block in prange(len(packed)):
        pack_block(packed, rows, np.intp(block))
    return packed


@njit(cache=True)
def new_packed(rows: Array) -> Array:
    """Aligned to cache lines, since a load across two costs twice as much."""
    depth = _depth(rows)
    lanes = LANES if depth < rows.shape[1] or len(rows) > _FEW or depth % len(_V) else 1
    blocks = -(-len(rows) // lanes)
    raw = np.empty(blocks * depth * lanes + 16, np.uint32)
    skip = -(np.intp(raw.ctypes.data) // 4) % 16
    return raw[skip : skip + blocks * depth * lanes].reshape(blocks, depth, lanes)


@njit(cache=True, nogil=True)
def _multiply_blocks(out: Array, packed: Array, weight: Array, bias: Array, start: int, stop: int) -> None:
    blocks, depth, widens = len(packed), packed.shape[1], _widens(weight)
    panel = _BLOCKS * max(-(-blocks // (_BLOCKS * -(-packed.nbytes // _PANEL_BYTES))), 2)
    widened = np.empty((ROWS, depth), np.float32)
    source = widened.view(np.uint32) if widens else weight.view(np.uint32)
    for first in range(0, blocks, panel):
        last = min(first + panel, blocks)
        for row in range(start, stop, ROWS):
            if widens:
                for at in range(0, ROWS * depth, len(_V)):
                    store(widened, at, load(weight, row * depth + at, _V))
            words = source[0 if widens else row :]
            block = first
            while block < last:
                if last - block > 2 and last - block != 4:
                    _tile(out, packed, words, weight, bias, block, row, (0, 0, 0))
                    block += 3
                elif last - block > 1:
                    _tile(out, packed, words, weight, bias, block, row, (0, 0))
                    block += 2
                else:
                    _tile(out, packed, words, weight, bias, block, row, (0,))
                    block += 1


@njit(cache=True, nogil=True)
def _multiply_few(out: Array, packed: Array, weight: Array, bias: Array, start: int, stop: int) -> None:
    """Dot products, for blocks of one token."""
    tokens, depth = packed.view(np.float32), packed.shape[1]
    for row in range(start, stop, 4):
        for token in range(len(tokens)):
            a = b = c = d = simd.spread(0, _V)
            for at in range(0, depth, len(_V)):
                inputs, here = load(tokens, token * depth + at, _V), row * depth + at
                if not token:
                    simd.prefetch(weight, (row + 4) * depth + 4 * at, 4 * len(_V))
                a = simd.multiply_add(inputs, load(weight, here, _V), a)
                b = simd.multiply_add(inputs, load(weight, here + depth, _V), b)
                c = simd.multiply_add(inputs, load(weight, here + 2 * depth, _V), c)
                d = simd.multiply_add(inputs, load(weight, here + 3 * depth, _V), d)
            sums = simd.totals(simd.joined(a, b, c, d))
            store(out, token * len(weight) + row, add(sums, load(bias, row, _FOUR)))


@njit(cache=True)
def _check_depth(packed: Array, weight: Array) -> None:
    if packed.shape[1] != _depth(weight):
        raise ValueError("the inputs and the weights differ in their number of channels")


@njit(cache=True, parallel=True, nogil=True)
def multiply(packed: Array, weight: Array, bias: Array, workers: int) -> Array:
    """[token, output] in the weight's type, with the tokens padded to whole blocks."""
    _check_depth(packed, weight)
    out, tiles = np.empty((len(packed) * packed.shape[2], len(weight)), weight.dtype), len(weight) // ROWS
    for worker in prange(workers):
        start, stop = tiles * np.intp(worker) // workers, tiles * (np.intp(worker) + 1) // workers
        if packed.shape[2] == 1:
            _multiply_few(out, packed, weight, bias, start * ROWS, stop * ROWS)
        else:
            _multiply_blocks(out, packed, weight, bias, start * ROWS, stop * ROWS)
    return out
