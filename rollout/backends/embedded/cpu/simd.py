"""Vectors of float32 for numba, which LLVM keeps in the widest registers that the machine has.

A vector's width is the length of a tuple, because that is known when a function is compiled. Arrays hold float32,
or bfloat16 as uint16, and are indexed as if flat.

Nothing uses fast math. With it, a kernel that was just compiled sums in another order than one from numba's cache.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

FEATURES = {} if numba.config.CPU_NAME else binding.get_host_cpu_features()
LANES = 16 if FEATURES.get("avx512f") else 8  # floats in a register

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector({width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.width))


def _pointer(context: Any, builder: Any, kind: Any, array: Any, offset: Any, width: int) -> Any:
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [offset])
    return builder.bitcast(first, ir.VectorType(context.get_data_type(kind.dtype), width).as_pointer())


def _all(value: int, width: int) -> Any:
    return ir.Constant(ir.VectorType(_INT, width), [value] * width)


def shuffle(builder: Any, left: Any, right: Any, order: Sequence[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_INT, len(order)), list(order)))


def concatenate(builder: Any, vectors: Sequence[Any]) -> Any:
    if len(vectors) == 1:
        return vectors[0]
    left, right = concatenate(builder, vectors[: len(vectors) // 2]), concatenate(builder, vectors[len(vectors) // 2 :])
    return shuffle(builder, left, right, range(2 * left.type.count))


def broadcast(builder: Any, scalar: Any, width: int) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, width), None), scalar, _INT(0))
    return shuffle(builder, one, one, [0] * width)


def prefetch_line(builder: Any, pointer: Any) -> None:
    byte = ir.IntType(8).as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [byte, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(pointer, byte), _INT(0), _INT(2), _INT(1)])  # data, to read, into L2


def fuse(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, in one instruction where there is one."""
    name, kind = f"llvm.fmuladd.v{left.type.count}f32", ir.FunctionType(left.type, [left.type] * 3)
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [left, right, addend])


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _fold(builder: Any, vector: Any, parts: int, combine: Callable[[Any, Any], Any]) -> Any:
    """One lane for each of the vector's equal parts. Its width is a power of two."""
    while half := vector.type.count // (2 * parts):
        lower = [lane for lane in range(vector.type.count) if not lane & half]
        vector = combine(*(shuffle(builder, vector, vector, [lane + shift for lane in lower]) for shift in (0, half)))
    return vector


def round_to_bfloat16(builder: Any, floats: Any) -> Any:
    """The nearest bfloat16, and the even one on a tie, in the low half of each 32-bit lane."""
    width = floats.type.count
    bits = builder.bitcast(floats, ir.VectorType(_INT, width))
    odd = builder.and_(builder.lshr(bits, _all(16, width)), _all(1, width))
    rounded = builder.lshr(builder.add(builder.add(bits, _all(0x7FFF, width)), odd), _all(16, width))
    return builder.select(builder.fcmp_unordered("uno", floats, floats), _all(0x7FC0, width), rounded)


@intrinsic
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    width = len(lanes)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        raw = builder.load(_pointer(context, builder, array, args[0], args[1], width), align=2)
        if array.dtype == types.float32:
            return raw
        bits = builder.shl(builder.zext(raw, ir.VectorType(_INT, width)), _all(16, width))
        return builder.bitcast(bits, ir.VectorType(_FLOAT, width))

    return Vector(width)(array, types.intp, lanes), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    width = vector.width

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        value = args[2]
        if array.dtype != types.float32:
            value = builder.trunc(round_to_bfloat16(builder, value), ir.VectorType(ir.IntType(16), width))
        builder.store(value, _pointer(context, builder, array, args[0], args[1], width), align=2)

    return types.none(array, types.intp, vector), generate


@intrinsic
def rounded(_: Any, vector: Any, array: Any) -> Any:
    """As if stored in the array and loaded again."""

    def generate(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        if array.dtype == types.float32:
            return args[0]
        return builder.bitcast(builder.shl(round_to_bfloat16(builder, args[0]), _all(16, vector.width)), args[0].type)

    return vector(vector, array), generate


@intrinsic
def spread(_: Any, scalar: Any, lanes: Any) -> Any:
    """A vector with `scalar` in every lane."""
    width = len(lanes)
    return Vector(width)(types.float32, lanes), lambda _context, builder, _, args: broadcast(builder, args[0], width)


@intrinsic
def multiply(_: Any, left: Any, right: Any) -> Any:
    return left(left, right), lambda _context, builder, _, args: builder.fmul(*args)


@intrinsic
def add(_: Any, left: Any, right: Any) -> Any:
    return left(left, right), lambda _context, builder, _, args: builder.fadd(*args)


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    return left(left, right, addend), lambda _context, builder, _, args: fuse(builder, *args)


@intrinsic
def larger(_: Any, left: Any, right: Any) -> Any:
    return left(left, right), lambda _context, builder, _, args: _larger(builder, *args)


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """For values up to 0, to float32's precision: 2**n times a Taylor series. NaN stays NaN."""
    width = vector.width

    def generate(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        (x,), floats = args, args[0].type

        def constant(value: float) -> Any:
            return floats([value] * width)

        shift = 1.5 * 2**23  # adding this rounds to a whole number, and leaves it in the low bits
        shifted = fuse(builder, x, constant(1 / math.log(2)), constant(shift))
        rest = fuse(builder, builder.fsub(shifted, constant(shift)), constant(-math.log(2)), x)
        series = constant(1 / math.factorial(7))
        for power in reversed(range(7)):
            series = fuse(builder, series, rest, constant(1 / math.factorial(power)))
        exponent = builder.add(builder.bitcast(shifted, ir.VectorType(_INT, width)), _all(127, width))
        result = builder.fmul(series, builder.bitcast(builder.shl(exponent, _all(23, width)), floats))
        return builder.select(builder.fcmp_ordered("<", x, constant(-87)), constant(0), result)

    return vector(vector), generate


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def generate(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.extract_element(_fold(builder, args[0], 1, builder.fadd), _INT(0))

    return types.float32(vector), generate


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    def generate(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.extract_element(_fold(builder, args[0], 1, partial(_larger, builder)), _INT(0))

    return types.float32(vector), generate


@intrinsic
def joined(_: Any, first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """Four vectors side by side, as one."""
    signature = Vector(4 * first.width)(first, second, third, fourth)
    return signature, lambda _context, builder, _, args: concatenate(builder, args)


@intrinsic
def totals(_: Any, vector: Any) -> Any:
    """The sum of each quarter of a vector."""
    return Vector(4)(vector), lambda _context, builder, _, args: _fold(builder, args[0], 4, builder.fadd)


@intrinsic
def prefetch(_: Any, array: Any, offset: Any, count: Any) -> Any:
    """Asks the cache for `count` values."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        first, step = _pointer(context, builder, array, args[0], args[1], 1), args[2].type(512 // array.dtype.bitwidth)
        with cgutils.for_range_slice(builder, args[2].type(0), args[2], step) as (at, _):
            prefetch_line(builder, builder.gep(first, [at]))

    return types.none(array, types.intp, types.intp), generate
