"""Windows over masked `(batch, *space, channels)` that fall as they would without the padding.

An example runs from its first kept position to its last. Masked positions between them are zeros.
"""

import functools
import operator
from typing import NamedTuple

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.spec import Shape
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.masks import cleared, extent, span_mask
from ranvier.ops.padding import Padding, require_fit, window_padding


class Aligned(NamedTuple):
    """An input that is ready for windows with `"valid"` padding."""

    values: Tensor
    #: Which of `values` are kept positions of the input. The others are zero.
    inside: Tensor
    #: Which windows the example has when it is alone: the mask of the output.
    windows: Tensor


def align(x: Tensor, mask: Tensor, reach: Shape, strides: Shape, padding: Padding) -> Aligned:
    """`x` padded for windows that span `reach`, with each example in step with `strides`."""
    widths = window_padding(padding, x.shape[1:-1], reach, strides)
    require_fit(x.shape[1:-1], reach, widths)
    values, inside = ops.pad(x, ((0, 0), *widths, (0, 0))), ops.pad(mask, ((0, 0), *widths))
    counts = zip(inside.shape[1:], reach, strides, strict=True)
    shape = (x.shape[0], *[max((size - span) // stride + 1, 0) for size, span, stride in counts])
    spans = []
    for axis, (span, stride, pair) in enumerate(zip(reach, strides, widths, strict=True), start=1):
        first, length = extent(mask, axis)
        before: Tensor | int = pair[0]
        total: Tensor | int = sum(pair)
        if padding == "same":  # With a stride, it depends on the example's own length.
            total = ops.maximum(span - 1 - (length - 1) % stride, 0)
            before = total // 2
        if stride > 1:
            values, inside = _shifted(values, inside, first % stride + pair[0] - before, axis)
        count = ops.where(length > 0, (length + total - span) // stride + 1, 0)
        spans.append(span_mask(first // stride, count, shape, axis))
    # Where each position gives one output, gaps in the mask stay gaps.
    is_one_to_one = shape == mask.shape and set(strides) == {1}
    windows = mask if is_one_to_one else functools.reduce(operator.and_, spans)
    return Aligned(cleared(values, inside), inside, windows)


def enlarged(mask: Tensor, shape: Shape, strides: Shape) -> Tensor:
    """The mask of an output of `shape`, which grows by `strides` for each position of the input."""
    if shape == mask.shape and set(strides) == {1}:
        return mask
    spans = []
    for axis, stride in enumerate(strides, start=1):
        first, length = extent(mask, axis)
        count = ops.where(length > 0, shape[axis] - (mask.shape[axis] - length) * stride, 0)
        spans.append(span_mask(first * stride, count, shape, axis))
    return functools.reduce(operator.and_, spans)


def _shifted(values: Tensor, inside: Tensor, by: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Both tensors with each example moved `by` places towards the start of `axis`."""
    size = values.shape[axis]
    rows = ops.arange(values.shape[0], dtype=dtypes.int64)[:, None]
    sources = ops.clip(ops.arange(size, dtype=dtypes.int64) + by[:, None], 0, size - 1)
    values, inside = (
        ops.moveaxis(ops.moveaxis(each, axis, 1)[rows, sources], 1, axis)
        for each in (values, inside)
    )
    return values, inside & span_mask(-by, ops.full_like(by, size), inside.shape, axis)
