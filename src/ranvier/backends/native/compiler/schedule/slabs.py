"""The layout in which matrices are factored and systems are solved.

A matrix is cut into *slabs* of columns, each of which is row-major by itself, and is padded with
zeros to whole *squares*. So a few small product kernels, with fixed shapes and strides, serve
matrices of every size. A matrix that is no larger than a square keeps its own layout.

Both sizes are part of the results' definition, and so do not follow the CPU.
"""

from typing import NamedTuple

from ranvier.core import primitives as p
from ranvier.core.tensor import Tensor

SQUARE = 16
_SLAB = 6 * SQUARE


class Slabs(NamedTuple):
    """The layout of a matrix of `rows` by `columns`, neither of which is zero."""

    rows: int
    columns: int

    @property
    def height(self) -> int:
        """The rows of a slab."""
        return _in_squares(self.rows)

    @property
    def width(self) -> int:
        """The columns of a slab."""
        return min(_in_squares(self.columns), _SLAB)

    @property
    def number(self) -> int:
        """How many slabs there are."""
        return -(-self.columns // self.width)

    @property
    def size(self) -> int:
        """The elements of all the slabs."""
        return self.number * self.height * self.width

    @property
    def pivots(self) -> int:
        """The length of the diagonal."""
        return min(self.rows, self.columns)

    def cut(self, matrices: Tensor) -> Tensor:
        """`(batch, rows, columns)` as `(batch, number, height, width)`."""
        spare = (0, self.height - self.rows, self.number * self.width - self.columns)
        if any(spare):
            matrices = p.pad(matrices, widths=tuple((0, n, 0) for n in spare), value=0)
        shape = (matrices.shape[0], self.height, self.number, self.width)
        return p.permute(p.reshape_to(matrices, shape), axes=(0, 2, 1, 3))

    def join(self, slabs: Tensor) -> Tensor:
        """The inverse of `cut`."""
        shape = (slabs.shape[0], self.height, self.number * self.width)
        padded = p.reshape_to(p.permute(slabs, axes=(0, 2, 1, 3)), shape)
        return p.slice_axis(p.slice_axis(padded, 1, 0, self.rows), 2, 0, self.columns)


def _in_squares(size: int) -> int:
    return size if size <= SQUARE else size + -size % SQUARE
