"""A vector of `LANES` float32 values for Numba.

Numba's auto-vectorizer keeps the accumulators of a short loop in memory and checks for aliasing on
every edge. With an explicit vector they stay in registers. LLVM splits it to fit any processor.
Offsets are flat element offsets into a C-contiguous array, and are not checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

CPU_FEATURES = config.CPU_FEATURES
if CPU_FEATURES is None:
    CPU_FEATURES = binding.get_host_cpu_features().flatten()
# Two registers wide, so that six accumulators and their operands fit the register file.
LANES = 32 if "+avx512f" in CPU_FEATURES else 16 if "+avx" in CPU_FEATURES else 8

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_VECTOR, _INT_VECTOR = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_vector = _VectorType()


def _emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), None)
    first = builder.insert_element(empty, scalar, _INT(0))
    return builder.shuffle_vector(first, empty, ir.Constant(_INT_VECTOR, None))


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), _VECTOR.as_pointer())


def _emit_lane_mask(builder: Any, count: Any) -> Any:
    lanes = ir.Constant(_INT_VECTOR, list(range(LANES)))
    return builder.icmp_signed("<", lanes, _emit_broadcast(builder, builder.trunc(count, _INT)))


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """Broadcast a scalar to every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_broadcast(builder, arguments[0])

    return _vector(types.float32), emit


@intrinsic
def load(typing: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(
            _emit_address(context, builder, signature, arguments), align=4, typ=_VECTOR
        )

    return _vector(array, types.int64), emit


@intrinsic
def load_splat(typing: Any, array: Any, offset: Any) -> Any:
    """Broadcast one element to every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_address(context, builder, signature, arguments)
        element = builder.load(builder.bitcast(address, _FLOAT.as_pointer()), typ=_FLOAT)
        return _emit_broadcast(builder, element)

    return _vector(array, types.int64), emit


@intrinsic
def load_index(typing: Any, array: Any, offset: Any) -> Any:
    """Load one element of a uint32 array, as an int64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_address(context, builder, signature, arguments)
        element = builder.load(builder.bitcast(address, _INT.as_pointer()), typ=_INT)
        return builder.zext(element, ir.IntType(64))

    return types.int64(array, types.int64), emit


@intrinsic
def store(typing: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _emit_address(context, builder, signature, arguments), align=4)

    return types.void(array, types.int64, _vector), emit


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Prefetch one vector's cache lines. Any `offset` is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_address(context, builder, signature, arguments)
        first = builder.bitcast(address, ir.IntType(8).as_pointer())
        for line in range(0, 4 * LANES, 64):  # For reading, into all levels, as data.
            target = builder.gep(first, [_INT(line)])
            _emit_call(
                builder, "llvm.prefetch.p0", ir.VoidType(), target, _INT(0), _INT(3), _INT(1)
            )

    return types.void(array, types.int64), emit


@intrinsic
def load_masked(typing: Any, array: Any, offset: Any, count: Any) -> Any:
    """Load at most `count` lanes; the others are zero."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_address(context, builder, signature, arguments)
        mask, zeros = _emit_lane_mask(builder, arguments[2]), ir.Constant(_VECTOR, None)
        name = f"llvm.masked.load.v{LANES}f32.p0"
        return _emit_call(builder, name, _VECTOR, address, _INT(4), mask, zeros)

    return _vector(array, types.int64, types.int64), emit


@intrinsic
def store_masked(typing: Any, array: Any, offset: Any, count: Any, value: Any) -> Any:
    """Store at most `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_address(context, builder, signature, arguments)
        is_full = builder.icmp_signed(">=", arguments[2], arguments[2].type(LANES))
        with builder.if_else(is_full, likely=True) as (full, partial):
            with full:  # A masked store takes many cycles on AMD processors without AVX-512.
                builder.store(arguments[3], address, align=4)
            with partial:
                mask = _emit_lane_mask(builder, arguments[2])
                name = f"llvm.masked.store.v{LANES}f32.p0"
                _emit_call(builder, name, ir.VoidType(), arguments[3], address, _INT(4), mask)

    return types.void(array, types.int64, types.int64, _vector), emit


@intrinsic
def sum_lanes(typing: Any, value: Any) -> Any:
    """Return the sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        result = _emit_call(builder, name, _FLOAT, _FLOAT(0), arguments[0])
        result.fastmath.add("reassoc")
        return result

    return types.float32(_vector), emit


@intrinsic
def sqrt(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_call(builder, f"llvm.sqrt.v{LANES}f32", _VECTOR, *arguments)

    return _vector(_vector), emit


@intrinsic
def shift_to_exponent(typing: Any, value: Any) -> Any:
    """Return the floats whose biased exponents are the lowest bits of `value`'s lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], _INT_VECTOR)
        return builder.bitcast(builder.shl(bits, ir.Constant(_INT_VECTOR, [23] * LANES)), _VECTOR)

    return _vector(_vector), emit


@intrinsic
def round_to_power_of_two(typing: Any, value: Any) -> Any:
    """Return the largest power of two that is at most each positive, normal `value`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], _INT_VECTOR)
        exponent_mask = ir.Constant(_INT_VECTOR, [0xFF << 23] * LANES)
        return builder.bitcast(builder.and_(bits, exponent_mask), _VECTOR)

    return _vector(_vector), emit


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_call(builder, f"llvm.fmuladd.v{LANES}f32", _VECTOR, *arguments)

    return _vector(_vector, _vector, _vector), emit


@intrinsic
def select_greater(typing: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where a > b, and `if_false` in the others."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments[:2]), *arguments[2:])

    return _vector(_vector, _vector, _vector, _vector), emit


def _emit_same_bits(builder: Any, a: Any, b: Any) -> Any:
    # More execution ports compare integers than floats.
    return builder.icmp_signed("==", *(builder.bitcast(value, _INT_VECTOR) for value in (a, b)))


@intrinsic
def select_equal(typing: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where a and b have the same bits, unlike 0.0 and -0.0."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(_emit_same_bits(builder, *arguments[:2]), *arguments[2:])

    return _vector(_vector, _vector, _vector, _vector), emit


@intrinsic
def count_equal(typing: Any, counts: Any, a: Any, b: Any) -> Any:
    """Increment the int32 lanes of `counts` where a and b have the same bits. splat(0) is 0."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        mask = builder.sext(_emit_same_bits(builder, *arguments[1:]), _INT_VECTOR)
        difference = builder.sub(builder.bitcast(arguments[0], _INT_VECTOR), mask)
        return builder.bitcast(difference, _VECTOR)

    return _vector(_vector, _vector, _vector), emit


@intrinsic
def convert_counts(typing: Any, counts: Any) -> Any:
    """Convert int32 lanes, such as the result of `count_equal`, to float32."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sitofp(builder.bitcast(arguments[0], _INT_VECTOR), _VECTOR)

    return _vector(_vector), emit


def _define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    @type_callable(symbol)
    def build_typer(typing: Any) -> Any:
        return lambda a, b: _vector if a == b == _vector else None

    @lower_builtin(symbol, _VectorType, _VectorType)
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
