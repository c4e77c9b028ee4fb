"""The lengths that a model's sequences can have, found by tracing it at many.

After a stride, a size is no polynomial of the length. But it is one of the number of whole strides.
So the file pads masked sequences to a multiple of all the strides, which changes no result.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ranvier.core import primitives as p
from ranvier.core.errors import UnsupportedError
from ranvier.core.graph import Equation, Graph
from ranvier.core.ragged import round_length
from ranvier.export.tracing import sizes
from ranvier.export.tracing.program import GeneralGraph, cannot_export
from ranvier.export.tracing.sizes import Polynomial, Size

#: Takes the steps of the inputs that differ from the example's. Gives the error if there is one.
Trace = Callable[[Mapping[str, int]], Graph | UnsupportedError]

_FAR = 1500  # Few of a model's own sizes are near this, and a user's square array of it is small.
_SKIPS = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Length:
    """A dynamic axis: the second of these `inputs`, which the file pads if it `is_masked`.

    It is counted in units of `unit` steps, from `least` to `most` if the model has such a limit.
    """

    name: str
    inputs: tuple[str, ...]
    is_masked: bool
    unit: int
    least: int
    most: int | None

    @property
    def size(self) -> Size:
        """The steps that the model gets."""
        return Polynomial.of(self.name) * self.unit

    def steps(self, units: int) -> dict[str, int]:
        return dict.fromkeys(self.inputs, units * self.unit)

    def samples(self, taken: Collection[int]) -> list[int]:
        """Sizes to fit rules to: long ones, odd and even, and if possible none that is `taken`."""
        most = self.most or self.least + max(_FAR // self.unit, 4 * sizes.SAMPLES)
        every = range(most, self.least - 1, -1)
        free = [n for n in every if n * self.unit not in taken and n * self.unit > 1]
        free = free if len(free) >= sizes.SAMPLES else list(every)
        apart = max(len(free) // (3 * sizes.SAMPLES), 1)
        return [free[0], *free[1::apart]][: sizes.SAMPLES]

    def padded(self, program: GeneralGraph) -> "Length":
        """If it is masked: never shorter than `predict` pads it, nor with one step on any axis.

        Code treats an axis of one specially, and a short one is easily taken for another.
        """
        if not self.is_masked:
            return self
        own = {
            size
            for step in program.walk()
            for size in itertools.chain(*step.shapes, [self.size])
            if isinstance(size, Polynomial) and size.axes == {self.name}
        }
        most = self.most or self.least + _FAR
        least = max(self.least, min(-(-round_length(1) // self.unit), most))
        for units in range(least, most + 1):
            if all(sizes.value_at(size, {self.name: units}) > 1 for size in own):
                return replace(self, least=units)
        return self

    def limited(self, trace: Trace, known: int, far: int) -> "Length":
        """With its limit, if there is one between the sizes `known`, which works, and `far`."""
        if self.most is not None or far <= known:
            return self
        last = _last(range(known, far + 1), lambda units: trace(self.steps(units)))
        return self if last == far else replace(self, most=last)


def find(example: Mapping[str, int], masked: Collection[str], trace: Trace) -> list[Length]:
    """The dynamic axes of the inputs that have these steps in the `example`."""
    groups, left = [], list(example)
    while left:
        groups.append(_tied(left, example, masked, trace))
        left = [name for name in left if name not in groups[-1][0]]
    lengths = []
    for inputs, skip in groups:
        name = "length" if len(groups) == 1 else f"{inputs[0]}_length"
        start = Length(name, inputs, inputs[0] in masked, skip, 1, None)
        lengths.append(_measured(start, example[inputs[0]], trace))
    return lengths


def _tied(
    names: Sequence[str], example: Mapping[str, int], masked: Collection[str], trace: Trace
) -> tuple[tuple[str, ...], int]:
    """The fewest inputs whose length can change with the first's, and its least change."""
    first, steps = names[0], example[names[0]]
    alike = [n for n in names[1:] if (example[n], n in masked) == (steps, first in masked)]
    # Sequences that shrink and grow again to meet their own may have to be of a round length.
    skips = [skip for skip in _SKIPS if steps % skip == 0] if first in masked else [1]
    errors = []
    for count in range(len(alike) + 1):
        for others, skip in itertools.product(itertools.combinations(alike, count), skips):
            for other in (steps + skip, steps - skip)[: 1 + (steps - skip > 1)]:
                result = trace(dict.fromkeys((first, *others), other))
                if isinstance(result, Graph):
                    return (first, *others), skip
                errors.append(result)
    raise errors[0]


def _measured(length: Length, steps: int, trace: Trace) -> Length:
    """`length` with its unit and limits. The model takes `steps`."""
    known = steps // length.unit
    least = _last(range(known, 0, -1), lambda units: trace(length.steps(units)))
    length = replace(length, least=least).limited(trace, known, known + _FAR)
    while uneven := _uneven_stride(length, trace):
        layer, stride = uneven
        if not length.is_masked:
            raise cannot_export(
                layer, "it has a stride along a dynamic length, which takes a ragged example."
            )
        least, most = -(-length.least // stride), length.most and length.most // stride
        length = replace(length, unit=length.unit * stride, least=least, most=most)
    if length.most is not None and length.most - length.least + 1 < sizes.SAMPLES:
        error = trace(length.steps(length.most + 1))
        assert isinstance(error, UnsupportedError)
        raise error
    return length


def _last(candidates: range, trace: Callable[[int], object]) -> int:
    """The last of `candidates` before the model begins to fail. It takes the first."""
    if isinstance(trace(candidates[-1]), Graph):
        return candidates[-1]
    place = bisect.bisect(candidates, False, key=lambda n: not isinstance(trace(n), Graph))
    return candidates[place - 1]


def _uneven_stride(length: Length, trace: Trace) -> tuple[str, int] | None:
    """The first layer whose stride does not go evenly into a unit, and how many units it takes."""
    far = length.least + _FAR if length.most is None else length.most
    near = length.least + (far - length.least + 3) // 4
    short, long = (trace(length.steps(units)) for units in (near, far))
    if near >= far or not (isinstance(short, Graph) and isinstance(long, Graph)):
        return None
    strided = ([axis for each in g.walk() for axis in _strided_axes(each)] for g in (short, long))
    for (layer, stride, *before), (_, _, *after) in zip(*strided, strict=False):
        given, made = (b - a for a, b in zip(before, after, strict=True))
        units = stride // math.gcd(stride, round(given / (far - near)) or 1)
        if given and units > 1 and (not made or made % (far - near)):
            return layer, units
    return None


def _strided_axes(equation: Equation) -> Iterator[tuple[str, int, int, int]]:
    """For each axis with a stride: the layer, the stride, and the size before and after."""
    if equation.primitive is p.conv:
        strides = (1, *equation.params["geometry"].strides, 1)
    elif equation.primitive is p.windows:
        strides = equation.params["strides"]
    elif equation.primitive is p.slice_:
        strides = tuple(map(abs, equation.params["step"]))
    else:
        return
    before, after = equation.inputs[0].spec.shape, equation.outputs[0].spec.shape
    axes = zip(strides, before, after[len(after) - len(before) :], strict=True)
    yield from ((equation.origin.scope, *axis) for axis in axes if axis[0] > 1)
