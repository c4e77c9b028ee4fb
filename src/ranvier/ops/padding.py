"""Padding a tensor, and the padding arguments of windows and convolutions."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, checked_scalar, host_array, to_tensor
from ranvier.core.dtypes import Scalar
from ranvier.core.errors import ArgumentError, ShapeError, unknown_name
from ranvier.core.operators import where
from ranvier.core.spec import Shape
from ranvier.core.tensor import Tensor
from ranvier.ops.arguments import as_ints, is_many

Widths: TypeAlias = tuple[tuple[int, int], ...]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]

_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def pad(
    x: TensorLike,
    /,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    *,
    constant_values: TensorLike = 0,
) -> Tensor:
    """`x` with elements added at both ends of each axis. The modes are NumPy's.

    `pad_width` is one width for all ends, one `(before, after)` for all axes, or such a pair for
    each axis. `constant_values` is one scalar.

    >>> rv.pad([1, 2, 3], (2, 1), mode="reflect").tolist()
    [3, 2, 1, 2, 3, 2]
    """
    x = to_tensor(x)
    if mode not in _MODES:
        raise unknown_name("padding mode", mode, _MODES)
    entries: Any = pad_width if is_many(pad_width) else [pad_width]
    pairs = entries if all(map(is_many, entries)) else [entries]
    widths = _pairs(list(pairs) * x.ndim if len(pairs) == 1 else pairs, x.ndim)
    if mode != "constant":
        for axis, (before, after) in enumerate(widths):
            x = _extended(x, axis, before, after, mode) if before or after else x
        return x
    if isinstance(constant_values, int | float | complex):
        return padded(x, widths, checked_scalar(constant_values, x.dtype))
    value = to_tensor(constant_values, x.dtype)
    if value.ndim:
        raise ShapeError(f"constant_values is one scalar, not a tensor of shape {value.shape}.")
    inside = padded(p.filled(True, x.spec.with_dtype(dtypes.bool_)), widths, False)
    return where(inside, padded(x, widths, 0), value)


def padded(x: Tensor, widths: Widths, value: Scalar) -> Tensor:
    """`x` surrounded by `value`, unless there is nothing to add."""
    if not any(map(any, widths)):
        return x
    triples = tuple((before, after, 0) for before, after in widths)
    return p.pad(x, widths=triples, value=host_array(value, x.dtype).item())


def _extended(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    size = x.shape[axis]
    if not size:
        raise ShapeError(f"Axis {axis} of shape {x.shape} is empty, so it has nothing to {mode}.")
    if mode == "edge" or size == 1:
        first, last = (
            p.broadcast_to(p.slice_axis(x, axis, at, 1), (*x.shape[:axis], n, *x.shape[axis + 1 :]))
            for at, n in ((0, before), (size - 1, after))
        )
        return p.concatenate(*[part for part in (first, x, last) if part.shape[axis]], axis=axis)
    # The other modes cut a stretch out of an endless repetition of `period`.
    period = [x]
    if mode != "wrap":
        skip = int(mode == "reflect")
        period.append(p.slice_axis(p.flip(x, [axis]), axis, skip, size - 2 * skip))
    length = sum(part.shape[axis] for part in period)
    pieces, position, end = [], -before, size + after
    while position < end:
        offset = position % length
        part, offset = (x, offset) if offset < size else (period[1], offset - size)
        count = min(part.shape[axis] - offset, end - position)
        pieces.append(p.slice_axis(part, axis, offset, count))
        position += count
    return p.concatenate(*pieces, axis=axis)


def window_padding(padding: Padding, size: Shape, reach: Shape, strides: Shape) -> Widths:
    """The widths that `padding` means, for windows that span `reach` elements of `size`."""
    if not isinstance(padding, str):
        return _pairs(
            padding if isinstance(padding, Sequence) else [padding] * len(size), len(size)
        )
    if padding == "valid":
        return ((0, 0),) * len(size)
    if padding == "causal":
        return tuple((span - 1, 0) for span in reach)
    if padding != "same":
        raise unknown_name("padding", padding, ("valid", "same", "causal"))
    axes = zip(size, reach, strides, strict=True)
    totals = [max(span - 1 - (count - 1) % stride, 0) for count, span, stride in axes]
    return tuple((total // 2, total - total // 2) for total in totals)


def _pairs(entries: Sequence[Any], rank: int) -> Widths:
    given = [as_ints("padding", entry, least=0) for entry in entries]
    if len(given) != rank or any(len(pair) not in (1, 2) for pair in given):
        raise ArgumentError(
            f"The padding {entries} must have a width or a (before, after) for each of {rank} axes."
        )
    return tuple((pair[0], pair[-1]) for pair in given)


def reach_of(window: Shape, dilation: Shape) -> Shape:
    """How many elements a dilated window spans along each axis."""
    return tuple((width - 1) * gap + 1 for width, gap in zip(window, dilation, strict=True))


def require_fit(size: Shape, reach: Shape, widths: Widths) -> None:
    """Raise unless at least one window fits along every axis that has elements."""
    if any(0 < n < span - sum(pair) for n, span, pair in zip(size, reach, widths, strict=True)):
        raise ShapeError(
            f"A window that spans {reach} does not fit in size {size} with padding {widths}. "
            "Use a smaller window, or padding='same'."
        )
