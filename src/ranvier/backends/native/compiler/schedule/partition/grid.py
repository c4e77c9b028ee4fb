"""Cutting one kernel along several axes at once, in the way that `cost` finds quickest.

A chunk of rows reads all of a product's other factor, so many threads do better with chunks that
are about square. Where many chunks would each pack the same panel, it is packed once for them all.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from ranvier.backends.native.compiler.schedule.formula import Step, views_of
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.partition import cost
from ranvier.backends.native.compiler.schedule.partition.cost import VECTOR, Cost
from ranvier.backends.native.compiler.schedule.program import Block, Region
from ranvier.backends.native.compiler.schedule.views import Buffer, View, along, dense
from ranvier.core.spec import Shape

_MOST_CHUNKS_PER_THREAD = 8
_SHORT_CHUNK_PENALTY = 1.02  # A short last chunk needs a kernel of its own, to be compiled.
_MUCH_PACKING = 0.02
_PANEL_COLUMNS = 4 * VECTOR
_MOST_PACKED_BYTES = 16 << 20


class Plan(NamedTuple):
    """One way to run some kernels. Nothing changes until it is built."""

    cycles: float
    build: Callable[[], Block]

    @classmethod
    def in_turn(cls, plans: Sequence[Plan]) -> Plan:
        """`plans`, one after another."""
        cycles = sum(plan.cycles for plan in plans)
        return cls(cycles, lambda: [each for plan in plans for each in plan.build()])


def quickest(*plans: Plan) -> Plan:
    """The plan of fewest cycles, or the first of those."""
    return min(plans, key=lambda plan: plan.cycles)


def plan_grid(kernel: Kernel, threads: int, cached: Collection[Buffer]) -> Plan:
    """The best way to run `kernel` by itself."""
    kernel = kernel.arranged()
    plan, packs_often = _search(kernel, threads, cached)
    if packs_often and (kernels := _with_shared_panel(kernel)):
        return quickest(plan, Plan.in_turn([_search(k, threads, cached)[0] for k in kernels]))
    return plan


def chunk_of(kernel: Kernel, steps: Sequence[tuple[int, int]], shape: Shape) -> Kernel:
    """`kernel` for a chunk of `shape`. Each axis of the grid has an axis of it, and a step."""

    def drifting(view: View) -> View:
        if view.buffer is not None and view.buffer.storage.is_private:
            return view
        return view._replace(drift=tuple(view.strides[axis] * step for axis, step in steps))

    return dataclasses.replace(kernel.map_views(drifting), shape=shape).arranged()


def _search(kernel: Kernel, threads: int, cached: Collection[Buffer]) -> tuple[Plan, bool]:
    """The best grid, and whether its chunks spend much of their time on packing."""
    costs, shape = Cost.of(kernel, cached), kernel.shape
    # To cut a few rows would only make more cores read each weight.
    whole = [*kernel.ordered, *(cost.row_axes(kernel) if cost.has_few_rows(kernel) else ())]
    grains = [size if axis in whole else 1 for axis, size in enumerate(shape)]
    if grains[-1:] == [1] and not (kernel.reduction and kernel.reduction.in_lanes):
        grains[-1] = VECTOR
    cycles, chunk = _best_chunk(costs, shape, tuple(grains), threads)
    packs_often = costs.packing(chunk) > _MUCH_PACKING * costs.cycles(chunk)
    axes, _ = _grid_axes(costs, shape, chunk, threads)
    return Plan(cycles, lambda: [_region(kernel, chunk, axes) if axes else kernel]), packs_often


@functools.lru_cache(256)  # A model's layers repeat.
def _best_chunk(costs: Cost, shape: Shape, grains: Shape, threads: int) -> tuple[float, Shape]:
    def turns(chunk: Shape) -> float:
        count = _count(shape, chunk)
        if any(size % part for size, part in zip(shape, chunk, strict=True)):
            return cost.rounds(count, threads) * _SHORT_CHUNK_PENALTY
        return cost.rounds(count, threads)

    best = costs.cycles(shape), shape
    for least, chunk in sorted(
        (turns(chunk) * costs.least(chunk), chunk) for chunk in set(_chunks(shape, grains, threads))
    ):
        if least >= best[0]:
            break
        _, saved = _grid_axes(costs, shape, chunk, threads)
        cycles = turns(chunk) * (costs.cycles(chunk) - saved + cost.CLAIM_CYCLES)
        best = min(best, (cycles + cost.hand_over(_count(shape, chunk), threads), chunk))
    return best


def _grid_axes(costs: Cost, shape: Shape, chunk: Shape, threads: int) -> tuple[list[int], float]:
    """The axes that are cut, in the grid's order, and the cycles that this order saves a chunk.

    Only the first may end short. A thread's chunks follow one another along the last.
    """
    each = _count(shape, chunk) / threads if costs.bytes(chunk) <= cost.CORE_BYTES else 1
    saved = {
        axis: costs.saved(chunk, axis, each / math.ceil(each * part / size))
        for axis, (size, part) in enumerate(zip(shape, chunk, strict=True))
        if part < size
    }
    axes = sorted(saved, key=lambda axis: (shape[axis] % chunk[axis] == 0, saved[axis]))
    return axes, saved[axes[-1]] if axes else 0


def _count(shape: Shape, chunk: Shape) -> int:
    return math.prod([-(-size // part) for size, part in zip(shape, chunk, strict=True)])


def _chunks(shape: Shape, grains: Shape, threads: int) -> Iterator[Shape]:
    """Shapes of chunks in whole `grains`, whose count suits `threads`. One axis may end short."""
    most = _MOST_CHUNKS_PER_THREAD * threads
    even = [
        [size // n for n in range(1, most + 1) if n == 1 or size % (n * grain) == 0]
        for size, grain in zip(shape, grains, strict=True)
    ]
    for free, (size, grain) in enumerate(zip(shape, grains, strict=True)):
        others: list[tuple[int, Shape]] = [(1, ())]
        for axis in (axis for axis in range(len(shape)) if axis != free):
            others = [
                (count * shape[axis] // part, (*parts, part))
                for count, parts in others
                for part in even[axis]
                if count * shape[axis] // part <= most
            ]
        for count, parts in others:
            for wanted in (most >> halvings for halvings in range(6)):
                if pieces := wanted // count:
                    part = min(size, math.ceil(size / pieces / grain) * grain)
                    for each in (part, min(n for n in even[free] if n >= part)):
                        yield (*parts[:free], each, *parts[free:])


def _region(kernel: Kernel, chunk: Shape, axes: list[int]) -> Region:
    shape, steps = kernel.shape, [(axis, chunk[axis]) for axis in axes]
    first, last = axes[0], []
    if rest := shape[first] % chunk[first]:
        last = [chunk_of(kernel, steps, (*chunk[:first], rest, *chunk[first + 1 :]))]
    grid = tuple(math.ceil(shape[axis] / step) for axis, step in steps)
    return Region(grid, [chunk_of(kernel, steps, chunk)], last, is_self_contained=False)


def _with_shared_panel(kernel: Kernel) -> list[Kernel]:
    """A kernel that packs a product's panel, and the product, which then has none to pack."""
    *outer, columns = kernel.shape
    views = list(views_of(kernel.reduction.steps)) if kernel.reduction else []
    is_plain = len(views) == 2 and kernel.reduction and not kernel.reduction.streams
    if not is_plain or kernel.padded or (columns > _PANEL_COLUMNS and columns % _PANEL_COLUMNS):
        return []
    width, last = min(columns, _PANEL_COLUMNS), len(outer)
    axes = [*along(*range(last)), (last, width), (last, 1)]
    kernel = kernel.reindex((*outer, columns // width, width), axes)
    panel, reduction = cost.panel_of(kernel), kernel.reduction
    assert panel is not None and reduction is not None
    source, dtype, sizes = panel.view, panel.dtype, kernel.shape + reduction.shape
    order = [axis for axis, stride in enumerate(source.strides) if stride and axis != last + 1]
    order.append(last + 1)
    shape = tuple(sizes[axis] for axis in order)
    if (size := math.prod(shape) * dtype.itemsize) > _MOST_PACKED_BYTES:
        return []
    target = dense(Buffer(size), shape)
    load = Step("load", dtype, view=source.reindex(shape, along(*order)))
    copy = Kernel(shape, (load, Step("store", dtype, (0,), target)), scope=kernel.scope)
    places = [order.index(axis) if axis in order else None for axis in range(len(sizes))]
    packed = target.reindex(sizes, along(*places))
    product = kernel.map_views(lambda view: packed if view == source else view)
    return [copy.arranged(), product.arranged()]
