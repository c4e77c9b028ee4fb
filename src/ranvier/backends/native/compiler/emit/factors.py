"""Finding the elements of a dot's factors, whether they are strided, gathered or packed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ranvier.backends.native.compiler.emit.halves import widen_vector
from ranvier.backends.native.compiler.ir import Function, Index, Pointer, Value, cast
from ranvier.backends.native.compiler.schedule.kernel import Factor
from ranvier.backends.native.target import Target
from ranvier.core.dtypes import DType, float32, int8, int64, is_half, uint16


class Elements(NamedTuple):
    """A factor as seen from one index. Of its views, only the strides count."""

    factor: Factor
    start: Pointer
    #: Where that index's offset is, if the factor is gathered.
    offsets: Pointer | None = None

    @property
    def pointers(self) -> list[Pointer]:
        """What to pass to a function that has these elements `as_parameters`."""
        return [self.start] if self.offsets is None else [self.start, self.offsets]

    def as_parameters(self, function: Function) -> Elements:
        """The same elements, as the next parameters of `function`."""
        pointers = [function.pointer_parameter(read_only=True) for _ in self.pointers]
        return Elements(self.factor, *pointers)

    def at(self, index: Sequence[Index] = ()) -> Pointer:
        """Where the element is that lies `index` further on."""
        pointer = moved(self.start, self.factor.dtype, index, self.factor.view.strides)
        if self.offsets is None or self.factor.offsets is None:
            return pointer
        offset = moved(self.offsets, int64, index, self.factor.offsets.strides)
        return pointer.at(offset.load(int64), self.factor.dtype)

    def widened(self, index: Sequence[Index], count: int, lanes: int, target: Target) -> Value:
        """`count` narrow elements that lie together from `index` on, as a vector of float32."""
        dtype = self.factor.dtype
        if is_half(dtype):
            return widen_vector(self.at(index).load(uint16, count, 1, lanes), dtype, target)
        assert dtype == int8
        return cast(self.at(index).load(dtype, count, 1, lanes), float32)

    def along(self, axis: int, count: int, index: Sequence[Index] = ()) -> list[Pointer]:
        """Where `count` neighbours along `axis` are, from the element at `index` on."""
        index = index or [0] * (axis + 1)
        return [self.at(stepped(index, axis, step)) for step in range(count)]


def stepped(index: Sequence[Index], axis: int, steps: Index) -> list[Index]:
    """The index that lies `steps` further along `axis`."""
    return [*index[:axis], index[axis] + steps, *index[axis + 1 :]]


def moved(
    pointer: Pointer, dtype: DType, index: Sequence[Index], strides: Sequence[int]
) -> Pointer:
    """`pointer` after `index` steps of `strides`. What is known in advance is added last."""
    pairs = [(steps, stride) for steps, stride in zip(index, strides, strict=False) if stride]
    for steps, stride in pairs:
        if not isinstance(steps, int):
            pointer = pointer.at(steps * stride, dtype)
    return pointer.at(sum(n * stride for n, stride in pairs if isinstance(n, int)), dtype)
