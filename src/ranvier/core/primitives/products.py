"""Sums of products: matrix multiplication, and convolution with its two transposes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ranvier.core import dtypes
from ranvier.core.errors import DTypeError, ShapeError
from ranvier.core.primitive import Bilinear, Primitive, Tangents
from ranvier.core.primitives.layout import Axes, filled, move_axis, reshape_to, row_of
from ranvier.core.primitives.sliding import window_counts
from ranvier.core.spec import Shape, Spec
from ranvier.core.tensor import Tensor


class Dot(Bilinear):
    """The matrix product of `(*batch, m, k)` and `(*batch, k, n)`."""

    def infer(self, a: Spec, b: Spec) -> Spec:
        _require_one_dtype(self.name, a, b)
        if a.ndim < 2 or (*a.shape[:-2], a.shape[-1]) != b.shape[:-1]:
            raise ShapeError(f"Cannot multiply matrices of shapes {a.shape} and {b.shape}.")
        return a.with_shape((*a.shape[:-1], b.shape[-1]))

    def transpose(self, cotangent: Tensor, a: Tensor | Spec, b: Tensor | Spec) -> Tangents:
        if isinstance(b, Tensor):
            return [self(cotangent, matrix_transpose(b)), None]
        assert isinstance(a, Tensor)
        return [None, self(matrix_transpose(a), cotangent)]

    def batch(
        self, operands: Sequence[Tensor], batched: Sequence[bool], params: Mapping[str, Any]
    ) -> tuple[Sequence[Tensor], Sequence[bool]]:
        a, b = operands
        if batched[1] or b.ndim > 2:
            return super().batch(operands, batched, params)
        return [a @ b], [True]


class Geometry(NamedTuple):
    """How a kernel slides over an image. Each field but `groups` has one entry per spatial axis."""

    size: Shape
    window: Shape
    strides: Axes
    padding: tuple[tuple[int, int], ...]
    dilation: Axes
    groups: int

    @property
    def padded(self) -> Shape:
        """The size of the image with its padding."""
        return tuple(size + sum(pad) for size, pad in zip(self.size, self.padding, strict=True))

    @property
    def positions(self) -> Shape:
        """The size of the output."""
        return window_counts(self.padded, self.window, self.strides, self.dilation)


class _Convolution(Bilinear):
    """One of three views of `sum(output * conv(image, kernel))`, each giving the missing factor.

    The image is `(batch, *size, in)`, the kernel `(*window, in / groups, out)` and the output
    `(batch, *positions, out)`. The kernel is not flipped.
    """

    def _check(self, image: Spec, kernel: Spec, output: Spec, geometry: Geometry) -> None:
        groups = geometry.groups
        if (
            image.shape[1:-1] != geometry.size
            or kernel.shape[:-2] != geometry.window
            or output.shape != (image.shape[0], *geometry.positions, kernel.shape[-1])
            or image.shape[-1] != kernel.shape[-2] * groups
            or kernel.shape[-1] % groups
            or any(width < 0 for pair in geometry.padding for width in pair)
        ):
            raise ShapeError(
                f"An image {image.shape} and a kernel {kernel.shape} do not convolve to "
                f"{output.shape} with {geometry}. The image is (batch, *size, in) and the kernel "
                "(*window, in / groups, out), where the groups divide both in and out."
            )

    def batch(
        self, operands: Sequence[Tensor], batched: Sequence[bool], params: Mapping[str, Any]
    ) -> tuple[Sequence[Tensor], Sequence[bool]]:
        if batched[1] or self is conv_kernel_grad:
            return super().batch(operands, batched, params)
        return [as_one_batch(self, *operands, **params)], [True]

    def stacked(self, a: Tensor, b: Tensor, *, geometry: Geometry) -> Tensor:
        """Each member of the batch becomes a group of channels."""
        size = a.shape[0]

        def grouped(x: Tensor) -> Tensor:
            moved = move_axis(x, 0, x.ndim - 2)
            return reshape_to(moved, (*x.shape[1:-1], size * x.shape[-1]))

        one = self.infer(row_of(a), row_of(b), geometry=geometry)
        assert isinstance(one, Spec)
        if not size:
            return filled(0, one.with_shape((0, *one.shape)))
        wide = geometry._replace(groups=geometry.groups * size)
        result = self(grouped(a), grouped(b), geometry=wide)
        return move_axis(
            reshape_to(result, (*one.shape[:-1], size, one.shape[-1])), one.ndim - 1, 0
        )


class Conv(_Convolution):
    """The output, from the image and the kernel."""

    def infer(self, image: Spec, kernel: Spec, *, geometry: Geometry) -> Spec:
        _require_one_dtype(self.name, image, kernel)
        output = image.with_shape((image.shape[0], *geometry.positions, kernel.shape[-1]))
        self._check(image, kernel, output, geometry)
        return output

    def transpose(
        self, output: Tensor, image: Tensor | Spec, kernel: Tensor | Spec, *, geometry: Geometry
    ) -> Tangents:
        if isinstance(kernel, Tensor):
            return [conv_image_grad(output, kernel, geometry=geometry), None]
        assert isinstance(image, Tensor)
        return [None, conv_kernel_grad(image, output, geometry=geometry)]


class ConvImageGrad(_Convolution):
    """The image, from the output and the kernel: a transposed convolution.

    A backend may pad the output with zeros, so a kernel entry that is not finite may give NaN
    even in pixels that it does not reach.
    """

    def infer(self, output: Spec, kernel: Spec, *, geometry: Geometry) -> Spec:
        _require_one_dtype(self.name, output, kernel)
        channels = kernel.shape[-2] * geometry.groups
        image = output.with_shape((output.shape[0], *geometry.size, channels))
        self._check(image, kernel, output, geometry)
        return image

    def transpose(
        self, image: Tensor, output: Tensor | Spec, kernel: Tensor | Spec, *, geometry: Geometry
    ) -> Tangents:
        if isinstance(kernel, Tensor):
            return [conv(image, kernel, geometry=geometry), None]
        assert isinstance(output, Tensor)
        return [None, conv_kernel_grad(image, output, geometry=geometry)]


class ConvKernelGrad(_Convolution):
    """The kernel, from the image and the output."""

    def infer(self, image: Spec, output: Spec, *, geometry: Geometry) -> Spec:
        _require_one_dtype(self.name, image, output)
        channels = (image.shape[-1] // geometry.groups, output.shape[-1])
        kernel = image.with_shape(geometry.window + channels)
        self._check(image, kernel, output, geometry)
        return kernel

    def transpose(
        self, kernel: Tensor, image: Tensor | Spec, output: Tensor | Spec, *, geometry: Geometry
    ) -> Tangents:
        if isinstance(output, Tensor):
            return [conv_image_grad(output, kernel, geometry=geometry), None]
        assert isinstance(image, Tensor)
        return [None, conv(image, kernel, geometry=geometry)]


dot = Dot("dot")
conv = Conv("conv")
conv_image_grad = ConvImageGrad("conv_image_grad")
conv_kernel_grad = ConvKernelGrad("conv_kernel_grad")


def matrix_transpose(x: Tensor) -> Tensor:
    """`x` with its last two axes swapped."""
    return move_axis(x, x.ndim - 1, x.ndim - 2)


def as_one_batch(primitive: Primitive, x: Tensor, kernel: Tensor, **params: Any) -> Tensor:
    """`primitive` on several batches that share `kernel`, as one longer batch."""
    merged = primitive(reshape_to(x, (x.shape[0] * x.shape[1], *x.shape[2:])), kernel, **params)
    return reshape_to(merged, x.shape[:2] + merged.shape[1:])


def _require_one_dtype(name: str, a: Spec, b: Spec) -> None:
    dtypes.require(name, a.dtype, "iufc")
    if a.dtype != b.dtype:
        raise DTypeError(f"{name} takes operands of one dtype, not {a.dtype} and {b.dtype}.")
