"""Several dots in one kernel, whose factors are formulas, as in Winograd's convolutions.

for each batch, each band of columns, each stack of rows:
    for each block of terms:
        compute the stack's scalars for all the dots, and the band's panels unless they are stored
        for each dot, each tile: multiply and add in registers, then add to the tile's sums
    run the kernel's steps on the sums

So neither the factors nor the totals ever leave the thread's workspace. A result near an edge may
be computed twice, so the steps must not read what they write.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

from ranvier.backends.native.compiler.emit.blocks import at_most, even_parts, unravel
from ranvier.backends.native.compiler.emit.dots_tiles import (
    Ahead,
    Matrices,
    Size,
    multiply,
    tile_shape,
)
from ranvier.backends.native.compiler.emit.factors import stepped
from ranvier.backends.native.compiler.emit.steps import (
    WORKSPACE_BYTES,
    KernelFunction,
    Lanes,
    pieces,
)
from ranvier.backends.native.compiler.ir import Index, lanes_for
from ranvier.backends.native.compiler.schedule.formula import needed_steps, views_of
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.views import along
from ranvier.backends.native.target import LINE_BYTES, Target
from ranvier.core.dtypes import float32, int64

_ROOM_BYTES = 512 << 10  # Of the workspace, what stays in a core's cache.
_LINE = LINE_BYTES // float32.itemsize
_BAND = 64
# The rows of a stack, where stored panels are so small that all stays in the nearest cache, and
# where they are not.
_SHORT_STACK, _TALL_STACK = 16, 60
_SMALL_PANEL = 512
_MOST_AHEAD_BYTES = 1024  # Of one tensor with one tile. The core would wait for more.


class Dots:
    """Emits one such kernel. Scalars, panels, rows and columns are as in `tiling`."""

    def __init__(self, code: KernelFunction, kernel: Kernel, target: Target) -> None:
        assert kernel.reduction is not None
        rank = len(kernel.shape)
        if not rank or kernel.reduction.factors[0].changes_along(rank - 1):
            kernel = kernel.reindex((*kernel.shape, 1), along(*range(rank), None))
        assert kernel.reduction is not None
        self.code, self.function, self.kernel, self.target = code, code.function, kernel, target
        self.reduction = reduction = kernel.reduction
        self.column = column = len(kernel.shape) - 1
        self.products = reduction.steps[-reduction.dots :]
        scalars, panel = reduction.factors
        #: Whether the scalars are computed in vectors of terms, and not of rows.
        self.along_terms = scalars.view.strides[column + 1 :] == (1,)
        row_axes = [axis for axis in range(column) if not panel.changes_along(axis)]
        self.row_axes = row_axes if self.along_terms else row_axes[-1:]
        rows = math.prod(kernel.shape[axis] for axis in self.row_axes)
        self.whole = Size(rows, kernel.shape[column], math.prod(reduction.shape))
        self._used = 0
        self._plan_workspace()
        self.steps = tuple(step for step in kernel.steps if step.op != "prefetch")
        self.ahead = self._plan_prefetches()

    def _plan_workspace(self) -> None:
        whole = self.whole
        columns = even_parts(whole.columns, _BAND, _LINE)
        terms = min(whole.terms, self.reduction.chain)
        is_stored = self._stored_panels([]) is not None
        if self.along_terms and is_stored:
            is_small = whole.columns * whole.terms <= _SMALL_PANEL
            rows = even_parts(whole.rows, _SHORT_STACK if is_small else _TALL_STACK, 2)
        else:
            room = _ROOM_BYTES // (self.reduction.dots * float32.itemsize) - 3 * _LINE
            tallest = (room - terms * _BAND) // (_BAND + terms + _LINE)
            heights = [min(whole.rows, n) for n in range(_LINE, tallest + 1, _LINE)]
            # Each stack computes the panels again, which costs about as much as four more rows.
            rows = min(heights, key=lambda n: math.ceil(whole.rows / n) * (n + 4))
        self.piece = Size(rows, columns, terms)
        self.sums = self._matrices(rows, columns)
        if self.along_terms:
            self.scalars = self._matrices(rows, terms)
        else:
            start, (dot, term, row) = self._matrices(terms, rows)
            self.scalars = Matrices(start, (dot, row, term))
        self.panels = self._matrices(0 if is_stored else terms, columns)
        assert self._used * float32.itemsize <= WORKSPACE_BYTES

    def _plan_prefetches(self) -> Ahead:
        """Spread the kernel's prefetches evenly over all its tiles."""
        whole, piece, stretches = self.whole, self.piece, []
        batches = self.kernel.size // (whole.rows * whole.columns)
        cuts = [
            *zip(whole, piece, strict=True),
            *zip(piece, tile_shape(piece, self.target), strict=False),
        ]
        tiles = batches * self.reduction.dots * math.prod(math.ceil(a / b) for a, b in cuts)
        for step in self.kernel.steps:
            if step.op == "prefetch" and step.view:
                size = sum(step.view.drift) * step.dtype.itemsize
                start = self.code.address(step.view, step.dtype, []).at(size)
                stretches.append((start, min(math.ceil(size / tiles), _MOST_AHEAD_BYTES)))
        count = self.function.allocate(int64.itemsize)
        count.store(self.function.index(0))
        return Ahead(stretches, count)

    def _matrices(self, rows: int, columns: int) -> Matrices:
        start, pitch = self.code.workspace.at(self._used, float32), columns + -columns % _LINE
        size = rows * pitch + _LINE  # The extra line spreads the matrices over the cache's sets.
        self._used += self.reduction.dots * size
        return Matrices(start, (size, pitch, 1))

    def _stored_panels(self, index: Sequence[Index]) -> Matrices | None:
        """The panels from `index` on, if tiles can read them where they lie."""
        views = list(views_of(self.reduction.steps[each.operands[1]] for each in self.products))
        distances = {after.offset - view.offset for view, after in itertools.pairwise(views)}
        if len(views) < len(self.products) or len(distances) > 1:
            return None
        step, *terms = views[0].strides[self.column :]
        if step != 1 or len(terms) != 1:
            return None
        return Matrices(self.code.address(views[0], float32, index), (distances.pop(), terms[0], 1))

    def emit(self) -> None:
        function, whole, piece = self.function, self.whole, self.piece
        with contextlib.ExitStack() as batches:
            batch: list[Index] = [
                0 if axis in self.row_axes else batches.enter_context(function.loop(size))
                for axis, size in enumerate(self.kernel.shape[:-1])
            ]
            corner = [*batch, batches.enter_context(self._starts(whole.columns, piece.columns))]
            with self._starts(whole.rows, piece.rows) as row:
                for term, terms in pieces(function, whole.terms, piece.terms):
                    self._block(corner, row, term, piece._replace(terms=terms))
                self._finish(corner, row)

    @contextlib.contextmanager
    def _starts(self, total: int, size: int) -> Iterator[Index]:
        """Loop over pieces of one size. The last moves back, as a short one would be more code."""
        with self.function.loop(total, step=size) as start:
            yield at_most(start, total - size) if total % size else start

    def _at_row(self, corner: Sequence[Index], row: Index) -> list[Index]:
        sizes = tuple(self.kernel.shape[axis] for axis in self.row_axes)
        places = dict(zip(self.row_axes, unravel(row, sizes), strict=False))
        return [places.get(axis, place) for axis, place in enumerate(corner)]

    def _vectors(self, axis: int, extent: int) -> Iterator[tuple[Index, Lanes]]:
        count = min(extent, self.target.vector_bytes // float32.itemsize)
        with self._starts(extent, count) as start:
            yield start, Lanes(axis, count, lanes_for(count))

    def _block(self, corner: list[Index], row: Index, term: Index, size: Size) -> None:
        self._compute_scalars(corner, row, term, size)
        panels = self._stored_panels([*corner, term]) or self._compute_panels(corner, term, size)
        first_term = term if self.whole.terms > self.piece.terms else None
        dots = self.reduction.dots
        matrices = [self.scalars, panels, self.sums]
        multiply(self.function, self.target, matrices, dots, size, first_term, self.ahead)
        if self.code.poll:
            self.code.poll.count(dots * math.prod(size) // _LINE)

    def _compute_scalars(self, corner: list[Index], row: Index, term: Index, size: Size) -> None:
        if self.along_terms:
            with self.function.loop(size.rows) as down:
                index = self._at_row(corner, row + down)
                for across, lanes in self._vectors(self.column + 1, size.terms):
                    target = self.scalars.beyond(0, down, across)
                    self._store_factors(0, [*index, term + across], lanes, target)
            return
        with self.function.loop(size.terms) as across:
            place = unravel(term + across, self.reduction.shape)
            for down, lanes in self._vectors(self.row_axes[0] if self.row_axes else 0, size.rows):
                index = self._at_row(corner, row + down) + place
                self._store_factors(0, index, lanes, self.scalars.beyond(0, down, across))

    def _compute_panels(self, corner: list[Index], term: Index, size: Size) -> Matrices:
        with self.function.loop(size.terms) as down:
            place = unravel(term + down, self.reduction.shape)
            for across, lanes in self._vectors(self.column, size.columns):
                index = stepped(corner, self.column, across) + place
                self._store_factors(1, index, lanes, self.panels.beyond(0, down, across))
        return self.panels

    def _store_factors(self, side: int, index: list[Index], lanes: Lanes, target: Matrices) -> None:
        wanted = [product.operands[side] for product in self.products]
        steps, places = needed_steps(self.reduction.steps, wanted)
        values = self.code.run(steps, index, lanes)
        for dot, place in enumerate(wanted):
            target.at(dot).store(values[places[place]].spread(lanes.width))

    def _finish(self, corner: list[Index], row: Index) -> None:
        with self.function.loop(self.piece.rows) as down:
            index = self._at_row(corner, row + down)
            for across, lanes in self._vectors(self.column, self.piece.columns):
                sums, dots = self.sums.beyond(0, down, across), range(self.reduction.dots)
                totals = [sums.at(dot).load(float32, lanes.width) for dot in dots]
                place = stepped(index, self.column, across)
                self.code.run(self.steps, place, lanes, *totals)
