"""The block under construction, and the ways in which a formula reaches memory."""

from __future__ import annotations

from ranvier.backends.native.compiler.schedule.formula import (
    Formula,
    Step,
    apply,
    in_buffer,
    loaded,
)
from ranvier.backends.native.compiler.schedule.kernel import Kernel, Reduction
from ranvier.backends.native.compiler.schedule.program import Block, Place
from ranvier.backends.native.compiler.schedule.views import Buffer, View, along, dense
from ranvier.core import dtypes
from ranvier.core.spec import Shape, Spec


class BlockBuilder:
    """Collects the instructions of one block."""

    def __init__(self, outer: BlockBuilder | None = None, invariant: set[Buffer] | None = None):
        self.block: Block = []
        # For a loop's body: the block around it, and the buffers that no round changes.
        self.outer = outer
        self.invariant = invariant or set()
        # Whether the block reads so little that it finds all of it in a core's own cache.
        self.is_cached = False
        # The layer of the equation being lowered, and where its results should end up.
        self.scope = ""
        self.destinations: list[Buffer | None] = []

    def result(self, spec: Spec, index: int = 0) -> Formula:
        """Memory for a result of the equation being lowered."""
        return in_buffer(self.destinations[index] or Buffer(spec.nbytes), spec)

    def store(
        self,
        value: Formula,
        target: Formula,
        *,
        offset: Formula | None = None,
        ordered: tuple[int, ...] = (),
    ) -> None:
        """Write `value` where `target` loads from, moved by `offset` elements."""
        if not value.size:
            return
        if dtypes.is_complex(value.dtype):
            value, target = _as_words(value), _as_words(target)
        operands = [value] if offset is None else [value, offset]
        steps = apply("store", value.dtype, *operands, view=view_of(target)).steps
        self.block.append(Kernel(value.shape, steps, None, ordered, self.scope))

    def store_total(
        self, reduction: Reduction, target: Formula, *, added_to: Formula | None = None
    ) -> None:
        """Write a reduction's results, plus `added_to`, where `target` loads from."""
        total = Formula(target.shape, (Step("total", target.dtype),))
        if added_to is not None:
            total = apply("add", target.dtype, added_to, total)
        steps = apply("store", target.dtype, total, view=view_of(target)).steps
        self.block.append(Kernel(target.shape, steps, reduction, (), self.scope))

    def copy(self, value: Formula, destination: Buffer | None = None) -> Formula:
        """`value` in row-major order in `destination`, or in a new buffer."""
        result = in_buffer(destination or Buffer(value.spec.nbytes), value.spec)
        if result != value:
            self.store(value, result)
        return result

    def in_memory(self, value: Formula) -> Formula:
        """`value` as a view of some buffer."""
        return value if value.view is not None else self.copy(value)

    def reusable(self, value: Formula) -> Formula:
        """`value` in a form whose elements may be asked for many times."""
        return value if value.is_free else self.copy(value)

    def reshaped(self, value: Formula, shape: Shape) -> Formula:
        """`value` with another shape, copied only if its views cannot have it."""
        if not value.size:
            return in_buffer(Buffer(0), Spec(shape, value.dtype))
        return value.reshape(shape) or in_buffer(
            buffer_of(self.copy(value)), Spec(shape, value.dtype)
        )

    def in_words(self, value: Formula, axis: int) -> Formula:
        """Each pair of bfloat16 along `axis` as the bits of one float32, in memory."""
        value = self.in_memory(value)
        buffer, offset, strides, _ = view_of(value)
        shape = tuple(size // 2 if a == axis else size for a, size in enumerate(value.shape))
        axes = [(a, 2 if a == axis else 1) for a in range(len(shape))]
        even, odd = (value.reindex(shape, axes, [0] * axis + [first]) for first in (0, 1))
        steps = view_of(even).strides
        if strides[axis] == 1 and not any(step % 2 for step in (offset, *steps)):
            words = View(buffer, offset // 2, tuple(step // 2 for step in steps))
            return loaded(words, Spec(shape, dtypes.float32))
        low = apply("convert", dtypes.uint32, apply("bitcast", dtypes.uint16, even))
        high = apply("bitcast", dtypes.uint32, apply("convert", dtypes.float32, odd))
        joined = apply("bitcast", dtypes.float32, apply("or", dtypes.uint32, low, high))
        # The copy keeps the order in memory, and does not repeat what is broadcast.
        order = sorted((a for a, step in enumerate(steps) if step), key=lambda a: -abs(steps[a]))
        stored = self.copy(joined.reindex(tuple(shape[a] for a in order), along(*order)))
        places = [order.index(a) if a in order else None for a in range(len(shape))]
        return stored.reindex(shape, along(*places))

    def place(self, value: Formula) -> Place:
        """Where `value` lies in row-major order."""
        if value.view is None or value.view.strides != dense(None, value.shape).strides:
            value = self.copy(value)
        return Place(buffer_of(value), view_of(value).offset * value.dtype.itemsize)


def view_of(value: Formula) -> View:
    """The view of a formula that is in memory."""
    assert value.view is not None
    return value.view


def buffer_of(value: Formula) -> Buffer:
    """The buffer of a formula that is in memory."""
    buffer = view_of(value).buffer
    assert buffer is not None
    return buffer


def _as_words(value: Formula) -> Formula:
    """Complex numbers in memory as pairs of reals. Kernels only ever copy them."""
    buffer, offset, strides, _ = view_of(value)
    pairs = View(buffer, 2 * offset, (*[2 * stride for stride in strides], 1))
    return loaded(pairs, Spec((*value.shape, 2), dtypes.real_dtype(value.dtype)))
