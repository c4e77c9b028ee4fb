"""Reductions over sliding windows.

Each takes one window size per axis of `x`. `strides` and `dilation` are one integer or one per
axis. `padding` is "valid", "same", "causal", one width, or a width or `(before, after)` per axis.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.primitives.reductions import identity
from ranvier.core.promotion import to_inexact, widened
from ranvier.core.spec import Shape, Spec
from ranvier.core.tensor import Tensor
from ranvier.ops.arguments import per_axis
from ranvier.ops.elementwise import maximum
from ranvier.ops.padding import Padding, Widths, padded, reach_of, require_fit, window_padding
from ranvier.ops.reductions import summable

Sizes: TypeAlias = int | Sequence[int]


def window_sum(
    x: TensorLike,
    window: Sizes,
    *,
    strides: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
) -> Tensor:
    """The sum of each window, in the dtype that `sum` gives. `window` has a size for each axis.

    >>> rv.window_sum([1, 2, 3, 4], (2,)).tolist()
    [3, 5, 7]
    """
    x = summable(x, None)
    return _reduced(x, "add", *_settings(x.shape, window, strides, padding, dilation))


def window_prod(
    x: TensorLike,
    window: Sizes,
    *,
    strides: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
) -> Tensor:
    """The product of each window, in the dtype that `prod` gives. Padding counts as 1.

    >>> rv.window_prod([1, 2, 3, 4], (2,)).tolist()
    [2, 6, 12]
    """
    x = summable(x, None)
    return _reduced(x, "mul", *_settings(x.shape, window, strides, padding, dilation))


def window_max(
    x: TensorLike,
    window: Sizes,
    *,
    strides: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
) -> Tensor:
    """The greatest element of each window. The first of equals gets the whole gradient.

    >>> rv.window_max([1, 5, 3, 2], (2,), strides=2).tolist()
    [5, 3]
    """
    x = to_tensor(x)
    return _reduced(x, "max", *_settings(x.shape, window, strides, padding, dilation))


def window_min(
    x: TensorLike,
    window: Sizes,
    *,
    strides: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
) -> Tensor:
    """The least element of each window. The first of equals gets the whole gradient.

    >>> rv.window_min([1, 5, 3, 2], (2,), padding="same").tolist()
    [1, 3, 2, 2]
    """
    x = to_tensor(x)
    return _reduced(x, "min", *_settings(x.shape, window, strides, padding, dilation))


def window_mean(
    x: TensorLike,
    window: Sizes,
    *,
    strides: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
) -> Tensor:
    """The mean of each window. As in Keras, padding does not count.

    >>> rv.window_mean([1, 5, 3], (2,), padding="same").tolist()
    [3.0, 4.0, 3.0]
    """
    x = to_inexact(x)
    window, strides, widths, dilation = _settings(x.shape, window, strides, padding, dilation)
    total = _reduced(widened(x), "add", window, strides, widths, dilation)
    if not any(map(any, widths)):
        return p.cast(total / math.prod(window), x.dtype)
    # Along an axis with no padding every window has the same count, so one window will do.
    axes = zip(x.shape, reach_of(window, dilation), widths, strict=True)
    ones = p.filled(
        1, Spec([size if any(pair) else span for size, span, pair in axes], dtypes.int32)
    )
    count = maximum(_reduced(ones, "add", window, strides, widths, dilation), 1)
    return p.cast(total / count, x.dtype)


def _settings(
    shape: Shape, window: Sizes, strides: Sizes, padding: Padding, dilation: Sizes
) -> tuple[Shape, Shape, Widths, Shape]:
    window = per_axis("window", window, len(shape))
    strides = per_axis("strides", strides, len(shape))
    dilation = per_axis("dilation", dilation, len(shape))
    widths = window_padding(padding, shape, reach_of(window, dilation), strides)
    require_fit(shape, reach_of(window, dilation), widths)
    return window, strides, widths, dilation


def _reduced(
    x: Tensor, op: str, window: Shape, strides: Shape, widths: Widths, dilation: Shape
) -> Tensor:
    source = padded(x, widths, identity(op, x.dtype))
    windows = p.windows(source, window=window, strides=strides, dilation=dilation)
    ties = {} if op in ("add", "mul") else {"first": True}
    return p.reduce(windows, op=op, axes=tuple(range(x.ndim)), **ties)
