"""Matrix products and convolutions, in tiles that live in registers.

One factor, the *panel*, is read in vectors along the kernel's last axis, the columns. The other is
read a scalar at a time, so it may have any strides: transposes, batches and a convolution's
windows need no copy. Axes along which the panel does not change are *rows*, and share it.

    for each batch, each strip of columns, each stack of tiles of rows:
        for each block of terms:
            pack the panel's block, if it is transposed or far-flung
            for each tile:
                multiply and add in registers, then add to the stack's sums
                after the last block, run the epilogue on those sums
"""

import contextlib
import math
from typing import NamedTuple

from ranvier.backends.native import ir
from ranvier.backends.native.emit import processor
from ranvier.backends.native.emit.blocks import TermBlock, at_most, blocks, longest_block, unravel
from ranvier.backends.native.emit.steps import WORKSPACE_BYTES, KernelFunction, Lanes, vectors
from ranvier.backends.native.ir import Index, Pointer, Value, Variable
from ranvier.backends.native.schedule.kernel import Kernel
from ranvier.backends.native.schedule.views import View
from ranvier.backends.native.target import Target

_STACK_BYTES = 64 << 10  # For the sums of one stack of tiles.
_FAR_BYTES = 1024
_ROWS_TO_PACK = 48
_TERMS_AHEAD = 8
_LINE_BYTES = 64
_UNCACHED_BYTES = 64 << 10


def is_tiled(kernel: Kernel) -> bool:
    """Whether `kernel` is a dot in which one factor is the same for a whole row of results."""
    if not (kernel.is_dot and kernel.shape and kernel.reduction):
        return False
    column = len(kernel.shape) - 1
    return sorted(bool(view.strides[column]) for view in kernel.reduction.factors) == [False, True]


class _Tile(NamedTuple):
    """`rows` along `axis`, by `vectors` along the columns."""

    axis: int | None
    rows: int
    vectors: int


class Product:
    """Emits one tiled kernel."""

    def __init__(self, code: KernelFunction, kernel: Kernel, target: Target) -> None:
        assert kernel.reduction is not None
        self.code, self.function, self.kernel, self.target = code, code.function, kernel, target
        self.reduction, self.dtype = kernel.reduction, kernel.reduction.steps[-1].dtype
        self.column = column = len(kernel.shape) - 1
        self.scalars, self.panel = sorted(
            self.reduction.factors, key=lambda view: bool(view.strides[column])
        )
        widest = target.vector_bytes // max(4, self.dtype.itemsize)
        self.width = min(widest, ir.lanes_for(kernel.shape[column]))
        self.row_axes = [axis for axis in range(column) if not self.panel.strides[axis]]
        self.tile = self._choose_tile(target.registers)
        self._extent = 1 if self.tile.axis is None else kernel.shape[self.tile.axis]
        self.strip = self.tile.vectors * self.width
        self.tile_counts = tuple(
            math.ceil(kernel.shape[axis] / (self.tile.rows if axis == self.tile.axis else 1))
            for axis in self.row_axes
        )
        self.tiles = math.prod(self.tile_counts)
        self.packs = self.panel.strides[column] != 1 or (
            self._is_sparse_panel() and self.tiles * self.tile.rows >= _ROWS_TO_PACK
        )
        # With one block, a tile's sums are used at once, and all tiles can share one place.
        tile_bytes = self.tile.rows * self.strip * self.dtype.itemsize
        stacks = math.ceil(self.tiles * tile_bytes / _STACK_BYTES) if self.reduction.block else 1
        self.stack = math.ceil(self.tiles / stacks)
        sums_bytes = tile_bytes * (self.stack if self.reduction.block else 1)
        self.sums = code.workspace
        self.packed = code.workspace.at(sums_bytes + -sums_bytes % _LINE_BYTES)
        panel_bytes = longest_block(self.reduction) * self.strip * self.dtype.itemsize
        assert sums_bytes + _LINE_BYTES + panel_bytes <= WORKSPACE_BYTES

    def _is_far(self, view: View) -> bool:
        """Whether neighbouring terms of a factor lie too far apart for the hardware to prefetch."""
        stride = abs(view.strides[-1]) * self.dtype.itemsize
        return bool(self.reduction.shape) and stride >= _FAR_BYTES

    def _is_sparse_panel(self) -> bool:
        """Whether a strip of the panel would crowd into few of the cache's sets."""
        is_narrow = abs(self.panel.strides[-1]) >= 4 * self.strip
        return bool(self.reduction.shape) and (is_narrow or self._is_far(self.panel))

    def _choose_tile(self, registers: int) -> _Tile:
        shape = self.kernel.shape
        columns = math.ceil(shape[self.column] / self.width)

        def cycles(tile: _Tile) -> float:
            """For one term of every row: multiplications, or their latency, and some for loads."""
            extent = 1 if tile.axis is None else shape[tile.axis]
            strips = [tile.vectors] * (columns // tile.vectors) + [columns % tile.vectors]
            each = [max(tile.rows * n, 8) + 0.2 * tile.rows + 0.5 * n + 1 for n in strips if n]
            return sum(each) * math.ceil(extent / tile.rows) / extent

        axes: list[int | None] = [*reversed(self.row_axes)] or [None]
        candidates = [
            _Tile(axis, rows, count)
            for axis in axes
            for rows in range(1, 2 if axis is None else min(shape[axis], 12) + 1)
            for count in range(1, min(columns, 8) + 1)
            if (rows + 1) * count + 1 <= registers - (registers > 16) * 2
        ]
        return min(candidates, key=cycles)

    def emit(self) -> None:
        function, shape = self.function, self.kernel.shape
        with contextlib.ExitStack() as batches:
            index: list[Index] = [
                0 if axis in self.row_axes else batches.enter_context(function.loop(shape[axis]))
                for axis in range(self.column)
            ]
            for start, strip in vectors(function, self.column, shape[self.column], self.strip):
                with function.loop(self.tiles, step=self.stack) as first:
                    is_even = self.tiles % self.stack == 0
                    count = self.stack if is_even else at_most(self.tiles - first, self.stack)
                    self._stack([*index, start], strip.count, first, count)

    def _stack(self, index: list[Index], columns: int, first: Index, count: Index) -> None:
        function, rows = self.function, self.tile.rows
        with blocks(function, self.reduction) as block:
            if self.packs:
                self._pack(index, columns, block)
            with function.loop(count) as place:
                corner, height = self._corner(index, first + place)
                start = place * rows * self.strip if self.reduction.block else 0
                sums = self.sums.at(start, self.dtype)
                with block.when_last(), function.loop(height) as row:
                    self._prefetch_epilogue(self._row_of(corner, row), columns)
                if isinstance(height, int):
                    self._tile(corner, height, columns, block, sums)
                else:
                    for each in (rows, self._extent % rows):
                        with function.when(height == each):
                            self._tile(corner, each, columns, block, sums)
                with block.when_last(), function.loop(height) as row:
                    row_sums = sums.at(row * self.strip, self.dtype)
                    self._epilogue(self._row_of(corner, row), columns, row_sums)

    def _row_of(self, corner: list[Index], row: Index) -> list[Index]:
        return [i + row if axis == self.tile.axis else i for axis, i in enumerate(corner)]

    def _prefetch_epilogue(self, index: list[Index], columns: int) -> None:
        """Fetch what the epilogue will touch, so that the wait overlaps with the tile's work."""
        touched = {step.view: step.dtype for step in self.kernel.steps if not step.is_indirect}
        for view, dtype in touched.items():
            if view and view.buffer and view.buffer.storage.size >= _UNCACHED_BYTES:
                start = self.code.address(view, dtype, index)
                # Another core may hold a copy of a weight, which must go before it is written.
                to_write = view.buffer.storage in self.kernel.writes
                for offset in range(0, columns * view.strides[-1] * dtype.itemsize, _LINE_BYTES):
                    start.at(offset).prefetch(to_write=to_write)

    def _corner(self, index: list[Index], number: Index) -> tuple[list[Index], Index]:
        """Where a tile starts, and its rows, which are fewer at the end of the axis."""
        corner = list(index)
        positions = unravel(number, self.tile_counts)
        for row_axis, position in zip(self.row_axes, positions, strict=False):
            corner[row_axis] = position
        axis, rows = self.tile.axis, self.tile.rows
        if axis is None:
            return corner, rows
        corner[axis] *= rows
        return corner, at_most(self._extent - corner[axis], rows) if self._extent % rows else rows

    def _tile(
        self, corner: list[Index], rows: int, columns: int, block: TermBlock, sums: Pointer
    ) -> None:
        dtype, width = self.dtype, self.width
        starts = range(0, columns, width)
        row_stride = 0 if self.tile.axis is None else self.scalars.strides[self.tile.axis]
        if self.target.registers <= 16:
            processor.free_vector_registers(self.function, self.target)
        zero = self.function.constant(0, dtype).spread(width)
        totals = {(row, start): Variable(zero) for row in range(rows) for start in starts}
        with block.terms(list(totals.values())) as (term, place):
            scalars = self.code.address(self.scalars, dtype, corner + term)
            if self._is_far(self.scalars):
                ahead = _TERMS_AHEAD * self.scalars.strides[-1] + (rows - 1) * row_stride
                scalars.at(ahead, dtype).prefetch()
            if self.packs:
                source = self.packed.at(place * self.strip, dtype)
            else:
                source = self.code.address(self.panel, dtype, corner + term)
            counts = [width if self.packs else min(width, columns - start) for start in starts]
            panel = [
                source.at(start, dtype).load(dtype, count, 1, width)
                for start, count in zip(starts, counts, strict=True)
            ]
            for row in range(rows):
                scalar = scalars.at(row * row_stride, dtype).load(dtype)
                for start, vector in zip(starts, panel, strict=True):
                    totals[row, start].value = ir.fma(scalar, vector, totals[row, start].value)
        for (row, start), total in totals.items():
            place_of_sum = sums.at(row * self.strip + start, dtype)
            if isinstance(block.number, Value):
                so_far = ir.select(block.number > 0, place_of_sum.load(dtype, width), 0)
                total.value = so_far + total.value
            place_of_sum.store(total.value)

    def _epilogue(self, index: list[Index], columns: int, sums: Pointer) -> None:
        steps, width = self.kernel.steps, self.width
        if sum(step.cost for step in steps) > 8:
            # Narrow vectors go in pairs, so that one's latency hides behind the other's work.
            pair = width * 2 if self.target.vector_bytes < 64 else width
            parts = vectors(self.function, self.column, columns, pair)
        else:
            counts = {start: min(width, columns - start) for start in range(0, columns, width)}
            parts = ((s, Lanes(self.column, n, ir.lanes_for(n))) for s, n in counts.items())
        for start, lanes in parts:
            total = sums.at(start, self.dtype).load(self.dtype, lanes.width)
            self.code.run(steps, [*index[:-1], index[-1] + start], lanes, total)

    def _pack(self, index: list[Index], columns: int, block: TermBlock) -> None:
        """Copy a block of the panel so that each term's columns lie together, padded with 0."""
        dtype, width, stride = self.dtype, self.width, self.panel.strides[self.column]
        if stride != 1 and self.panel.strides[self.column + 1 :] == (1,) and self._is_deep(block):
            for start, lanes in vectors(self.function, self.column, columns, width):
                self._pack_transposed([*index[:-1], index[-1] + start], start, lanes.count, block)
            return
        with block.terms() as (term, place):
            source = self.code.address(self.panel, dtype, index + term)
            for start in range(0, columns, width):
                count = min(width, columns - start)
                vector = source.at(start * stride, dtype).load(dtype, count, stride, width)
                self.packed.at(place * self.strip, dtype).at(start, dtype).store(vector)

    def _is_deep(self, block: TermBlock) -> bool:
        """Whether the blocks have one length, or each is at least as long as a vector."""
        size = longest_block(self.reduction)
        return isinstance(block.extents[0], int) or self.reduction.shape[0] % size >= self.width

    def _pack_transposed(
        self, index: list[Index], start: Index, columns: int, block: TermBlock
    ) -> None:
        dtype, width, (depth,) = self.dtype, self.width, block.extents
        count = min(depth, width) if isinstance(depth, int) else width
        with self.function.loop(depth, step=width) as wanted:
            # The last square moves back to end with the block.
            first = ir.minimum(self.function.index(wanted), depth - count)
            source = self.code.address(self.panel, dtype, [*index, first + block.start[0]])
            stride = self.panel.strides[self.column]
            square = [
                source.at(i * stride, dtype).load(dtype, count, 1, width) for i in range(columns)
            ]
            square += [self.function.constant(0, dtype).spread(width)] * (width - columns)
            target = self.packed.at(first * self.strip + start, dtype)
            for term, vector in enumerate(_transposed(square)[:count]):
                target.at(term * self.strip, dtype).store(vector)


def _transposed(square: list[Value]) -> list[Value]:
    """Transpose n vectors of n lanes, by swapping blocks of 1, 2, 4, ... across the diagonal."""
    size, rows, block = len(square), list(square), 1
    while block < size:
        upper = [size + lane - block if lane & block else lane for lane in range(size)]
        lower = [size + lane if lane & block else lane + block for lane in range(size)]
        for row in (row for row in range(size) if not row & block):
            pair = rows[row], rows[row + block]
            rows[row], rows[row + block] = ir.shuffle(*pair, upper), ir.shuffle(*pair, lower)
        block *= 2
    return rows
