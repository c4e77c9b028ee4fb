"""How a product is cut up for the registers and the caches. None of it changes a sum's order.

One factor, the *panel*, is read in vectors along the kernel's last axis, the columns. The other,
the *scalars*, is read an element at a time, so it may have any strides: transposes, batches and a
convolution's windows need no copy. Axes along which the panel does not change are *rows*.

A *tile* of results lives in registers, and is one *strip* of columns wide. A *stack* of tiles
shares a block of the panel, and a *band* of strips shares a block of the scalars.
"""

import math
from typing import NamedTuple

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit.blocks import at_most, even_parts, longest_block, unravel
from ranvier.backends.native.compiler.emit.byte_products import sums_bytes
from ranvier.backends.native.compiler.emit.steps import WORKSPACE_BYTES
from ranvier.backends.native.compiler.ir import Index
from ranvier.backends.native.compiler.schedule.kernel import Factor, Kernel
from ranvier.backends.native.compiler.schedule.views import View, dense
from ranvier.backends.native.target import LINE_BYTES, Target

_SUMS_BYTES = 128 << 10  # For the sums of one stack in one strip.
_BAND_BYTES = 512 << 10  # For those in one band.
# For one block of a stack's scalars. Each further stack reads the whole panel from memory again.
_SCALARS_BYTES = 420 << 10
_FAR_BYTES = 1024
_CROWDED_BYTES = 2048  # Terms a multiple of this apart all fall into one or two sets of a cache.
_CROWDED_BLOCK_BYTES = 128 << 10  # Closer terms share more sets, but a long block still fills them.
_ROWS_TO_PACK = 48
_COLUMNS_TO_PACK = 64  # For scalars that crowd the cache.
_COLUMNS_TO_PACK_FAR = 256  # For those that only lie far apart.
_TILES_TO_WIDEN_ONCE = 3


def is_tiled(kernel: Kernel) -> bool:
    """Whether `kernel` is a dot in which one factor is the same for a whole row of results."""
    if not (kernel.is_dot and kernel.shape and kernel.reduction):
        return False
    column = len(kernel.shape) - 1
    return sum(factor.changes_along(column) for factor in kernel.reduction.factors) == 1


class Tile(NamedTuple):
    """`rows` along `axis`, by `vectors` along the columns."""

    axis: int | None
    rows: int
    vectors: int


class Tiling:
    """The sizes for one tiled kernel, and the layout of its workspace."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        assert kernel.reduction is not None
        self.shape, self.reduction, self.target = kernel.shape, kernel.reduction, target
        self.dtype = self.reduction.steps[-1].dtype
        self.column = column = len(kernel.shape) - 1
        self.scalars, self.panel = sorted(
            self.reduction.factors, key=lambda factor: factor.changes_along(column)
        )
        widest = target.vector_bytes // max(4, self.dtype.itemsize)
        self.width = min(widest, ir.lanes_for(kernel.shape[column]))
        self.row_axes = [axis for axis in range(column) if not self.panel.changes_along(axis)]
        self.tile = tile = self._choose_tile(target.registers)
        #: The axis of a tile's rows. A tile with one row never steps along it, so any will do.
        self.row_axis = column if tile.axis is None else tile.axis
        #: Whether each of a tile's rows is a gathered row of its own.
        self.rows_jump = self.scalars.jumps_along(self.row_axis)
        self._tile_counts = tuple(
            math.ceil(kernel.shape[axis] / (tile.rows if axis == tile.axis else 1))
            for axis in self.row_axes
        )
        self.tiles = math.prod(self._tile_counts)
        self.strip = tile.vectors * self.width
        self.strips = math.ceil(kernel.shape[column] / self.strip)
        is_narrow = self.panel.dtype != self.dtype
        self.packs_panel = not is_narrow and (
            self.panel.view.strides[column] != 1
            or (self._is_sparse_panel() and self.tiles * tile.rows >= _ROWS_TO_PACK)
        )
        #: Whether a stack's first tile keeps the vectors that it widens, for the others to read.
        self.widens_once = (
            is_narrow
            and not self.reduction.is_quantized
            and self.tiles >= _TILES_TO_WIDEN_ONCE
            and kernel.shape[column] % self.width == 0
        )
        #: Whether a short last vector starts early, over columns that another has. Only AVX-512 has
        #: registers for masks: elsewhere one costs the tile a register, and its load is slower.
        self.overlaps = target.vector_bytes < 64 and kernel.shape[column] > self.width
        is_crowded = self._is_crowded(self.scalars)
        self.packs_scalars = (
            not self.reduction.is_quantized
            and self.scalars.view.strides[self.row_axis] == 1
            and (is_crowded or self.is_far(self.scalars))
            and kernel.shape[column] >= (_COLUMNS_TO_PACK if is_crowded else _COLUMNS_TO_PACK_FAR)
        )
        self._plan_workspace()

    def _plan_workspace(self) -> None:
        size, terms = self.dtype.itemsize, longest_block(self.reduction)
        tile_bytes = self.tile.rows * self.strip * size
        #: The bytes between tiles in packed scalars. The last term's vector may run over.
        self.scalars_bytes = _in_lines(terms * self.tile.rows * size) + LINE_BYTES
        # With one block, a tile's sums are used at once, and all tiles can share one place.
        is_long = self.reduction.block is not None
        tallest = _SUMS_BYTES // tile_bytes if is_long else self.tiles
        if self.packs_scalars:
            tallest = min(tallest, _SCALARS_BYTES // self.scalars_bytes)
        self.stack = even_parts(self.tiles, tallest)
        widest = _BAND_BYTES // tile_bytes // self.stack if is_long else self.strips
        # A streamed panel is read in the order in which it lies.
        has_bands = self.packs_scalars or (is_long and not self.reduction.streams)
        self.band = even_parts(self.strips, widest) if has_bands else 1
        sums = self.stack * self.band if is_long else 1
        self.panel_offset = _in_lines(sums * tile_bytes)
        panel_bytes = (self.packs_panel or self.widens_once) * terms * self.strip * size
        self.scalars_offset = self.panel_offset + _in_lines(panel_bytes)
        used = self.scalars_offset + self.packs_scalars * self.stack * self.scalars_bytes
        assert used <= WORKSPACE_BYTES

    @property
    def packed_scalars(self) -> Factor:
        """The strides of one tile's block of scalars, once it is packed."""
        return self._packed(self.row_axis, self.tile.rows)

    @property
    def packed_panel(self) -> Factor:
        """The strides of one strip's block of the panel, once it is packed."""
        return self._packed(self.column, self.strip)

    def _packed(self, axis: int, pitch: int) -> Factor:
        terms = [stride * pitch for stride in dense(None, self.reduction.shape).strides]
        strides = (*[int(a == axis) for a in range(len(self.shape))], *terms)
        return Factor(View(None, 0, strides), None, self.dtype)

    def _step_bytes(self, factor: Factor) -> int:
        """The distance between neighbouring terms. Gathered rows count as a row apart."""
        if not self.reduction.shape:
            return 0
        first, last = factor.view.reach(self.shape + self.reduction.shape)
        step = last - first + 1 if factor.jumps_along(-1) else abs(factor.view.strides[-1])
        return step * factor.dtype.itemsize

    def is_far(self, factor: Factor) -> bool:
        """Whether neighbouring terms lie too far apart for the hardware to prefetch."""
        return self._step_bytes(factor) >= _FAR_BYTES

    def _is_crowded(self, factor: Factor) -> bool:
        """Whether a block's terms fall into too few sets of the cache to stay there."""
        step = self._step_bytes(factor)
        period = math.gcd(step, _CROWDED_BYTES) if step else 0
        is_long = period * longest_block(self.reduction) > _CROWDED_BLOCK_BYTES
        return period == _CROWDED_BYTES or is_long

    def _is_sparse_panel(self) -> bool:
        """Whether a strip is so small a part of each term that it would waste the cache."""
        strip_bytes = self.strip * self.dtype.itemsize
        return self.is_far(self.panel) or self._step_bytes(self.panel) >= 4 * strip_bytes

    def _choose_tile(self, registers: int) -> Tile:
        shape = self.shape
        columns = math.ceil(shape[self.column] / self.width)

        def cycles(rows: int, vectors: int) -> float:
            """For one term of `rows` rows: multiplications or their latency, and some for loads.

            Two units with a latency of four cycles take as long for any number of sums up to eight.
            """
            strips = [vectors] * (columns // vectors) + [columns % vectors]
            return sum(max(rows * n, 8) + 0.2 * rows + 0.5 * n + 1 for n in strips if rows * n)

        def cost(tile: Tile) -> float:
            extent = 1 if tile.axis is None else shape[tile.axis]
            whole, short = divmod(extent, tile.rows)
            total = whole * cycles(tile.rows, tile.vectors) + cycles(short, tile.vectors)
            return total / extent * (1.02 if short else 1)  # A short tile is more code to compile.

        # Without an instruction for bytes, each vector of the panel is held in two forms.
        is_long_hand = self.reduction.is_quantized and not sums_bytes(self.target)
        held, spare = (2, 4) if is_long_hand else (1, 1)
        axes: list[int | None] = [*reversed(self.row_axes)] or [None]
        candidates = [
            Tile(axis, rows, count)
            for axis in axes
            for rows in range(1, 2 if axis is None else min(shape[axis], 12) + 1)
            for count in range(1, min(columns, 8) + 1)
            if (rows + held) * count + spare <= registers - (registers > 16) * 2
        ]
        return min(candidates, key=cost)

    def corner(self, index: list[Index], number: Index) -> tuple[list[Index], Index]:
        """Where tile `number` starts, and its rows, which are fewer at the end of the axis."""
        corner = list(index)
        positions = unravel(number, self._tile_counts)
        for row_axis, position in zip(self.row_axes, positions, strict=False):
            corner[row_axis] = position
        axis, rows = self.tile.axis, self.tile.rows
        if axis is None:
            return corner, rows
        corner[axis] *= rows
        extent = self.shape[axis]
        return corner, at_most(extent - corner[axis], rows) if extent % rows else rows


def _in_lines(size: int) -> int:
    return size + -size % LINE_BYTES
