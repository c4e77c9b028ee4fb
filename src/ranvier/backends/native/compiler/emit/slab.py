"""The steps of factoring and substitution, on one slab or from one slab to another.

Within a square, each term is a rounded product that is then subtracted. A fused one would leave a
residue where rows are in proportion, and hide that the matrix is singular. Between squares, the
terms of a square or of a slab are summed by a product kernel, and that sum is subtracted.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit.kernels import Kernels
from ranvier.backends.native.compiler.emit.polling import Poll
from ranvier.backends.native.compiler.ir import Function, Index, Pointer, Value, Variable
from ranvier.backends.native.compiler.schedule.formula import Formula, Step, apply, loaded
from ranvier.backends.native.compiler.schedule.kernel import Kernel, Reduction
from ranvier.backends.native.compiler.schedule.slabs import SQUARE, Slabs
from ranvier.backends.native.compiler.schedule.views import Buffer, View
from ranvier.core.dtypes import DType, int32
from ranvier.core.spec import Spec


class Tools(NamedTuple):
    """What the function that works on slabs has at hand."""

    function: Function
    dtype: DType
    kernels: Kernels
    workspace: Pointer
    poll: Poll | None

    @contextlib.contextmanager
    def each(
        self, start: Index, stop: Index, step: int = 1, changing: Sequence[Variable] = ()
    ) -> Iterator[Value]:
        """Run the block for each of `range(start, stop, step)`, which may be empty."""
        function = self.function
        with (
            function.when(function.index(start) < stop, changing),
            function.loop(stop, start=start, step=step, changing=changing) as index,
        ):
            yield function.index(index)

    def note_work(self, cycles: int) -> None:
        if self.poll:
            self.poll.count(cycles)


class Slab:
    """Slab `number` of the matrix at `start`. Rows count in the matrix, and columns in the slab."""

    def __init__(self, tools: Tools, layout: Slabs, start: Pointer, number: Index) -> None:
        self.tools, self.layout = tools, layout
        self._start = start.at(number * (layout.height * layout.width), tools.dtype)
        #: Its first column in the matrix, which is also the first row of its part of the diagonal.
        self.first = tools.function.index(number * layout.width)
        self.columns = ir.minimum(layout.columns - self.first, layout.width)
        self.pivots = ir.minimum(layout.pivots - self.first, layout.width)
        self._lanes = min(layout.width, SQUARE)

    def at(self, row: Index, column: Index) -> Pointer:
        return self._start.at(row * self.layout.width + column, self.tools.dtype)

    def element(self, row: Index, column: Index) -> Value:
        return self.at(row, column).load(self.tools.dtype)

    def _load(self, row: Index, column: Index) -> Value:
        """A row of the square that starts at `column`."""
        return self.at(row, column).load(self.tools.dtype, self._lanes)

    def _store(self, row: Index, column: Index, vector: Value) -> None:
        self.at(row, column).store(vector, self._lanes)

    def largest_row(self, column: Value) -> Value:
        """The first row, from the diagonal down, with the largest magnitude in `column`."""
        best = Variable(self.first + column)
        largest = Variable(abs(self.element(best.value, column)))
        with self.tools.each(best.value + 1, self.layout.rows, changing=[best, largest]) as row:
            size = abs(self.element(row, column))
            is_larger = size > largest.value
            best.value = ir.select(is_larger, row, best.value)
            largest.value = ir.select(is_larger, size, largest.value)
        return best.value

    def swap(self, one: Value, other: Value) -> None:
        """Exchange two rows."""
        with self.tools.function.loop(self.columns, step=SQUARE) as column:
            vectors = self._load(one, column), self._load(other, column)
            self._store(one, column, vectors[1])
            self._store(other, column, vectors[0])

    def eliminate(self, square: Value, column: Value, pivot: Value) -> None:
        """Divide `column` below the diagonal by `pivot`, and update the columns of its square."""
        tools, top = self.tools, self.first + column
        upper = self._load(top, square)
        lane = tools.function.vector(range(upper.lanes), int32)
        own = ir.cast(column - square, int32)
        is_later, is_own = lane > own, lane == own
        with tools.each(top + 1, self.layout.rows) as row:
            factor, old = self.element(row, column) / pivot, self._load(row, square)
            kept = ir.select(is_own, factor, old)
            self._store(row, square, ir.select(is_later, old - factor * upper, kept))
        tools.note_work(self.layout.rows * SQUARE)

    def mirror(self, source: Slab, term: Index, depth: int, start: Index) -> None:
        """From column `start` on, fill the rows that mirror `depth` columns of `source`."""
        tools = self.tools
        with tools.each(start, self.columns) as column, tools.function.loop(depth) as step:
            value = source.element(self.first + column, term + step)
            self.at(source.first + term + step, column).store(value)

    def substitute(
        self, triangle: Slab, square: Value, start: Index, *, lower: bool, unit_diagonal: bool
    ) -> None:
        """From column `start` on, solve for the rows of one square on the diagonal."""
        tools, top = self.tools, triangle.first + square
        size = ir.minimum(triangle.pivots - square, SQUARE)
        with tools.each(start, self.columns, SQUARE) as column, tools.function.loop(size) as count:
            step = count if lower else size - 1 - count
            row, term = top + step, square + step
            solved = self._load(row, column)
            if not unit_diagonal:
                solved = solved / triangle.element(row, term)
                self._store(row, column, solved)
            with tools.each(*((row + 1, top + size) if lower else (top, row))) as other:
                product = triangle.element(other, term) * solved
                self._store(other, column, self._load(other, column) - product)
        tools.note_work(SQUARE * SQUARE * self.layout.width)

    def subtract(
        self, left: Slab, term: Index, depth: int, rows: tuple[Index, Index], start: Index = 0
    ) -> None:
        """From column `start` on, take a product from `rows`, in whole squares.

        Its factors are `depth` columns of `left` from `term` on, and this slab's rows for those.
        """
        tools = self.tools
        with tools.each(*rows, SQUARE) as row:
            with tools.each(start, self.columns, SQUARE) as column:
                right = self.at(left.first + term, column)
                self._product(left, depth, [self.at(row, column), left.at(row, term), right])
            tools.note_work(depth * self.layout.width)

    def _product(self, left: Slab, depth: int, corners: list[Pointer]) -> None:
        """Call the kernel of `c -= a @ b` for one square of `c`, given the corners of all three."""
        tools, dtype, width = self.tools, self.tools.dtype, self.layout.width
        c, a, b = buffers = [Buffer(self.layout.size * dtype.itemsize) for _ in corners]
        result, step = Spec((SQUARE, self._lanes), dtype), int(self._lanes > 1)
        terms = result.with_shape((*result.shape, depth))
        factors = View(a, 0, (left.layout.width, 0, 1)), View(b, 0, (0, step, width))
        products = apply("mul", dtype, *[loaded(view, terms) for view in factors])
        target, total = View(c, 0, (width, step)), Formula(result.shape, (Step("total", dtype),))
        rest = apply("sub", dtype, loaded(target, result), total)
        steps = apply("store", dtype, rest, view=target).steps
        kernel = Kernel(result.shape, steps, Reduction("dot", (depth,), products.steps))
        name, places = tools.kernels.function_for(kernel)
        pointers = [corners[buffers.index(buffer)] for buffer, _ in places]
        tools.function.call(name, *pointers, tools.workspace)
