"""Matrix products and convolutions."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from ranvier.backends.xla.reductions import reduce
from ranvier.backends.xla.rule import Array, Rule, widened
from ranvier.backends.xla.sliding import windows
from ranvier.core import dtypes
from ranvier.core.primitives.layout import Axes
from ranvier.core.primitives.products import Geometry
from ranvier.core.primitives.quantized import LEAST_PEAK, LEVELS, RUN
from ranvier.core.spec import Shape

# By default GPUs and TPUs round float32 factors to 11 or 8 bits.
_PRECISION = lax.Precision.HIGHEST

_LONG_PRODUCT = 1 << 14


def dot(a: Array, b: Array) -> Array:
    total = dtypes.at_least_float32(a.dtype)
    if a.shape[-1] > _LONG_PRODUCT and 1 in (a.shape[-2], b.shape[-1]) and total == dtypes.float32:
        # XLA multiplies by a vector term by term, which drifts, and reduces as a tree.
        terms = a.astype(total)[..., None] * b.astype(total)[..., None, :, :]
        return reduce(terms, op="add", axes=(a.ndim - 1,)).astype(a.dtype)
    batch = range(a.ndim - 2)
    axes = (((a.ndim - 1,), (b.ndim - 2,)), (batch, batch))
    return lax.dot_general(a, b, axes, _PRECISION, total).astype(a.dtype)


def conv(image: Array, kernel: Array, *, geometry: Geometry) -> Array:
    if not image.size or not kernel.size:
        return jnp.zeros((len(image), *geometry.positions, kernel.shape[-1]), image.dtype)
    return _convolve(
        image,
        kernel,
        geometry.padding,
        strides=geometry.strides,
        dilation=geometry.dilation,
        groups=geometry.groups,
    )


def quantized_product(x: Array, kernel: Array, *, geometry: Geometry) -> Array:
    *rows, channels = x.shape
    padded = jnp.pad(x, [*[(0, 0)] * len(rows), (0, -channels % RUN)])
    runs = padded.reshape(*rows, padded.shape[-1] // RUN, RUN)
    peaks = jnp.maximum(reduce(jnp.abs(runs), op="max", axes=(x.ndim,)), LEAST_PEAK)[..., None]
    rounded = jnp.rint(runs * (LEVELS / peaks)) * (peaks * (1 / LEVELS))
    x, kernel = rounded.reshape(padded.shape)[..., :channels], kernel.astype(x.dtype)
    return conv(x, kernel, geometry=geometry) if geometry.size else dot(x, kernel)


def conv_image_grad(output: Array, kernel: Array, *, geometry: Geometry) -> Array:
    groups, (ins, outs) = geometry.groups, kernel.shape[-2:]
    if not output.size:
        return jnp.zeros((len(output), *geometry.size, groups * ins), output.dtype)
    flipped = lax.rev(kernel, range(kernel.ndim - 2))
    by_group = flipped.reshape(*geometry.window, ins, groups, outs // groups)
    swapped = by_group.swapaxes(-3, -1).reshape(*geometry.window, outs // groups, groups * ins)
    padding = [
        (reach - 1 - low, size + low - covered) for size, low, reach, covered in _extents(geometry)
    ]
    return _convolve(
        output, swapped, padding, spread=geometry.strides, dilation=geometry.dilation, groups=groups
    )


def conv_kernel_grad(image: Array, output: Array, *, geometry: Geometry) -> Array:
    """The image convolved with the output, where the batch plays the part of the channels."""
    groups, ins = geometry.groups, image.shape[-1] // geometry.groups
    if not image.size or not output.size:
        return jnp.zeros((*geometry.window, ins, output.shape[-1]), image.dtype)
    by_group = image.reshape(len(image), *geometry.size, groups, ins)
    rows = jnp.moveaxis(by_group, (-1, 0), (0, -1)).reshape(ins, *geometry.size, -1)
    padding = [
        (low, reach + covered - 1 - size - low) for size, low, reach, covered in _extents(geometry)
    ]
    result = _convolve(
        rows,
        jnp.moveaxis(output, 0, -2),
        padding,
        strides=geometry.dilation,
        dilation=geometry.strides,
        groups=groups,
    )
    return jnp.moveaxis(result, 0, -2)


def _extents(geometry: Geometry) -> Iterator[tuple[int, int, int, int]]:
    """Each axis's size, the padding before it, and the spans of a window and of all its starts."""
    lows = [low for low, _ in geometry.padding]
    reaches = _spans(geometry.window, geometry.dilation)
    covered = _spans(geometry.positions, geometry.strides)
    return zip(geometry.size, lows, reaches, covered, strict=True)


def _spans(counts: Shape, steps: Axes) -> list[int]:
    return [(count - 1) * step + 1 for count, step in zip(counts, steps, strict=True)]


def _convolve(
    image: Array,
    kernel: Array,
    padding: Sequence[tuple[int, int]],
    *,
    dilation: Axes,
    groups: int,
    strides: Axes | None = None,
    spread: Axes | None = None,
) -> Array:
    """A channels-last convolution.

    The gradients move their axes into this layout, although XLA accepts any. On the CPU it has a
    fast kernel for this one alone, and converts the others only outside loops: inside one, they
    run 25 times slower and round differently.
    """
    rank = image.ndim - 2
    pixels = (0, rank + 1, *range(1, rank + 1))
    layout = lax.ConvDimensionNumbers(pixels, (rank + 1, rank, *range(rank)), pixels)
    settings = (strides or (1,) * rank, padding, spread or (1,) * rank, dilation)

    def directly() -> Array:
        return lax.conv_general_dilated(
            image, kernel, *settings, layout, groups, precision=_PRECISION
        )

    if dtypes.is_inexact(image.dtype) and rank <= 3:
        return directly()
    result: Array = lax.platform_dependent(
        cuda=lambda: _convolve_windows(image, kernel, *settings, groups), default=directly
    )
    return result


def _convolve_windows(
    image: Array,
    kernel: Array,
    strides: Axes,
    padding: Sequence[tuple[int, int]],
    spread: Axes,
    dilation: Axes,
    groups: int,
) -> Array:
    """A convolution as a matrix product. cuDNN has none for integers, or for over three axes."""
    widths = [(low, high, step - 1) for (low, high), step in zip(padding, spread, strict=True)]
    padded = lax.pad(image, np.zeros((), image.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
    *window, ins, outs = kernel.shape
    cut = windows(
        padded, window=(1, *window, 1), strides=(1, *strides, 1), dilation=(1, *dilation, 1)
    )
    weights = kernel.reshape(-1, ins, groups, outs // groups)
    patches = cut.reshape(len(weights), -1, groups, ins)
    result = jnp.einsum("wpgi,wigo->pgo", patches, weights, precision=_PRECISION)
    return result.reshape(*cut.shape[image.ndim : -1], outs)


RULES: dict[str, Rule] = {
    "dot": dot,
    "conv": widened(conv),
    "quantized_product": quantized_product,
    "conv_image_grad": widened(conv_image_grad),
    "conv_kernel_grad": widened(conv_kernel_grad),
}
