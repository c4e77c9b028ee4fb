"""Walking the terms of a reduction in their fixed order, a block at a time."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.ir import Function, Index, Variable
from ranvier.backends.native.compiler.schedule.kernel import Reduction
from ranvier.core.spec import Shape


class TermBlock(NamedTuple):
    """Block `number` of a reduction: `extents` along the last axes, from the index `start`."""

    function: Function
    number: Index
    start: list[Index]
    extents: list[Index]
    last: int = 0

    def when_first(self) -> contextlib.AbstractContextManager[None]:
        """Run the `with` block only if no block of terms comes before this one."""
        if isinstance(self.number, int):
            return contextlib.nullcontext()
        return self.function.when(self.number == 0)

    def when_last(self) -> contextlib.AbstractContextManager[None]:
        """Run the `with` block only if no block of terms follows this one."""
        if isinstance(self.number, int):
            return contextlib.nullcontext()
        return self.function.when(self.number == self.last)

    @contextlib.contextmanager
    def terms(self, changing: Sequence[Variable] = ()) -> Iterator[tuple[list[Index], Index]]:
        """Loop over the terms, with the index of each and its place in the block."""
        index, place = list(self.start), self.function.index(0)
        with contextlib.ExitStack() as loops:
            for axis, extent in enumerate(self.extents, len(index) - len(self.extents)):
                position = loops.enter_context(self.function.loop(extent, changing=changing))
                index[axis] = position + index[axis]
                place = place * extent + position
            yield index, place

    def chain(
        self, reduction: Reduction, changing: Sequence[Variable]
    ) -> Iterator[tuple[list[Index], Index]]:
        """`terms` in the order of their sum. It yields once for each term of the loop's body."""
        if not reduction.is_odd_first:
            with self.terms(changing) as term:
                yield term
            return
        (start,), (extent,) = self.start, self.extents
        with self.function.loop(extent, step=2, changing=changing) as even:
            for place in (even + 1, even):
                yield [place + start], place


def longest_block(reduction: Reduction) -> int:
    """The most terms that one block has."""
    if reduction.block is None:
        return math.prod(reduction.shape)
    axis, size = reduction.block
    return size * math.prod(reduction.shape[axis + 1 :])


@contextlib.contextmanager
def blocks(
    function: Function, reduction: Reduction, changing: Sequence[Variable] = ()
) -> Iterator[TermBlock]:
    """Loop over the blocks of a reduction."""
    shape = reduction.shape
    if reduction.block is None:
        yield TermBlock(function, 0, [0] * len(shape), list(shape))
        return
    axis, size = reduction.block
    counts = (*shape[:axis], math.ceil(shape[axis] / size))
    with function.loop(math.prod(counts), changing=changing) as number:
        *outer, piece = unravel(number, counts)
        first, inner = piece * size, shape[axis + 1 :]
        extent = at_most(shape[axis] - first, size) if shape[axis] % size else size
        start = [*outer, first, *[0] * len(inner)]
        yield TermBlock(function, number, start, [extent, *inner], math.prod(counts) - 1)


def unravel(number: Index, shape: Shape) -> list[Index]:
    """The row-major index in `shape` of element `number`."""
    index: list[Index] = []
    for size in reversed(shape[1:]):
        index.insert(0, number % size if size > 1 else 0)
        number = number // size
    return [number, *index]


def at_most(value: Index, limit: int) -> Index:
    """The lesser of two indices."""
    return min(value, limit) if isinstance(value, int) else ir.minimum(value, limit)


def even_parts(total: int, most: int, unit: int = 1) -> int:
    """The size of the fewest even parts of `total` that have at most `most`, in whole `unit`s."""
    size = math.ceil(total / math.ceil(total / max(1, most)))
    return min(total, size + -size % unit)
