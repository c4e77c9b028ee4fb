"""Convolution and its transpose, over any number of spatial axes, with channels last."""

from ranvier.core import primitives as p
from ranvier.core.arguments import whole_number
from ranvier.core.conversion import TensorLike
from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.core.promotion import promote
from ranvier.core.spec import Shape
from ranvier.core.tensor import Tensor
from ranvier.ops.arguments import as_ints, per_axis
from ranvier.ops.padding import Padding, reach_of, require_fit, window_padding
from ranvier.ops.windows import Sizes


def conv(
    x: TensorLike,
    kernel: TensorLike,
    *,
    strides: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
    input_dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`x` of `(batch, *size, in)` convolved with `kernel` of `(*window, in / groups, out)`.

    The result is `(batch, *positions, out)`. As in every neural-network library, the kernel is not
    flipped. `padding` is "valid", "same", "causal", one width, or a width or `(before, after)` for
    each spatial axis. `dilation` spreads the kernel's elements apart and `input_dilation` those of
    `x`. Each of the `groups` of input channels feeds its own share of the output channels.

    >>> x, kernel = rv.reshape(rv.arange(4), (1, 4, 1)), rv.reshape([1, 10], (2, 1, 1))
    >>> rv.conv(x, kernel)[0, :, 0].tolist()
    [10, 21, 32]
    """
    x, kernel = promote(x, kernel)
    rank, groups = _spatial_rank(x, kernel), whole_number("number of groups", groups, least=1)
    if x.shape[-1] != kernel.shape[-2] * groups or kernel.shape[-1] % groups:
        raise ShapeError(
            f"An input of shape {x.shape} and a kernel of shape {kernel.shape} do not fit with "
            f"groups={groups}. The input is (batch, *size, in) and the kernel is "
            "(*window, in / groups, out), where groups also divides out."
        )
    spread = per_axis("input dilation", input_dilation, rank)
    if max(spread) > 1:
        x = p.pad(x, widths=tuple((0, 0, gap - 1) for gap in (1, *spread, 1)), value=0)
    return p.conv(x, kernel, geometry=geometry_of(x, kernel, strides, padding, dilation, groups))


def geometry_of(
    x: Tensor, kernel: Tensor, strides: Sizes, padding: Padding, dilation: Sizes, groups: int
) -> p.Geometry:
    """How `kernel` slides over `x` with these options of `conv`."""
    rank, size, window = _spatial_rank(x, kernel), x.shape[1:-1], kernel.shape[:-2]
    strides, dilation = per_axis("strides", strides, rank), per_axis("dilation", dilation, rank)
    widths = window_padding(padding, size, reach_of(window, dilation), strides)
    require_fit(size, reach_of(window, dilation), widths)
    return p.Geometry(size, window, strides, widths, dilation, groups)


def conv_transpose(
    x: TensorLike,
    kernel: TensorLike,
    *,
    strides: Sizes = 1,
    padding: Padding = "valid",
    output_padding: Sizes | None = None,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """The transpose of `conv` with the same kernel and settings, which enlarges by `strides`.

    `x` is `(batch, *size, in)` and, as in Keras, `kernel` is `(*window, out / groups, in)`.
    Several sizes convolve to `size`. `output_padding` says how far above the least of them the
    result's lies. By default "same" and "causal" give `size * strides`, "valid" gives at least
    that, and widths give the least.

    >>> x, kernel = rv.reshape([1, 2], (1, 2, 1)), rv.reshape([1, 10], (2, 1, 1))
    >>> rv.conv_transpose(x, kernel, strides=2)[0, :, 0].tolist()
    [1, 10, 2, 20]
    """
    x, kernel = promote(x, kernel)
    rank, groups = _spatial_rank(x, kernel), whole_number("number of groups", groups, least=1)
    if x.shape[-1] != kernel.shape[-1] or x.shape[-1] % groups:
        raise ShapeError(
            f"An input of shape {x.shape} and a kernel of shape {kernel.shape} do not fit with "
            f"groups={groups}. The input is (batch, *size, in) and the transposed kernel is "
            "(*window, out / groups, in), where groups also divides in."
        )
    strides, dilation = per_axis("strides", strides, rank), per_axis("dilation", dilation, rank)
    window = kernel.shape[:-2]
    reach = reach_of(window, dilation)
    size = _transposed_size(x.shape[1:-1], reach, strides, padding, output_padding)
    widths = window_padding(padding, size, reach, strides)
    geometry = p.Geometry(size, window, strides, widths, dilation, groups)
    return p.conv_image_grad(x, kernel, geometry=geometry)


def _transposed_size(
    counts: Shape, reach: Shape, strides: Shape, padding: Padding, output_padding: Sizes | None
) -> Shape:
    # With a stride of 1, the padding does not depend on the size.
    widths = window_padding(padding, counts, reach, (1,) * len(counts))
    if output_padding is not None:
        extras = as_ints("output padding", output_padding, least=0)
        extras = extras * len(counts) if len(extras) == 1 else extras
        if len(extras) != len(counts) or any(map(int.__ge__, extras, strides)):
            raise ArgumentError(
                f"The output padding {output_padding} must be less than the strides {strides}."
            )
    elif isinstance(padding, str):
        axes = zip(reach, strides, widths, strict=True)
        extras = tuple(max(stride - span + sum(pair), 0) for span, stride, pair in axes)
    else:
        extras = (0,) * len(counts)
    size = tuple(
        (count - 1) * stride + span - sum(pair) + extra
        for count, stride, span, pair, extra in zip(
            counts, strides, reach, widths, extras, strict=True
        )
    )
    if min(size) < 1 or min(counts) < 1:
        raise ShapeError(f"An input of size {counts} with padding {padding!r} leaves no output.")
    return size


def _spatial_rank(x: Tensor, kernel: Tensor) -> int:
    if x.ndim < 3 or kernel.ndim != x.ndim or 0 in kernel.shape[:-2]:
        raise ShapeError(
            f"Cannot convolve an input of shape {x.shape} with a kernel of shape {kernel.shape}. "
            "The input has a batch axis, spatial axes and channels. The kernel has a window size "
            "for each spatial axis and two axes of channels."
        )
    return x.ndim - 2
