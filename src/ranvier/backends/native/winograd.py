"""Convolutions of 3 by 3 by Winograd's F(2, 3), with 16 multiplications for 36.

Outputs come in tiles of 2 by 2, counted from the first. Each is made from its own window alone, so
a NaN goes no further than it would, and a window of zeros gives zero. Larger tiles would save more
multiplications, but have neither property and several times the error.

The way of rounding follows from the kernel's shape and never from the image's size or its padding,
so an example has the same bits in any batch and at any padded length.
"""

import math

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.primitive import Primitive
from ranvier.core.spec import Shape, Spec
from ranvier.core.tensor import Tensor

POINTS = 4  # Along each axis of a tile's transform.

_LEAST_CHANNELS = 16  # With fewer on either side, the transforms cost more than they save.
_MOST_PAIRS = 512 * 512  # Of channels. With more, the kernel's transform does.
_MOST_DILATION = 4  # A wider one would pad a small image with more than it saves.
_PANEL_WIDTHS = (64, 48, 32)

# The kernel's gradient is a sum of parts that threads can share. A part is worth storing if it has
# this many tiles, and one for each so many pairs of channels.
_LEAST_TILES = 256
_PAIRS_PER_TILE = 32
# With more pairs for each place of the outputs, turning the sums back into taps costs too much.
_PAIRS_PER_PLACE = 256


def applies(geometry: p.Geometry, kernel: Spec) -> bool:
    """Whether a convolution with a kernel of this type goes by tiles."""
    inputs, outputs = kernel.shape[-2], kernel.shape[-1] // geometry.groups
    return (
        kernel.dtype == dtypes.float32
        and (geometry.window, geometry.strides) == ((3, 3), (1, 1))
        and max(geometry.dilation) <= _MOST_DILATION
        and min(inputs, outputs) >= _LEAST_CHANNELS
        and inputs * outputs <= _MOST_PAIRS
    )


def applies_to_kernel_gradient(geometry: p.Geometry, image: Spec, output: Spec) -> bool:
    """Whether that goes by tiles. It is one sum over the batch, whose size may have a say."""
    inputs, groups = image.shape[-1] // geometry.groups, geometry.groups
    kernel = image.with_shape((*geometry.window, inputs, output.shape[-1]))
    has_enough = (
        math.prod(output.shape[:-1]) * _PAIRS_PER_PLACE >= inputs * output.shape[-1] / groups
    )
    return applies(geometry, kernel) and has_enough


class _Kernel(Primitive):
    """A kernel's transform, as `(group, panel, 4, 4, in, width)`."""

    def __init__(self) -> None:
        self.name = "winograd_kernel"

    def infer(self, kernel: Spec, *, groups: int) -> Spec:
        inputs, outputs = kernel.shape[-2], kernel.shape[-1] // groups
        width = next((width for width in _PANEL_WIDTHS if outputs % width == 0), outputs)
        return kernel.with_shape((groups, outputs // width, POINTS, POINTS, inputs, width))


class _Conv(Primitive):
    """The output, from an image that is padded to whole tiles and a transformed kernel."""

    def __init__(self) -> None:
        self.name = "winograd_conv"

    def infer(self, image: Spec, kernel: Spec, *, dilation: Shape) -> Spec:
        groups, panels, *_, width = kernel.shape
        positions = [size - 2 * gap for size, gap in zip(image.shape[1:3], dilation, strict=True)]
        return image.with_shape((image.shape[0], *positions, groups * panels * width))


class _KernelGrad(Primitive):
    """The kernel's gradient from each `part` of the examples and of their rows of tiles."""

    def __init__(self) -> None:
        self.name = "winograd_kernel_grad"

    def infer(
        self, image: Spec, output: Spec, *, dilation: Shape, groups: int, part: Shape
    ) -> Spec:
        parts = image.shape[0] // part[0], output.shape[1] // (2 * dilation[0] * part[1])
        return image.with_shape((*parts, 3, 3, image.shape[-1] // groups, output.shape[-1]))


winograd_kernel, winograd_conv, winograd_kernel_grad = _Kernel(), _Conv(), _KernelGrad()


def conv(image: Tensor, kernel: Tensor, geometry: p.Geometry) -> Tensor:
    """`p.conv`, where this way `applies`."""
    transformed = winograd_kernel(kernel, groups=geometry.groups)
    padded = _in_whole_tiles(image, geometry, geometry.padding)
    output = winograd_conv(padded, transformed, dilation=geometry.dilation)
    for axis, count in enumerate(geometry.positions, 1):
        output = p.slice_axis(output, axis, 0, count)
    return output


def kernel_gradient(image: Tensor, output: Tensor, geometry: p.Geometry) -> Tensor:
    """`p.conv_kernel_grad`, where this way `applies_to_kernel_gradient`."""
    image = _in_whole_tiles(image, geometry, geometry.padding)
    output = _in_whole_tiles(output, geometry, ((0, 0), (0, 0)))
    (batch, height, width, outputs), groups = output.shape, geometry.groups
    pairs = image.shape[-1] * outputs // groups**2
    wanted, tiles = max(_LEAST_TILES, pairs // _PAIRS_PER_TILE), height * width // 4
    rows = height // (2 * geometry.dilation[0])
    part = _divisor(batch, wanted / tiles), _divisor(rows, rows * wanted / tiles)
    parts = winograd_kernel_grad(
        image, output, dilation=geometry.dilation, groups=groups, part=part
    )
    in_a_row = p.reshape_to(parts, (math.prod(parts.shape[:2]), *parts.shape[2:]))
    return p.reduce(in_a_row, op="add", axes=(0,))


def _divisor(number: int, least: float) -> int:
    """The smallest divisor of `number` from `least` on, or `number` itself."""
    return next((n for n in range(math.ceil(least), number) if number % n == 0), number)


def _in_whole_tiles(
    x: Tensor, geometry: p.Geometry, padding: tuple[tuple[int, int], ...]
) -> Tensor:
    """`x` with `padding`, and with more at the end for the outputs that fill the last tiles."""
    axes = zip(padding, geometry.positions, geometry.dilation, strict=True)
    widths = [(low, high + -count % (2 * gap), 0) for (low, high), count, gap in axes]
    is_padded = any(map(any, widths))
    return p.pad(x, widths=((0, 0, 0), *widths, (0, 0, 0)), value=0) if is_padded else x
