"""Having a region's busiest kernels fetch what its next chunk will touch.

A chunk of a convolutional layer first waits for memory with the multipliers idle, and then
multiplies with memory idle. A thread takes neighbouring chunks in turn, so the two can overlap.
"""

import dataclasses

from ranvier.backends.native.compiler.schedule.formula import Step
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.program import Program, Region, walk
from ranvier.backends.native.compiler.schedule.views import Buffer, Padded, View

_LEAST_BYTES = 8 << 10  # Of one tensor in one chunk.
_MOST_BYTES = 520 << 10  # Of all together. More would push the present chunk out of the cache.


def add_prefetches(program: Program) -> None:
    """Share out each region's tensors among those of its stages that have several dots."""
    for region in walk(program.body):
        if not isinstance(region, Region) or len(region.grid) > 1:
            continue
        places = [n for n, k in enumerate(region.stages) if k.reduction and k.reduction.dots > 1]
        steps = _prefetches(region.stages) if places else []
        for turn, place in enumerate(places):
            region.stages[place] = _with_steps(region.stages[place], steps[turn :: len(places)])


def _prefetches(stages: list[Kernel]) -> list[Step]:
    """A step for each tensor of which a chunk has a long stretch, if they fit together."""
    found: dict[Buffer, tuple[Step, int]] = {}
    for step, buffer, view, _ in (access for stage in stages for access in stage.accesses()):
        size = sum(view.drift) * step.dtype.itemsize
        is_in_strips = isinstance(view.buffer, Padded) and view.buffer.is_in_strips
        if size >= _LEAST_BYTES and not (step.is_indirect or is_in_strips):
            start = View(view.buffer, 0, (), view.drift)
            found.setdefault(buffer, (Step("prefetch", step.dtype, view=start), size))
    fits = sum(size for _, size in found.values()) <= _MOST_BYTES
    return [step for step, _ in found.values() if fits]


def _with_steps(kernel: Kernel, steps: list[Step]) -> Kernel:
    still = (0,) * len(kernel.shape)
    ranked = [step._replace(view=step.view._replace(strides=still)) for step in steps if step.view]
    return dataclasses.replace(kernel, steps=(*kernel.steps, *ranked))
