"""Dots in which each lane has a channel of its own: depthwise convolutions and their gradients.

Neighbouring results share one factor, and their windows of the other overlap. A tile of them in
registers loads each vector once, and has enough independent sums to keep the multipliers busy.
"""

import contextlib
import itertools

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit.blocks import TermBlock, blocks, longest_block, unravel
from ranvier.backends.native.compiler.emit.factors import stepped
from ranvier.backends.native.compiler.emit.steps import KernelFunction, Lanes, pieces, vectors
from ranvier.backends.native.compiler.ir import Index, Variable
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.target import Target
from ranvier.core.spec import Shape

_MOST_RESULTS = 9
_BAND = 512  # The channels whose sums wait for the epilogue together.
_UNROLLED_TERMS = 7  # Of the last axis of terms, such as one row of a window.


def is_depthwise(kernel: Kernel) -> bool:
    """Whether both factors lie along the last axis, and one is the same along the axis before."""
    reduction, last = kernel.reduction, len(kernel.shape) - 1
    if not (kernel.is_dot and reduction and reduction.shape and last > 0):
        return False
    factors = reduction.factors
    return (
        [step.op for step in reduction.steps] == ["load", "load", "mul"]
        and all(factor.view.strides[last] == 1 for factor in factors)
        and not all(factor.changes_along(last - 1) for factor in factors)
    )


def emit_depthwise(code: KernelFunction, kernel: Kernel, target: Target) -> None:
    """Fill in the function of `kernel`."""
    *outer, along, channels = kernel.shape
    # A whole small window, such as that of a kernel's gradient, makes one tile.
    down = outer.pop() if outer and outer[-1] * along <= _MOST_RESULTS else None
    divisors = (n for n in range(_MOST_RESULTS, 3, -1) if along % n == 0)
    with contextlib.ExitStack() as loops:
        index: list[Index] = [loops.enter_context(code.function.loop(size)) for size in outer]
        for start, count in pieces(code.function, along, next(divisors, _MOST_RESULTS - 1)):
            for channel, band in pieces(code.function, channels, _BAND):
                if down is None:
                    _tile(code, kernel, target, [*index, start, channel], (count, band))
                else:
                    _tile(code, kernel, target, [*index, 0, start, channel], (down, count, band))


def _tile(
    code: KernelFunction, kernel: Kernel, target: Target, corner: list[Index], size: Shape
) -> None:
    """The results from `corner` on, for `size` along the last axes."""
    assert kernel.reduction is not None
    function, reduction, dtype = code.function, kernel.reduction, kernel.reduction.steps[-1].dtype
    (*tile, band), last, before = size, len(corner) - 1, [0] * (len(corner) - len(size))
    places = [[*before, *place, 0] for place in itertools.product(*map(range, tile))]
    width = target.vector_bytes // max(4, dtype.itemsize)
    pitch = band + -band % width
    with blocks(function, reduction) as block:
        for channel, lanes in vectors(function, last, band, width):
            chains = _block(code, kernel, stepped(corner, last, channel), places, lanes, block)
            for number, chain in enumerate(chains):
                place = code.workspace.at(channel, dtype).at(number * pitch, dtype)
                so_far = function.constant(0, dtype)
                if not isinstance(block.number, int):
                    so_far = ir.select(block.number > 0, place.load(dtype, lanes.width), 0)
                place.store(so_far + chain.value)
            if code.poll:
                code.poll.count(len(places) * longest_block(reduction))
    # The epilogue goes through memory in order, which the hardware can foresee.
    with function.loop(len(places)) as result:
        for channel, lanes in vectors(function, last, band, width):
            steps = [*before, *unravel(result, tuple(tile)), channel]
            total = code.workspace.at(result * pitch + channel, dtype).load(dtype, lanes.width)
            code.run(
                kernel.steps, [a + b for a, b in zip(corner, steps, strict=True)], lanes, total
            )


def _block(
    code: KernelFunction,
    kernel: Kernel,
    corner: list[Index],
    places: list[list[int]],
    lanes: Lanes,
    block: TermBlock,
) -> list[Variable]:
    """The sum of one block's products, at each of `places` from `corner`."""
    assert kernel.reduction is not None
    dtype, last = kernel.reduction.steps[-1].dtype, block.extents[-1]
    chains = [Variable(code.function.constant(0, dtype).spread(lanes.width)) for _ in places]
    unrolled = last if isinstance(last, int) and last <= _UNROLLED_TERMS else 1
    if unrolled > 1:
        block = block._replace(extents=[*block.extents[:-1], 1])
    with block.terms(chains) as (term, _):
        factors = [code.elements(factor, corner + term) for factor in kernel.reduction.factors]
        for step, (place, chain) in itertools.product(
            range(unrolled), zip(places, chains, strict=True)
        ):
            offset = [*place, *[0] * (len(term) - 1), step]
            a, b = (each.at(offset).load(dtype, lanes.count, 1, lanes.width) for each in factors)
            chain.value = ir.fma(a, b, chain.value)
    return chains
