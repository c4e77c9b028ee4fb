"""The innermost loop of a product: one block of terms for one tile of sums in registers.

Each tile is a function of its own. Products that differ only in their rows or their epilogues then
share it, and LLVM cannot give its registers to an epilogue's constants.
"""

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit.blocks import TermBlock
from ranvier.backends.native.compiler.emit.factors import Elements, stepped
from ranvier.backends.native.compiler.emit.quantized_tile import QuantizedTile
from ranvier.backends.native.compiler.emit.streaming import Stream
from ranvier.backends.native.compiler.emit.terms import add_term
from ranvier.backends.native.compiler.emit.tiling import Tiling
from ranvier.backends.native.compiler.ir import Function, Index, Pointer, Value, Variable

TERMS_AHEAD = 8


def multiply(
    plan: Tiling,
    block: TermBlock,
    operands: list[Elements],
    sums: Pointer,
    size: tuple[int, int],
    rows_left: Index,
    stream: Stream | None,
) -> None:
    """Add a block's products to the `size` sums of a tile, or start them if it is the first.

    `operands` are the scalars, the panel, and then a quantized product's scaling or else any place
    for the widened panel. They begin at the tile's corner and the block's first term. The scalars
    have `rows_left` rows from there on.
    """
    caller, function = block.function, Function(block.function.module)
    arguments: list[Pointer | Index] = [*[p for each in operands for p in each.pointers], sums]
    operands = [each.as_parameters(function) for each in operands]
    sums = function.pointer_parameter(unaliased=True)
    if stream is not None:
        arguments += stream.pointers
        stream = stream.as_parameters(function)

    def passed(value: Index) -> Index:
        if isinstance(value, int):
            return value
        arguments.append(value)
        return function.index_parameter()

    start: list[Index] = [0] * len(block.start)
    block = TermBlock(function, passed(block.number), start, [*map(passed, block.extents)])
    if plan.reduction.is_quantized:
        QuantizedTile(plan, block, operands, size).emit(sums, stream)
    else:
        (scalars, *panels), rows_left = operands, passed(rows_left if plan.rows_jump else 0)
        _FloatTile(plan, block, scalars, *size).emit(panels, sums, rows_left, stream)
    caller.call(function.module.define(function, "tile"), *arguments)


class _FloatTile:
    """`rows` by `columns` results of any product that is not quantized."""

    def __init__(
        self, plan: Tiling, block: TermBlock, scalars: Elements, rows: int, columns: int
    ) -> None:
        self.plan, self.block, self.scalars = plan, block, scalars
        self.rows, self.columns = rows, columns
        self.axis = plan.row_axis

    def emit(
        self, panels: list[Elements], sums: Pointer, rows_left: Index, stream: Stream | None
    ) -> None:
        plan, block, dtype, width = self.plan, self.block, self.plan.dtype, self.plan.width
        corner: list[Index] = [0] * len(plan.shape)
        starts = range(0, self.columns, width)
        spans = {start: self._span(start) for start in starts}
        zero = block.function.constant(0, dtype).spread(width)
        totals = {(row, start): Variable(zero) for row in range(self.rows) for start in starts}
        if plan.rows_jump:
            # This loads the rows' offsets, and the loop then reuses those read-only loads.
            self.scalars.along(self.axis, self.rows)
        for term, place in block.chain(plan.reduction, list(totals.values())):
            self._prefetch(corner + term, place, rows_left)
            if stream is not None:
                stream.fetch(place)
            vectors = [
                self._load(panels, stepped(corner, plan.column, first) + term, count)
                for first, count in spans.values()
            ]
            for row, source in enumerate(self.scalars.along(self.axis, self.rows, corner + term)):
                scalar = source.load(dtype)
                for start, vector in zip(starts, vectors, strict=True):
                    total = totals[row, start]
                    total.value = add_term(plan.reduction, scalar, vector, total.value)
        for (row, start), total in totals.items():
            if early := start - spans[start][0]:
                total.value = ir.shuffle(total.value, zero, range(early, early + width))
            place_of_sum = sums.at(row * plan.strip + start, dtype)
            so_far = zero  # Products that underflow can leave -0, which adding this makes +0.
            if isinstance(block.number, Value):
                so_far = ir.select(block.number > 0, place_of_sum.load(dtype, width), 0)
            place_of_sum.store(so_far + total.value)

    def _load(self, panels: list[Elements], index: list[Index], count: int) -> Value:
        """A vector of the first of `panels`. If that is narrow, any other gets the wide vector."""
        plan, (panel, *copies) = self.plan, panels
        if panel.factor.dtype == plan.dtype:
            return panel.at(index).load(plan.dtype, count, 1, plan.width)
        vector = panel.widened(index, count, plan.width, plan.target)
        for copy in copies:
            copy.at(index).store(vector)
        return vector

    def _span(self, start: int) -> tuple[int, int]:
        """The first column to load for the vector at `start`, and how many."""
        width, left = self.plan.width, self.columns - start
        if self.plan.packs_panel or left >= width:
            return start, width
        return (self.columns - width, width) if self.plan.overlaps else (start, left)

    def _prefetch(self, index: list[Index], place: Index, rows_left: Index) -> None:
        """Fetch, during term `place`, scalars that the hardware would not foresee."""
        plan, factor = self.plan, self.scalars.factor
        if plan.rows_jump:
            # Each term takes its turn at one of the next tile's rows.
            turn = self.block.function.index(place) & (ir.lanes_for(plan.tile.rows) - 1)
            row = self.rows + turn
            self.scalars.at(stepped(index, self.axis, ir.minimum(row, rows_left - 1))).prefetch()
        elif plan.is_far(factor) and not (plan.packs_scalars or factor.jumps_along(-1)):
            last = self.scalars.at(stepped(index, self.axis, self.rows - 1))
            last.at(TERMS_AHEAD * factor.view.strides[-1], plan.dtype).prefetch()
