"""Lowering reductions and products. The order of every sum is fixed here, by shapes alone.

- A reduction of 8 or more terms that include the last axis runs in `LANES` interleaved partial
  results. Any other runs term by term.
- No partial result takes more than `_CHAIN` terms: longer reductions are cut into blocks, whose
  results are reduced in the same way.
- A dot or convolution adds blocks of at most `_DOT_CHAIN` products with fused multiply-adds,
  starting each from zero, and then adds the blocks in order.
"""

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
from ranvier.core.primitives import Geometry
from ranvier.core.primitives.layout import Axes
from ranvier.core.primitives.reductions import identity
from ranvier.core.spec import Shape, Spec

_CHAIN = 128
_DOT_CHAIN = 320
_FEW_RESULTS = 1 << 16

# From this many rows on, a transposed right-hand side is worth copying once for all chunks.
_MANY_ROWS = 512

# Shorter gathered rows share cache lines with others, and are better copied together.
_LONG_ROW_BYTES = 256


def _reduce(
    builder: BlockBuilder, out: Spec, x: Formula, *, op: str, axes: Axes, first: bool = False
) -> Formula:
    length = math.prod(x.shape[axis] for axis in axes)
    if not length:
        return constant(identity(op, out.dtype), out)
    in_lanes = len(x.shape) - 1 in axes and length >= LANES // 2
    terms = x.permute([axis for axis in range(len(x.shape)) if axis not in axes] + list(axes))
    block = _CHAIN * (LANES if in_lanes else 1)
    if in_lanes or length > block:
        terms = builder.reshaped(terms, (*out.shape, length))
    while terms.shape[-1:] > (block,) and len(terms.shape) > out.ndim:
        terms = _partial_results(builder, terms, out.ndim, 0, block, op, in_lanes)
    result = builder.result(out)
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
    builder: BlockBuilder, a: Formula, b: Formula, target: Formula, *, b_is_weight: bool = False
) -> None:
    """Store the sum of `a * b` over the axes that they have beyond those of `target`."""
    rank, terms = len(target.shape), apply("mul", a.dtype, a, b)
    reduced = terms.shape[rank:]
    if not terms.size:
        builder.store(constant(0, target.spec), target)
    elif math.prod(reduced) <= _DOT_CHAIN:
        builder.store_total(_reduction("dot", terms, rank), target)
    elif _shares_blocks(b, target, b_is_weight):
        partial = _partial_results(builder, terms, rank, *_dot_block(reduced), "dot", False)
        builder.store_total(_reduction("add", partial, rank), target)
    else:
        axis, size = _dot_block(reduced)
        terms = _merge_axes(terms, rank + axis + 1)
        reduction = Reduction("dot", terms.shape[rank:], terms.steps, block=(axis, size))
        builder.store_total(reduction, target)


def _shares_blocks(b: Formula, target: Formula, b_is_weight: bool) -> bool:
    """Whether threads should share out a product's blocks of terms, and not its results.

    The order of each sum is the same either way. Sharing the blocks pays for a long sum with few
    results, and where the blocks' sums are fewer than a weight's elements: a thread then reads
    only its own rows of the weight, the same ones that it goes on to update.
    """
    reduced = b.shape[len(target.shape) :]
    axis, size = _dot_block(reduced)
    blocks = math.prod(reduced[:axis]) * math.ceil(reduced[axis] / size)
    is_lighter = b_is_weight and target.size * blocks < view_of(b).walked(b.shape)
    return target.size <= _FEW_RESULTS and (math.prod(reduced) >= 4 * _DOT_CHAIN or is_lighter)


def _dot_block(reduced: Shape) -> tuple[int, int]:
    """The axis along which a long sum of products is cut, and the size of its even pieces."""
    axis = max(a for a in range(len(reduced)) if math.prod(reduced[a:]) > _DOT_CHAIN)
    extent, most = reduced[axis], _DOT_CHAIN // math.prod(reduced[axis + 1 :])
    divisors = (size for size in range(most, most // 2, -1) if extent % size == 0)
    return axis, next(divisors, math.ceil(extent / math.ceil(extent / most)))


def reads_in_place(builder: BlockBuilder, a: Formula) -> bool:
    """Whether a dot takes the left factor `a` from the rows that it gathers, with no copy.

    That spares a loop the copy of each batch, which another core would have to fetch. The source
    must not change in the loop, or a late read could keep it from being updated in place.
    """
    source = a.gathered_from
    if source is None or source.buffer not in builder.invariant:
        return False
    return source.walked(a.shape) * a.dtype.itemsize >= _LONG_ROW_BYTES


def _dot(builder: BlockBuilder, out: Spec, a: Formula, b: Formula) -> Formula:
    a = a if reads_in_place(builder, a) else builder.in_memory(a)
    b, result = builder.in_memory(b), builder.result(out)
    strides = view_of(b).strides
    is_shared = not any(b.shape[axis] > 1 for axis in range(out.ndim - 2))
    # What a recurrent loop leaves unchanged stays in every core's cache, so it does not count.
    is_weight = is_shared and buffer_of(b) not in builder.invariant
    if strides[-1] > 1 and out.shape[-2] > 1:
        if builder.outer is not None and buffer_of(b) in builder.invariant:
            b = builder.outer.copy(b)
        elif is_shared and out.shape[-2] >= _MANY_ROWS:
            b = builder.copy(b)
    batch, row, column = range(out.ndim - 2), out.ndim - 2, out.ndim - 1
    shape = (*out.shape, a.shape[-1])
    a = a.reindex(shape, along(*batch, row, None, column))
    b = b.reindex(shape, along(*batch, None, column, row))
    _contract(builder, a, b, result, b_is_weight=is_weight)
    return result


def _panel_dot(builder: BlockBuilder, out: Spec, a: Formula, panels: Formula) -> Formula:
    result, (count, depth, width) = builder.result(out), panels.shape
    shape = (out.shape[0], count, width, depth)
    a = builder.in_memory(a).reindex(shape, along(0, None, None, 1))
    panels = builder.in_memory(panels).reindex(shape, along(None, 0, 2, 1))
    _contract(builder, a, panels, builder.reshaped(result, shape[:-1]))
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
    "conv": _conv,
    "panel_dot": _panel_dot,
    "panel_conv": _panel_conv,
    "conv_kernel_grad": _conv_kernel_grad,
}
