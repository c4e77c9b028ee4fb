"""The product of two bfloat16 matrices, defined so that `vdpbf16ps` and plain FMAs give equal bits.

Terms go in pairs, the odd one first, and each is added in float32 with one rounding. The
instruction flushes subnormals, so a factor below 2 ** -56 is read as zero. Every product and sum is
then a multiple of 2 ** -126, and none is subnormal.

With the instruction, factors stay bfloat16, and kernels read each pair as one *word*. Without it
they are widened once, and run as fast as any float32.
"""

from ranvier.core import primitives as p
from ranvier.core.dtypes import bfloat16, float32, uint16
from ranvier.core.graph import Equation
from ranvier.core.primitive import Primitive
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

_MAGNITUDE_BITS = 0x7FFF
_LEAST_FACTOR_BITS = (127 - 56) << 7


class _PairedDot(Primitive):
    """`dot` in float32, of `flushed` and `evened` factors. Only this backend's graphs hold one."""

    def __init__(self) -> None:
        self.name = "paired_dot"

    def infer(self, a: Spec, b: Spec) -> Spec:
        return a.with_shape((*a.shape[:-1], b.shape[-1])).with_dtype(float32)


paired_dot = _PairedDot()


def is_paired(equation: Equation) -> bool:
    """Whether it is a product of bfloat16 by bfloat16."""
    return equation.primitive is p.dot and equation.outputs[0].spec.dtype == bfloat16


def flushed(x: Tensor, in_words: bool) -> Tensor:
    """A factor with zeros for its tiny elements. Unless `in_words`, it is float32."""
    # To compare a widened `x` would share it with `x`'s other readers, and so store it wide.
    is_tiny = (p.bitcast(x, dtype=uint16) & _MAGNITUDE_BITS) < _LEAST_FACTOR_BITS
    kept = p.select(is_tiny, p.filled(0, x.spec), x)
    return kept if in_words else p.cast(kept, float32)


def evened(x: Tensor, axis: int) -> Tensor:
    """A factor with a zero after an odd number of terms."""
    if x.shape[axis] % 2 == 0:
        return x
    return p.pad_axis(x, axis % x.ndim, 0, 1)


def in_pairs(a: Tensor, b: Tensor) -> Tensor:
    """The bfloat16 product of two `flushed` factors."""
    return p.cast(paired_dot(evened(a, -1), evened(b, -2)), bfloat16)
