"""Copying a block of a product's panel into the workspace, in the order that its tiles read."""

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit.blocks import TermBlock, longest_block
from ranvier.backends.native.compiler.emit.factors import stepped
from ranvier.backends.native.compiler.emit.steps import KernelFunction, vectors
from ranvier.backends.native.compiler.emit.tiling import Tiling
from ranvier.backends.native.compiler.ir import Index, Value
from ranvier.backends.native.target import LINE_BYTES

_TERMS_AHEAD = 16


def pack_panel(
    code: KernelFunction, plan: Tiling, index: list[Index], columns: int, block: TermBlock
) -> None:
    """Copy one strip's block so that each term's columns lie together, padded with 0."""
    dtype, width, stride = plan.dtype, plan.width, plan.panel.view.strides[plan.column]
    if stride != 1 and plan.panel.view.strides[plan.column + 1 :] == (1,) and _is_deep(plan, block):
        for start, lanes in vectors(code.function, plan.column, columns, width):
            corner = stepped(index, plan.column, start)
            _pack_transposed(code, plan, corner, start, lanes.count, block)
        return
    with block.terms() as (term, place):
        if stride == 1 and plan.is_far(plan.panel) and plan.panel.offsets is None:
            source = code.elements(plan.panel, index + term).at()
            ahead = source.at(_TERMS_AHEAD * plan.panel.view.strides[-1], dtype)
            for offset in range(0, columns * dtype.itemsize, LINE_BYTES):
                ahead.at(offset).prefetch()
        target = code.workspace.at(plan.panel_offset).at(place * plan.strip, dtype)
        for start in range(0, columns, width):
            count = min(width, columns - start)
            corner = stepped(index, plan.column, start) + term
            target.at(start, dtype).store(_load_columns(code, plan, corner, count))


def _load_columns(code: KernelFunction, plan: Tiling, index: list[Index], count: int) -> Value:
    panel, dtype = code.elements(plan.panel, index), plan.dtype
    if not plan.panel.jumps_along(plan.column):
        return panel.at().load(dtype, count, plan.panel.view.strides[plan.column], plan.width)
    vector = code.function.constant(0, dtype).spread(plan.width)
    for lane, source in enumerate(panel.along(plan.column, count)):
        vector = vector.with_lane(lane, source.load(dtype))
    return vector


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
        corner = [*index, first + block.start[0]]
        sources = code.elements(plan.panel, corner).along(plan.column, columns)
        square = ir.load_transposed(sources, dtype, count, width)
        target = code.workspace.at(plan.panel_offset).at(first * plan.strip + start, dtype)
        for term, vector in enumerate(square):
            target.at(term * plan.strip, dtype).store(vector)
