"""Buffers, and strided views of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ranvier.core.spec import Shape, Spec

# For each new axis, the old axis that it walks, or None, and how many of its steps it takes.
AxisMap: TypeAlias = Sequence[tuple[int | None, int]]

_serials = itertools.count()


class Buffer:
    """Some bytes. Unless a later stage says otherwise, they are a temporary in the arena."""

    __slots__ = ("alias", "is_private", "is_state", "offset", "serial", "size", "slot")

    def __init__(self, size: int, slot: int | None = None, *, is_state: bool = False) -> None:
        self.size = size
        self.serial = next(_serials)  # Orders sets of buffers alike in every process.
        self.slot = slot  # Its place among the arguments and results, if it is one.
        self.alias: Buffer | None = None  # The buffer whose memory it shares.
        self.is_private = False  # Whether each thread has its own, which holds one chunk.
        self.is_state = is_state  # Whether it may come to share an overwritten argument's memory.
        self.offset = 0

    @property
    def storage(self) -> Buffer:
        """The buffer that owns this one's memory."""
        buffer = self
        while (shared := buffer.alias) is not None:
            # A thousand updates in a row make a chain as long, which each walk halves.
            buffer.alias = shared.alias or shared
            buffer = buffer.alias
        return buffer

    @property
    def whole(self) -> Buffer:
        """The storage, or if that is a row, the storage of which it is a part."""
        storage = self.storage
        return storage.parent.whole if isinstance(storage, Row) else storage


class Row(Buffer):
    """The part of `parent` that a loop is at: `step` bytes further on for each count."""

    __slots__ = ("counter", "is_dense", "parent", "step")

    def __init__(self, parent: Buffer, counter: Buffer, step: int, is_dense: bool) -> None:
        super().__init__(abs(step), is_state=parent.is_state)
        self.is_dense = is_dense  # Otherwise its views reach into other rows.
        self.parent = parent
        self.counter = counter
        self.step = step


class Padded(Buffer):
    """A `spec` that has `widths` of zeros around the elements from `start` on in `source`.

    It is a temporary like any other, unless it `is_in_strips`. Then it lies nowhere and its
    storage is the source's, though its views still count its own elements.
    """

    __slots__ = ("is_in_strips", "source", "spec", "start", "widths")

    def __init__(
        self, spec: Spec, widths: Sequence[tuple[int, int]], source: Buffer, start: int
    ) -> None:
        super().__init__(spec.nbytes)
        self.spec, self.widths, self.source, self.start = spec, widths, source, start
        self.is_in_strips = False

    @property
    def source_shape(self) -> Shape:
        """Its shape without the padding."""
        return tuple(n - sum(w) for n, w in zip(self.spec.shape, self.widths, strict=True))


class View(NamedTuple):
    """Element `offset + sum(index * strides) + sum(chunk * drift)` of a buffer.

    `chunk` is a place in a region's grid. With no buffer the view is that number itself. An axis of
    size 1 always has stride 0.
    """

    buffer: Buffer | None
    offset: int
    strides: tuple[int, ...]
    drift: tuple[int, ...] = ()

    def reindex(self, shape: Shape, axes: AxisMap, start: Sequence[int] = ()) -> View:
        """The view along new axes of `shape`, which begins at the old index `start`."""
        old = self.strides
        strides = [
            0 if axis is None or size == 1 else old[axis] * factor
            for size, (axis, factor) in zip(shape, axes, strict=True)
        ]
        offset = self.offset + sum(map(int.__mul__, start, old))
        return View(self.buffer, offset, tuple(strides), self.drift)

    def reshape(self, old: Shape, new: Shape) -> View | None:
        """The same elements with another shape, or None if no strides can express that."""
        sizes, axes = collapse(old, [self])
        runs = [(size, self.strides[axis]) for size, axis in zip(sizes, axes, strict=True)]
        strides = []
        left, stride = 1, 0
        for size in reversed(new):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride if size > 1 else 0)
            left, stride = left // size, stride * size
        return self._replace(strides=tuple(strides[::-1]))

    def walked(self, shape: Shape) -> int:
        """How many elements it visits, without the repeats of a broadcast."""
        return math.prod(size for size, stride in zip(shape, self.strides, strict=True) if stride)

    def reach(self, shape: Shape) -> tuple[int, int]:
        """The first and last element that it touches."""
        spans = [stride * (size - 1) for stride, size in zip(self.strides, shape, strict=True)]
        backward, forward = sum(s for s in spans if s < 0), sum(s for s in spans if s > 0)
        return self.offset + backward, self.offset + forward


def dense(buffer: Buffer | None, shape: Shape) -> View:
    """The row-major view of a whole buffer."""
    strides = [math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape)]
    return View(buffer, 0, tuple(strides))


def along(*axes: int | None) -> list[tuple[int | None, int]]:
    """The map that walks each of `axes` a step at a time."""
    return [(axis, 1) for axis in axes]


def collapse(
    shape: Shape,
    views: Sequence[View],
    order: Sequence[int] | None = None,
    apart: Sequence[int] = (),
) -> tuple[Shape, list[int]]:
    """The fewest axes that walk `views` as the axes in `order` do, and the old axis each follows.

    Axes of size 1 go, and neighbours merge, except for those in `apart`.
    """
    sizes: list[int] = []
    axes: list[int] = []
    for axis in range(len(shape)) if order is None else order:
        size = shape[axis]
        if size == 1:
            continue
        if (
            axes
            and axis not in apart
            and axes[-1] not in apart
            and all(view.strides[axes[-1]] == view.strides[axis] * size for view in views)
        ):
            size *= sizes.pop()
            axes.pop()
        sizes.append(size)
        axes.append(axis)
    return tuple(sizes), axes
