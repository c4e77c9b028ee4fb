"""Sliding windows and their transpose, one axis at a time.

Along the way each axis of the source is a pair of axes: the place in the window, then the window.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax

from ranvier.backends.xla.indexing import scatter
from ranvier.backends.xla.rule import Array, Rule, widened
from ranvier.core.primitives.layout import Axes
from ranvier.core.primitives.sliding import window_counts
from ranvier.core.spec import Shape

# Slices fuse with what reads them, but each takes time to compile. Wider windows are indexed.
_MOST_SLICES = 8


def windows(x: Array, *, window: Shape, strides: Axes, dilation: Axes) -> Array:
    counts = window_counts(x.shape, window, strides, dilation)
    for axis in reversed(range(len(window))):
        x = _unfold(x, axis, window[axis], counts[axis], strides[axis], dilation[axis])
    return lax.transpose(x, [*range(0, x.ndim, 2), *range(1, x.ndim, 2)])


def overlap_add(x: Array, *, shape: Shape, strides: Axes, dilation: Axes) -> Array:
    if not x.size:
        return jnp.zeros(shape, x.dtype)
    rank = len(shape)
    x = lax.transpose(x, [axis + half for axis in range(rank) for half in (0, rank)])
    for axis in range(rank):
        x = _fold(x, axis, shape[axis], strides[axis], dilation[axis])
    return x


def _unfold(x: Array, axis: int, width: int, count: int, stride: int, gap: int) -> Array:
    if (stride, gap) == (width, 1):
        tiles = lax.slice_in_dim(x, 0, count * width, axis=axis)
        shape = (*x.shape[:axis], count, width, *x.shape[axis + 1 :])
        return tiles.reshape(shape).swapaxes(axis, axis + 1)
    if width > _MOST_SLICES:
        return jnp.take(x, _sources(width, count, stride, gap), axis, mode="clip")
    reach = (count - 1) * stride + 1
    starts = range(0, width * gap, gap)
    return jnp.stack([lax.slice_in_dim(x, at, at + reach, stride, axis) for at in starts], axis)


def _fold(x: Array, axis: int, size: int, stride: int, gap: int) -> Array:
    before, (width, count), after = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]

    def spread(part: Array, start: int, step: int) -> Array:
        widths = [(0, 0, 0)] * part.ndim
        widths[axis] = (start, size - start - (part.shape[axis] - 1) * step - 1, step - 1)
        return lax.pad(part, np.zeros((), x.dtype), widths)

    if (stride, gap) == (width, 1):
        return spread(x.swapaxes(axis, axis + 1).reshape(*before, count * width, *after), 0, 1)
    if width > _MOST_SLICES:
        zeros = jnp.zeros((size, *before, *after), x.dtype)
        updates = jnp.moveaxis(x, (axis, axis + 1), (0, 1))
        added = scatter(zeros, updates, _sources(width, count, stride, gap), op="add")
        return jnp.moveaxis(added, 0, axis)
    parts = [spread(part, at * gap, stride) for at, part in enumerate(jnp.unstack(x, axis=axis))]
    return functools.reduce(lax.add, parts)


def _sources(width: int, count: int, stride: int, gap: int) -> Array:
    return jnp.arange(width)[:, None] * gap + jnp.arange(count)[None, :] * stride


RULES: dict[str, Rule] = {"windows": windows, "overlap_add": widened(overlap_add)}
