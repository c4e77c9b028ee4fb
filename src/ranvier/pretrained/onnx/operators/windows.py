"""Convolution and pooling, with channels last."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ranvier import ops
from ranvier.core.errors import ShapeError, UnsupportedError
from ranvier.core.tensor import Tensor
from ranvier.ops.padding import reach_of, window_padding
from ranvier.pretrained.onnx.operators.shapes import padded_or_cropped
from ranvier.pretrained.onnx.rules import Channels, NodeCall, operator

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Sizes: TypeAlias = Sequence[int] | None


class _Windows(NamedTuple):
    """Where windows lie along each spatial axis."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    reach: tuple[int, ...]
    widths: list[tuple[int, int]]


def _windows(
    x: Tensor, shape: Sequence[int], strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str
) -> _Windows:
    rank = x.ndim - 2
    if len(shape) != rank:
        raise ShapeError(f"A window of {tuple(shape)} does not fit {rank} spatial axes.")
    steps, gaps = tuple(strides or (1,) * rank), tuple(dilations or (1,) * rank)
    reach = reach_of(tuple(shape), gaps)
    if auto_pad.startswith("SAME"):
        upper = window_padding("same", x.shape[1:-1], reach, steps)
        widths = [(a, b) if auto_pad == "SAME_UPPER" else (b, a) for a, b in upper]
    else:
        pads = pads if pads and auto_pad == "NOTSET" else (0,) * 2 * rank
        widths = list(zip(pads[:rank], pads[rank:], strict=True))
    return _Windows(steps, gaps, reach, widths)


def _window_first(kernel: Tensor) -> Tensor:
    return ops.permute_dims(kernel, (*range(2, kernel.ndim), 1, 0))


@operator("Conv", Channels.LAST)
def conv(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    steps, gaps, _, widths = _windows(x, kernel.shape[2:], strides, dilations, pads, auto_pad)
    kernel = _window_first(kernel)
    y = ops.conv(x, kernel, strides=steps, padding=widths, dilation=gaps, groups=group)
    return y if bias is None else y + bias


@operator("ConvTranspose", Channels.LAST)
def conv_transpose(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    steps, gaps, _, widths = _windows(x, kernel.shape[2:], strides, dilations, pads, auto_pad)
    kernel, extras = _window_first(kernel), output_padding or (0,) * len(steps)
    y = ops.conv_transpose(x, kernel, strides=steps, padding=0, dilation=gaps, groups=group)
    if output_shape is None and auto_pad.startswith("SAME"):
        output_shape = [size * step for size, step in zip(x.shape[1:-1], steps, strict=True)]
    if output_shape is not None:
        axes = zip(y.shape[1:-1], extras, output_shape[-len(steps) :], strict=True)
        totals = [size + extra - wanted for size, extra, wanted in axes]
        # What is missing is added at the end, and what is too much is shared between the ends.
        cuts = [max(n // 2 if auto_pad == "SAME_UPPER" else n - n // 2, 0) for n in totals]
        widths = [(cut, total - cut) for cut, total in zip(cuts, totals, strict=True)]
    ends = [(-a, extra - b) for (a, b), extra in zip(widths, extras, strict=True)]
    y = padded_or_cropped(y, [(0, 0), *ends, (0, 0)])
    return y if bias is None else y + bias


@operator("MaxPool", Channels.LAST)
@operator("AveragePool", Channels.LAST)
@operator("LpPool", Channels.LAST, since=2)
def pool(
    call: NodeCall,
    x: Tensor,
    /,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    p: int = 2,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
) -> Tensor:
    """`storage_order` concerns only the indices of MaxPool, which this does not give."""
    steps, gaps, reach, widths = _windows(x, kernel_shape, strides, dilations, pads, auto_pad)
    padding, counts = [], []
    for size, step, gap, span, (before, after) in zip(
        x.shape[1:-1], steps, gaps, reach, widths, strict=True
    ):
        room = size + before + after - span
        starts = np.arange(0, room + (step if ceil_mode else 1), step) - before
        if ceil_mode and len(starts) and starts[-1] >= size:  # It would hold only padding.
            starts = starts[:-1]
        padding.append((before, max(after, int(starts[-1]) + span - size if len(starts) else 0)))
        if count_include_pad and gap > 1 and padding[-1][1] > after:
            raise UnsupportedError(
                "ONNX and its runtimes disagree on count_include_pad where ceil_mode puts a "
                "dilated window past the padding. Export the model without one of the three."
            )
        places = starts[:, None] + np.arange(0, span, gap)
        low, high = (-before, size + after) if count_include_pad else (0, size)
        counts.append(np.sum((places >= low) & (places < high), axis=1))
    how: dict[str, Any] = {
        "window": (1, *kernel_shape, 1),
        "strides": (1, *steps, 1),
        "padding": [(0, 0), *padding, (0, 0)],
        "dilation": (1, *gaps, 1),
    }
    kept = (slice(None), *(slice(len(count)) for count in counts))
    match call.node["operator"]:
        case "MaxPool":
            return ops.window_max(x, **how)[kept]
        case "LpPool":
            return ops.window_sum(ops.abs(x) ** p, **how)[kept] ** (1 / p)
    sizes = functools.reduce(np.multiply.outer, counts)[..., None]
    return ops.window_sum(x, **how)[kept] / ops.asarray(sizes.astype(x.dtype))


@operator("GlobalAveragePool", Channels.LAST)
def global_average(x: Tensor, /) -> Tensor:
    return ops.mean(x, tuple(range(1, x.ndim - 1)), keepdims=True)


@operator("GlobalMaxPool", Channels.LAST)
def global_max(x: Tensor, /) -> Tensor:
    return ops.max(x, tuple(range(1, x.ndim - 1)), keepdims=True)


@operator("GlobalLpPool", Channels.LAST, since=2)
def global_norm(x: Tensor, /, *, p: int = 2) -> Tensor:
    return ops.linalg.vector_norm(x, axis=tuple(range(1, x.ndim - 1)), keepdims=True, ord=p)
