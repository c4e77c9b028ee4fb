"""Products of int8 weights with activations that are rounded to int8 on the way."""

from collections.abc import Mapping, Sequence
from typing import Any

from ranvier.core import dtypes, tracing
from ranvier.core.errors import DTypeError, UnsupportedError
from ranvier.core.primitive import Primitive, Tangents
from ranvier.core.primitives.control import scan
from ranvier.core.primitives.elementwise import abs_, cast, max_, round_
from ranvier.core.primitives.layout import filled, pad_axis, reshape_to, row_of, slice_axis
from ranvier.core.primitives.products import Geometry, as_one_batch, conv, dot
from ranvier.core.primitives.reductions import reduce
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

#: How many neighbours along the last axis share a scale. An outlier costs only these their digits.
RUN = 64
#: The integer that a run's greatest magnitude, its peak, becomes.
LEVELS = 127
#: A lower peak counts as this one, so that neither a scale nor its inverse leaves the normal range.
LEAST_PEAK = 2.0**-100

#: The geometry of a product of matrices, which is a convolution over no axes.
MATRICES = Geometry((), (), (), (), (), groups=1)


class QuantizedProduct(Primitive):
    """The convolution of a float32 image with an int8 kernel, in one group.

    Each run of `RUN` channels of each pixel is rounded to whole multiples of its peak over
    `LEVELS`, so no row depends on another. A run that is not finite gives NaN. Derivatives pass
    through that rounding as if it were not there.
    """

    def infer(self, x: Spec, kernel: Spec, *, geometry: Geometry) -> Spec:
        if (x.dtype, kernel.dtype) != (dtypes.float32, dtypes.int8):
            raise DTypeError(f"{self.name} takes float32 and int8, not {x.dtype}, {kernel.dtype}.")
        if geometry.groups != 1:
            raise UnsupportedError(f"{self.name} takes one group, not {geometry.groups}.")
        return conv.infer(x, x.with_shape(kernel.shape), geometry=geometry)

    def portable(self, x: Tensor, kernel: Tensor, *, geometry: Geometry) -> list[Tensor]:
        runs = in_runs(x)
        peaks = reduce(abs_(runs), op="max", axes=(x.ndim,))
        peaks = reshape_to(max_(peaks, filled(LEAST_PEAK, peaks.spec)), (*peaks.shape, 1))
        rounded = round_(runs * (LEVELS / peaks)) * (peaks * (1 / LEVELS))
        rows = reshape_to(rounded, (*x.shape[:-1], runs.shape[-2] * runs.shape[-1]))
        return [_plain(slice_axis(rows, x.ndim - 1, 0, x.shape[-1]), kernel, geometry)]

    def tangent(
        self, tangents: Tangents, _out: Tensor, _x: Tensor, kernel: Tensor, *, geometry: Geometry
    ) -> Tensor | None:
        return None if tangents[0] is None else _plain(tangents[0], kernel, geometry)

    def batch(
        self, operands: Sequence[Tensor], batched: Sequence[bool], params: Mapping[str, Any]
    ) -> tuple[Sequence[Tensor], Sequence[bool]]:
        if batched[1]:
            return super().batch(operands, batched, params)
        return [as_one_batch(self, *operands, **params)], [True]

    def stacked(self, x: Tensor, kernel: Tensor, *, geometry: Geometry) -> Tensor:
        """One product after another, since each has a kernel of its own."""
        rows = [row_of(x), row_of(kernel)]
        body = tracing.trace(lambda *operands: [self(*operands, geometry=geometry)], rows).graph
        return scan(x, kernel, body=body, length=x.shape[0], consts=0, carries=0, reverse=False)


quantized_product = QuantizedProduct("quantized_product")


def _run_length(channels: int) -> int:
    """The length of each run. Fewer channels than `RUN` are one, of whole words of four bytes."""
    return min(RUN, max(4, channels + -channels % 4))


def in_runs(x: Tensor, axis: int = -1) -> Tensor:
    """`x` with its `axis` of channels padded with zeros, and cut into runs."""
    axis, size = axis % x.ndim, _run_length(x.shape[axis])
    if short := -x.shape[axis] % size:
        x = pad_axis(x, axis, 0, short)
    return reshape_to(x, (*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :]))


def _plain(x: Tensor, kernel: Tensor, geometry: Geometry) -> Tensor:
    wide = cast(kernel, x.dtype)
    return conv(x, wide, geometry=geometry) if geometry.size else dot(x, wide)
