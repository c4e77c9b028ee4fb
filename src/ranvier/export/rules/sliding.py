"""Convolutions and windows. ONNX puts channels first, and runtimes cancel the transposes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ranvier.core import dtypes
from ranvier.core.primitives import Geometry
from ranvier.export.builder import Builder, Value, carrier, integers
from ranvier.export.rules.layout import fixed, permuted, reshaped, scattered
from ranvier.export.sizes import Shape

_Axes = tuple[int, ...]


def _single(b: Builder, name: str, x: Value) -> str:
    """Runtimes convolve in float32 alone."""
    return name if carrier(x.dtype) == dtypes.float32 else b.cast(name, dtypes.float32)


def _channels_first(b: Builder, x: Value) -> str:
    last = len(x.shape) - 1
    return _single(b, permuted(b, b.dense(x), (0, last, *range(1, last))), x)


def _channels_last(b: Builder, name: str, like: Value) -> str:
    name = permuted(b, name, (0, *range(2, len(like.shape)), 1))
    name = name if carrier(like.dtype) == dtypes.float32 else b.cast(name, carrier(like.dtype))
    return b.narrowed(name, like.dtype) if dtypes.is_integer(like.dtype) else name


def _kernel(b: Builder, kernel: Value) -> str:
    """`(*window, in, out)` as `(out, in, *window)`."""
    last = len(kernel.shape) - 1
    axes = (last, last - 1, *range(last - 1))
    if kernel.array is not None and kernel.stored == kernel.shape:
        return _single(b, b.known(kernel.array.transpose(axes), f"{kernel.name}/T").name, kernel)
    return _single(b, permuted(b, b.dense(kernel), axes), kernel)


def _settings(geometry: Geometry) -> dict[str, Any]:
    return {
        "kernel_shape": fixed("a convolution", geometry.window),
        "strides": fixed("a convolution", geometry.strides),
        "dilations": fixed("a convolution", geometry.dilation),
        "group": fixed("a convolution", [geometry.groups])[0],
    }


def _conv(b: Builder, _shape: Shape, image: Value, kernel: Value, *, geometry: Geometry) -> str:
    pads = fixed("a convolution", [pad[side] for side in (0, 1) for pad in geometry.padding])
    operands = _channels_first(b, image), _kernel(b, kernel)
    return _channels_last(b, b.op("Conv", *operands, pads=pads, **_settings(geometry)), image)


def _conv_image_grad(
    b: Builder, _shape: Shape, output: Value, kernel: Value, *, geometry: Geometry
) -> str:
    operands = _channels_first(b, output), _kernel(b, kernel)
    covered = b.op("ConvTranspose", *operands, **_settings(geometry))
    # That is the part of the padded image that windows reach. Extend it, and cut the image out.
    size = fixed("a convolution", geometry.size)
    starts, axes = [low for low, _ in geometry.padding], integers(range(2, len(size) + 2))
    extended = b.op("Pad", covered, integers([*[0] * len(size), *geometry.strides]), "", axes)
    image = b.op("Slice", extended, integers(starts), np.add(starts, size), axes)
    return _channels_last(b, image, output)


def _places(b: Builder, width: Any, count: Any, stride: int, gap: int) -> str:
    """Where each element of each window lies along an axis, with the shape `(width, count)`."""
    within, between = (
        b.op("Mul", b.op("Range", integers(0), b.number(n, dtypes.int64), integers(1)), integers(s))
        for n, s in ((width, gap), (count, stride))
    )
    return b.op("Add", b.op("Unsqueeze", within, integers([1])), between)


def _windows(
    b: Builder, shape: Shape, x: Value, *, window: Shape, strides: _Axes, dilation: _Axes
) -> str:
    name, rank = b.dense(x), len(window)
    steps = zip(fixed("a stride", strides), fixed("a dilation", dilation), strict=True)
    for axis, (stride, gap) in enumerate(steps):
        if window[axis] == 1 and stride == 1:
            name = b.op("Unsqueeze", name, integers([2 * axis]))
        else:
            places = _places(b, window[axis], shape[rank + axis], stride, gap)
            name = b.op("Gather", name, places, axis=2 * axis)
    return permuted(b, name, [*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)])


def _overlap_add(
    b: Builder, _shape: Shape, x: Value, *, shape: Shape, strides: _Axes, dilation: _Axes
) -> str:
    rank = len(shape)
    pairs = [place for axis in range(rank) for place in (axis, rank + axis)]
    name, sizes = permuted(b, b.dense(x), pairs), [x.shape[place] for place in pairs]
    steps = zip(fixed("a stride", strides), fixed("a dilation", dilation), strict=True)
    for size, (stride, gap) in zip(shape, steps, strict=True):
        # Merge the first two axes into one, and move that to the end.
        width, count, *rest = sizes
        places = _places(b, width, count, stride, gap)
        zeros = b.op("Expand", b.number(0, x.dtype), b.vector([size, *rest]))
        matrix = scattered(b, b.op("Flatten", zeros, axis=1), places, name, 2, "add")
        merged = reshaped(b, matrix, [size, *rest])
        name, sizes = permuted(b, merged, [*range(1, len(rest) + 1), 0]), [*rest, size]
    return name


def is_pool(dtype: dtypes.DType, op: str, window: Shape, strides: Shape, dilation: Shape) -> bool:
    """Whether `op` over these windows is one of ONNX's pooling operators."""
    return (
        (dtype == dtypes.float32 or dtypes.is_half(dtype))
        and op in ("max", "add")
        and 3 <= len(window) <= 5
        and (window[0], window[-1], strides[0], strides[-1]) == (1, 1, 1, 1)
        and all(isinstance(size, int) for size in (*window, *strides, *dilation))
    )


def pool(b: Builder, x: Value, op: str, window: _Axes, strides: _Axes, dilation: _Axes) -> str:
    """The greatest or the sum of each window of a channels-last image."""
    settings = {"kernel_shape": window[1:-1], "strides": strides[1:-1], "dilations": dilation[1:-1]}
    if op == "max":
        return _channels_last(b, b.op("MaxPool", _channels_first(b, x), **settings), x)
    mean = _channels_last(b, b.op("AveragePool", _channels_first(b, x), **settings), x)
    return b.op("Mul", mean, np.array(np.prod(window), np.float32))


RULES: dict[str, Callable[..., Any]] = {
    "conv": _conv,
    "conv_image_grad": _conv_image_grad,
    "windows": _windows,
    "overlap_add": _overlap_add,
}
