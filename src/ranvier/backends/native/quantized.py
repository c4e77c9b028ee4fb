"""A quantized product in integers: its activations as bytes with scales, and its kernel in panels.

The kernel `(*window, in, out)` becomes `(panels, *window, runs, words, width, 4)`. A word's bytes
are neighbouring channels of one column, which is what one lane of `vpdpbusd` or `sdot` takes.
"""

from ranvier.backends.native.convolution import padded
from ranvier.backends.native.target import Target
from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.primitive import Primitive
from ranvier.core.primitives.quantized import LEAST_PEAK, LEVELS, in_runs
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

_MOST_VECTORS = 4
_WIDEST_LANES = 16
# A small float32 plus this is rounded to a whole number, which its last byte then holds.
_ROUNDER = 1.5 * 2**23
_MAGNITUDE_BITS = 0x7FFFFFFF
_OFFSET = 128


class _PanelQuantized(Primitive):
    """The product of runs of bytes with panels, given the runs' scales and perhaps their starts.

    Its geometry has no padding. Only this backend's graphs hold one.
    """

    def __init__(self) -> None:
        self.name = "panel_quantized"

    def infer(self, x: Spec, panels: Spec, scales: Spec, *_: Spec, geometry: p.Geometry) -> Spec:
        columns = panels.shape[0] * panels.shape[-2]
        return scales.with_shape((x.shape[0], *geometry.positions, columns))


panel_quantized = _PanelQuantized()


def in_integers(
    x: Tensor, kernel: Tensor, *, geometry: p.Geometry, target: Target | None = None
) -> Tensor:
    """`quantized_product`, with panels that suit `target`. Any CPU can read those of any other."""
    columns = kernel.shape[-1]
    if not (x.size and kernel.size):
        return p.filled(0, x.spec.with_shape((x.shape[0], *geometry.positions, columns)))
    x, geometry = padded(x, geometry)
    runs, scales = _rounded(in_runs(x))
    lanes = _WIDEST_LANES if target is None else target.vector_bytes // 4
    panels, starts = _packed(kernel, _width(columns, lanes)), []
    if target is None or target.has_vnni:  # Its instruction wants one side unsigned.
        panels = p.bitcast(panels, dtype=dtypes.uint8) ^ _OFFSET
        starts = [p.reduce(p.cast(runs, dtypes.int32), op="add", axes=(x.ndim,)) * -_OFFSET]
    result = panel_quantized(runs, panels, scales, *starts, geometry=geometry)
    return p.slice_axis(result, result.ndim - 1, 0, columns)


def _rounded(runs: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes and the scale of each run.

    Magnitudes are compared as integers, which is quicker, and in which NaN is the greatest. The
    bytes of a run that is not finite do not matter: its scale is NaN, or infinite with sums of 0.
    """
    sizes = p.bitcast(runs, dtype=dtypes.int32) & _MAGNITUDE_BITS
    peaks = p.reduce(sizes, op="max", axes=(runs.ndim - 1,))
    least = int(dtypes.float32.type(LEAST_PEAK).view(dtypes.int32))
    peaks = p.bitcast(p.max_(peaks, p.filled(least, peaks.spec)), dtype=dtypes.float32)
    whole = runs * p.reshape_to(LEVELS / peaks, (*peaks.shape, 1)) + _ROUNDER
    return p.cast(p.bitcast(whole, dtype=dtypes.int32), dtypes.int8), peaks * (1 / LEVELS)


def _width(columns: int, lanes: int) -> int:
    """The columns of a panel. Wide ones are quicker, but padding is work and costs the epilogue."""

    def cost(width: int) -> float:
        short = -columns % width
        return (columns + short) * (1 + lanes / width / 2) * (1.1 if short else 1)

    return min(range(_MOST_VECTORS * lanes, 0, -lanes), key=cost)


def _packed(kernel: Tensor, width: int) -> Tensor:
    if short := -kernel.shape[-1] % width:
        kernel = p.pad_axis(kernel, kernel.ndim - 1, 0, short)
    *outer, length, columns = (runs := in_runs(kernel, -2)).shape
    cut, words = p.reshape_to(runs, (*outer, length // 4, 4, columns // width, width)), len(outer)
    return p.permute_to(cut, (words + 2, *range(words + 1), words + 3, words + 1))
