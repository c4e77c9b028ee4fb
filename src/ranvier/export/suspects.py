"""The batch sizes at which a model might do something else than at those that were traced.

`len(x)` is a plain number, so no trace shows what Python compared it with. But that other number
is a constant that the code can reach, or a size in the model.
"""

import math
from collections.abc import Iterable, Iterator
from types import CodeType

import numpy as np

from ranvier.export.program import GeneralGraph
from ranvier.export.sizes import Polynomial, Size
from ranvier.nn import Model
from ranvier.transforms.reads import reachable

_HUGE = 100_003
_LARGEST = 2**20
_MOST_NUMBERS = 256  # Each costs a few traces, and code may reach a whole vocabulary of them.
_READS_A_SIZE = frozenset(["len", "shape", "size", "spec", "nbytes"])


def suspect_batches(model: Model, program: GeneralGraph) -> set[int]:
    """One row, very many, those at which a size runs out, and those that the user's code names."""
    sizes = set(_sizes(program))
    rules = [size.coefficients for size in sizes if isinstance(size, Polynomial)]
    batches = {1, _HUGE}
    for offset, per_row, *_ in rules:
        if offset < 0 < per_row:
            batches.update(range(1, -offset // per_row + 2))
    code, values = reachable(*[step.layer for step in model.plan.steps])
    found = [*_constants(code), *values]
    if any(isinstance(x, CodeType) and _READS_A_SIZE.intersection(x.co_names) for x in found):
        numbers = [x for x in found if isinstance(x, int | float | np.integer)]
        named = list(dict.fromkeys(int(x) for x in numbers if 0 < x <= _LARGEST))[:_MOST_NUMBERS]
        batches |= {number + step for number in named for step in (-1, 0, 1)}
        batches |= {n // rule[1] for n in named for rule in rules if rule[1] and n % rule[1] == 0}
        batches |= {size for size in sizes if isinstance(size, int)}
    return {batch for batch in batches if 0 < batch <= _LARGEST}


def _sizes(program: GeneralGraph) -> Iterator[Size]:
    """The length of each axis, and the number of elements in each batch of rows."""
    for step in program.steps:
        for shape in (*step.input_shapes, *step.shapes):
            yield from shape
            varying = [size for size in shape if isinstance(size, Polynomial)]
            if len(varying) == 1:
                row = math.prod(size for size in shape if isinstance(size, int))
                yield Polynomial(tuple(term * row for term in varying[0].coefficients))
        for nested in step.params.values():
            if isinstance(nested, GeneralGraph):
                yield from _sizes(nested)


def _constants(values: Iterable[object]) -> Iterator[object]:
    """`values`, and all that is written in those that are code."""
    for value in values:
        yield value
        if isinstance(value, CodeType | tuple | frozenset):
            yield from _constants(value.co_consts if isinstance(value, CodeType) else value)
