"""Sums of four products of bytes in each int32 lane, by the best instructions of each CPU.

Every way is exact, and so they all agree. A weight is any byte, and an activation is never -128.
"""

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.ir import Value
from ranvier.backends.native.compiler.ir.values import type_name
from ranvier.backends.native.target import Target
from ranvier.core.dtypes import DType, int8, int16, int32

# By the lanes of int32: the feature, and its sums of pairs of bytes and of pairs of int16.
_PAIRS = {
    8: ("avx2", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    16: ("avx512bw", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}


def sums_bytes(target: Target) -> bool:
    """Whether `add_products` takes one instruction."""
    return target.has_vnni or target.has("dotprod")


def add_products(total: Value, weights: Value, activations: Value, target: Target) -> Value:
    """`total` plus the products of the bytes in each lane of two vectors of int32.

    With VNNI the weights are unsigned. Otherwise they are signed, as activations always are.
    """
    lanes, w, x = total.lanes, _as(weights, int8), _as(activations, int8)
    if target.has_vnni:
        return _call(f"x86.avx512.vpdpbusd.{32 * lanes}", int32, total, w, x)
    if target.has("dotprod") and lanes == 4:
        return _call("aarch64.neon.sdot.v4i32.v16i8", int32, total, w, x)
    # Two products come to at most 2 * 128 * 127, which fits an int16, so no pair saturates.
    if lanes in _PAIRS and target.has(_PAIRS[lanes][0]):
        _, of_bytes, of_pairs = _PAIRS[lanes]
        signed = _call("x86.avx2.psign.b", int8, x, w) if lanes == 8 else ir.select(w < 0, -x, x)
        pairs = _call(f"x86.{of_bytes}", int16, abs(w), signed)
        return total + _call(f"x86.{of_pairs}", int32, pairs, pairs.like(1))
    w_low, w_high = _low_and_high(_as(w, int16))
    x_low, x_high = _low_and_high(_as(x, int16))
    low, high = _low_and_high(_as(w_low * x_low + w_high * x_high, int32))
    return total + low + high


def _low_and_high(x: Value) -> tuple[Value, Value]:
    """The signed numbers in the low and the high half of each lane."""
    bits = 4 * x.dtype.itemsize
    return (x << bits) >> bits, x >> bits


def _as(x: Value, dtype: DType) -> Value:
    """The bits of a vector, in lanes of another size."""
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return x.derive(f"bitcast {x} to {type_name(dtype, lanes)}", dtype, lanes)


def _call(name: str, dtype: DType, *operands: Value) -> Value:
    """The result of an intrinsic, which has as many bits as each of its operands."""
    first = operands[0]
    lanes = first.lanes * first.dtype.itemsize // dtype.itemsize
    result = type_name(dtype, lanes)
    first.function.module.declare(result, f"llvm.{name}", [x.type for x in operands])
    return first.derive(
        f"call {result} @llvm.{name}({', '.join(map(str, operands))})", dtype, lanes
    )
