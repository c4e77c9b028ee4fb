"""The scheduler's model of time, in the cycles of a core that runs one vector instruction in each.

A chunk pays for its arithmetic, for tiles too small to fill the multipliers, for each factor that
it packs, and for each byte that it fetches from beyond its core. None of those overlap. A region
pays for its busiest thread and for the hand-over. Cores do not compete for memory.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ranvier.backends.native import abi
from ranvier.backends.native.compiler.schedule.formula import Steps
from ranvier.backends.native.compiler.schedule.kernel import Factor, Kernel
from ranvier.backends.native.compiler.schedule.program import Loop
from ranvier.backends.native.compiler.schedule.views import Buffer, View
from ranvier.core.spec import Shape

VECTOR = 16  # Elements.
CORE_BYTES = 1 << 20  # About the size of a core's own cache.

_BYTES_PER_CYCLE = 8
_LINE_BYTES = 64  # Each stretch of memory wastes about this much at its ends.
_CALL_CYCLES = 30
_FEW_ROWS = 8
_MOST_MARGIN = 2
_NEAR_STRIDE = 4  # Lanes further apart are moved one at a time, at a cycle each.

# Cycles to pack a vector of a factor whose terms lie far apart, and of a transposed panel. To
# read the first where it lies is no quicker. A panel is packed again for each stack of rows.
_COPY_CYCLES, _TRANSPOSE_CYCLES = 2, 5
_FAR_ELEMENTS, _STACK_ROWS = 256, 512

# Of a region: the fixed part, for each thread that adds to one count, for each that reads the
# region's tickets, and for each chunk claimed.
_REGION_CYCLES, _COUNT_CYCLES, _READ_CYCLES, CLAIM_CYCLES = 900, 150, 20, 60

# The part of a chunk by which the slowest core is expected to be late, for each thread and at most.
_LATENESS, _MOST_LATENESS = 1 / 64, 1 / 4


def panel_of(kernel: Kernel) -> Factor | None:
    """The factor of a product that has its columns, if only one has."""
    if not (kernel.is_dot and kernel.shape and kernel.reduction):
        return None
    panels = [f for f in kernel.reduction.factors if f.changes_along(len(kernel.shape) - 1)]
    return panels[0] if len(panels) == 1 else None


def row_axes(kernel: Kernel) -> list[int]:
    """The axes of a product along which its panel stays the same."""
    panel = panel_of(kernel)
    return [a for a in range(len(kernel.shape)) if panel and not panel.changes_along(a)]


def has_few_rows(kernel: Kernel) -> bool:
    """Whether a product's panel serves so few rows that memory sets the pace."""
    return math.prod(kernel.shape[axis] for axis in row_axes(kernel)) <= _FEW_ROWS


def kept_by_every_core(loop: Loop) -> set[Buffer]:
    """The small buffers that each round of `loop` reads again, and none writes."""
    unchanged = loop.inner_reads - loop.inner_writes if loop.length else set()
    return {b for b in unchanged if b.whole is b and b.size <= CORE_BYTES // 2}


class _Fetch(NamedTuple):
    """The memory under one view. Shifted copies of the view add a margin to its axes."""

    item_size: int
    axes: tuple[tuple[int, int, int], ...]  # A stride, an axis and a margin, the shortest first.
    gathered: tuple[int, ...]  # The axes along which it jumps to places unknown.

    def changes_along(self, axis: int) -> bool:
        return axis in self.gathered or any(each == axis for _, each, _ in self.axes)

    def bytes(self, shape: Shape) -> float:
        stretch = reach = stretches = 1
        for stride, axis, margin in self.axes:
            reach += stride * (shape[axis] + margin - 1)
            if stride <= stretch and stretches == 1:
                stretch = reach
            else:
                stretches *= shape[axis] + margin
        size = stretches * (stretch * self.item_size + _LINE_BYTES)
        jumps = math.prod([shape[axis] for axis in self.gathered])
        return jumps * min(size, reach * self.item_size + _LINE_BYTES)


class _Packing(NamedTuple):
    """A factor that a product copies, or computes, before it multiplies."""

    axes: tuple[int, ...]
    cycles: float


class Cost(NamedTuple):
    """What a chunk of a kernel takes, as a function of the chunk's shape."""

    terms: Shape
    per_result: float  # Apart from the products of tiles.
    products: int  # Those of its tiles, for each result and term.
    rows: tuple[int, ...]  # The axes of its rows.
    packings: tuple[_Packing, ...]
    fetches: tuple[_Fetch, ...]

    @classmethod
    def of(cls, kernel: Kernel, cached: Collection[Buffer]) -> Cost:
        """The cost of `kernel` on a core whose cache holds `cached`."""
        terms, panel = kernel.reduction.shape if kernel.reduction else (), panel_of(kernel)
        products = len(_results(kernel.reduction.steps)) if panel and kernel.reduction else 0
        in_tiles = products * math.prod(terms) / VECTOR
        per_result = max(0, kernel.cycles / max(1, kernel.size) - in_tiles + _moved_singly(kernel))
        rows, fetches = tuple(row_axes(kernel)), _fetches(kernel, cached)
        return cls(terms, per_result, products, rows, _packings(kernel), fetches)

    def least(self, shape: Shape) -> float:
        """The cycles of the arithmetic alone, which no way of cutting it lessens."""
        return math.prod(shape) * (self.per_result + self.products * math.prod(self.terms) / VECTOR)

    def cycles(self, shape: Shape) -> float:
        """The cycles of one chunk."""
        fetching = self.bytes(shape) / _BYTES_PER_CYCLE
        total = _CALL_CYCLES + math.prod(shape) * self.per_result + fetching
        return total + self._tiles(shape) + self.packing(shape) if self.products else total

    def bytes(self, shape: Shape) -> float:
        """What one chunk fetches."""
        return sum([fetch.bytes(shape + self.terms) for fetch in self.fetches])

    def saved(self, shape: Shape, axis: int, in_turn: float) -> float:
        """The cycles that a chunk saves, on average, if a core runs `in_turn` along `axis`.

        What they have in common is fetched once, provided that a whole chunk fits in the cache.
        """
        same = sum([f.bytes(shape + self.terms) for f in self.fetches if not f.changes_along(axis)])
        return same / _BYTES_PER_CYCLE * (1 - 1 / max(1, in_turn))

    def packing(self, shape: Shape) -> float:
        """The cycles that one chunk spends on packing factors."""
        rows, whole = math.prod([shape[axis] for axis in self.rows]), shape + self.terms
        return sum(
            math.prod([whole[axis] for axis in each.axes])
            * each.cycles
            * (math.ceil(rows / _STACK_ROWS) if len(shape) - 1 in each.axes else 1)
            for each in self.packings
        )

    def _tiles(self, shape: Shape) -> float:
        """A tile takes as long for any number of sums up to eight, and some more for its loads."""
        vectors = math.ceil(shape[-1] / VECTOR)
        wide = min(vectors, 4)
        tall = min(max([shape[axis] for axis in self.rows], default=1), 12, 24 // wide)
        per_sum = (max(tall * wide, 8) + 0.2 * tall + 0.5 * wide + 1) / (tall * wide)
        return math.prod(shape[:-1] + self.terms) * vectors * self.products * per_sum


def _moved_singly(kernel: Kernel) -> int:
    """The elements for each result that lie too far apart to be moved in vectors."""
    reduction, rank = kernel.reduction, len(kernel.shape)
    if not rank or panel_of(kernel):
        return 0
    axis = -1 if reduction and reduction.in_lanes else rank - 1
    return sum(
        math.prod(shape[rank:])
        for _, _, view, shape in kernel.accesses()
        if abs(view.strides[axis]) > _NEAR_STRIDE
    )


def _results(steps: Steps) -> set[int]:
    """The steps that no other uses."""
    return set(range(len(steps))).difference(*[step.operands for step in steps])


def _packings(kernel: Kernel) -> tuple[_Packing, ...]:
    panel, reduction, last = panel_of(kernel), kernel.reduction, len(kernel.shape) - 1
    if not (panel and reduction and reduction.shape):
        return ()
    found: collections.Counter[frozenset[int]] = collections.Counter()
    varies: list[frozenset[int]] = []  # The axes along which each step changes.
    results = _results(reduction.steps)
    for place, step in enumerate(reduction.steps):
        own = frozenset(a for a, s in enumerate(step.view.strides if step.view else ()) if s)
        varies.append(own.union(*[varies[operand] for operand in step.operands]))
        if step.view is None:
            found[varies[-1]] += 0 if place in results else step.cost
        elif step.view == panel.view and step.view.strides[last] != 1:
            found[varies[-1]] += _TRANSPOSE_CYCLES
        elif abs(step.view.strides[-1]) >= _FAR_ELEMENTS:
            found[varies[-1]] += _COPY_CYCLES
    return tuple(_Packing(tuple(sorted(axes)), n / VECTOR) for axes, n in found.items() if n)


def _fetches(kernel: Kernel, cached: Collection[Buffer]) -> tuple[_Fetch, ...]:
    factors = kernel.reduction.factors if kernel.reduction and kernel.is_dot else []
    offsets = {factor.view: factor.offsets for factor in factors}
    starts: dict[tuple[Buffer, tuple[int, ...]], int] = {}
    fetches: dict[tuple[Buffer, tuple[int, ...], int], _Fetch] = {}
    accesses = [access for access in kernel.accesses() if access[1] not in cached]
    for step, buffer, view, _ in sorted(accesses, key=lambda access: access[2].offset):
        shift = view.offset - starts.setdefault((buffer, view.strides), view.offset)
        axes, rest = _shifted_axes(view, shift)
        if earlier := fetches.get(key := (buffer, view.strides, rest)):
            axes = list(map(max, axes, earlier.axes))
        rows = offsets.get(view)
        gathered = [
            axis
            for axis, stride in enumerate(view.strides)
            if step.is_indirect and not stride and (rows is None or rows.strides[axis])
        ]
        fetches[key] = _Fetch(step.dtype.itemsize, tuple(axes), tuple(gathered))
    return tuple(fetches.values())


def _shifted_axes(view: View, shift: int) -> tuple[list[tuple[int, int, int]], int]:
    """The axes of a `_Fetch`, with `shift` as a few steps along each, and what is left of it."""
    axes = []
    for stride, axis in sorted([(abs(s), a) for a, s in enumerate(view.strides) if s])[::-1]:
        margin = shift // stride if shift // stride <= _MOST_MARGIN else 0
        axes.append((stride, axis, margin))
        shift -= margin * stride
    return axes[::-1], shift


def stage_costs(stages: Sequence[Kernel], cached: Collection[Buffer]) -> list[Cost]:
    """The cost of each kernel that a chunk goes through. Each finds what those before it left."""
    costs, cached = [], set(cached)
    for stage in stages:
        costs.append(Cost.of(stage, cached))
        cached |= stage.reads | stage.writes
    return costs


def hand_over(chunks: int, threads: int) -> int:
    """The cycles to start a region, and to learn that it has ended."""
    busy = min(chunks, threads)
    if busy == 1:
        return 0
    counts = sum(min(abi.TEAM, math.ceil(busy / size)) for size in (1, *abi.team_sizes(busy)))
    return _REGION_CYCLES + counts * _COUNT_CYCLES + threads * _READ_CYCLES


def rounds(chunks: float, threads: int) -> float:
    """The time that a region is expected to take, in chunks, if its last may be a part of one."""
    if chunks <= 1:
        return chunks
    whole = math.floor(chunks)
    busiest = whole // threads + (1 if whole % threads else chunks - whole)
    return busiest + min(min(whole, threads) * _LATENESS, _MOST_LATENESS)
