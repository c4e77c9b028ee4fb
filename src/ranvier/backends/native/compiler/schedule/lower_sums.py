"""Lowering reductions and products. The order of every sum is fixed here.

A term's place in that order follows from its index, never from the length, and a sum is never -0.
So zeros at the end change no bit.

- A sum over several axes takes them one at a time, from the last to the first.
- Along the last axis it runs in `LANES` interleaved partial results, which then fold in halves.
  Along any other it runs term by term.
- No partial result takes more than `_CHAIN` terms: longer reductions are cut into blocks, whose
  results are reduced in the same way.
- A dot or convolution adds blocks of at most `_DOT_CHAIN` products with fused multiply-adds,
  starting each from zero, and then adds the blocks in order. One of bfloat16 takes the
  odd term of each pair first.
"""

import functools
import math
from collections.abc import Callable

from ranvier.backends.native.compiler.schedule.builder import BlockBuilder, buffer_of, view_of
from ranvier.backends.native.compiler.schedule.formula import (
    Formula,
    apply,
    constant,
    in_buffer,
    views_of,
)
from ranvier.backends.native.compiler.schedule.kernel import LANES, Reduction
from ranvier.backends.native.compiler.schedule.views import Buffer, along, collapse
from ranvier.core import dtypes
from ranvier.core.primitives import Geometry
from ranvier.core.primitives.layout import Axes
from ranvier.core.primitives.reductions import identity
from ranvier.core.spec import Shape, Spec

_CHAIN = 128
_DOT_CHAIN = 384

# A sum of fewer terms is written out, if that takes few enough steps.
_SHORT_SUM = LANES // 2
_SHORT_SUM_STEPS = 32

_FEW_RESULTS = 1 << 16
_LONG_DOT = 1280

# Shorter gathered rows share cache lines with others, and are better copied together.
_LONG_ROW_BYTES = 256


def _reduce(
    builder: BlockBuilder, out: Spec, x: Formula, *, op: str, axes: Axes, first: bool = False
) -> Formula:
    length = math.prod(x.shape[axis] for axis in axes)
    if not length:
        return constant(identity(op, out.dtype), out)
    if axes and op in ("add", "mul") and dtypes.is_floating(out.dtype):
        *inner, first_axis = reversed(axes)
        for axis in inner:
            x = _reduce_axis(builder, x, op, axis)
        return _reduce_axis(builder, x, op, first_axis, builder.result(out))
    # Nothing rounds, so any order gives the same result.
    in_lanes = len(x.shape) - 1 in axes and length >= _SHORT_SUM
    return _reduce_run(builder, x, op, axes, in_lanes, builder.result(out))


def _reduce_axis(
    builder: BlockBuilder, x: Formula, op: str, axis: int, result: Formula | None = None
) -> Formula:
    """`x` reduced along one axis. If that takes a kernel, it writes `result` or a new buffer."""
    length, in_lanes = x.shape[axis], axis == len(x.shape) - 1
    # The lanes' order for two terms is the plain one, whose kernel has vectors of results.
    if length < _SHORT_SUM and (result is None or (in_lanes and length > 2)):
        return _written_out(builder, x, op, axis, in_lanes)
    if result is None:
        spec = Spec(x.shape[:axis] + x.shape[axis + 1 :], x.dtype)
        result = in_buffer(Buffer(spec.nbytes), spec)
    return _reduce_run(builder, x, op, (axis,), in_lanes and length > 2, result)


def _written_out(builder: BlockBuilder, x: Formula, op: str, axis: int, in_lanes: bool) -> Formula:
    """A short reduction as a formula, in the order of a long one whose other terms are neutral."""
    length, kept = x.shape[axis], [other for other in range(len(x.shape)) if other != axis]
    if length > 1 and length * sum(step.cost for step in x.steps) > _SHORT_SUM_STEPS:
        x = builder.in_memory(x)
    shape, combine = tuple(x.shape[other] for other in kept), functools.partial(apply, op, x.dtype)
    terms = [x.reindex(shape, along(*kept), [0] * axis + [place]) for place in range(length)]
    while in_lanes and len(terms) > 1:
        half = 1 << (len(terms) - 1).bit_length() >> 1
        terms = [functools.reduce(combine, terms[lane::half]) for lane in range(half)]
    return functools.reduce(combine, terms, constant(identity(op, x.dtype), terms[0].spec))


def _reduce_run(
    builder: BlockBuilder, x: Formula, op: str, axes: Axes, in_lanes: bool, result: Formula
) -> Formula:
    """Store in `result` the reduction of `axes`, taken as one run in row-major order."""
    out, length = result.spec, math.prod(x.shape[axis] for axis in axes)
    terms = x.permute([axis for axis in range(len(x.shape)) if axis not in axes] + list(axes))
    block = _CHAIN * (LANES if in_lanes else 1)
    if in_lanes or length > block:
        terms = builder.reshaped(terms, (*out.shape, length))
    while terms.shape[-1:] > (block,) and len(terms.shape) > out.ndim:
        terms = _partial_results(builder, terms, out.ndim, 0, block, op, in_lanes)
    builder.store_total(_reduction(op, terms, out.ndim, in_lanes), result)
    return result


def _reduction(op: str, terms: Formula, rank: int, in_lanes: bool = False) -> Reduction:
    """The reduction of the axes of `terms` from `rank` on, as one run."""
    terms = _merge_axes(terms, rank)
    return Reduction(op, terms.shape[rank:], terms.steps, in_lanes and len(terms.shape) > rank)


def _merge_axes(terms: Formula, first: int) -> Formula:
    """`terms` with as few axes from `first` on as their views allow."""
    sizes, axes = collapse(terms.shape, list(views_of(terms.steps)), range(first, len(terms.shape)))
    return terms.reindex(terms.shape[:first] + sizes, along(*range(first), *axes))


def _partial_results(
    builder: BlockBuilder, terms: Formula, rank: int, axis: int, size: int, op: str, in_lanes: bool
) -> Formula:
    """The result of each block of `size` along reduced axis `axis`, on one new last axis."""
    split = rank + axis
    kept, outer, inner = terms.shape[:rank], terms.shape[rank:split], terms.shape[split + 1 :]
    whole, rest = divmod(terms.shape[split], size)
    blocks = (*outer, whole + bool(rest))
    # Rows keep their partial results together. Columns keep them a block at a time.
    spec = Spec(kept + blocks if in_lanes else blocks + kept, terms.dtype)
    partial = in_buffer(Buffer(spec.nbytes), spec)
    if not in_lanes:
        partial = partial.permute([*range(len(blocks), spec.ndim), *range(len(blocks))])
    axes = [*along(*range(split)), (split, size), *along(*range(split, len(terms.shape)))]
    for first, count, length in ((0, whole, size), (whole, 1, rest)):
        if count and length:
            shape = (*kept, *outer, count, length, *inner)
            part = terms.reindex(shape, axes, [0] * split + [first * size])
            reduction = _reduction(op, part, split + 1, in_lanes)
            builder.store_total(reduction, partial.narrow(split, first, count))
    return builder.reshaped(partial, (*kept, math.prod(blocks)))


def _cumulative(builder: BlockBuilder, out: Spec, x: Formula, *, op: str, axis: int) -> Formula:
    result, rest = builder.result(out), out.shape[axis] - 1
    builder.store(x.narrow(axis, 0, 1), result.narrow(axis, 0, 1))
    running = apply(op, out.dtype, result.narrow(axis, 0, rest), x.narrow(axis, 1, rest))
    builder.store(running, result.narrow(axis, 1, rest), ordered=(axis,))
    return result


def _contract(
    builder: BlockBuilder,
    a: Formula,
    b: Formula,
    target: Formula,
    op: str = "mul",
    *,
    b_is_weight: bool = False,
) -> None:
    """Store the sum of `a * b` over the axes that they have beyond those of `target`."""
    rank, terms = len(target.shape), apply(op, a.dtype, a, b)
    if not terms.size:
        builder.store(constant(0, target.spec), target)
    elif (block := _dot_block(terms.shape[rank:], op)) is None:
        builder.store_total(_reduction("dot", terms, rank), target)
    elif _shares_blocks(b, target, block, b_is_weight):
        _add_shared_blocks(builder, terms, target, *block)
    else:
        terms = _merge_axes(terms, rank + block[0] + 1)
        builder.store_total(Reduction("dot", terms.shape[rank:], terms.steps, block=block), target)


def _add_shared_blocks(
    builder: BlockBuilder, terms: Formula, target: Formula, axis: int, size: int
) -> None:
    """Store the sum of each block of products, and then in `target` the sum of those."""
    rank = len(target.shape)
    whole, rest = divmod(terms.shape[rank + axis], size)
    if axis or not rest or math.prod(terms.shape[rank:]) >= _LONG_DOT:
        partial = _partial_results(builder, terms, rank, axis, size, "dot", False)
        builder.store_total(_reduction("add", partial, rank), target)
        return
    # The last of a few blocks may be too short to share out by itself. With the sum of the others
    # as its epilogue, it runs in the chunks of whatever uses the result.
    first, last = terms.narrow(rank, 0, whole * size), terms.narrow(rank, whole * size, rest)
    partial = _partial_results(builder, first, rank, axis, size, "dot", False)
    earlier = _written_out(builder, partial, "add", rank, False)
    builder.store_total(_reduction("dot", last, rank), target, added_to=earlier)


def _shares_blocks(b: Formula, target: Formula, block: tuple[int, int], b_is_weight: bool) -> bool:
    """Whether threads should share out a product's blocks of terms, and not its results.

    The order of each sum is the same either way. Sharing the blocks pays for a long sum with few
    results, and where the blocks' sums are fewer than a weight's elements: a thread then reads
    only its own rows of the weight, the same ones that it goes on to update.
    """
    reduced, (axis, size) = b.shape[len(target.shape) :], block
    blocks = math.prod(reduced[:axis]) * math.ceil(reduced[axis] / size)
    is_lighter = b_is_weight and target.size * blocks < view_of(b).walked(b.shape)
    return target.size <= _FEW_RESULTS and (math.prod(reduced) >= _LONG_DOT or is_lighter)


def _dot_block(reduced: Shape, op: str) -> tuple[int, int] | None:
    """The axis along which a sum of products is cut and the size of its pieces, if it is long."""
    chain = _DOT_CHAIN // 2 if op == "word_mul" else _DOT_CHAIN
    for axis in reversed(range(len(reduced))):
        if math.prod(reduced[axis:]) > chain:
            return axis, chain // math.prod(reduced[axis + 1 :])
    return None


def reads_in_place(builder: BlockBuilder, a: Formula) -> bool:
    """Whether a dot takes the left factor `a` from the rows that it gathers, with no copy.

    That spares a loop the copy of each batch, which another core would have to fetch. The source
    must not change in the loop, or a late read could keep it from being updated in place.
    """
    source = a.gathered_from
    if source is None or source.buffer not in builder.invariant:
        return False
    return source.walked(a.shape) * a.dtype.itemsize >= _LONG_ROW_BYTES


def _dot(builder: BlockBuilder, out: Spec, a: Formula, b: Formula, op: str = "mul") -> Formula:
    a = a if reads_in_place(builder, a) else builder.in_memory(a)
    b, result = builder.in_memory(b), builder.result(out)
    strides = view_of(b).strides
    is_shared = not any(b.shape[axis] > 1 for axis in range(out.ndim - 2))
    # What a recurrent loop leaves unchanged stays in every core's cache, so it does not count.
    is_weight = is_shared and buffer_of(b) not in builder.invariant
    if (
        strides[-1] > 1
        and out.shape[-2] > 1
        and builder.outer
        and buffer_of(b) in builder.invariant
    ):
        b = builder.outer.copy(b)
    batch, row, column = range(out.ndim - 2), out.ndim - 2, out.ndim - 1
    shape = (*out.shape, a.shape[-1])
    a = a.reindex(shape, along(*batch, row, None, column))
    b = b.reindex(shape, along(*batch, None, column, row))
    _contract(builder, a, b, result, op, b_is_weight=is_weight)
    return result


def _paired_dot(builder: BlockBuilder, out: Spec, a: Formula, b: Formula) -> Formula:
    if a.dtype == out.dtype or not a.size:
        return _dot(builder, out, a, b, "paired_mul")
    a, b = builder.in_words(a, out.ndim - 1), builder.in_words(b, out.ndim - 2)
    return _dot(builder, out, a, b, "word_mul")


def _panel_paired_dot(builder: BlockBuilder, out: Spec, a: Formula, panels: Formula) -> Formula:
    if a.dtype == out.dtype:
        return _panel_dot(builder, out, a, panels, "paired_mul")
    count, depth, width = panels.shape
    panels = builder.in_words(builder.reshaped(panels, (count, depth // 2, 2 * width)), 2)
    return _panel_dot(builder, out, builder.in_words(a, 1), panels, "word_mul")


def _panel_dot(
    builder: BlockBuilder, out: Spec, a: Formula, panels: Formula, op: str = "mul"
) -> Formula:
    result, (count, depth, width) = builder.result(out), panels.shape
    shape = (out.shape[0], count, width, depth)
    a = builder.in_memory(a).reindex(shape, along(0, None, None, 1))
    panels = builder.in_memory(panels).reindex(shape, along(None, 0, 2, 1))
    if panels.dtype != a.dtype:
        panels = apply("convert", a.dtype, panels)
    steps, block = apply(op, a.dtype, a, panels).steps, _dot_block((depth,), op)
    reduction = Reduction(
        "dot", (depth,), steps, block=block, streams=True, is_cached=builder.is_cached
    )
    builder.store_total(reduction, builder.reshaped(result, shape[:-1]))
    return result


def _panel_conv(
    builder: BlockBuilder, out: Spec, image: Formula, panels: Formula, *, geometry: Geometry
) -> Formula:
    result, (count, *terms, width) = builder.result(out), panels.shape
    rank, kept = len(geometry.size), (*out.shape[:-1], count, width)
    positions, window = enumerate(geometry.strides, 1), enumerate(geometry.dilation, 1)
    image_axes = [(0, 1), *positions, *along(None, None), *window, (rank + 1, 1)]
    panel_axes = along(*[None] * (rank + 1), 0, rank + 2, *range(1, rank + 2))
    image = builder.in_memory(image).reindex((*kept, *terms), image_axes)
    panels = builder.in_memory(panels).reindex((*kept, *terms), panel_axes)
    _contract(builder, image, panels, builder.reshaped(result, kept))
    return result


def _convolution_views(
    image: Formula, kernel: Formula, output: Formula, geometry: Geometry
) -> list[Formula]:
    """The three tensors along the axes `(batch, *positions, group, out, *window, in)`."""
    rank, groups = len(geometry.size), geometry.groups
    inputs, outputs = kernel.shape[-2], kernel.shape[-1] // groups
    shape = (image.shape[0], *geometry.positions, groups, outputs, *geometry.window, inputs)
    last, unused = rank + 1, along(*[None] * (rank + 1))
    group_and_out = [(last, outputs), (last, 1)]
    image_axes = [(0, 1), *enumerate(geometry.strides, 1), (last, inputs), (None, 1)]
    return [
        image.reindex(shape, [*image_axes, *enumerate(geometry.dilation, 1), (last, 1)]),
        kernel.reindex(shape, [*unused, *group_and_out, *along(*range(rank + 1))]),
        output.reindex(shape, [*along(*range(rank + 1)), *group_and_out, *unused]),
    ]


def _leading(x: Formula, rank: int) -> Formula:
    return x.reindex(x.shape[:rank], along(*range(rank)))


def _conv(
    builder: BlockBuilder, out: Spec, image: Formula, kernel: Formula, *, geometry: Geometry
) -> Formula:
    result = builder.result(out)
    image, kernel = builder.in_memory(image), builder.in_memory(kernel)
    if view_of(kernel).strides[-1] not in (0, 1):
        kernel = builder.copy(kernel)
    image, kernel, output = _convolution_views(image, kernel, result, geometry)
    _contract(builder, image, kernel, _leading(output, len(geometry.size) + 3))
    return result


def _conv_kernel_grad(
    builder: BlockBuilder, out: Spec, image: Formula, output: Formula, *, geometry: Geometry
) -> Formula:
    result, rank = builder.result(out), len(geometry.size)
    views = _convolution_views(
        builder.in_memory(image), result, builder.in_memory(output), geometry
    )
    order = [*range(rank + 3, 2 * rank + 4), rank + 1, rank + 2, *range(rank + 1)]
    image, kernel, output = [view.permute(order) for view in views]
    _contract(builder, image, output, _leading(kernel, rank + 3))
    return result


RULES: dict[str, Callable[..., Formula]] = {
    "reduce": _reduce,
    "cumulative": _cumulative,
    "dot": _dot,
    "paired_dot": _paired_dot,
    "panel_paired_dot": _panel_paired_dot,
    "conv": _conv,
    "panel_dot": _panel_dot,
    "panel_conv": _panel_conv,
    "conv_kernel_grad": _conv_kernel_grad,
}
