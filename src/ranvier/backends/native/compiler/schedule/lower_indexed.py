"""Lowering gathers and scatters, which load and store at offsets known only at run time."""

import functools
from collections.abc import Callable, Sequence

from ranvier.backends.native.compiler.schedule.builder import BlockBuilder, buffer_of, view_of
from ranvier.backends.native.compiler.schedule.formula import (
    Formula,
    apply,
    constant,
    in_buffer,
    loaded,
    views_of,
)
from ranvier.backends.native.compiler.schedule.views import Buffer, View, along
from ranvier.core import dtypes
from ranvier.core.spec import Spec


def _offset(
    builder: BlockBuilder, source: Formula, indices: dict[int, Formula], rank: int
) -> Formula:
    """How far into `source` the `indices` for some of its first `rank` axes lead.

    Indices are clamped, so that no value of theirs reaches outside the buffer.
    """
    terms = []
    for axis, index in indices.items():
        limits = (
            ("max", 0),
            ("min", source.shape[axis] - 1),
            ("mul", view_of(source).strides[axis]),
        )
        for op, operand in limits:
            index = apply(op, dtypes.int64, index, constant(operand, index.spec))
        terms.append(index)
    offset = functools.reduce(lambda a, b: apply("add", dtypes.int64, a, b), terms)
    row = source.shape[rank:]
    offset = builder.reusable(offset) if any(size > 1 for size in row) else offset
    return offset.reindex(offset.shape + row, along(*range(len(offset.shape)), *[None] * len(row)))


def _origin(source: Formula, indices: Sequence[Formula]) -> Formula:
    """`source[0, ..., 0]` with the shape of `source[indices]`."""
    shape, count = indices[0].shape, len(indices)
    axes = along(*[None] * len(shape), *range(count, len(source.shape)))
    return source.reindex(shape + source.shape[count:], axes)


def _gather(builder: BlockBuilder, out: Spec, x: Formula, *indices: Formula) -> Formula:
    if not x.size:
        return constant(0, out)
    x = builder.in_memory(x)
    offset = _offset(builder, x, dict(enumerate(indices)), len(indices))
    return apply("load", out.dtype, offset, view=view_of(_origin(x, indices)))


class _Selection:
    """The elements at some indices, in any tensor of the shape and strides of `like`.

    An index that only counts along an axis, as a slice's does, becomes a stride. No two updates
    along that axis can meet, so they need not be made in order.
    """

    def __init__(self, builder: BlockBuilder, like: Formula, indices: Sequence[Formula]) -> None:
        self._builder = builder
        origin = _origin(like, indices)
        self.shape, (_, start, strides, _) = origin.shape, view_of(origin)
        counted, others = set[int](), {}
        for axis, index in enumerate(indices):
            if (count := _counting(index, like.shape[axis])) is None:
                others[axis] = index
                continue
            unit = view_of(like).strides[axis]
            start += unit * count.offset
            steps = (*count.strides, *[0] * (len(strides) - len(count.strides)))
            strides = tuple(old + unit * step for old, step in zip(strides, steps, strict=True))
            counted.update(a for a, step in enumerate(steps) if step)
        self._view = View(None, start, strides)
        views = [view for index in others.values() for view in views_of(index.steps)]
        free = [axis for axis in counted if not any(view.strides[axis] for view in views)]
        self._ordered = tuple(axis for axis in range(len(indices[0].shape)) if axis not in free)
        self._offset = None
        if others:
            for axis in free:
                others = {a: index.narrow(axis, 0, 1) for a, index in others.items()}
            offset = _offset(builder, like, others, len(indices))
            self._offset = offset.reindex(self.shape, along(*range(len(self.shape))))

    def load(self, x: Formula) -> Formula:
        origin = self._origin(x)
        if self._offset is None:
            return origin
        return apply("load", x.dtype, self._offset, view=origin.view)

    def store(self, x: Formula, values: Formula) -> None:
        self._builder.store(values, self._origin(x), offset=self._offset, ordered=self._ordered)

    def _origin(self, x: Formula) -> Formula:
        return loaded(self._view._replace(buffer=buffer_of(x)), Spec(self.shape, x.dtype))


def _counting(index: Formula, size: int) -> View | None:
    """The numbers in `index`, if they go in even steps along at most one axis, within `size`."""
    (op, _, _, view, _), *others = index.steps
    if others or op != "index" or view is None or sum(map(bool, view.strides)) > 1:
        return None
    first, last = view.reach(index.shape)
    return view if 0 <= first <= last < size else None


def _scatter(
    builder: BlockBuilder, out: Spec, x: Formula, updates: Formula, *indices: Formula, op: str
) -> Formula:
    # With these out of the way first, the copy of `x` can be dropped, and `x` written in place.
    updates, *at = [builder.reusable(operand) for operand in (updates, *indices)]
    result = builder.result(out)
    selection = _Selection(builder, result, at) if updates.size and out.size else None
    builder.copy(x, buffer_of(result))
    if selection is None:
        return result
    if op == "set":
        selection.store(result, updates)
    elif not dtypes.is_half(out.dtype):
        selection.store(result, apply(op, out.dtype, selection.load(result), updates))
    else:
        # Each result is rounded once. Only the selected elements of `sums` are ever touched.
        wide = out.with_dtype(dtypes.float32)
        sums = in_buffer(Buffer(wide.nbytes), wide)
        selection.store(sums, apply("convert", wide.dtype, selection.load(result)))
        terms = selection.load(sums), apply("convert", wide.dtype, updates)
        selection.store(sums, apply(op, wide.dtype, *terms))
        selection.store(result, apply("convert", out.dtype, selection.load(sums)))
    return result


RULES: dict[str, Callable[..., Formula]] = {"gather": _gather, "scatter": _scatter}
