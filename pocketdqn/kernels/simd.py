"""Explicit float32 SIMD vectors for kernels. No operation checks bounds, and every `width` is a compile-time constant.

numba's auto-vectorizer keeps accumulators in memory; LLVM keeps a `SimdVector` in registers (AVX2, AVX-512 or NEON).
The operators + - * / take a vector on the right, and a vector or a scalar on the left.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

# The capacity of the register file: 32 registers of 16 floats with AVX-512, 16 of 8 with AVX2, and 32 of 4 with NEON.
REGISTER_FLOATS = 512 if "+avx512f" in (config.CPU_FEATURES or get_host_cpu_features()) else 128
MASK_WIDTH = 64  # the most floats that get_nonzero_mask takes
CACHE_LINE = 16  # floats per cache line
INT32 = ir.IntType(32)
FMA_FLAGS = ("contract",)  # allows fused multiply-add instructions


class SimdVector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        self.llvm_type = ir.VectorType(ir.FloatType(), width)
        super().__init__(f"SimdVector({width})")


@register_model(SimdVector)
class SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: SimdVector) -> None:
        super().__init__(manager, vector, vector.llvm_type)


def _get_pointer(context: Any, builder: Any, signature: Any, arguments: Any, vector: SimdVector) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), vector.llvm_type.as_pointer())


def _broadcast(builder: Any, scalar: Any, vector: SimdVector) -> Any:
    first_lane = builder.insert_element(ir.Constant(vector.llvm_type, None), scalar, INT32(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.Constant(ir.VectorType(INT32, vector.width), None))


def _overload_operator(binary_operator: Callable[[Any, Any], Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            left_vector = arguments[0] if left == right else _broadcast(builder, arguments[0], right)
            return getattr(builder, instruction)(left_vector, arguments[1], flags=FMA_FLAGS)

        return right(left if left == right else types.float32, right), codegen

    overload(binary_operator)(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(b, SimdVector) else None)


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")


@intrinsic(prefer_literal=True)
def zeros(_: Any, width: Any) -> Any:
    vector = SimdVector(width.literal_value)
    return vector(width), lambda *_: ir.Constant(vector.llvm_type, None)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, width: Any) -> Any:
    """Return array.flat[offset : offset + width]."""
    vector = SimdVector(width.literal_value)

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_pointer(context, builder, signature, arguments, vector), align=4, typ=vector.llvm_type)

    return vector(array, types.intp, width), codegen


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` to array.flat[offset : offset + vector.width]."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _get_pointer(context, builder, signature, arguments, vector), align=4)

    return types.none(array, types.intp, vector), codegen


@intrinsic
def add_to(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Add `vector` to array.flat[offset : offset + vector.width]."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _get_pointer(context, builder, signature, arguments, vector)
        total = builder.fadd(builder.load(pointer, align=4, typ=vector.llvm_type), arguments[2])
        builder.store(total, pointer, align=4)

    return types.none(array, types.intp, vector), codegen


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache line that contains array.flat[offset]."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _get_pointer(context, builder, signature, arguments, SimdVector(1))
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, INT32(0), INT32(2), INT32(1)])  # read access, locality 2, data cache

    return types.none(array, types.intp), codegen


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(vector.llvm_type, [vector.llvm_type])
        function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.sqrt.v{vector.width}f32")
        return builder.call(function, arguments)

    return vector(vector), codegen


@intrinsic
def zero_where_less(_: Any, vector: Any, keys: Any, threshold: Any) -> Any:
    """Return where(keys < threshold, 0, vector) for a scalar `threshold`. A NaN key compares false."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_less = builder.fcmp_ordered("<", arguments[1], _broadcast(builder, arguments[2], vector))
        return builder.select(is_less, ir.Constant(vector.llvm_type, None), arguments[0])

    return vector(vector, keys, types.float32), codegen


@intrinsic
def dot(_: Any, left: Any, right: Any) -> Any:
    """Return sum(left * right). The width must be a power of two."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        terms = builder.fmul(*arguments, flags=FMA_FLAGS)
        while half := terms.type.count // 2:  # a tree reduction avoids a serial dependency chain
            masks = (ir.Constant(ir.VectorType(INT32, half), list(range(start, start + half))) for start in (0, half))
            terms = builder.fadd(*(builder.shuffle_vector(terms, terms, mask) for mask in masks), flags=FMA_FLAGS)
        return builder.extract_element(terms, INT32(0))

    return types.float32(left, right), codegen


@intrinsic
def get_nonzero_mask(_: Any, vector: Any) -> Any:
    """Return a uint64 whose bit i is set if vector[i] != 0."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_nonzero = builder.fcmp_unordered("!=", arguments[0], ir.Constant(vector.llvm_type, None))
        return builder.zext(builder.bitcast(is_nonzero, ir.IntType(vector.width)), ir.IntType(64))

    return types.uint64(vector), codegen


@intrinsic
def are_identical(_: Any, left: Any, right: Any) -> Any:
    """Return whether two vectors have the same bits, so they may also hold 32-bit integers."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        integers = (builder.bitcast(vector, ir.VectorType(INT32, left.width)) for vector in arguments)
        mismatches = builder.bitcast(builder.icmp_unsigned("!=", *integers), ir.IntType(left.width))
        return builder.icmp_unsigned("==", mismatches, mismatches.type(0))

    return types.boolean(left, right), codegen


@intrinsic
def pop_lowest_bit(_: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit, and `mask` with that bit cleared."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (bits,) = arguments
        cleared = builder.and_(bits, builder.sub(bits, bits.type(1)))
        return context.make_tuple(builder, signature.return_type, [builder.cttz(bits, cgutils.true_bit), cleared])

    return types.UniTuple(types.uint64, 2)(types.uint64), codegen
