"""Elementwise primitives in NumPy."""

import numpy as np

from ranvier.backends.numpy import special
from ranvier.backends.numpy.kernel import Array, Kernel, in_float32
from ranvier.core import dtypes
from ranvier.core.dtypes import DType
from ranvier.core.errors import index_out_of_range
from ranvier.core.primitives.random import threefry_rounds


def convert(x: Array, *, dtype: DType) -> Array:
    if dtypes.is_complex(x.dtype) and dtypes.KINDS[dtype] not in "bc":
        x = x.real
    if dtypes.is_half(x.dtype) or dtype == dtypes.bfloat16:
        x = x.astype(np.float32)
    if not (dtypes.is_floating(x.dtype) and dtypes.is_integer(dtype)):
        return x.astype(dtype)
    info = np.iinfo(dtype)
    too_large = x >= float(info.max + 1)
    inside = np.where(too_large | np.isnan(x), 0, np.maximum(x, float(info.min)))
    return np.where(too_large, dtype.type(info.max), inside.astype(dtype))


def remainder(x: Array, y: Array) -> Array:
    return np.asarray(np.fmod(x, y))


def divide(x: Array, y: Array) -> Array:
    if dtypes.is_inexact(x.dtype):
        return np.asarray(x / y)
    return np.asarray((x - remainder(x, y)) // y)


def power(x: Array, y: Array) -> Array:
    if dtypes.KINDS[x.dtype] != "i":
        return np.asarray(np.power(x, y))
    magnitude = np.power(x, np.where(y < 0, y & 1, y))
    return np.where((y < 0) & (np.abs(x) != 1), 0, magnitude)


def _extremum(choose: np.ufunc, combine_signs: np.ufunc) -> Kernel:
    def kernel(x: Array, y: Array) -> Array:
        result = np.asarray(choose(x, y))
        if dtypes.is_floating(x.dtype) and (tie := x == y).any():
            # NumPy gives either zero when +0 meets -0.
            sign = np.where(combine_signs(np.signbit(x), np.signbit(y)), -1, 1).astype(x.dtype)
            return np.where(tie, np.copysign(x, sign), result)
        return result

    return kernel


def make_complex(real: Array, imag: Array) -> Array:
    result = real.astype(dtypes.complex_dtype(real.dtype))
    result.imag = imag
    return result


def threefry(key: Array, counter: Array) -> Array:
    def words(x: Array) -> tuple[Array, Array]:
        return (x >> 32).astype(np.uint32), x.astype(np.uint32)

    high, low = threefry_rounds(words(key), words(counter))
    return np.asarray(high.astype(np.uint64) << 32 | low)


def check_index(index: Array, *, size: int, wrap: bool, what: str) -> Array:
    outside = (index < (-size if wrap else 0)) | (index >= size)
    if outside.any():
        raise index_out_of_range(what, int(index[outside].flat[0]), size, wrap)
    wide = index.astype(np.int64)
    return np.where(wide < 0, wide + size, wide)


_ARITHMETIC: dict[str, Kernel] = {
    "neg": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "round": np.rint,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": divide,
    "rem": remainder,
    "pow": power,
    "max": _extremum(np.maximum, np.logical_and),
    "min": _extremum(np.minimum, np.logical_or),
    "sigmoid": special.sigmoid,
    "erf": special.erf,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    **{
        name: getattr(np, name)
        for names in (
            ("sqrt", "cbrt", "exp", "expm1", "log", "log1p", "log2", "log10"),
            ("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
            ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        )
        for name in names
    },
}

KERNELS: dict[str, Kernel] = {
    **{name: in_float32(kernel) for name, kernel in _ARITHMETIC.items()},
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "select": np.where,
    "convert": convert,
    "bitcast": lambda x, dtype: x.view(dtype),
    "stop_gradient": lambda x: x,
    "imag": np.imag,
    "complex": make_complex,
    "threefry": threefry,
    "check_index": check_index,
}
