"""Counting the bits of integers."""

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.tensor import Tensor
from ranvier.ops.data_types import unsigned_like


def bitwise_count(x: TensorLike, /) -> Tensor:
    """How many bits of each integer's absolute value are 1, as uint8.

    To count a negative number's own bits, as Nx does, `bitcast` it to an unsigned type first.

    >>> rv.bitwise_count([0, 7, -8]).tolist()
    [0, 3, 1]
    """
    x = to_tensor(x)
    dtypes.require("bitwise_count", x.dtype, "biu")
    if x.dtype == dtypes.bool_:
        return p.cast(x, dtypes.uint8)
    return _ones(p.cast(abs(x), unsigned_like(x.dtype)))


def count_leading_zeros(x: TensorLike, /) -> Tensor:
    """How many bits of each integer come before its first 1, as uint8. It is JAX's `lax.clz`.

    >>> rv.count_leading_zeros(rv.asarray([0, 1, -1], dtype=rv.int16)).tolist()
    [16, 15, 0]
    """
    x = to_tensor(x)
    dtypes.require("count_leading_zeros", x.dtype, "iu")
    filled = p.cast(x, unsigned_like(x.dtype))
    for level in range((4 * x.dtype.itemsize).bit_length()):
        filled = filled | (filled >> (1 << level))
    return _ones(~filled)


def _ones(x: Tensor) -> Tensor:
    """Sums of 2 bits, then of 4 and of 8. A product then adds all the bytes into the highest."""
    width = 8 * x.dtype.itemsize
    each_byte = (2**width - 1) // 255
    x = x - ((x >> 1) & (0x55 * each_byte))
    x = (x & (0x33 * each_byte)) + ((x >> 2) & (0x33 * each_byte))
    x = (x + (x >> 4)) & (0x0F * each_byte)
    return p.cast((x * each_byte) >> (width - 8), dtypes.uint8)
