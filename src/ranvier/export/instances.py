"""Holding a program to a batch size that it was not fitted to, where code may clip or branch."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ranvier.core import primitives as p
from ranvier.core.graph import Var
from ranvier.export.program import FIXED_BATCH_ADVICE, GeneralEquation, GeneralGraph, cannot_export
from ranvier.export.sizes import Shape, value_at

_Sizes = tuple[int, ...]

# Tracing drops these where they change nothing, as on an axis of size one.
_MOVERS = (p.reshape, p.broadcast, p.permute, p.slice_, p.split, p.concatenate, p.pad)


class _Work(NamedTuple):
    """What one step computes at one batch size. `operands` are places in the order of results."""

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


def require_instance(general: GeneralGraph, batch: int, traced: GeneralGraph) -> None:
    """Raise unless `general` does, for this batch size, the work of what was `traced` for it."""
    expected, found = list(_work(general, batch)), list(_work(traced, batch))
    for place, (ours, theirs) in enumerate(itertools.zip_longest(expected, found)):
        if not (ours and theirs and ours.is_like(theirs)):
            # Where they part ways, one of them may already be in a later layer.
            is_ahead = not ours or any(later.layer == ours.layer for later in found[place:])
            reason = f"it treats a batch of {batch:,} unlike others. {FIXED_BATCH_ADVICE}"
            raise cannot_export((theirs if is_ahead else ours).layer, reason)


def _work(program: GeneralGraph, batch: int) -> Iterator[_Work]:
    """The steps that change something, and then the outputs. Empty tensors are left out."""

    def sizes(shapes: Sequence[Shape]) -> list[_Sizes]:
        return [tuple(max(value_at(size, batch), 0) for size in shape) for shape in shapes]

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
                k: _at(v, batch) for k, v in step.params.items() if type(v) is not GeneralGraph
            }
            if step.primitive is p.slice_:  # One element has no step.
                params["step"] = [
                    s for s, n in zip(params["step"], shapes[-1], strict=True) if n > 1
                ]
            yield _Work(step.layer, step.primitive.name, operands, shapes, params)
            for nested in step.params.values():
                if isinstance(nested, GeneralGraph):
                    yield from _work(nested, batch)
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


def _at(value: Any, batch: int) -> Any:
    if isinstance(value, tuple):
        return tuple(_at(item, batch) for item in value)
    return value_at(value, batch)


def _without_ones(shapes: Sequence[_Sizes]) -> list[list[int]]:
    return [[size for size in shape if size != 1] for shape in shapes]


def _is_close(a: Any, b: Any) -> bool:
    """A literal may have been rounded to float32. NaNs are unequal, but print alike."""
    if isinstance(a, float) and isinstance(b, int | float):
        return repr(a) == repr(b) or math.isclose(a, b, rel_tol=1e-5)
    return bool(a == b)
