"""Matrix products and convolutions, in the pieces that `tiling` describes.

for each batch, each band of strips, each stack of tiles:
    for each block of terms:
        pack the stack's scalars, if they are transposed and crowd the cache
        for each strip:
            pack the panel's block, if it is transposed or far-flung
            for each tile:
                multiply and add in registers, then add to the tile's sums
                after the last block, run the epilogue on those sums
"""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit.blocks import TermBlock, at_most, blocks, longest_block
from ranvier.backends.native.compiler.emit.factors import Elements, stepped
from ranvier.backends.native.compiler.emit.packing import pack_panel
from ranvier.backends.native.compiler.emit.steps import KernelFunction, Lanes, vectors
from ranvier.backends.native.compiler.emit.streaming import stream
from ranvier.backends.native.compiler.emit.tile import TERMS_AHEAD, multiply
from ranvier.backends.native.compiler.emit.tiling import Tiling
from ranvier.backends.native.compiler.ir import Index, Pointer
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.target import LINE_BYTES, Target

_UNCACHED_BYTES = 64 << 10
_SHARED_BYTES = 1 << 20
_UNROLLED_COST = 8  # An epilogue of more instructions is a loop, which compiles sooner.
_CHAINED_COST = 20  # A step such as `exp`, most of whose instructions wait for the one before.


class _Part(NamedTuple):
    """A run of tiles or of strips."""

    first: Index
    length: Index


class Product:
    """Emits one tiled kernel."""

    def __init__(self, code: KernelFunction, kernel: Kernel, target: Target) -> None:
        self.code, self.function, self.kernel, self.target = code, code.function, kernel, target
        self.plan = Tiling(kernel, target)

    def emit(self) -> None:
        function, plan = self.function, self.plan
        with contextlib.ExitStack() as batches:
            index: list[Index] = [
                0 if axis in plan.row_axes else batches.enter_context(function.loop(size))
                for axis, size in enumerate(plan.shape[:-1])
            ]
            with (
                self._parts(plan.strips, plan.band) as band,
                self._parts(plan.tiles, plan.stack) as stack,
                blocks(function, plan.reduction) as block,
            ):
                if plan.packs_scalars:
                    self._pack_scalars([*index, 0], stack, block)
                with function.loop(band.length) as place:
                    start = (band.first + place) * plan.strip
                    for columns in self._cases(start, plan.shape[-1], plan.strip):
                        self._strip([*index, start], columns, place, stack, block)
                    if self.code.poll:
                        results = plan.stack * plan.tile.rows * plan.strip
                        terms = longest_block(plan.reduction)
                        self.code.poll.count(results * terms // plan.width)

    @contextlib.contextmanager
    def _parts(self, total: int, size: int) -> Iterator[_Part]:
        with self.function.loop(total, step=size) as first:
            yield _Part(first, at_most(total - first, size) if total % size else size)

    def _cases(self, start: Index, total: int, size: int) -> Iterator[int]:
        """The length of the piece of `total` at `start`, in a branch for each that it may have."""
        if isinstance(start, int) or total % size == 0:
            yield min(total, size)
            return
        is_whole = start <= total - size
        for condition, length in ((is_whole, size), (~is_whole, total % size)):
            with self.function.when(condition):
                yield length

    def _heights(self, corner: list[Index]) -> Iterator[int]:
        tile = self.plan.tile
        if tile.axis is None:
            return iter([1])
        return self._cases(corner[tile.axis], self.plan.shape[tile.axis], tile.rows)

    def _packed_scalars(self, tile: Index, term: Index) -> Pointer:
        plan = self.plan
        start = self.code.workspace.at(plan.scalars_offset).at(tile * plan.scalars_bytes)
        return start.at(term * plan.tile.rows, plan.dtype)

    def _pack_scalars(self, index: list[Index], stack: _Part, block: TermBlock) -> None:
        """Copy a block of transposed scalars so that each tile's lie together."""
        plan = self.plan
        with block.terms() as (term, place), self.function.loop(stack.length) as tile:
            corner, _ = plan.corner(index, stack.first + tile)
            source = self.code.elements(plan.scalars, corner + term).at()
            source.at(TERMS_AHEAD * plan.scalars.view.strides[-1], plan.dtype).prefetch()
            for rows in self._heights(corner):
                self._packed_scalars(tile, place).store(source.load(plan.dtype, rows))

    def _strip(
        self, index: list[Index], columns: int, number: Index, stack: _Part, block: TermBlock
    ) -> None:
        """One block of terms for strip `number` of a band."""
        function, plan = self.function, self.plan
        if plan.packs_panel:
            pack_panel(self.code, plan, index, columns, block)
        with function.loop(stack.length) as place:
            corner, height = plan.corner(index, stack.first + place)
            slot = number * plan.stack + place if plan.reduction.block else 0
            sums = self.code.workspace.at(slot * (plan.tile.rows * plan.strip), plan.dtype)
            turn = index[plan.column] // plan.strip * plan.stack + place
            ahead = stream(self.code, plan, index, block, turn)
            left = plan.shape[plan.row_axis] - corner[plan.row_axis]
            for operands in self._operands(corner, place, block):
                for rows in self._heights(corner):
                    multiply(plan, block, operands, sums, (rows, columns), left, ahead)
            with block.when_last(), function.loop(height) as row:
                following = self._following(index, stack, place)
                self._prefetch_epilogue(stepped(following, plan.row_axis, row), columns)
                row_sums = sums.at(row * plan.strip, plan.dtype)
                self._epilogue(stepped(corner, plan.row_axis, row), columns, row_sums)

    def _following(self, index: list[Index], stack: _Part, tile: Index) -> list[Index]:
        """The corner of the stack's next tile, which after its last is in the next strip."""
        plan, after = self.plan, self.function.index(tile) + 1
        wraps = after >= stack.length
        index = stepped(index, plan.column, ir.select(wraps, after.like(plan.strip), 0))
        return plan.corner(index, stack.first + ir.select(wraps, 0, after))[0]

    def _prefetch_epilogue(self, index: list[Index], columns: int) -> None:
        """Fetch what a row of the next epilogue will touch, while a row of this one computes.

        A core can wait for only a dozen lines at once, so asking for a whole tile's would stall it.
        """
        touched = {step.view: step.dtype for step in self.kernel.steps if not step.is_indirect}
        for view, dtype in touched.items():
            if view and view.buffer and view.buffer.storage.size >= _UNCACHED_BYTES:
                start = self.code.address(view, dtype, index)
                # Another core may hold a small weight, and must give it up before it is written.
                storage = view.buffer.storage
                to_write = storage in self.kernel.writes and storage.size < _SHARED_BYTES
                for offset in range(0, columns * view.strides[-1] * dtype.itemsize, LINE_BYTES):
                    start.at(offset).prefetch(to_write=to_write, level=2)

    def _operands(
        self, corner: list[Index], tile: Index, block: TermBlock
    ) -> Iterator[list[Elements]]:
        """What `multiply` takes for tile `tile` of a stack, in a branch for each case."""
        plan, index = self.plan, corner + block.start
        factors = (plan.scalars, plan.panel, *plan.reduction.scaling)
        scalars, panel, *scaling = (self.code.elements(factor, index) for factor in factors)
        if plan.packs_scalars:
            scalars = Elements(plan.packed_scalars, self._packed_scalars(tile, 0))
        if not (plan.packs_panel or plan.widens_once):
            yield [scalars, panel, *scaling]
            return
        packed = Elements(plan.packed_panel, self.code.workspace.at(plan.panel_offset))
        if plan.packs_panel:
            yield [scalars, packed]
            return
        is_first = self.function.index(tile) == 0
        for condition, panels in ((is_first, [panel, packed]), (~is_first, [packed])):
            with self.function.when(condition):
                yield [scalars, *panels]

    def _epilogue(self, index: list[Index], columns: int, sums: Pointer) -> None:
        steps, plan, width = self.kernel.steps, self.plan, self.plan.width
        if sum(step.cost for step in steps) > _UNROLLED_COST:
            parts = vectors(self.function, plan.column, columns, self._abreast(columns))
        else:
            counts = {start: min(width, columns - start) for start in range(0, columns, width)}
            parts = ((s, Lanes(plan.column, n, ir.lanes_for(n))) for s, n in counts.items())
        for start, lanes in parts:
            total = sums.at(start, plan.dtype).load(plan.dtype, lanes.width)
            self.code.run(steps, stepped(index, plan.column, start), lanes, total)

    def _abreast(self, columns: int) -> int:
        """The lanes that an epilogue takes at once. Several vectors hide each other's latency."""
        width = self.plan.width
        if self.target.vector_bytes < 64:
            return 2 * width
        has_long_chain = any(step.cost >= _CHAINED_COST for step in self.kernel.steps)
        return max(width, math.gcd(4 * width, columns)) if has_long_chain else width
