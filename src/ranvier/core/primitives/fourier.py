"""The discrete Fourier transform."""

from typing import Literal, TypeAlias

from ranvier.core import dtypes
from ranvier.core.errors import ShapeError
from ranvier.core.primitive import Linear, Tangents
from ranvier.core.primitives.elementwise import cast, conjugate, real_part
from ranvier.core.primitives.layout import iota, pad_axis, replaced
from ranvier.core.primitives.matrices import require_full_precision
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

Kind: TypeAlias = Literal["fft", "ifft", "rfft", "irfft"]


class FFT(Linear):
    """NumPy's transform named `kind`, of a signal that has `length` elements along `axis`.

    The spectrum of a real signal has `length // 2 + 1` terms. "irfft" ignores the imaginary parts
    that no real signal could have given.
    """

    def infer(self, x: Spec, *, kind: Kind, axis: int, length: int) -> Spec:
        require_full_precision(self.name, x)
        dtypes.require(kind, x.dtype, "f" if kind == "rfft" else "c")
        half = length // 2 + 1
        if length < 1 or x.shape[axis] != (half if kind == "irfft" else length):
            raise ShapeError(f"Axis {axis} of {x} does not fit {kind} of length {length}.")
        dtype = dtypes.real_dtype(x.dtype) if kind == "irfft" else dtypes.complex_dtype(x.dtype)
        return Spec(replaced(x.shape, axis, half if kind == "rfft" else length), dtype)

    def transpose(
        self, cotangent: Tensor, x: Spec, *, kind: Kind, axis: int, length: int
    ) -> Tangents:
        if kind == "rfft":
            spectrum = pad_axis(cotangent, axis, 0, length - cotangent.shape[axis])
            return [real_part(self(spectrum, kind="fft", axis=axis, length=length))]
        if kind == "irfft":
            # Every term stands for its mirror image too, unless it is its own.
            index = iota(spec=x.with_dtype(dtypes.int64), axis=axis)
            copies = 1 + cast((index > 0) & (2 * index < length), cotangent.dtype)
            spectrum = self(cotangent, kind="rfft", axis=axis, length=length)
            return [conjugate(spectrum) * (copies / length)]
        return [self(cotangent, kind=kind, axis=axis, length=length)]  # Its matrix is symmetric.

    def stacked(self, x: Tensor, *, kind: Kind, axis: int, length: int) -> Tensor:
        return self(x, kind=kind, axis=axis + 1, length=length)


fft = FFT("fft")
