"""Computing a kernel's steps for one vector of elements."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit import arithmetic, halves
from ranvier.backends.native.compiler.emit.factors import Elements, moved
from ranvier.backends.native.compiler.emit.polling import Poll
from ranvier.backends.native.compiler.ir import Function, Index, Pointer, Value
from ranvier.backends.native.compiler.schedule.formula import Step, Steps
from ranvier.backends.native.compiler.schedule.kernel import Factor, Kernel
from ranvier.backends.native.compiler.schedule.views import View
from ranvier.core.dtypes import DType, bfloat16, float32, int64

# Each thread's room for a kernel's own use. A thread's stack may be smaller than this.
WORKSPACE_BYTES = 1152 << 10

# `Function.loop`, or one like it.
MakeLoop: TypeAlias = Callable[..., AbstractContextManager[Index]]


@dataclasses.dataclass(frozen=True)
class Lanes:
    """`count` neighbours along `axis`, in vectors of `width` lanes. The default is one element."""

    axis: int = 0
    count: int = 1
    width: int = 1

    def stride(self, view: View) -> int:
        """The distance between lanes in `view`. With 0, one scalar serves them all."""
        return view.strides[self.axis] if self.count > 1 else 0


def vectors(
    function: Function, axis: int, extent: int, width: int, loop: MakeLoop | None = None
) -> Iterator[tuple[Index, Lanes]]:
    """Cover `extent` elements: a loop over whole vectors, and then the rest.

    It yields once inside the loop and once after it, with the index and the lanes.
    """
    rest = extent % width
    if extent >= width:
        with (loop or function.loop)(extent - rest, step=width) as index:
            yield index, Lanes(axis, width, width)
    if rest:
        yield extent - rest, Lanes(axis, rest, ir.lanes_for(rest))


def grid_rank(kernel: Kernel) -> int:
    """The axes of its region's grid, or 0 if it is the same for every chunk."""
    return max(len(view.drift) for view in kernel.views())


def pieces(function: Function, total: int, size: int) -> Iterator[tuple[Index, int]]:
    """The start and the length of pieces of `total`: a loop over whole ones, and then the rest."""
    return ((start, lanes.count) for start, lanes in vectors(function, 0, total, size))


def _converted(steps: Steps, step: Step, values: list[Value]) -> Value:
    """The value of a conversion. In bfloat16 most only round the result of the step before."""
    source = steps[step.operands[0]]
    if (source.op, source.dtype, step.dtype) == ("convert", bfloat16, float32):
        (origin,) = source.operands
        if steps[origin].dtype == float32:
            return halves.nearest_bfloat16(values[origin])
    return arithmetic.convert(values[step.operands[0]], source.dtype, step.dtype)


class KernelFunction:
    """The function of one kernel: `(*buffers in order of first use, workspace, *chunk)`.

    `chunk` has `grid_rank` numbers. If it is to poll with the function `look`, the arena and the
    thread's countdown follow.
    """

    def __init__(self, function: Function, kernel: Kernel, look: str | None) -> None:
        self.function = function
        written = kernel.writes
        self._pointers = {
            buffer: function.pointer_parameter(read_only=buffer not in written, unaliased=True)
            for buffer in dict.fromkeys(buffer for _, buffer, _, _ in kernel.accesses())
        }
        self.workspace = function.pointer_parameter(unaliased=True)
        self._chunk = [function.index_parameter() for _ in range(grid_rank(kernel))]
        self.poll = Poll.from_parameters(function, look)

    def address(self, view: View, dtype: DType, index: Sequence[Index]) -> Pointer:
        """Where the element at `index` is. Axes beyond those given are at 0."""
        assert view.buffer is not None
        start, strides = self._pointers[view.buffer.storage], (*view.drift, 1, *view.strides)
        return moved(start, dtype, (*self._chunk[: len(view.drift)], view.offset, *index), strides)

    def elements(self, factor: Factor, index: Sequence[Index]) -> Elements:
        """A dot's factor, as seen from `index`."""
        offsets = factor.offsets and self.address(factor.offsets, int64, index)
        return Elements(factor, self.address(factor.view, factor.dtype, index), offsets)

    def run(
        self, steps: Steps, index: Sequence[Index], lanes: Lanes, *totals: Value
    ) -> list[Value]:
        """The value of each step at `index`. Stores come last, as they may overwrite a load."""
        values: list[Value] = []
        for step in steps:
            operands = [values[place] for place in step.operands]
            if step.op == "total":
                values.append(totals[step.bits])
            elif step.op == "store":
                values.append(operands[0])
            elif step.view is not None:
                values.append(self._read(step, step.view, index, lanes, operands))
            elif step.op == "constant":
                values.append(arithmetic.constant(self.function, step.bits, step.dtype))
            elif step.op == "convert":
                values.append(_converted(steps, step, values))
            elif step.op == "bitcast":
                values.append(ir.bitcast(operands[0], arithmetic.register_dtype(step.dtype)))
            else:
                values.append(arithmetic.OPERATIONS[step.op](*operands))
        for step in steps:
            if step.op == "store" and step.view is not None:
                value, *offset = [values[place] for place in step.operands]
                pointer = self.address(step.view, step.dtype, index)
                pointer = pointer.at(offset[0], step.dtype) if offset else pointer
                pointer.store(value.spread(lanes.width), lanes.count, lanes.stride(step.view))
        return values

    def _read(
        self, step: Step, view: View, index: Sequence[Index], lanes: Lanes, offset: list[Value]
    ) -> Value:
        dtype, stride = arithmetic.register_dtype(step.dtype), lanes.stride(view)
        if step.op == "index":
            pairs: list[tuple[Index, int]] = [*zip(self._chunk, view.drift, strict=False)]
            pairs += zip(index, view.strides, strict=False)
            number = sum([i * stride for i, stride in pairs if stride], view.offset)
            first = ir.cast(self.function.index(number), dtype)
            ramp = [lane * stride for lane in range(lanes.width)]
            return first + self.function.vector(ramp, dtype) if stride else first
        pointer = self.address(view, dtype, index)
        if offset and offset[0].lanes > 1:
            places = [offset[0].lane(lane) + lane * stride for lane in range(lanes.count)]
            return pointer.gather(dtype, places, lanes.width)
        pointer = pointer.at(offset[0], dtype) if offset else pointer
        return (
            pointer.load(dtype, lanes.count, stride, lanes.width) if stride else pointer.load(dtype)
        )
