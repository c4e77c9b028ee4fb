"""Conversions of half types, which live in registers as their 16 bits.

They use integer instructions, unless the CPU is known to have its own. On many, LLVM's conversions
would call helpers that this process lacks.
"""

from ranvier.backends.native.compiler.ir import Value, bitcast, cast, select
from ranvier.backends.native.target import Target
from ranvier.core.dtypes import DType, bfloat16, float16, float32, float64, uint16, uint32

_REBIAS = (127 - 15) << 23  # Between the exponents of float32 and float16.


def widen(bits: Value, dtype: DType) -> Value:
    """The float32 with the value of a half."""
    wide = cast(bits, uint32)
    if dtype == bfloat16:
        return bitcast(wide << 16, float32)
    magnitude = wide & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    tiny = bitcast(cast(cast(magnitude, uint16), float32) * 2.0**-24, uint32)
    unsigned = select(magnitude < 0x400, tiny, select(magnitude < 0x7C00, normal, normal + _REBIAS))
    return bitcast(unsigned | ((wide & 0x8000) << 16), float32)


def widen_vector(bits: Value, dtype: DType, target: Target) -> Value:
    """`widen`, in one instruction where `target` has it. That may change a NaN's payload."""
    if dtype == bfloat16 or (target.is_x86 and not target.has("f16c")):
        return widen(bits, dtype)
    halves = f"<{bits.lanes} x half>"
    same = bits.function.pure(f"bitcast {bits} to {halves}")
    return bits.derive(f"fpext {halves} {same} to <{bits.lanes} x float>", float32)


def narrow(x: Value, dtype: DType) -> Value:
    """The bits of the half nearest to `x`. As in ml_dtypes, bfloat16 is reached through float32."""
    x = _round_to_odd(x) if x.dtype == float64 and dtype == float16 else cast(x, float32)
    bits = bitcast(x, uint32)
    if dtype == bfloat16:
        return cast(select(x == x, _rounded_shift(bits, 16), 0x7FC0), uint16)
    size = abs(x)
    normal = _rounded_shift(bitcast(size, uint32) - _REBIAS, 13)
    # Adding a half leaves the subnormal's rounded digits in the last bits of the sum.
    tiny = bitcast(size + 0.5, uint32) - 0x3F000000
    finite = select(size < 2.0**-14, tiny, select(size < 65520.0, normal, 0x7C00))
    return cast(select(x == x, finite, 0x7E00) | ((bits >> 16) & 0x8000), uint16)


def nearest_bfloat16(x: Value) -> Value:
    """`widen(narrow(x))` for a float32, without moving between lanes of two sizes."""
    bits = _carried(bitcast(x, uint32), 16) & 0xFFFF0000
    return bitcast(select(x == x, bits, 0x7FC00000), float32)


def _rounded_shift(bits: Value, distance: int) -> Value:
    """`bits >> distance`, rounded to nearest, with ties going to even."""
    return _carried(bits, distance) >> distance


def _carried(bits: Value, distance: int) -> Value:
    return bits + ((bits >> distance) & 1) + ((1 << (distance - 1)) - 1)


def _round_to_odd(x: Value) -> Value:
    """A float32 that rounds further as the float64 `x` would: if inexact, its last bit is set."""
    nearest = cast(x, float32)
    back, bits = cast(nearest, float64), bitcast(nearest, uint32)
    truncated = select(abs(back) > abs(x), bits - 1, bits)
    return bitcast(select(back == x, bits, truncated | 1), float32)
