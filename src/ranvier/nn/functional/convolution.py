"""Convolutions of `(batch, *space, channels)`, for any number of spatial axes."""

from ranvier import ops
from ranvier.core.errors import ShapeError
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.linear import add_bias
from ranvier.nn.functional.shapes import Padding, Sizes


def conv(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlation with a kernel of `(*window, in / groups, out)`, plus `bias`.

    `padding` is `"valid"`, `"same"`, `"causal"`, an integer, or an integer or pair for each axis.

    >>> nn.functional.conv(rv.ones((1, 3, 1)), rv.ones((2, 1, 1)), padding="causal").tolist()
    [[[1.0], [2.0], [2.0]]]
    """
    y = ops.conv(x, kernel, strides=strides, padding=padding, dilation=dilation, groups=groups)
    return add_bias(y, bias)


def conv_transpose(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Sizes = 1,
    padding: Padding = "valid",
    output_padding: Sizes | None = None,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`rv.conv_transpose` plus `bias`, but with a kernel of `(*window, in / groups, out)`.

    That is the order of axes of every other kernel, which initializers and optimizers rely on.
    """
    if kernel.ndim < 3 or groups < 1 or kernel.shape[-1] % groups:
        raise ShapeError(f"{kernel.shape} is no (*window, in / groups, out) for {groups} groups.")
    *window, narrow_in, out = kernel.shape
    grouped = ops.reshape(kernel, (*window, narrow_in, groups, out // groups))
    swapped = ops.moveaxis(grouped, (-3, -1), (-1, -3))
    y = ops.conv_transpose(
        x,
        ops.reshape(swapped, (*window, out // groups, groups * narrow_in)),
        strides=strides,
        padding=padding,
        output_padding=output_padding,
        dilation=dilation,
        groups=groups,
    )
    return add_bias(y, bias)


def depthwise_conv(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
) -> Tensor:
    """Each channel convolved by itself. The kernel is `(*window, in, multiplier)`, as in Keras."""
    *window, groups, multiplier = kernel.shape
    grouped = ops.reshape(kernel, (*window, 1, groups * multiplier))
    return conv(
        x, grouped, bias, strides=strides, padding=padding, dilation=dilation, groups=groups
    )
