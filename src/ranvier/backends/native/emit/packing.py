"""Copying a block of a product's panel into the workspace, in the order that its tiles read."""

from ranvier.backends.native import ir
from ranvier.backends.native.emit.blocks import TermBlock, longest_block
from ranvier.backends.native.emit.steps import KernelFunction, vectors
from ranvier.backends.native.emit.tiling import Tiling
from ranvier.backends.native.ir import Index, Value


def pack_panel(
    code: KernelFunction, plan: Tiling, index: list[Index], columns: int, block: TermBlock
) -> None:
    """Copy one strip's block so that each term's columns lie together, padded with 0."""
    dtype, width, stride = plan.dtype, plan.width, plan.panel.strides[plan.column]
    if stride != 1 and plan.panel.strides[plan.column + 1 :] == (1,) and _is_deep(plan, block):
        for start, lanes in vectors(code.function, plan.column, columns, width):
            corner = [*index[:-1], index[-1] + start]
            _pack_transposed(code, plan, corner, start, lanes.count, block)
        return
    with block.terms() as (term, place):
        source = code.address(plan.panel, dtype, index + term)
        target = code.workspace.at(plan.panel_offset).at(place * plan.strip, dtype)
        for start in range(0, columns, width):
            count = min(width, columns - start)
            vector = source.at(start * stride, dtype).load(dtype, count, stride, width)
            target.at(start, dtype).store(vector)


def _is_deep(plan: Tiling, block: TermBlock) -> bool:
    """Whether the blocks have one length, or each is at least as long as a vector."""
    size = longest_block(plan.reduction)
    return isinstance(block.extents[0], int) or plan.reduction.shape[0] % size >= plan.width


def _pack_transposed(
    code: KernelFunction,
    plan: Tiling,
    index: list[Index],
    start: Index,
    columns: int,
    block: TermBlock,
) -> None:
    function, dtype, width, (depth,) = code.function, plan.dtype, plan.width, block.extents
    count = min(depth, width) if isinstance(depth, int) else width
    with function.loop(depth, step=width) as wanted:
        # The last square moves back to end with the block.
        first = ir.minimum(function.index(wanted), depth - count)
        source = code.address(plan.panel, dtype, [*index, first + block.start[0]])
        stride = plan.panel.strides[plan.column]
        square = [source.at(i * stride, dtype).load(dtype, count, 1, width) for i in range(columns)]
        square += [function.constant(0, dtype).spread(width)] * (width - columns)
        target = code.workspace.at(plan.panel_offset).at(first * plan.strip + start, dtype)
        for term, vector in enumerate(_transposed(square)[:count]):
            target.at(term * plan.strip, dtype).store(vector)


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
