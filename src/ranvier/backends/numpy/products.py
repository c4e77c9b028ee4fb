"""Matrix products and convolutions in NumPy."""

import math

import numpy as np

from ranvier.backends.numpy import layout
from ranvier.backends.numpy.kernel import Array, Kernel, in_float32
from ranvier.core import dtypes
from ranvier.core.primitives.layout import Axes
from ranvier.core.primitives.products import Geometry
from ranvier.core.primitives.quantized import LEAST_PEAK, LEVELS, RUN

_PRODUCT_BLOCK = 4096


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`. BLAS may add term by term, so a long product is given to it in blocks."""
    length, wide = a.shape[-1], dtypes.doubled(a.dtype)
    if length <= 4 * _PRODUCT_BLOCK or wide == a.dtype:
        return np.matmul(a, b)  # type: ignore[no-any-return]
    total = np.zeros((*a.shape[:-1], b.shape[-1]), wide)
    for start in range(0, length, _PRODUCT_BLOCK):
        total += a[..., start : start + _PRODUCT_BLOCK] @ b[..., start : start + _PRODUCT_BLOCK, :]
    return total.astype(a.dtype)


def _window_settings(geometry: Geometry) -> dict[str, Axes]:
    return {"strides": (1, *geometry.strides, 1), "dilation": (1, *geometry.dilation, 1)}


def _patches(image: Array, geometry: Geometry) -> Array:
    """Every window of `image`, as `(group, batch * positions, window * channels of the group)`."""
    widths = ((0, 0, 0), *[(low, high, 0) for low, high in geometry.padding], (0, 0, 0))
    padded = layout.padded(image, widths=widths, value=0)
    windows = layout.windows(padded, window=(1, *geometry.window, 1), **_window_settings(geometry))
    taps, rows = math.prod(geometry.window), len(image) * math.prod(geometry.positions)
    groups, channels = geometry.groups, image.shape[-1] // geometry.groups
    by_group = windows.reshape(taps, rows, groups, channels).transpose(2, 1, 0, 3)
    return by_group.reshape(groups, rows, taps * channels)


def _by_group(x: Array, groups: int) -> Array:
    """A kernel or an output as `(group, everything but the last axis, channels of the group)`."""
    return x.reshape(math.prod(x.shape[:-1]), groups, x.shape[-1] // groups).transpose(1, 0, 2)


def conv(image: Array, kernel: Array, *, geometry: Geometry) -> Array:
    output: Array = _patches(image, geometry) @ _by_group(kernel, geometry.groups)
    return output.transpose(1, 0, 2).reshape(len(image), *geometry.positions, kernel.shape[-1])


def quantized_product(x: Array, kernel: Array, *, geometry: Geometry) -> Array:
    rounded = np.empty_like(x)
    for start in range(0, x.shape[-1], RUN):
        run = x[..., start : start + RUN]
        peak = np.abs(run).max(-1, keepdims=True, initial=LEAST_PEAK)
        rounded[..., start : start + RUN] = np.rint(run * (LEVELS / peak)) * (peak * (1 / LEVELS))
    return conv(rounded, kernel.astype(x.dtype), geometry=geometry)


def conv_kernel_grad(image: Array, output: Array, *, geometry: Geometry) -> Array:
    kernel = matmul(_patches(image, geometry).mT, _by_group(output, geometry.groups))
    channels = (image.shape[-1] // geometry.groups, output.shape[-1])
    return kernel.transpose(1, 0, 2).reshape(geometry.window + channels)


def conv_image_grad(output: Array, kernel: Array, *, geometry: Geometry) -> Array:
    groups, batch = geometry.groups, len(output)
    patches = _by_group(output, groups) @ _by_group(kernel, groups).mT
    by_tap = patches.reshape(*patches.shape[:2], math.prod(geometry.window), kernel.shape[-2])
    channels = groups * kernel.shape[-2]
    shape = (1, *geometry.window, 1, batch, *geometry.positions, channels)
    windows = by_tap.transpose(2, 1, 0, 3).reshape(shape)
    padded_shape = (batch, *geometry.padded, channels)
    padded = layout.overlap_add(windows, shape=padded_shape, **_window_settings(geometry))
    start = (0, *[low for low, _ in geometry.padding], 0)
    image_shape = (batch, *geometry.size, channels)
    return layout.take_slice(padded, start=start, step=(1,) * len(start), shape=image_shape)


KERNELS: dict[str, Kernel] = {
    "dot": in_float32(matmul),
    "conv": in_float32(conv),
    "quantized_product": quantized_product,
    "conv_image_grad": in_float32(conv_image_grad),
    "conv_kernel_grad": in_float32(conv_kernel_grad),
}
