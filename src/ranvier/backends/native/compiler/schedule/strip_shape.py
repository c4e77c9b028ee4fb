"""The pieces in which a kernel runs if it pads its image in strips. None changes a sum's order."""

from __future__ import annotations

import math
from typing import NamedTuple

from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.views import Padded, View
from ranvier.core.spec import Shape

# Of a strip: what stays in a core's cache beside a piece's other tensors, and the room for one.
_WANTED_BYTES, MOST_BYTES = 64 << 10, 1 << 20
STRIP_ROOM = MOST_BYTES + 64  # Its zeros are written a whole line at a time.
# A strip is at least this many times as long as the part that the next one repeats.
_OVERLAPS = 6
_LEAST_STRIPS = 4  # With fewer, an image would hardly be in cache any more than it is whole.


class Strips(NamedTuple):
    """How a kernel's pieces read a padded image."""

    view: View  # Of the first element that each result reads.
    reach: int  # From there to beyond its last.
    item_size: int
    shape: Shape  # Of a piece.

    @classmethod
    def of(cls, kernel: Kernel, padded: Padded) -> Strips:
        """The strips of `padded`, which the terms of `kernel` read."""
        assert kernel.reduction is not None
        rank, views = len(kernel.shape), [v for v in kernel.views() if v.buffer is padded]
        ends = [end for view in views for end in view.reach((1,) * rank + kernel.reduction.shape)]
        view = views[0]._replace(offset=min(ends), strides=views[0].strides[:rank])
        strips = cls(view, max(ends) + 1 - min(ends), padded.spec.dtype.itemsize, kernel.shape)
        least = max(_WANTED_BYTES, reread_bytes(kernel))
        for axis in _furthest_first(view, kernel.shape):
            strips = strips._cut(axis, least, longest_strip(padded))
        return strips

    def bytes(self, shape: Shape) -> int:
        """The length of the strip for a piece of `shape`."""
        first, last = self.view.reach(shape)
        return (last - first + self.reach) * self.item_size

    def all_bytes(self, whole: Shape) -> int:
        """The length of all the strips of a kernel of shape `whole`."""
        count = math.prod(math.ceil(a / b) for a, b in zip(whole, self.shape, strict=True))
        return count * self.bytes(self.shape)

    def _cut(self, axis: int, least: int, longest: int) -> Strips:
        def shape(count: int) -> Shape:
            return (*self.shape[:axis], count, *self.shape[axis + 1 :])

        size, step = self.shape[axis], abs(self.view.strides[axis]) * self.item_size
        single = self.bytes(shape(1))
        wanted = min(longest, max(least, _OVERLAPS * (single - step)))
        if not step or self.bytes(self.shape) <= wanted:
            return self
        most = 1 + max(0, wanted - single) // step
        # A short last piece needs a kernel of its own, to be compiled.
        divisors = (count for count in range(most, most // 3, -1) if size % count == 0)
        return self._replace(shape=shape(next(divisors, most)))


def _furthest_first(view: View, shape: Shape) -> list[int]:
    """The axes of `shape`, by how far they take `view`."""
    return sorted(range(len(shape)), key=lambda axis: -abs(view.strides[axis]) * shape[axis])


def longest_strip(padded: Padded) -> int:
    """The bytes that pieces keep within, unless a single result reads more."""
    return min(MOST_BYTES, padded.size // _LEAST_STRIPS)


def reread_bytes(kernel: Kernel) -> int:
    """The bytes of a product's right factor that serve its rows, and so each piece reads again."""
    assert kernel.reduction is not None
    left, right = kernel.reduction.factors
    if any(map(right.changes_along, _furthest_first(left.view, kernel.shape)[:1])):
        return 0
    return right.view.walked(kernel.shape + kernel.reduction.shape) * right.dtype.itemsize
