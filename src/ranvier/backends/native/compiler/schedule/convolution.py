"""Convolutions rewritten as Winograd's, or as one product over windows of an unpadded image."""

from collections.abc import Callable

from ranvier.backends.native import winograd
from ranvier.backends.native.convolution import convolve, image_gradient, padded
from ranvier.backends.native.panels import panel_conv
from ranvier.core import primitives as p
from ranvier.core.primitive import Primitive
from ranvier.core.tensor import Tensor


def _panel_conv(image: Tensor, panels: Tensor, *, geometry: p.Geometry) -> Tensor:
    image, geometry = padded(image, geometry)
    return panel_conv(image, panels, geometry=geometry)


def _conv_kernel_grad(image: Tensor, output: Tensor, *, geometry: p.Geometry) -> Tensor:
    if winograd.applies_to_kernel_gradient(geometry, image.spec, output.spec):
        return winograd.kernel_gradient(image, output, geometry)
    image, geometry = padded(image, geometry)
    return p.conv_kernel_grad(image, output, geometry=geometry)


REWRITES: dict[Primitive, Callable[..., Tensor]] = {
    p.conv: convolve,
    panel_conv: _panel_conv,
    p.conv_kernel_grad: _conv_kernel_grad,
    p.conv_image_grad: image_gradient,
}
