"""The sizes at which a model might do something else than at those that were traced.

`branches` finds those that Python compares a size with. A size may also be a key or an index, or
end a slice, where the other number is a constant that the code can reach, or a size in the model.
"""

import math
from collections.abc import Iterator
from types import CodeType

from ranvier.export.tracing.program import GeneralGraph
from ranvier.export.tracing.sizes import Point, Polynomial, Size, value_at
from ranvier.nn import Model
from ranvier.nn.graph.analysis.guesses import LARGEST, constants_in, numbers_in
from ranvier.transforms.reads import reachable

HUGE = 100_003
_READS_A_SIZE = frozenset(["len", "shape", "size", "spec", "nbytes"])


def suspect_sizes(model: Model, program: GeneralGraph, axis: str, others: Point) -> set[int]:
    """Of one axis: 1, those at which a size runs out, and those that the user's code names."""
    sizes = set(_sizes(program))
    # Each size that depends on this axis, as its value at 0 and its growth from there.
    lines = {
        (start := value_at(size, {**others, axis: 0}), value_at(size, {**others, axis: 1}) - start)
        for size in sizes
        if isinstance(size, Polynomial) and size.axes == {axis}
    }
    suspects = {1}
    for start, growth in lines:
        if start < 0 < growth:
            suspects.update(range(1, -start // growth + 2))
    layers = [step.layer for step in model.plan.steps]
    found = constants_in(reachable(*layers)[0])
    if any(isinstance(x, CodeType) and _READS_A_SIZE.intersection(x.co_names) for x in found):
        named = numbers_in(*layers)
        suspects |= {number + step for number in named for step in (-1, 0, 1)}
        suspects |= {
            (n - offset) // growth
            for n in named
            for start, growth in lines
            for offset in (0, start)
            if growth and (n - offset) % growth == 0
        }
        suspects |= {size for size in sizes if isinstance(size, int)}
    return {size for size in suspects if 0 < size <= LARGEST}


def _sizes(program: GeneralGraph) -> Iterator[Size]:
    """The length of each axis, and the number of elements where just one axis varies."""
    for step in program.walk():
        for shape in (*step.input_shapes, *step.shapes):
            yield from shape
            varying = [size for size in shape if isinstance(size, Polynomial)]
            if len(varying) == 1:
                yield varying[0] * math.prod(size for size in shape if isinstance(size, int))
