"""Convolutions rewritten so that each is one product over windows of an unpadded image."""

from collections.abc import Callable

from ranvier.backends.native.image_gradient import image_gradient
from ranvier.backends.native.panels import panel_conv
from ranvier.core import primitives as p
from ranvier.core.primitive import Primitive
from ranvier.core.tensor import Tensor


def _padded(image: Tensor, geometry: p.Geometry) -> tuple[Tensor, p.Geometry]:
    if geometry.padded != geometry.size:
        widths = ((0, 0, 0), *[(low, high, 0) for low, high in geometry.padding], (0, 0, 0))
        image = p.pad(image, widths=widths, value=0)
    return image, geometry._replace(size=geometry.padded, padding=((0, 0),) * len(geometry.size))


def _conv(image: Tensor, kernel: Tensor, *, geometry: p.Geometry) -> Tensor:
    image, geometry = _padded(image, geometry)
    return p.conv(image, kernel, geometry=geometry)


def _panel_conv(image: Tensor, panels: Tensor, *, geometry: p.Geometry) -> Tensor:
    image, geometry = _padded(image, geometry)
    return panel_conv(image, panels, geometry=geometry)


def _conv_kernel_grad(image: Tensor, output: Tensor, *, geometry: p.Geometry) -> Tensor:
    image, geometry = _padded(image, geometry)
    return p.conv_kernel_grad(image, output, geometry=geometry)


REWRITES: dict[Primitive, Callable[..., Tensor]] = {
    p.conv: _conv,
    panel_conv: _panel_conv,
    p.conv_kernel_grad: _conv_kernel_grad,
    p.conv_image_grad: image_gradient,
}
