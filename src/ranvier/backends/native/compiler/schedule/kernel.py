"""The kernel: one nest of loops, with at most one reduction and any elementwise work after it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ranvier.backends.native.compiler.schedule.formula import Step, Steps, map_views, views_of
from ranvier.backends.native.compiler.schedule.views import (
    AxisMap,
    Buffer,
    Padded,
    View,
    along,
    collapse,
    dense,
)
from ranvier.core.dtypes import NAMES, DType
from ranvier.core.spec import Shape

# The partial sums of a reduction along the last axis. It is part of the result's definition,
# and so does not follow the width of the CPU's vectors.
LANES = 16

_ELEMENTS_PER_CYCLE = 16


class Factor(NamedTuple):
    """One side of a dot. If it is gathered, each element lies `offsets` further than in `view`."""

    view: View
    offsets: View | None
    # What its elements are stored as, which may be narrower than what they are multiplied in.
    dtype: DType

    def changes_along(self, axis: int) -> bool:
        """Whether a step along `axis` leads to another element."""
        return bool(self.view.strides[axis]) or self.jumps_along(axis)

    def jumps_along(self, axis: int) -> bool:
        """Whether a step along `axis` leads to another gathered row."""
        return self.offsets is not None and bool(self.offsets.strides[axis])


class Reduction(NamedTuple):
    """The last of `steps`, combined by `op` over `shape` in row-major order.

    The views of `steps` have the kernel's axes and then these. An `op` of "dot" adds a product of
    two loads, which may be widened first, with one rounding. If its last step is "int8_dot", the
    two are words of bytes, and further operands scale their sums: see `emit/quantized_tile`.
    Products of bfloat16 (see `pairs`) end in "paired_mul", whose terms run as 1, 0, 3, 2 and so on,
    or in "word_mul", whose loads are pairs of bfloat16 that travel as one float32.
    """

    op: str
    shape: Shape
    steps: Steps
    # Whether term `i` goes to partial result `i % LANES`. The partial results then fold in halves.
    in_lanes: bool = False
    # For "dot", an axis and a size: the sum restarts every `size` steps along that axis, and the
    # blocks' sums are added in order.
    block: tuple[int, int] | None = None
    # For "dot": whether its second factor is in panels, which lie in the order that they are read.
    streams: bool = False
    # Whether those panels stay in a core's cache between runs, so that fetching ahead only costs.
    is_cached: bool = False
    # For "dot": how many of the last steps are products, each with a total of its own. The factors
    # of several are formulas, and their blocks are `chain` terms in row-major order.
    dots: int = 1
    chain: int = 0

    @property
    def factors(self) -> list[Factor]:
        """The two sides of a dot. One load stands for a side that is a formula."""
        return [self._factor(self.steps[place]) for place in self.steps[-1].operands[:2]]

    @property
    def scaling(self) -> list[Factor]:
        """The other operands of a quantized dot."""
        return [self._factor(self.steps[place]) for place in self.steps[-1].operands[2:]]

    @property
    def is_quantized(self) -> bool:
        return self.steps[-1].op == "int8_dot"

    @property
    def is_odd_first(self) -> bool:
        return self.steps[-1].op == "paired_mul"

    @property
    def is_in_words(self) -> bool:
        return self.steps[-1].op == "word_mul"

    def _factor(self, load: Step) -> Factor:
        while load.op != "load":
            load = self.steps[load.operands[0]]
        view, *offsets = views_of([load, *[self.steps[place] for place in load.operands]])
        return Factor(view, offsets[0] if offsets else None, load.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """For each index of `shape`, the reduction if there is one, and then `steps`.

    Indices are independent, except along the `ordered` axes, which run in order on one thread.
    """

    shape: Shape
    steps: Steps
    reduction: Reduction | None = None
    ordered: tuple[int, ...] = ()
    scope: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dot(self) -> bool:
        return self.reduction is not None and self.reduction.op == "dot"

    @property
    def stores(self) -> list[Step]:
        return [step for step in self.steps if step.op == "store"]

    @property
    def reads(self) -> set[Buffer]:
        return {buffer for step, buffer, _, _ in self.accesses() if step.op == "load"}

    @property
    def writes(self) -> set[Buffer]:
        return {buffer for step, buffer, _, _ in self.accesses() if step.op == "store"}

    @property
    def padded(self) -> Padded | None:
        """The image that it pads for itself, in strips."""
        image = self.reduction.factors[0].view.buffer if self.reduction and self.is_dot else None
        return image if isinstance(image, Padded) and image.is_in_strips else None

    @property
    def copied(self) -> tuple[Buffer, Buffer] | None:
        """The source and the target, if all that it does is copy one whole buffer."""
        if len(self.steps) != 2 or self.steps[0].op != "load":
            return None
        whole = dense(None, self.shape)
        for step, buffer, view, _ in self.accesses():
            is_whole = buffer.size == self.size * step.dtype.itemsize
            if not is_whole or view._replace(buffer=None) != whole:
                return None
        source, target = (buffer for _, buffer, _, _ in self.accesses())
        return source, target

    def accesses(self) -> Iterator[tuple[Step, Buffer, View, Shape]]:
        """Each load and store, with its storage, its view and the shape that the view spans."""
        return ((step, buffer.storage, view, shape) for step, buffer, view, shape in self._accesses)

    @functools.cached_property
    def _accesses(self) -> list[tuple[Step, Buffer, View, Shape]]:
        return [
            (step, step.view.buffer, step.view, shape)
            for steps, shape in self._parts()
            for step in steps
            if step.view is not None and step.view.buffer is not None
        ]

    def views(self) -> list[View]:
        """Every view, those of indices included."""
        return [view for steps, _ in self._parts() for view in views_of(steps)]

    @functools.cached_property
    def cycles(self) -> int:
        """A rough cost on one core, to decide what is worth sharing between threads."""
        work = self.size * sum(step.cost for step in self.steps)
        if self.reduction is not None:
            steps = self.reduction.steps
            cost = self.reduction.dots if self.is_dot else 1 + sum(step.cost for step in steps)
            work += self.size * math.prod(self.reduction.shape) * cost
        return work // _ELEMENTS_PER_CYCLE

    @property
    def flops(self) -> int:
        """The floating-point operations, counting a function such as `exp` as one."""
        moves = ("constant", "index", "load", "store", "total", "select", "convert", "bitcast")
        counts = [
            math.prod(shape) * sum(s.op not in moves and s.dtype.kind == "f" for s in steps)
            for steps, shape in self._parts()
        ]
        terms = self.size * math.prod(self.reduction.shape) if self.reduction else 0
        if self.reduction and self.reduction.is_quantized:
            return counts[-1] + 8 * terms  # A term is four products and their sums.
        if self.reduction and self.reduction.is_in_words:
            return counts[-1] + 4 * terms
        if self.reduction and self.reduction.dots > 1:
            return counts[-1] + 2 * self.reduction.dots * terms
        return sum(counts) + terms

    @property
    def bytes(self) -> int:
        """The distinct bytes that it reads, and those that it writes."""
        factors = self.reduction.factors if self.reduction and self.is_dot else []
        offsets = {factor.view: factor.offsets for factor in factors}
        total = 0
        for step, _, view, shape in self.accesses():
            if not step.is_indirect:
                first, last = view.reach(shape)
                count = min(view.walked(shape), last - first + 1)
            elif rows := offsets.get(view):
                count = rows.walked(shape) * view.walked(shape)
            else:
                count = math.prod(shape)
            total += count * step.dtype.itemsize
        return total

    def map_views(self, change: Callable[[View], View]) -> Kernel:
        """The kernel with each view changed."""
        reduction = self.reduction
        if reduction is not None:
            reduction = reduction._replace(steps=map_views(reduction.steps, change))
        return dataclasses.replace(self, steps=map_views(self.steps, change), reduction=reduction)

    def reindex(self, shape: Shape, axes: AxisMap) -> Kernel:
        """The kernel along other axes, as for `View.reindex`."""
        rank = len(self.shape)
        if shape == self.shape and list(axes) == along(*range(rank)):
            return self
        inner = self.reduction.shape if self.reduction else ()
        all_axes = [*axes, *along(*range(rank, rank + len(inner)))]

        def change(view: View) -> View:
            if len(view.strides) == rank:
                return view.reindex(shape, axes)
            return view.reindex(shape + inner, all_axes)

        ordered = tuple(new for new, (old, _) in enumerate(axes) if old in self.ordered)
        return dataclasses.replace(self.map_views(change), shape=shape, ordered=ordered)

    def narrow(self, start: int, count: int) -> Kernel:
        """The kernel for `count` indices from `start` along its first axis."""

        def moved(view: View) -> View:
            first, *others = view.strides
            strides = (first if count > 1 else 0, *others)
            return view._replace(offset=view.offset + start * first, strides=strides)

        return dataclasses.replace(self.map_views(moved), shape=(count, *self.shape[1:]))

    def arranged(self, by: View | None = None) -> Kernel:
        """The kernel with as few axes as it can have, in the memory order of `by` or its result."""
        order: Sequence[int] = range(len(self.shape))
        if not self.ordered:
            strides = (by or next(views_of(self.stores))).strides
            order = sorted(order, key=lambda axis: -abs(strides[axis]))
        shape, axes = collapse(self.shape, self.views(), order, self.ordered)
        return self.reindex(shape, along(*axes))

    def __str__(self) -> str:
        words, padding = [], "pad " if self.padded else ""
        if self.reduction and self.reduction.dots > 1:
            dots = f"{padding}{self.reduction.dots} x dot{list(self.reduction.shape)}"
            once_each = dict.fromkeys(_words(self.steps))
            return f"float32{list(self.shape)} {dots} {' '.join(once_each)}"
        if reduction := self.reduction:
            before = reduction.steps[:-1] if self.is_dot else reduction.steps
            words += _words(before)
            kind = "int8_" if reduction.is_quantized else "" if self.is_dot else "reduce_"
            kind = (
                "paired_" if reduction.is_odd_first else "word_" if reduction.is_in_words else kind
            )
            words.append(f"{padding}{kind}{reduction.op}{list(reduction.shape)}")
        words += _words(self.steps)
        dtype = NAMES[self.stores[0].dtype]
        return f"{dtype}{list(self.shape)} {' '.join(words) or 'copy'}"

    def _parts(self) -> Iterator[tuple[Steps, Shape]]:
        if self.reduction is not None:
            yield self.reduction.steps, self.shape + self.reduction.shape
        yield self.steps, self.shape


def _words(steps: Steps) -> list[str]:
    """The names of those steps that tell a reader something."""
    quiet = ("constant", "index", "load", "store", "total")
    indirect = {"load": "gather", "store": "scatter"}
    return [
        indirect[step.op] if step.is_indirect else step.op
        for step in steps
        if step.is_indirect or step.op not in quiet
    ]
