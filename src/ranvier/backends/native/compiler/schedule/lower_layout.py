"""Lowering the primitives that move elements. Most only change a view, and cost nothing."""

import collections
from collections.abc import Callable, Iterator

from ranvier.backends.native.compiler.schedule.builder import BlockBuilder, buffer_of, view_of
from ranvier.backends.native.compiler.schedule.formula import Formula, apply, constant, index_along
from ranvier.backends.native.compiler.schedule.program import Sort
from ranvier.backends.native.compiler.schedule.simplify import runs_on_host
from ranvier.backends.native.compiler.schedule.views import Buffer, Padded, along, dense
from ranvier.core import dtypes, passes
from ranvier.core import primitives as p
from ranvier.core.dtypes import Scalar
from ranvier.core.graph import Equation, Graph
from ranvier.core.primitives.layout import Axes, offsets
from ranvier.core.spec import Shape, Spec

# From this many elements on, writing a padded tensor once is worth more kernels.
_FRAMED_SIZE = 1 << 12


def _full(_: BlockBuilder, out: Spec, *, value: Scalar, spec: Spec) -> Formula:
    return constant(value, out)


def _iota(_: BlockBuilder, out: Spec, *, spec: Spec, axis: int) -> Formula:
    return index_along(axis, out)


def _broadcast(builder: BlockBuilder, out: Spec, x: Formula, *, shape: Shape) -> Formula:
    x = x if x.size == out.size else builder.reusable(x)
    return x.reindex(shape, along(*[None] * (len(shape) - len(x.shape)), *range(len(x.shape))))


def _slice(
    _: BlockBuilder, out: Spec, x: Formula, *, start: Axes, step: Axes, shape: Shape
) -> Formula:
    return x.reindex(shape, list(enumerate(step)), start)


def _split(_: BlockBuilder, out: Spec, x: Formula, *, sizes: Shape, axis: int) -> list[Formula]:
    return [x.narrow(axis, *piece) for piece in zip(offsets(sizes), sizes, strict=True)]


def _windows(
    builder: BlockBuilder, out: Spec, x: Formula, *, window: Shape, strides: Axes, dilation: Axes
) -> Formula:
    x = builder.reusable(x) if out.size > x.size else x
    return x.reindex(out.shape, [*enumerate(dilation), *enumerate(strides)])


def with_padded_joins(graph: Graph) -> Graph:
    """`graph` in which a pad takes the parts and the axis of a concatenation that only it reads.

    Such an equation is for `_pad` alone, and can no longer be traced or run.
    """
    readers = collections.Counter(var for each in graph.equations for var in each.inputs)
    readers.update(graph.outputs)
    joins = {
        each.outputs[0]: each
        for each in graph.equations
        if each.primitive is p.concatenate and readers[each.outputs[0]] == 1
        if not runs_on_host(each)
    }
    equations = []
    for each in graph.equations:
        if each.primitive is p.pad and (join := joins.get(each.inputs[0])):
            params = {**each.params, **join.params}
            each = each._replace(inputs=join.inputs, params=params)
        equations.append(each)
    joined = Graph(graph.inputs, equations, graph.outputs, graph.constants)
    return passes.prune(joined) if joins else graph


def _pad(
    builder: BlockBuilder,
    out: Spec,
    *parts: Formula,
    widths: tuple[Axes, ...],
    value: Scalar,
    axis: int = 0,
) -> Formula:
    """`parts`, joined along `axis`, are each computed in their place inside the padding."""
    result, size = builder.result(out), sum(part.size for part in parts)
    is_framed = size >= _FRAMED_SIZE and not any(gap for _, _, gap in widths)
    if out.size > size and not is_framed:
        builder.store(constant(value, out), result)
    steps = [(each, gap + 1) for each, (_, _, gap) in enumerate(widths)]
    start = [low for low, _, _ in widths]
    for part in parts:
        builder.store(part, result.reindex(part.shape, steps, start))
        if start:
            start[axis] += part.shape[axis] * steps[axis][1]
    # Coming second, the borders join the run of kernels that makes and reads the inside.
    for border in _borders(result, widths) if is_framed else ():
        builder.store(constant(value, border.spec), border)
    return result


def padded_buffer(equation: Equation, operands: list[Formula]) -> Padded | None:
    """A temporary that knows what it holds, if that is a border of +0 around floats in memory."""
    if equation.primitive is not p.pad or len(operands) > 1:
        return None
    (x,), out, widths = operands, equation.outputs[0].spec, equation.params["widths"]
    if x.dtype not in (dtypes.float32, dtypes.float64) or not 0 < x.size < out.size:
        return None
    is_zero = constant(equation.params["value"], out) == constant(0, out)
    is_dense = x.view is not None and x.view.strides == dense(None, x.shape).strides
    if not (is_zero and is_dense) or any(gap for _, _, gap in widths):
        return None
    return Padded(out, [(low, high) for low, high, _ in widths], buffer_of(x), view_of(x).offset)


def _borders(padded: Formula, widths: tuple[Axes, ...]) -> Iterator[Formula]:
    """The padding, in pieces that do not overlap. Two sides of one width make one piece."""
    for axis, (low, high, _) in enumerate(widths):
        size, axes = padded.shape[axis], along(*range(len(widths)))
        if low == high > 0:
            shape = (*padded.shape[:axis], 2, low, *padded.shape[axis + 1 :])
            yield padded.reindex(shape, [*axes[:axis], (axis, size - high), *axes[axis:]])
        else:
            yield from (padded.narrow(axis, 0, low), padded.narrow(axis, size - high, high))
        padded = padded.narrow(axis, low, size - low - high)


def _concatenate(builder: BlockBuilder, out: Spec, *parts: Formula, axis: int) -> Formula:
    result = builder.result(out)
    for part, start in zip(parts, offsets([part.shape[axis] for part in parts]), strict=True):
        builder.store(part, result.narrow(axis, start, part.shape[axis]))
    return result


def _overlap_add(
    builder: BlockBuilder, out: Spec, x: Formula, *, shape: Shape, strides: Axes, dilation: Axes
) -> Formula:
    result, rank = builder.result(out), len(shape)
    target = result.reindex(x.shape, [*enumerate(dilation), *enumerate(strides)])
    overlapping = [
        axis
        for axis in range(rank)
        if x.shape[rank + axis] > 1 and (x.shape[axis] - 1) * dilation[axis] >= strides[axis]
    ]
    if overlapping or x.size < out.size:
        builder.store(constant(0, out), result)
    if not overlapping:
        builder.store(apply("add", out.dtype, constant(0, x.spec), x), target)
        return result
    # The axes before the first overlap go outermost, where threads can share them.
    first = overlapping[0]
    order = [*range(rank, rank + first), *range(rank), *range(rank + first, 2 * rank)]
    ordered = tuple(place for place, axis in enumerate(order) if axis % rank in overlapping)
    total = apply("add", out.dtype, target, x)
    builder.store(total.permute(order), target.permute(order), ordered=ordered)
    return result


def _argsort(builder: BlockBuilder, out: Spec, keys: Formula) -> Formula:
    result, length = builder.result(out), out.shape[-1]
    outputs = [buffer_of(result), Buffer(4 * length * dtypes.int64.itemsize)]
    builder.block.append(Sort([builder.place(keys)], outputs, out.size // length, length))
    return result


# Each takes the builder, the type of the first result, the operands and the parameters.
RULES: dict[str, Callable[..., Formula | list[Formula]]] = {
    "full": _full,
    "iota": _iota,
    "broadcast": _broadcast,
    "reshape": lambda builder, out, x, shape: builder.reshaped(x, shape),
    "permute": lambda builder, out, x, axes: x.permute(axes),
    "slice": _slice,
    "split": _split,
    "windows": _windows,
    "pad": _pad,
    "concatenate": _concatenate,
    "overlap_add": _overlap_add,
    "argsort": _argsort,
}
