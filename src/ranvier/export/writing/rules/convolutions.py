"""Convolutions. Runtimes have them in float32 alone, so other dtypes multiply windows."""

import math
from collections.abc import Callable
from typing import Any

from ranvier.core import dtypes
from ranvier.core.primitives import Geometry
from ranvier.export.tracing.sizes import Shape, product
from ranvier.export.writing.builder import Builder, Value, carrier, integers
from ranvier.export.writing.rules.layout import fixed, padded, permuted, reshaped
from ranvier.export.writing.rules.reductions import dot
from ranvier.export.writing.rules.sliding import channels_first, channels_last, overlap_add, windows


def _kernel(b: Builder, kernel: Value) -> str:
    """`(*window, in, out)` as `(out, in, *window)`."""
    last = len(kernel.shape) - 1
    axes = (last, last - 1, *range(last - 1))
    if kernel.array is not None and kernel.stored == kernel.shape:
        return b.known(kernel.array.transpose(axes), f"{kernel.name}/T").name
    return permuted(b, b.dense(kernel), axes)


def _settings(geometry: Geometry) -> dict[str, Any]:
    return {
        "kernel_shape": fixed("a convolution", geometry.window),
        "strides": fixed("a convolution", geometry.strides),
        "dilations": fixed("a convolution", geometry.dilation),
        "group": fixed("a convolution", [geometry.groups])[0],
    }


def _conv(b: Builder, shape: Shape, image: Value, kernel: Value, *, geometry: Geometry) -> str:
    if carrier(image.dtype) != dtypes.float32:
        return _conv_by_products(b, shape, image, kernel, geometry)
    pads = fixed("a convolution", [pad[side] for side in (0, 1) for pad in geometry.padding])
    operands = channels_first(b, image), _kernel(b, kernel)
    return channels_last(b, b.op("Conv", *operands, pads=pads, **_settings(geometry)), image)


def _conv_image_grad(
    b: Builder, shape: Shape, output: Value, kernel: Value, *, geometry: Geometry
) -> str:
    if carrier(output.dtype) != dtypes.float32:
        return _conv_image_grad_by_products(b, shape, output, kernel, geometry)
    operands = channels_first(b, output), _kernel(b, kernel)
    covered = b.op("ConvTranspose", *operands, **_settings(geometry))
    # That is the part of the padded image that windows reach. Extend it, and cut the image out.
    extended = padded(b, covered, [(0, 0), (0, 0), *[(0, s) for s in geometry.strides]], "")
    return channels_last(b, _without_padding(b, extended, geometry, first_axis=2), output)


def _without_padding(b: Builder, name: str, geometry: Geometry, first_axis: int) -> str:
    starts = [low for low, _ in geometry.padding]
    ends = [start + size for start, size in zip(starts, geometry.size, strict=True)]
    axes = integers(range(first_axis, first_axis + len(starts)))
    return b.op("Slice", name, b.vector(starts), b.vector(ends), axes)


def _conv_by_products(
    b: Builder, shape: Shape, image: Value, kernel: Value, geometry: Geometry
) -> str:
    (batch, *_, channels), (taps, inputs, outputs) = image.shape, _kernel_sizes(kernel, geometry)
    count, groups = product(shape[1:-1]), geometry.groups
    whole = (batch, *geometry.padded, channels)
    name = padded(b, b.dense(image), [(0, 0), *geometry.padding, (0, 0)], "")
    name = windows(
        b,
        _windows_shape(image.shape, shape, geometry),
        Value(name, image.dtype, whole, whole),
        window=(1, *geometry.window, 1),
        **_steps(geometry),
    )
    name = permuted(b, reshaped(b, name, (taps, batch, count, groups, inputs)), (1, 3, 2, 0, 4))
    matrix = (batch, groups, count, taps * inputs)
    rows = Value(reshaped(b, name, matrix), image.dtype, matrix, matrix)
    weights = _rearranged(b, kernel, (taps * inputs, groups, outputs), (1, 0, 2))
    result = dot(b, (batch, groups, count, outputs), rows, weights)
    return reshaped(b, permuted(b, result.name, (0, 2, 1, 3)), shape)


def _conv_image_grad_by_products(
    b: Builder, shape: Shape, output: Value, kernel: Value, geometry: Geometry
) -> str:
    (batch, *_, channels), (taps, inputs, outputs) = shape, _kernel_sizes(kernel, geometry)
    count, groups = product(output.shape[1:-1]), geometry.groups
    rows = _rearranged(b, output, (batch, count, groups, outputs), (0, 2, 1, 3))
    weights = _rearranged(b, kernel, (taps * inputs, groups, outputs), (1, 2, 0))
    result = dot(b, (batch, groups, count, taps * inputs), rows, weights)
    parts = _rearranged(b, result, (batch, groups, count, taps, inputs), (3, 0, 2, 1, 4))
    spread = _windows_shape(shape, output.shape, geometry)
    name = overlap_add(
        b,
        shape,
        Value(reshaped(b, parts.name, spread), output.dtype, spread, spread),
        shape=(batch, *geometry.padded, channels),
        **_steps(geometry),
    )
    return _without_padding(b, name, geometry, first_axis=1)


def _kernel_sizes(kernel: Value, geometry: Geometry) -> tuple[int, int, int]:
    """The elements of a window, and the input and output channels of a group."""
    *window, inputs, outputs = fixed("a convolution", kernel.shape)
    return math.prod(window), inputs, outputs // geometry.groups


def _windows_shape(image: Shape, output: Shape, geometry: Geometry) -> Shape:
    return (1, *geometry.window, 1, image[0], *output[1:-1], image[-1])


def _steps(geometry: Geometry) -> dict[str, tuple[int, ...]]:
    return {"strides": (1, *geometry.strides, 1), "dilation": (1, *geometry.dilation, 1)}


def _rearranged(b: Builder, x: Value, shape: Shape, axes: tuple[int, ...]) -> Value:
    """`x` in this `shape`, and then with its `axes` in this order."""
    result = tuple(shape[axis] for axis in axes)
    return Value(permuted(b, reshaped(b, b.dense(x), shape), axes), x.dtype, result, result)


RULES: dict[str, Callable[..., Any]] = {"conv": _conv, "conv_image_grad": _conv_image_grad}
