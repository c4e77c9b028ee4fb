"""Blocked Cholesky, LU and substitution. The code is as long for any size of matrix.

A *unit* of work is one slab of one matrix, and units do not depend on one another. A substitution
runs each once. A factoring runs each in every round:

    round r, slab s:
        bring s up to date with slab r - 1, which the round before has factored
        if s is r, factor it, a square at a time

So one thread factors the next slab while the others still update the rest.
"""

import math

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit.kernels import Kernels
from ranvier.backends.native.compiler.emit.polling import Poll
from ranvier.backends.native.compiler.emit.slab import Slab, Tools
from ranvier.backends.native.compiler.ir import Function, Index, Pointer, Value, Variable
from ranvier.backends.native.compiler.schedule.program import Elimination, Factoring, Substitution
from ranvier.backends.native.compiler.schedule.slabs import SQUARE, Slabs
from ranvier.core.dtypes import int32, int64

_CHUNK_CYCLES = 20_000  # The least work that pays for a hand-over to another core.


def chunks_of(work: Elimination) -> int:
    """How many chunks each round has."""
    return math.ceil(work.units / _units_in_chunk(work))


def _units_in_chunk(work: Elimination) -> int:
    return min(work.units, math.ceil(_CHUNK_CYCLES * work.units * work.rounds / work.cycles))


def chunk_function(kernels: Kernels, work: Elimination, look: str | None) -> str:
    """The function of `(*inputs, *outputs, workspace, chunk)` that runs one chunk of a round.

    If it is to poll with the function `look`, the arena and the thread's countdown follow.
    """
    function, size = Function(kernels.module), _units_in_chunk(work)
    inputs = [function.pointer_parameter() for _ in work.inputs]
    outputs = [function.pointer_parameter() for _ in work.outputs]
    workspace, first = function.pointer_parameter(), function.index_parameter() * size
    poll = Poll.from_parameters(function, look)
    tools = Tools(function, work.dtype, kernels, workspace, poll)
    with function.loop(ir.minimum(first + size, work.units), start=first) as index:
        unit = function.index(index)
        matrix, place = unit // work.layout.number, unit % work.layout.number
        if isinstance(work, Factoring):
            _Factors(tools, work, outputs, matrix).run(place)
        elif isinstance(work, Substitution):
            _substitute(tools, work, inputs, matrix, place)
    return kernels.module.define(function, "elimination")


def _substitute(
    tools: Tools, work: Substitution, inputs: list[Pointer], matrix: Value, number: Value
) -> None:
    """Solve for one slab of right sides."""
    (triangles, sides), layout = inputs, Slabs(work.layout.rows, work.layout.rows)
    x = Slab(tools, work.layout, sides.at(matrix * work.layout.size, work.dtype), number)
    start = triangles.at(matrix * layout.size, work.dtype)
    with tools.function.loop(layout.number) as count:
        triangle = Slab(tools, layout, start, count if work.lower else layout.number - 1 - count)
        _solve_rows(x, triangle, lower=work.lower, unit_diagonal=work.unit_diagonal)


def _solve_rows(x: Slab, triangle: Slab, *, lower: bool, unit_diagonal: bool) -> None:
    """Solve for the rows on one slab's part of the diagonal, and take them from those to come."""
    tools, layout, first = x.tools, triangle.layout, triangle.first
    # A narrow last slab has too few terms for the deep product, so its squares reach all the rows.
    top = ir.select(triangle.pivots == layout.width, first, 0)
    with tools.function.loop(triangle.pivots, step=SQUARE) as count:
        last = (triangle.pivots - 1) & -SQUARE
        square = tools.function.index(count) if lower else last - count
        x.substitute(triangle, square, 0, lower=lower, unit_diagonal=unit_diagonal)
        if layout.rows > SQUARE:
            row = first + square
            rows = (row + SQUARE, first + triangle.pivots) if lower else (top, row)
            x.subtract(triangle, square, SQUARE, rows)
    if layout.rows > layout.width:
        beyond: tuple[Index, Index] = (first + layout.width, layout.rows) if lower else (0, top)
        x.subtract(triangle, 0, layout.width, beyond)


class _Factors:
    """One matrix of a factoring."""

    def __init__(self, tools: Tools, work: Factoring, outputs: list[Pointer], matrix: Value):
        self.tools, self.work, self.layout = tools, work, work.layout
        slabs, diagonal, *orders, self._round = outputs
        self._slabs = slabs.at(matrix * self.layout.size, work.dtype)
        self._diagonal = diagonal.at(matrix * self.layout.pivots, work.dtype)
        if not work.is_cholesky:
            self._rows = orders[0].at(matrix * self.layout.rows, int32)
            self._swaps = orders[1].at(matrix * self.layout.pivots, int32)

    def run(self, place: Value) -> None:
        """This round's work on one slab. The one to factor takes longest, and so is first."""
        function, layout = self.tools.function, self.layout
        if layout.number == 1:
            self._factor(self._slab(0))
            return
        now = self._round.load(int64)
        number = (now + place) % layout.number
        slab = self._slab(number)
        with function.when(now > 0):
            done = self._slab(now - 1)
            if not self.work.is_cholesky:
                with function.when(number != now - 1):
                    self._repeat_swaps(slab, done)
            with function.when(number >= now):
                self._update(slab, done)
        with function.when((number == now) & (slab.pivots > 0)):
            self._factor(slab)

    def _slab(self, number: Index) -> Slab:
        return Slab(self.tools, self.layout, self._slabs, number)

    def _repeat_swaps(self, slab: Slab, done: Slab) -> None:
        with self.tools.each(done.first, done.first + done.pivots) as row:
            slab.swap(row, ir.cast(self._swaps.at(row, int32).load(int32), int64))

    def _update(self, slab: Slab, done: Slab) -> None:
        if self.work.is_cholesky:
            slab.mirror(done, 0, self.layout.width, 0)
            slab.subtract(done, 0, self.layout.width, (slab.first, self.layout.rows))
        else:
            _solve_rows(slab, done, lower=True, unit_diagonal=True)

    def _factor(self, slab: Slab) -> None:
        tools, layout = self.tools, self.layout
        if not self.work.is_cholesky:
            with tools.function.when(slab.first == 0), tools.each(0, layout.rows) as row:
                self._rows.at(row, int32).store(ir.cast(row, int32))
        with tools.each(0, slab.pivots, SQUARE) as square:
            after = square + SQUARE
            self._factor_square(slab, square, ir.minimum(after, slab.pivots))
            if layout.columns > SQUARE and self.work.is_cholesky:
                slab.mirror(slab, square, SQUARE, after)
            elif layout.columns > SQUARE:
                slab.substitute(slab, square, after, lower=True, unit_diagonal=True)
            if layout.pivots > SQUARE:
                slab.subtract(slab, square, SQUARE, (slab.first + after, layout.rows), after)

    def _factor_square(self, slab: Slab, square: Value, end: Value) -> None:
        """Factor the columns from `square` to `end`, down to the last row."""
        tools, is_cholesky = self.tools, self.work.is_cholesky
        if is_cholesky:
            with tools.each(square, end) as column:
                self._on_diagonal(slab, column).store(slab.element(slab.first + column, column))
        with tools.each(square, end) as column:
            if is_cholesky:
                pivot = self._root(slab, square, column, end)
            else:
                pivot = self._pivot(slab, column)
            self._on_diagonal(slab, column).store(pivot)
            slab.eliminate(square, column, ir.select(pivot == 0, 1, pivot))

    def _on_diagonal(self, slab: Slab, column: Value) -> Pointer:
        return self._diagonal.at(slab.first + column, self.tools.dtype)

    def _root(self, slab: Slab, square: Value, column: Value, end: Value) -> Value:
        """Make the diagonal's row that of the transposed factor, up to `end`. Give its pivot.

        That starts again from what the diagonal held before this square. It is far larger than its
        terms, so taking their sum from it rounds less than taking each.
        """
        tools, row = self.tools, slab.first + column
        total = Variable(tools.function.constant(0, tools.dtype))
        with tools.each(square, column, changing=[total]) as term:
            element = slab.element(row, term)
            total.value = total.value + element * element
        root = ir.sqrt(self._on_diagonal(slab, column).load(tools.dtype) - total.value)
        slab.at(row, column).store(root)
        with tools.each(column + 1, end) as other:
            slab.at(row, other).store(slab.element(slab.first + other, column) / root)
        return root

    def _pivot(self, slab: Slab, column: Value) -> Value:
        """Bring the largest element of `column` to the diagonal, and give it."""
        row, best = slab.first + column, slab.largest_row(column)
        pivot = slab.element(best, column)
        slab.swap(row, best)
        self._swaps.at(row, int32).store(ir.cast(best, int32))
        here, there = self._rows.at(row, int32), self._rows.at(best, int32)
        ours, theirs = here.load(int32), there.load(int32)
        here.store(theirs)
        there.store(ours)
        return pivot
