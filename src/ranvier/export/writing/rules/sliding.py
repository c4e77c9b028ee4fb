"""Windows and pooling. ONNX puts channels first, and runtimes cancel the transposes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ranvier.core import dtypes
from ranvier.export.tracing.sizes import Shape
from ranvier.export.writing.builder import Builder, Value, integers
from ranvier.export.writing.rules.formula import Formula
from ranvier.export.writing.rules.layout import fixed, permuted, reshaped, scattered

_Axes = tuple[int, ...]


def channels_first(b: Builder, x: Value) -> str:
    """An image in ONNX's layout."""
    last = len(x.shape) - 1
    return permuted(b, b.dense(x), (0, last, *range(1, last)))


def channels_last(b: Builder, name: str, like: Value) -> str:
    """An image in Ranvier's layout."""
    return permuted(b, name, (0, *range(2, len(like.shape)), 1))


def _places(b: Builder, width: Any, count: Any, stride: int, gap: int) -> str:
    """Where each element of each window lies along an axis, with the shape `(width, count)`."""
    within, between = (
        b.op("Mul", b.range(n), integers(s)) for n, s in ((width, gap), (count, stride))
    )
    return b.op("Add", b.op("Unsqueeze", within, integers([1])), between)


def windows(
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


def overlap_add(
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
    return b.wrapped(name, x.dtype)


def is_pool(dtype: dtypes.DType, op: str, window: Shape, strides: Shape, dilation: Shape) -> bool:
    """Whether `op` over these windows is one of ONNX's pooling operators."""
    return (
        (dtype == dtypes.float32 or dtypes.is_half(dtype))
        and op in ("max", "add")
        and 3 <= len(window) <= 5
        and (window[0], window[-1], strides[0], strides[-1]) == (1, 1, 1, 1)
        and all(isinstance(size, int) for size in (*window, *strides, *dilation))
    )


def pool(
    b: Builder, x: Value, op: str, after_relu: bool, window: _Axes, strides: _Axes, dilation: _Axes
) -> str:
    """The greatest or the sum of each window of a channels-last image."""
    settings = {"kernel_shape": window[1:-1], "strides": strides[1:-1], "dilations": dilation[1:-1]}
    image = channels_first(b, x)
    if op == "add":
        mean = channels_last(b, b.op("AveragePool", image, **settings), x)
        return b.op("Mul", mean, np.array(np.prod(window), np.float32))
    # MaxPool may skip a NaN, and gives the least finite number for -inf. So it is held under a
    # bound that is NaN or -inf just where that is due, and otherwise inf.
    f = Formula(b, x.dtype)
    if after_relu:
        margin = f("Add", f("AveragePool", image, **settings), 1)
    else:
        lifted = f("Relu", f("Add", f("Mul", image, 0.5), 2e38))  # 0 for -inf, else huge.
        margin = f("Sub", f("AveragePool", lifted, **settings), 1)
    bound = f("Mul", margin, np.inf)
    greatest = f("Min", f("MaxPool", image, **settings), bound)
    return channels_last(b, greatest, x)


RULES: dict[str, Callable[..., Any]] = {
    "windows": windows,
    "overlap_add": overlap_add,
}
