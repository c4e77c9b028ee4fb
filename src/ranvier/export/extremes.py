"""Holding a program to batch sizes that it was not fitted to, where code may clip or branch."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ranvier.core import primitives as p
from ranvier.export.program import FIXED_BATCH_ADVICE, Program, cannot_export
from ranvier.export.sizes import Shape, value_at

BATCHES = (1, 100_003)

# Tracing drops these where they change nothing, as on an axis of size one.
_MOVERS = (p.reshape, p.broadcast, p.permute, p.slice_, p.split, p.concatenate, p.pad)


class _Work(NamedTuple):
    """What one step computes, however its elements are laid out."""

    layer: str
    primitive: str
    elements: int
    literal: Any

    def is_like(self, other: "_Work") -> bool:
        a, b = self.literal, other.literal
        # A literal may have been rounded to float32. NaNs are unequal, but print alike.
        return self[:3] == other[:3] and (repr(a) == repr(b) or abs(a - b) <= 1e-5 * abs(b))


def require_instance(general: Program, batch: int, traced: Program) -> None:
    """Raise unless `general` does, for this batch size, the work of what was `traced` for it."""
    expected, found = list(_work(general, batch)), list(_work(traced, batch))
    for place, (ours, theirs) in enumerate(itertools.zip_longest(expected, found)):
        if not (ours and theirs and ours.is_like(theirs)):
            # Where they part ways, one of them may already be in a later layer.
            is_ahead = not ours or any(later.layer == ours.layer for later in found[place:])
            reason = f"it treats a batch of {batch:,} unlike others. {FIXED_BATCH_ADVICE}"
            raise cannot_export((theirs if is_ahead else ours).layer, reason)


def _work(program: Program, batch: int) -> Iterator[_Work]:
    def elements(shapes: Sequence[Shape]) -> int:
        return sum(math.prod(max(value_at(size, batch), 0) for size in shape) for shape in shapes)

    for step in program.steps:
        count = elements(step.shapes)
        if step.primitive not in _MOVERS or count != elements(step.input_shapes):
            literal = value_at(step.params.get("value", 0), batch)
            yield _Work(step.layer, step.primitive.name, count, literal)
        for nested in step.params.values():
            if isinstance(nested, Program):
                yield from _work(nested, batch)
