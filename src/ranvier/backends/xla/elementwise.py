"""Elementwise primitives. Most are XLA's own; the rest differ from it at the edges."""

import jax.numpy as jnp
from jax import lax

from ranvier.backends.xla.rule import Array, Rule, widened
from ranvier.core import dtypes
from ranvier.core.dtypes import DType
from ranvier.core.primitives.random import threefry_rounds


def convert(x: Array, *, dtype: DType) -> Array:
    if dtype == dtypes.bool_:
        return x != jnp.zeros((), x.dtype)
    if dtypes.is_complex(x.dtype) and not dtypes.is_complex(dtype):
        x = lax.real(x)
    return lax.convert_element_type(x, dtype)


def _zero_for_zero_divisor(operation: Rule) -> Rule:
    def lower(x: Array, y: Array) -> Array:
        result: Array = operation(x, y)
        return jnp.where(y == 0, 0, result) if dtypes.is_integer(x.dtype) else result

    return lower


def power(x: Array, y: Array) -> Array:
    if dtypes.is_inexact(x.dtype):
        return lax.pow(x, y)

    def square_and_multiply(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        result, base, bits = state
        return jnp.where(bits & 1 == 1, result * base, result), base * base, bits >> 1

    start = (jnp.ones_like(x), x, y)
    result: Array = lax.fori_loop(0, 8 * x.dtype.itemsize, square_and_multiply, start)[0]
    return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, result)


def make_complex(real: Array, imag: Array) -> Array:
    part = dtypes.real_dtype(dtypes.complex_dtype(real.dtype))
    return lax.complex(real.astype(part), imag.astype(part))


def threefry(key: Array, counter: Array) -> Array:
    def words(x: Array) -> tuple[Array, Array]:
        return (x >> 32).astype(dtypes.uint32), x.astype(dtypes.uint32)

    high, low = threefry_rounds(words(key), words(counter))
    return jnp.bitwise_or(high.astype(dtypes.uint64) << 32, low.astype(dtypes.uint64))


_APPROXIMATE: dict[str, Rule] = {
    "pow": power,
    "sigmoid": lax.logistic,
    "erfinv": lax.erf_inv,
    "log2": jnp.log2,
    "log10": jnp.log10,
    **{
        name: getattr(lax, name)
        for names in (
            ("sqrt", "cbrt", "exp", "expm1", "log", "log1p", "erf", "erfc"),
            ("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
            ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        )
        for name in names
    },
}

RULES: dict[str, Rule] = {
    **{name: widened(rule) for name, rule in _APPROXIMATE.items()},
    **{
        name: getattr(lax, name)
        for name in ("neg", "floor", "add", "sub", "mul", "max", "min", "eq", "lt", "le")
    },
    "abs": jnp.abs,
    "round": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "div": _zero_for_zero_divisor(lax.div),
    "rem": _zero_for_zero_divisor(lax.rem),
    "not": lax.bitwise_not,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "shift_left": lax.shift_left,
    "shift_right": jnp.right_shift,
    "select": lax.select,
    "convert": convert,
    "bitcast": lambda x, dtype: lax.bitcast_convert_type(x, dtype),
    "stop_gradient": lambda x: x,
    "imag": lax.imag,
    "complex": make_complex,
    "threefry": threefry,
}
