"""How a convolution and its gradient for the image are computed, in primitives with kernels."""

import math
from typing import TypeVar

from ranvier.backends.native import winograd
from ranvier.core import primitives as p
from ranvier.core.tensor import Tensor

_T = TypeVar("_T")

_WIDE_CHANNELS = 16

# The shares are as many times the image's size as there are windows over a pixel. That may be more
# where a position has few of them.
_MOST_OVERLAP = 4
_MOST_NARROW_OVERLAP = 32
_MANY_SHARES = 1024


def convolve(image: Tensor, kernel: Tensor, *, geometry: p.Geometry) -> Tensor:
    """`p.conv` by tiles, or else with its padding written out.

    Every convolution is made here. What is spelt out for a constant kernel is rewritten a second
    time, and that must change no bit.
    """
    if image.shape[0] and all(geometry.positions) and winograd.applies(geometry, kernel.spec):
        return winograd.conv(image, kernel, geometry)
    image, geometry = padded(image, geometry)
    return p.conv(image, kernel, geometry=geometry)


def padded(image: Tensor, geometry: p.Geometry) -> tuple[Tensor, p.Geometry]:
    """The image with its padding, and a geometry with none."""
    if geometry.padded != geometry.size:
        widths = ((0, 0, 0), *[(low, high, 0) for low, high in geometry.padding], (0, 0, 0))
        image = p.pad(image, widths=widths, value=0)
    return image, geometry._replace(size=geometry.padded, padding=((0, 0),) * len(geometry.size))


def image_gradient(output: Tensor, kernel: Tensor, *, geometry: p.Geometry) -> Tensor:
    """The cheapest of three ways. They round differently, so the image's size has no say in it."""
    taps, stride = math.prod(geometry.window), math.prod(geometry.strides)
    channels = kernel.shape[-2] * geometry.groups
    axes = zip(geometry.window, geometry.dilation, geometry.padding, strict=True)
    keeps_size = all(sum(padding) >= (window - 1) * gap for window, gap, padding in axes)
    multiplies_few_zeros = stride == 1 and keeps_size and channels >= _WIDE_CHANNELS
    most_overlap = _MOST_OVERLAP if taps * channels > _MANY_SHARES else _MOST_NARROW_OVERLAP
    is_tiled = all(geometry.size) and winograd.applies(geometry, kernel.spec)
    if output.size and (is_tiled or multiplies_few_zeros or taps > most_overlap * stride):
        return _in_phases(output, kernel, geometry)
    return _share_out(output, kernel, geometry)


def _in_phases(output: Tensor, kernel: Tensor, geometry: p.Geometry) -> Tensor:
    """A convolution for each pixel of a stride, with only the taps that reach it."""
    axes = enumerate(zip(geometry.window, geometry.strides, geometry.dilation, strict=True))
    axis = next((n for n, (window, stride, gap) in axes if gap == 1 < stride <= window), None)
    if axis is None:
        spaced, flipped, plain = _as_convolution(output, kernel, geometry)
        return convolve(spaced, flipped, geometry=plain)

    def along(values: tuple[_T, ...], value: _T) -> tuple[_T, ...]:
        return (*values[:axis], value, *values[axis + 1 :])

    stride, origin, phases = geometry.strides[axis], (0,) * kernel.ndim, []
    count = math.ceil(geometry.padded[axis] / stride)
    for first in range(stride):
        taps = len(range(first, geometry.window[axis], stride))
        start, step = along(origin, first), along((1,) * kernel.ndim, stride)
        part = p.slice_(kernel, start=start, step=step, shape=along(kernel.shape, taps))
        unstrided = geometry._replace(
            size=along(geometry.size, count),
            window=along(geometry.window, taps),
            strides=along(geometry.strides, 1),
            padding=along(geometry.padding, (0, 0)),
        )
        phase = _in_phases(output, part, unstrided)
        before, after = phase.shape[: axis + 1], phase.shape[axis + 2 :]
        phases.append(p.reshape_to(phase, (*before, count, 1, *after)))
    image = p.reshape_to(p.concatenate(*phases, axis=axis + 2), (*before, count * stride, *after))
    return p.slice_axis(image, axis + 1, geometry.padding[axis][0], geometry.size[axis])


def _as_convolution(
    output: Tensor, kernel: Tensor, geometry: p.Geometry
) -> tuple[Tensor, Tensor, p.Geometry]:
    """The output spaced out with zeros, the flipped kernel, and how they convolve to the image."""
    rank, groups = len(geometry.size), geometry.groups
    widths = []
    for axis, stride in enumerate(geometry.strides):
        reach = (geometry.window[axis] - 1) * geometry.dilation[axis]
        covered = (output.shape[axis + 1] - 1) * stride + 1
        low = geometry.padding[axis][0]
        widths.append((reach - low, geometry.size[axis] + low - covered, stride - 1))
    # A negative width means padding that no pixel of the image reaches, which is cut off.
    outward = [(max(low, 0), max(high, 0), gap) for low, high, gap in widths]
    spaced, padding = output, tuple((low, high) for low, high, _ in outward)
    if widths != [(*pair, 0) for pair in padding]:
        spaced = p.pad(output, widths=((0, 0, 0), *outward, (0, 0, 0)), value=0)
        padding = ((0, 0),) * rank
        for axis, (low, high, _) in enumerate(widths, 1):
            start = max(-low, 0)
            spaced = p.slice_axis(spaced, axis, start, spaced.shape[axis] - start + min(high, 0))
    inputs, outputs = kernel.shape[-2], kernel.shape[-1] // groups
    grouped = p.reshape_to(p.flip(kernel, range(rank)), (*geometry.window, inputs, groups, outputs))
    swapped = p.permute_to(grouped, (*range(rank), rank + 2, rank + 1, rank))
    flipped = p.reshape_to(swapped, (*geometry.window, outputs, groups * inputs))
    plain = geometry._replace(size=spaced.shape[1:-1], strides=(1,) * rank, padding=padding)
    return spaced, flipped, plain


def _share_out(output: Tensor, kernel: Tensor, geometry: p.Geometry) -> Tensor:
    """Each output position's share of its window, added back into the image.

    It multiplies no zeros, whatever the strides, but holds the shares of one image at a time.
    """
    groups, batch = geometry.groups, output.shape[0]
    rows, taps = math.prod(output.shape[:-1]), math.prod(geometry.window)
    inputs, outputs = kernel.shape[-2], kernel.shape[-1] // groups
    left = p.reshape_to(output, (rows, groups, outputs))
    right = p.reshape_to(kernel, (taps, inputs, groups, outputs))
    if outputs == 1:
        shares = left * p.permute_to(right, (0, 3, 2, 1))
    else:
        right = p.reshape_to(p.permute_to(right, (2, 3, 0, 1)), (groups, outputs, taps * inputs))
        product = p.dot(p.permute_to(left, (1, 0, 2)), right)
        shares = p.permute_to(p.reshape_to(product, (groups, rows, taps, inputs)), (2, 1, 0, 3))
    # Groups keep an axis of their own until the end, so that `shares` is never copied.
    window, channels = (1, *geometry.window, 1, 1), (groups, inputs)
    image = p.overlap_add(
        p.reshape_to(shares, window + output.shape[:-1] + channels),
        shape=(batch, *geometry.padded, *channels),
        strides=(1, *geometry.strides, 1, 1),
        dilation=(1, *geometry.dilation, 1, 1),
    )
    for axis, (size, (low, _)) in enumerate(zip(geometry.size, geometry.padding, strict=True), 1):
        image = p.slice_axis(image, axis, low, size)
    return p.reshape_to(image, (batch, *geometry.size, groups * inputs))
