"""The innermost loops of a quantized product, in place of those of `tile`.

A term is a word of four bytes, and the last axis of the terms is a run of them that shares a scale.
A run's sums are exact, in int32 registers. Each is then scaled and added to its float32 sum, with
one rounding. Those sums go on from block to block, so where blocks end changes no bit.
"""

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit.blocks import TermBlock
from ranvier.backends.native.compiler.emit.byte_products import add_products
from ranvier.backends.native.compiler.emit.factors import Elements, stepped
from ranvier.backends.native.compiler.emit.streaming import Stream
from ranvier.backends.native.compiler.emit.tiling import Tiling
from ranvier.backends.native.compiler.ir import Index, Pointer, Value, Variable
from ranvier.core.dtypes import float32, int32, uint32

_SIGN_BITS = 0x80808080


class QuantizedTile:
    """`size` results, from the words of both factors, the runs' scales and perhaps their starts.

    Unsigned weights are 128 too large. A run's start is then -128 times the sum of its activations.
    """

    def __init__(
        self, plan: Tiling, block: TermBlock, operands: list[Elements], size: tuple[int, int]
    ) -> None:
        self.plan, self.block, self.function = plan, block, block.function
        self.scalars, self.panel, self.scales, *self.starts = operands
        self.rows, self.columns = size
        self.places = [(r, c) for r in range(self.rows) for c in range(0, self.columns, plan.width)]

    def emit(self, sums: Pointer, stream: Stream | None) -> None:
        plan, block, function = self.plan, self.block, self.function
        corner: list[Index] = [0] * len(plan.shape)
        targets = {(r, c): sums.at(r * plan.strip + c, float32) for r, c in self.places}
        with block.when_first():
            for target in targets.values():
                target.store(function.constant(0, float32).spread(plan.width))
        runs = block._replace(start=block.start[:-1], extents=block.extents[:-1])
        with runs.terms() as (run, number):
            totals = self._run(corner + run, number, stream)
            scales = self.scales.along(plan.row_axis, self.rows, corner + run)
            for (row, column), target in targets.items():
                exact = ir.cast(totals[row, column].value, float32)
                so_far = target.load(float32, plan.width)
                target.store(ir.fma(exact, scales[row].load(float32), so_far))

    def _run(
        self, index: list[Index], number: Index, stream: Stream | None
    ) -> dict[tuple[int, int], Variable]:
        """The integer sums of the run at `index`, which is run `number` of the block."""
        plan, function, length = self.plan, self.function, self.plan.reduction.shape[-1]
        starts = [function.constant(0, int32)] * self.rows
        if plan.target.has_vnni:
            starts = [x.load(int32) for x in self.starts[0].along(plan.row_axis, self.rows, index)]
        totals = {(r, c): Variable(starts[r].spread(plan.width)) for r, c in self.places}
        with function.loop(length, changing=list(totals.values())) as word:
            if stream is not None:
                stream.fetch(number * length + word)
            sources = self.scalars.along(plan.row_axis, self.rows, [*index, word])
            weights = {c: self._weights([*index, word], c) for r, c in self.places if not r}
            for (row, column), total in totals.items():
                words = sources[row].load(int32).spread(plan.width)
                total.value = add_products(total.value, weights[column], words, plan.target)
        return totals

    def _weights(self, index: list[Index], column: int) -> Value:
        """A vector of the panel, with the signs that `add_products` takes."""
        plan = self.plan
        count = min(plan.width, self.columns - column)
        words = self.panel.at(stepped(index, plan.column, column)).load(int32, count, 1, plan.width)
        is_unsigned = self.panel.factor.dtype == uint32
        return words if is_unsigned == plan.target.has_vnni else words ^ _SIGN_BITS
