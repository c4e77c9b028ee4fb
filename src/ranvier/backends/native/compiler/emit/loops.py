"""Elementwise kernels and reductions: a nest of loops with one axis in vectors."""

import functools
import math

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit.arithmetic import OPERATIONS
from ranvier.backends.native.compiler.emit.blocks import blocks, longest_block
from ranvier.backends.native.compiler.emit.polling import PIECE_CYCLES
from ranvier.backends.native.compiler.emit.steps import KernelFunction, Lanes, MakeLoop, vectors
from ranvier.backends.native.compiler.emit.terms import add_term
from ranvier.backends.native.compiler.ir import Index, Value, Variable
from ranvier.backends.native.compiler.schedule.formula import Steps
from ranvier.backends.native.compiler.schedule.kernel import LANES, Kernel, Reduction
from ranvier.backends.native.target import Target
from ranvier.core import dtypes
from ranvier.core.primitives.reductions import identity

# A reduction keeps this many vectors of results going, to hide the latency of each addition.
_VECTORS_IN_FLIGHT = 4
_LIGHT_COST = 24  # With more instructions than this, a term hides that latency itself.
_LIGHT_EXTREME_COST = 4  # The same for a maximum or a minimum whose lanes lie along its terms.

# Dots of row by row transpose squares of this side. Larger ones do not fit in the registers.
_ROWS_AT_ONCE = 8


def emit_loops(code: KernelFunction, kernel: Kernel, target: Target) -> None:
    """Fill in the function of `kernel`."""
    vector_axis, width = _choose_vectors(kernel, target)
    reduce = _dot_rows if _is_row_by_row(kernel) else _reduce
    loops = _loops(code, kernel)

    def nest(index: list[Index], lanes: Lanes) -> None:
        axis = len(index)
        if axis == len(kernel.shape):
            totals = [reduce(code, kernel.reduction, index, lanes)] if kernel.reduction else []
            code.run(kernel.steps, index, lanes, *totals)
        elif axis == vector_axis:
            parts = vectors(code.function, axis, kernel.shape[axis], width, loop=loops[axis])
            for position, part in parts:
                nest([*index, position], part)
        else:
            with loops[axis](kernel.shape[axis]) as position:
                nest([*index, position], lanes)

    nest([], Lanes())


def _loops(code: KernelFunction, kernel: Kernel) -> list[MakeLoop]:
    """The loop for each axis. In a long kernel, the outermost whose steps are short polls."""
    loops: list[MakeLoop] = [code.function.loop] * len(kernel.shape)
    cycles = float(kernel.cycles)
    for axis, size in enumerate(kernel.shape):
        cycles /= size
        if code.poll and (cycles <= PIECE_CYCLES or axis == len(loops) - 1):
            loops[axis] = functools.partial(code.poll.loop, cycles=cycles)
            break
    return loops


def _is_row_by_row(kernel: Kernel) -> bool:
    """Whether each result is the dot of two rows of its own, each of which lies in order."""
    reduction = kernel.reduction
    if not (reduction and kernel.is_dot and kernel.shape and kernel.shape[-1] > 1):
        return False
    is_long = reduction.block is None and math.prod(reduction.shape) >= _ROWS_AT_ONCE
    return is_long and all(
        factor.view.strides[len(kernel.shape) :] == (1,) for factor in reduction.factors
    )


def _dot_rows(
    code: KernelFunction, reduction: Reduction, index: list[Index], lanes: Lanes
) -> Value:
    """Each lane takes its terms in order, from squares that are transposed in registers."""
    function, dtype, (length,) = code.function, reduction.steps[-1].dtype, reduction.shape
    rows = [code.elements(f, index).along(lanes.axis, lanes.count) for f in reduction.factors]
    side = max(2, lanes.width)  # A square holds whole pairs of terms.
    chain, rest = Variable(_identity(code, reduction).spread(side)), length % side

    def add(first: Index, count: int) -> None:
        a, b = (
            ir.load_transposed([row.at(first, dtype) for row in factor], dtype, count, side)
            for factor in rows
        )
        for term in (place ^ reduction.is_odd_first for place in range(count)):
            chain.value = add_term(reduction, a[term], b[term], chain.value)

    if length > rest:
        with function.loop(length - rest, step=side, changing=[chain]) as first:
            add(first, side)
    if rest:
        add(length - rest, rest)
    return _identity(code, reduction) + ir.shuffle(chain.value, chain.value, range(lanes.width))


def _reduce(code: KernelFunction, reduction: Reduction, index: list[Index], lanes: Lanes) -> Value:
    if reduction.in_lanes:
        return _reduce_in_lanes(code, reduction, index)
    start = _identity(code, reduction).spread(lanes.width)
    total = Variable(start)
    with blocks(code.function, reduction, [total]) as block:
        chain = Variable(start)
        for place, _ in block.chain(reduction, [chain]):
            if reduction.op == "dot":
                values = code.run(reduction.steps[:-1], [*index, *place], lanes)
                a, b = (values[operand] for operand in reduction.steps[-1].operands)
                chain.value = add_term(reduction, a, b, chain.value)
            else:
                term = code.run(reduction.steps, [*index, *place], lanes)[-1]
                chain.value = OPERATIONS[reduction.op](chain.value, term)
        total.value = total.value + chain.value if reduction.op == "dot" else chain.value
        if code.poll and math.prod(reduction.shape) > PIECE_CYCLES:
            code.poll.count(longest_block(reduction))
    return total.value


def _reduce_in_lanes(code: KernelFunction, reduction: Reduction, index: list[Index]) -> Value:
    (length,), combine = reduction.shape, OPERATIONS[reduction.op]
    # Partial results that would get no term hold the identity, so leaving them out changes nothing.
    width = min(LANES, ir.lanes_for(length))
    # An extreme is the same in any order, and one chain of them would wait on each comparison.
    is_light = sum(step.cost for step in reduction.steps) <= _LIGHT_EXTREME_COST
    if reduction.op in ("max", "min") and is_light and length >= 2 * _VECTORS_IN_FLIGHT * LANES:
        width *= _VECTORS_IN_FLIGHT
    neutral = _identity(code, reduction).spread(width)
    partial, rest = Variable(neutral), length % width
    with code.function.loop(length - rest, step=width, changing=[partial]) as position:
        if length >= width:
            term = code.run(reduction.steps, [*index, position], Lanes(len(index), width, width))
            partial.value = combine(partial.value, term[-1])
    if rest:
        term = code.run(reduction.steps, [*index, length - rest], Lanes(len(index), rest, width))
        present = code.function.vector([lane < rest for lane in range(width)], dtypes.bool_)
        partial.value = combine(partial.value, ir.select(present, term[-1], neutral))
    total = partial.value
    while (half := total.lanes // 2) >= 1:
        low, high = (ir.shuffle(total, total, range(first, first + half)) for first in (0, half))
        total = combine(low, high)
    return total


def _identity(code: KernelFunction, reduction: Reduction) -> Value:
    dtype = reduction.steps[-1].dtype
    value = 0 if reduction.op == "dot" else identity(reduction.op, dtype)
    return code.function.constant(value.real, dtype)


def _choose_vectors(kernel: Kernel, target: Target) -> tuple[int | None, int]:
    """The axis along which vectors cost least, or None if scalars do, and their width."""
    reduction = kernel.reduction
    if reduction is not None and reduction.in_lanes:
        return None, 1
    if _is_row_by_row(kernel):
        return len(kernel.shape) - 1, _ROWS_AT_ONCE
    parts = [(kernel.steps, 1)]
    if reduction is not None:
        parts.append((reduction.steps, math.prod(reduction.shape)))
    is_wide = all(step.dtype.itemsize == 8 for step in kernel.stores)
    width = target.vector_bytes // (8 if is_wide else 4)

    def cost(axis: int | None) -> float:
        if axis is None:
            return sum(_cost(steps, Lanes()) * weight for steps, weight in parts)
        extent = kernel.shape[axis]
        lanes = Lanes(axis, min(extent, width), width)
        each = sum(_cost(steps, lanes) * weight for steps, weight in parts)
        return each * math.ceil(extent / width) / extent

    free = [axis for axis in reversed(range(len(kernel.shape))) if axis not in kernel.ordered]
    best = min([*free, None], key=cost)
    if best is not None and reduction is not None:
        is_light = sum(step.cost for steps, _ in parts for step in steps) <= _LIGHT_COST
        if is_light and all(view.strides[best] in (0, 1) for view in kernel.views()):
            whole = 1 << (kernel.shape[best].bit_length() - 1)
            width = max(width, min(whole, width * _VECTORS_IN_FLIGHT))
    return best, width


def _cost(steps: Steps, lanes: Lanes) -> float:
    """The instructions for one vector, with those for memory that is not read in order."""
    total = 1.0
    varies: list[bool] = []
    for step in steps:
        stride = lanes.stride(step.view) if step.view is not None else 0
        varies.append(bool(stride) or any(varies[place] for place in step.operands))
        total += step.cost
        if step.op not in ("load", "store"):
            continue
        is_gathered = step.is_indirect and varies[step.operands[-1]]
        if is_gathered or not 0 <= stride <= ir.SHUFFLED_STRIDE:
            total += 2 * lanes.count
        elif stride > 1:
            total += 2 * stride
    return total
