"""Primitives that move elements, in NumPy."""

import numpy as np

from ranvier.backends.numpy.kernel import Array, Kernel, in_float32
from ranvier.backends.numpy.reductions import UFUNCS, order_zeros
from ranvier.core import dtypes
from ranvier.core.dtypes import Scalar
from ranvier.core.primitives.layout import Axes, offsets, pad
from ranvier.core.primitives.sliding import window_counts
from ranvier.core.spec import Shape, Spec


def _span(start: int, step: int, count: int) -> slice:
    stop = start + step * count
    return slice(start, stop if stop >= 0 else None, step) if count else slice(0, 0)


def iota(*, spec: Spec, axis: int) -> Array:
    along = np.arange(spec.shape[axis]).astype(spec.dtype)
    return np.broadcast_to(along.reshape(-1, *[1] * (spec.ndim - axis - 1)), spec.shape)


def full(*, value: Scalar, spec: Spec) -> Array:
    # Zeros take no memory until they are written, and an optimizer's first moments never are.
    if value == 0 and not any(np.asarray(value, spec.dtype).tobytes()):
        return np.zeros(spec.shape, spec.dtype)
    return np.full(spec.shape, value, spec.dtype)


def broadcast(x: Array, *, shape: Shape) -> Array:
    if x.ndim or x.dtype == dtypes.bfloat16:
        return np.broadcast_to(x, shape)
    # The same view, several times sooner. Every operation with a Python scalar makes one.
    return np.ndarray(shape, x.dtype, x, 0, (0,) * len(shape))


def take_slice(x: Array, *, start: Axes, step: Axes, shape: Shape) -> Array:
    return x[tuple(map(_span, start, step, shape))]


def padded(x: Array, *, widths: tuple[Axes, ...], value: Scalar) -> Array:
    spec = pad.infer(Spec(x.shape, x.dtype), widths=widths, value=value)
    result = np.full(spec.shape, value, x.dtype)
    pairs = zip(widths, x.shape, strict=True)
    result[tuple(_span(low, gap + 1, size) for (low, _, gap), size in pairs)] = x
    return result


def windows(x: Array, *, window: Shape, strides: Axes, dilation: Axes) -> Array:
    shape = window + window_counts(x.shape, window, strides, dilation)
    steps = [unit * step for unit, step in zip(x.strides * 2, dilation + strides, strict=True)]
    # as_strided cannot describe bfloat16, so it sees raw elements.
    raw = x.view(f"V{x.itemsize}")
    return np.lib.stride_tricks.as_strided(raw, shape, steps, writeable=False).view(x.dtype)


def overlap_add(x: Array, *, shape: Shape, strides: Axes, dilation: Axes) -> Array:
    window, counts = x.shape[: len(shape)], x.shape[len(shape) :]
    result = np.zeros(shape, x.dtype)
    for place in np.ndindex(window):
        start = [index * gap for index, gap in zip(place, dilation, strict=True)]
        result[tuple(map(_span, start, strides, counts))] += x[place]
    return result


def _clamped(x: Array, indices: tuple[Array, ...]) -> tuple[Array, ...]:
    # For a few indices, `np.clip` would take several times as long.
    pairs = zip(indices, x.shape, strict=False)
    return tuple(np.minimum(np.maximum(index, 0), size - 1) for index, size in pairs)


def gather(x: Array, *indices: Array) -> Array:
    if not x.size:
        return np.zeros(indices[0].shape + x.shape[len(indices) :], x.dtype)
    return x[_clamped(x, indices)]


def scatter(x: Array, updates: Array, *indices: Array, op: str) -> Array:
    if not x.size or not updates.size:
        return x
    at = tuple(index.ravel() for index in _clamped(x, indices))
    rows = updates.reshape(at[0].size, *x.shape[len(at) :])
    if op == "set":
        result = x.copy()
        result[at] = rows
        return result
    total = x.astype(dtypes.at_least_float32(x.dtype))
    rows = rows.astype(total.dtype)
    UFUNCS[op].at(total, at, rows)
    if op in ("max", "min"):

        def any_of(found: Array) -> Array:
            present = np.zeros(x.shape, bool)
            np.logical_or.at(present, tuple(np.tile(index, 2) for index in at), found)
            return present[at]

        total[at] = order_zeros(total[at], np.concatenate([x[at], rows]), op, any_of)
    return total.astype(x.dtype, copy=False)


KERNELS: dict[str, Kernel] = {
    "full": full,
    "iota": iota,
    "broadcast": broadcast,
    "reshape": lambda x, shape: x.reshape(shape),
    "permute": lambda x, axes: x.transpose(axes),
    "slice": take_slice,
    "pad": padded,
    "concatenate": lambda *parts, axis: np.concatenate(parts, axis),
    "split": lambda x, sizes, axis: np.split(x, offsets(sizes)[1:], axis),
    "windows": windows,
    "overlap_add": in_float32(overlap_add),
    "gather": gather,
    "scatter": scatter,
}
