"""Holding a program to sizes that it was not fitted to, where code may clip or branch."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ranvier.core import primitives as p
from ranvier.core.graph import Var
from ranvier.export.tracing.program import GeneralEquation, GeneralGraph, advice, cannot_export
from ranvier.export.tracing.sizes import Point, Shape, value_at

_Sizes = tuple[int, ...]

# Tracing drops these where they change nothing, as on an axis of size one.
_MOVERS = (p.reshape, p.broadcast, p.permute, p.slice_, p.split, p.concatenate, p.pad)


class _Work(NamedTuple):
    """What one step computes at some sizes. `operands` are places in the order of results."""

    layer: str
    primitive: str
    operands: list[int]
    shapes: list[_Sizes]
    params: dict[str, Any]

    def is_like(self, other: "_Work") -> bool:
        # A squeeze may have dropped a batch of one row, and then the axes have other numbers.
        names = self.params if self.shapes == other.shapes else self.params.keys() & {"op", "value"}
        return (
            self[:3] == other[:3]
            and _without_ones(self.shapes) == _without_ones(other.shapes)
            and all(_is_close(self.params[name], other.params.get(name)) for name in names)
        )


def require_instance(
    general: GeneralGraph, point: Point, traced: GeneralGraph, suspected: Mapping[str, str]
) -> None:
    """Raise unless `general` does, at these sizes, the work of what was `traced` for them.

    `suspected` has words for the sizes that are on trial, by axis.
    """
    expected, found = list(_work(general, point)), list(_work(traced, point))
    for place, (ours, theirs) in enumerate(itertools.zip_longest(expected, found)):
        if not (ours and theirs and ours.is_like(theirs)):
            # Where they part ways, one of them may already be in a later layer.
            is_ahead = not ours or any(later.layer == ours.layer for later in found[place:])
            reason = f"it treats {' and '.join(suspected.values())} unlike others. "
            raise cannot_export((theirs if is_ahead else ours).layer, reason + advice(suspected))


def _work(program: GeneralGraph, point: Point) -> Iterator[_Work]:
    """The steps that change something, and then the outputs. Empty tensors are left out."""

    def sizes(shapes: Sequence[Shape]) -> list[_Sizes]:
        return [tuple(max(value_at(size, point), 0) for size in shape) for shape in shapes]

    def filled(variables: Sequence[Var], shapes: Sequence[Shape]) -> list[tuple[Var, _Sizes]]:
        return [pair for pair in zip(variables, sizes(shapes), strict=True) if all(pair[1])]

    numbers = itertools.count()
    places = dict(zip(program.inputs, numbers, strict=False))
    for step in program.steps:
        given, made = filled(step.inputs, step.input_shapes), filled(step.outputs, step.shapes)
        operands = [places[var] for var, _ in given]
        shapes = [shape for _, shape in (*given, *made)]
        if len(given) == len(made) == 1 and _keeps_order(step, *shapes):
            places[made[0][0]] = operands[0]
        elif made:
            places.update(zip([var for var, _ in made], numbers, strict=False))
            params = {
                k: _at(v, point) for k, v in step.params.items() if type(v) is not GeneralGraph
            }
            if step.primitive is p.slice_:  # One element has no step.
                params["step"] = [
                    s for s, n in zip(params["step"], shapes[-1], strict=True) if n > 1
                ]
            yield _Work(step.layer, step.primitive.name, operands, shapes, params)
            for nested in step.params.values():
                if isinstance(nested, GeneralGraph):
                    yield from _work(nested, point)
    yield _Work("", "outputs", [places.get(var, -1) for var in program.outputs], [], {})


def _keeps_order(step: GeneralEquation, before: _Sizes, after: _Sizes) -> bool:
    """Whether the result is the operand's elements, in the same order."""
    if step.primitive not in _MOVERS or math.prod(before) != math.prod(after):
        return False
    if step.primitive is p.permute:
        axes = [axis for axis in step.params["axes"] if before[axis] > 1]
        return axes == sorted(axes)
    if step.primitive is p.slice_:
        return all(
            stride == 1 or n == 1 for stride, n in zip(step.params["step"], after, strict=True)
        )
    return True


def _at(value: Any, point: Point) -> Any:
    if isinstance(value, tuple):
        return tuple(_at(item, point) for item in value)
    return value_at(value, point)


def _without_ones(shapes: Sequence[_Sizes]) -> list[list[int]]:
    return [[size for size in shape if size != 1] for shape in shapes]


def _is_close(a: Any, b: Any) -> bool:
    """A literal may have been rounded to float32. NaNs are unequal, but print alike."""
    if isinstance(a, float) and isinstance(b, int | float):
        return repr(a) == repr(b) or math.isclose(a, b, rel_tol=1e-5)
    return bool(a == b)
