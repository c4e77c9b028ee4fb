"""Formulas: tensors that are not in memory, but are computed element by element where needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ranvier.backends.native.compiler.schedule.views import AxisMap, Buffer, View, along, dense
from ranvier.core.dtypes import DType, Scalar
from ranvier.core.spec import Shape, Spec


class Step(NamedTuple):
    """One operation on one element. `operands` are the places of earlier steps.

    `op` is an elementwise primitive's name, or one of these:

    - "constant", whose `bits` are given;
    - "index", the number that `view` selects;
    - "load" from `view`, moved by the operand's number of elements if there is one;
    - "store" of the first operand to `view`, moved likewise by the second;
    - "prefetch" of all that lies between `view` in the next chunk and in the one after;
    - "total", the result of the kernel's reduction, or of several the one numbered `bits`.
    """

    op: str
    dtype: DType
    operands: tuple[int, ...] = ()
    view: View | None = None
    bits: int = 0

    @property
    def is_indirect(self) -> bool:
        """Whether it touches memory at a place that depends on data."""
        return self.view is not None and len(self.operands) > (self.op == "store")

    @property
    def cost(self) -> int:
        """Roughly the instructions that it takes."""
        return _COSTS.get(self.op, 1 if self.op in _CHEAP else 20)


Steps: TypeAlias = tuple[Step, ...]

_COSTS = {
    "constant": 0,
    "total": 0,
    "bitcast": 0,
    "prefetch": 0,
    "div": 6,
    "sqrt": 6,
    "max": 2,
    "threefry": 80,
}
_CHEAP = frozenset(
    "index load store convert select neg abs floor round not add sub mul min and or xor "  # noqa: SIM905
    "shift_left shift_right eq lt le".split()
)


class StepList:
    """Steps being collected, each once."""

    def __init__(self) -> None:
        self._places: dict[Step, int] = {}

    def add(self, step: Step) -> int:
        """The place of `step`, which is added if it is new."""
        return self._places.setdefault(step, len(self._places))

    def extend(self, steps: Steps, known: dict[View | None, int] | None = None) -> list[int]:
        """The new place of each of `steps`. Loads of the views in `known` use those places."""
        places: list[int] = []
        for step in steps:
            if known and step.op == "load" and step.view in known:
                places.append(known[step.view])
            elif step.operands:
                operands = tuple([places[operand] for operand in step.operands])
                places.append(self.add(Step(step.op, step.dtype, operands, step.view, step.bits)))
            else:
                places.append(self.add(step))
        return places

    def finish(self) -> Steps:
        """The steps in order."""
        return tuple(self._places)


def needed_steps(steps: Steps, wanted: Iterable[int]) -> tuple[Steps, dict[int, int]]:
    """The steps at the `wanted` places and those that they use, and the new place of each."""
    live = set(wanted)
    for place in reversed(range(len(steps))):
        if place in live:
            live.update(steps[place].operands)
    places = {old: new for new, old in enumerate(sorted(live))}
    kept = [steps[old] for old in places]
    return tuple(
        [s._replace(operands=tuple(map(places.__getitem__, s.operands))) for s in kept]
    ), places


def views_of(steps: Iterable[Step]) -> Iterator[View]:
    """The view of each step that has one."""
    return (step.view for step in steps if step.view is not None)


def map_views(steps: Steps, change: Callable[[View], View]) -> Steps:
    """`steps` with each view changed."""
    return tuple([s if s.view is None else s._replace(view=change(s.view)) for s in steps])


class Formula(NamedTuple):
    """A tensor whose element is the last of `steps`."""

    shape: Shape
    steps: Steps

    @property
    def dtype(self) -> DType:
        return self.steps[-1].dtype

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def view(self) -> View | None:
        """Where the elements are, if they are in memory."""
        return self.steps[0].view if len(self.steps) == 1 and self.steps[0].op == "load" else None

    @property
    def gathered_from(self) -> View | None:
        """The view from which each element is loaded, if that is at an offset held in memory."""
        is_gathered = [step.op for step in self.steps] == ["load", "load"]
        return self.steps[1].view if is_gathered else None

    @property
    def is_free(self) -> bool:
        """Whether computing an element again costs no more than loading it would."""
        return len(self.steps) == 1 or (
            len(self.steps) <= 4 and all(s.op != "load" and s.cost <= 1 for s in self.steps)
        )

    def reindex(self, shape: Shape, axes: AxisMap, start: Sequence[int] = ()) -> Formula:
        """The formula along other axes, as for `View.reindex`."""
        return Formula(shape, map_views(self.steps, lambda view: view.reindex(shape, axes, start)))

    def permute(self, axes: Sequence[int]) -> Formula:
        """The formula with its axes in another order."""
        return self.reindex(tuple(self.shape[axis] for axis in axes), along(*axes))

    def narrow(self, axis: int, start: int, count: int) -> Formula:
        """`count` neighbouring elements from `start` along `axis`."""
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])
        return self.reindex(shape, along(*range(len(shape))), [0] * axis + [start])

    def reshape(self, shape: Shape) -> Formula | None:
        """The formula with another shape, or None if one of its views cannot have it."""
        moved = {view: view.reshape(self.shape, shape) for view in views_of(self.steps)}
        if None in moved.values():
            return None
        return Formula(shape, map_views(self.steps, moved.__getitem__))  # type: ignore[arg-type]


def loaded(view: View, spec: Spec) -> Formula:
    """The elements of a view."""
    return Formula(spec.shape, (Step("load", spec.dtype, view=view),))


def in_buffer(buffer: Buffer, spec: Spec) -> Formula:
    """The elements of a whole buffer."""
    return loaded(dense(buffer, spec.shape), spec)


def constant(value: Scalar, spec: Spec) -> Formula:
    """One value everywhere."""
    bits = int.from_bytes(np.asarray(value, spec.dtype).tobytes(), "little")
    return Formula(spec.shape, (Step("constant", spec.dtype, bits=bits),))


def index_along(axis: int, spec: Spec) -> Formula:
    """Each element's own index along `axis`."""
    strides = tuple(int(a == axis and size > 1) for a, size in enumerate(spec.shape))
    return Formula(spec.shape, (Step("index", spec.dtype, view=View(None, 0, strides)),))


def apply(op: str, dtype: DType, *operands: Formula, view: View | None = None) -> Formula:
    """One more step on formulas of one shape."""
    steps = StepList()
    places = tuple([steps.extend(operand.steps)[-1] for operand in operands])
    steps.add(Step(op, dtype, places, view))
    return Formula(operands[0].shape, steps.finish())
