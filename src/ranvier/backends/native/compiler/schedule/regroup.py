"""Moving the work on a convolution's weights out from between the kernels that work on images.

A layer's two gradients read the same images, and a chunk of examples could go through both while it
is in cache. Between them stand the sum of the kernel's partial gradients and the kernel's flipped
copy, which cannot be cut by examples. Both move to where all the examples must meet anyway.
"""

from collections.abc import Iterable

from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.program import Block, Fence, Nest, Program, walk
from ranvier.backends.native.compiler.schedule.views import Buffer

_SMALL_CYCLES = 2000
_MOST_WAITING_BYTES = 16 << 20  # That the sums which have been put off may keep alive.
_FURTHEST = 64  # The most kernels that one passes.
_LIGHT_WEIGHT = 4  # A weight moves if its product writes this many times its bytes.


def regroup(program: Program) -> None:
    """Reorder each block that has a convolution."""
    nests = [each for each in walk(program.body) if isinstance(each, Nest)]
    for block in (program.body, *[block for nest in nests for block in nest.blocks]):
        if any(_is_convolution(each) for each in block if isinstance(each, Kernel)):
            block[:] = _regrouped(block)


def _regrouped(block: Block) -> Block:
    weights = {b for each in block if isinstance(each, Kernel) for b in _light_weights(each)}
    result: Block = []
    # Since the examples last met: the work on them, and what has moved before and after that.
    before: list[Kernel] = []
    run: list[Kernel] = []
    after: list[Kernel] = []

    def meet() -> None:
        # The fences keep the others from joining the run, and so from deciding its chunks.
        fences = [[Fence([], [])] if side and run else [] for side in (before, after)]
        result.extend([*before, *fences[0], *run, *fences[1], *after])
        for kernels in (before, run, after):
            kernels.clear()

    for each in block:
        if not isinstance(each, Kernel):
            meet()
            result.append(each)
            continue
        must_wait, is_small = _conflicts(each, after), each.cycles < _SMALL_CYCLES
        if (is_small or each.writes <= weights) and not (must_wait or _conflicts(each, run)):
            before.append(each)
        elif _sums_examples(each) or (must_wait and is_small):
            after.append(each)
        else:
            if must_wait:
                meet()
            run.append(each)
        is_long = len(before) + len(run) + len(after) > _FURTHEST
        if is_long or sum(kernel.bytes for kernel in after) > _MOST_WAITING_BYTES:
            meet()
    meet()
    return result


def _is_convolution(kernel: Kernel) -> bool:
    reduction = kernel.reduction
    return bool(kernel.is_dot and reduction and len(reduction.shape) > 1)


def _light_weights(kernel: Kernel) -> list[Buffer]:
    """The factors that all of a product's examples share, if they are small beside its result."""
    if not (kernel.is_dot and kernel.shape and kernel.reduction):
        return []
    most = sum(buffer.size for buffer in kernel.writes) // _LIGHT_WEIGHT
    shared = [f.view.buffer for f in kernel.reduction.factors if not f.changes_along(0)]
    return [buffer.storage for buffer in shared if buffer and buffer.storage.size <= most]


def _sums_examples(kernel: Kernel) -> bool:
    """Whether it reduces the outermost axis of what it reads, whole or in uneven parts."""
    if not (kernel.reduction and kernel.reduction.shape):
        return False
    rank, found = len(kernel.shape), []
    for step in kernel.reduction.steps:
        if step.view and step.view.buffer:
            outermost = max(step.view.strides[:rank], default=0)
            is_uneven = outermost and step.view.buffer.size % (outermost * step.dtype.itemsize)
            found.append(step.view.strides[rank] > outermost or (kernel.is_dot and is_uneven))
    return all(found) if kernel.is_dot else any(found)


def _conflicts(kernel: Kernel, others: Iterable[Kernel]) -> bool:
    """Whether `kernel` must keep its order with any of `others`."""
    writes, touched = kernel.writes, kernel.reads | kernel.writes
    return any(other.writes & touched or other.reads & writes for other in others)
