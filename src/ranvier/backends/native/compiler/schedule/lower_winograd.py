"""Lowering Winograd's convolutions. The order of their arithmetic is fixed here.

Along one axis, with four pixels `d` and three taps `g`, the two outputs are

    _outputs(_pixels(d) * _taps(g))

Two axes take each step along the rows and then along the columns. A sum over channels comes before
`_outputs`, so a kernel has 16 dots whose factors are formulas, and whose totals its steps combine.
The kernel's gradient is the transpose of all this.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ranvier.backends.native.compiler.schedule.builder import BlockBuilder, view_of
from ranvier.backends.native.compiler.schedule.formula import (
    Formula,
    Step,
    StepList,
    Steps,
    apply,
    constant,
    index_along,
)
from ranvier.backends.native.compiler.schedule.kernel import Kernel, Reduction
from ranvier.backends.native.compiler.schedule.views import AxisMap, along
from ranvier.backends.native.winograd import POINTS, winograd_conv, winograd_kernel_grad
from ranvier.core import dtypes, passes
from ranvier.core import primitives as p
from ranvier.core.graph import Equation, Graph, Var
from ranvier.core.spec import Shape, Spec

# A small square of formulas, in row-major order.
_Square: TypeAlias = list[Formula]
# The zeros before and after an image's rows, and its columns.
_Padding: TypeAlias = Sequence[tuple[int, int]]

# The products in a block. With few pairs of channels, a shorter one stays in the nearest cache.
_CHANNELS_CHAIN, _TILES_CHAIN, _SHORT_TILES_CHAIN = 64, 32, 16
_FEW_PAIRS = 512

_add, _sub = (functools.partial(apply, op, dtypes.float32) for op in ("add", "sub"))


def _half(x: Formula) -> Formula:
    return apply("mul", x.dtype, x, constant(0.5, x.spec))


def _pixels(a: Formula, b: Formula, c: Formula, d: Formula) -> list[Formula]:
    return [_sub(a, c), _add(b, c), _sub(c, b), _sub(d, b)]


def _taps(a: Formula, b: Formula, c: Formula) -> list[Formula]:
    return [a, _half(_add(_add(a, c), b)), _half(_sub(_add(a, c), b)), c]


def _outputs(a: Formula, b: Formula, c: Formula, d: Formula) -> list[Formula]:
    return [_add(a, _add(b, c)), _add(_sub(b, c), d)]


def _outputs_transposed(a: Formula, b: Formula) -> list[Formula]:
    return [a, _add(a, b), _sub(a, b), b]


def _taps_transposed(a: Formula, b: Formula, c: Formula, d: Formula) -> list[Formula]:
    return [_add(a, _half(_add(b, c))), _half(_sub(b, c)), _add(_half(_add(b, c)), d)]


def _both_ways(transform: Callable[..., list[Formula]], square: _Square) -> _Square:
    side = math.isqrt(len(square))
    rows = [transform(*square[start : start + side]) for start in range(0, len(square), side)]
    columns = [transform(*column) for column in zip(*rows, strict=True)]
    return [each for row in zip(*columns, strict=True) for each in row]


def _square(
    x: Formula, shape: Shape, axes: AxisMap, side: int, first: int, gaps: Shape = (1, 1)
) -> _Square:
    """`x` along `axes`, from each point of a square on its axes `first` and `first + 1`."""
    points = itertools.product(range(side), repeat=2)
    return [x.reindex(shape, axes, [*[0] * first, y * gaps[0], z * gaps[1]]) for y, z in points]


def _stores(values: _Square, targets: _Square) -> Steps:
    steps = StepList()
    for value, target in zip(values, targets, strict=True):
        steps.extend(apply("store", value.dtype, value, view=view_of(target)).steps)
    return steps.finish()


def _store_dots(
    builder: BlockBuilder,
    factors: Sequence[_Square],
    transform: Callable[..., list[Formula]],
    targets: _Square,
    chain: int,
) -> None:
    """Store the `transform` of 16 dots, over the axes that `factors` have beyond `targets`."""
    steps, shape, dtype = StepList(), targets[0].shape, targets[0].dtype
    left, right = ([steps.extend(x.steps)[-1] for x in square] for square in factors)
    products = [Step("mul", dtype, pair) for pair in zip(left, right, strict=True)]
    terms = factors[0][0].shape[len(shape) :]
    reduction = Reduction(
        "dot", terms, (*steps.finish(), *products), dots=len(products), chain=chain
    )
    totals = [Formula(shape, (Step("total", dtype, bits=n),)) for n in range(len(products))]
    # Products that underflow can leave -0, which adding 0 makes +0.
    results = [_add(constant(0, x.spec), x) for x in _both_ways(transform, totals)]
    stores = _stores(results, targets)
    builder.block.append(Kernel(shape, stores, reduction, (), builder.scope))


def _channels_together(builder: BlockBuilder, image: Formula) -> Formula:
    return image if image.view and image.view.strides[-1] == 1 else builder.copy(image)


def with_masked_borders(graph: Graph) -> Graph:
    """`graph` in which tiles read a padded input where it lies, and are told its `padding`.

    An image that the graph makes needs none of this, as it is written inside its border.
    """
    inputs = set(graph.inputs)
    pads = {each.outputs[0]: each for each in graph.equations if _frames_input(each, inputs)}
    equations = []
    for each in graph.equations:
        if _gains_by_masks(each) and (pad := pads.get(each.inputs[0])):
            params = {**each.params, "padding": [pair[:2] for pair in pad.params["widths"][1:3]]}
            each = each._replace(inputs=(*pad.inputs, each.inputs[1]), params=params)
        equations.append(each)
    masked = Graph(graph.inputs, equations, graph.outputs, graph.constants)
    return passes.prune(masked) if pads else graph


def _frames_input(equation: Equation, inputs: set[Var]) -> bool:
    """Whether it puts a border of +0 around the rows and columns of one of `inputs`."""
    if equation.primitive is not p.pad or equation.inputs[0] not in inputs:
        return False
    image, widths = equation.inputs[0].spec, equation.params["widths"]
    if image.ndim != 4 or image.dtype != dtypes.float32 or not image.size:
        return False
    is_zero = constant(equation.params["value"], image) == constant(0, image)
    return is_zero and not any([*widths[0], widths[1][2], widths[2][2], *widths[3]])


def _gains_by_masks(equation: Equation) -> bool:
    if equation.primitive is winograd_kernel_grad:
        *_, inputs, outputs = equation.outputs[0].spec.shape
        return bool(inputs * outputs // equation.params["groups"] > _FEW_PAIRS)
    return equation.primitive is winograd_conv


def _padded(builder: BlockBuilder, image: Formula, padding: _Padding) -> Formula:
    """`image` with its border, where a load takes the nearest pixel and then clears its bits."""
    image = _channels_together(builder, image)
    if not padding:
        return image
    batch, *sizes, channels = image.shape
    plane = tuple(size + sum(pair) for size, pair in zip(sizes, padding, strict=True))
    spec, shape, view = Spec(plane, dtypes.int64), (batch, *plane, channels), view_of(image)

    def integer(op: str, *operands: Formula | int) -> Formula:
        formulas = [constant(x, spec) if isinstance(x, int) else x for x in operands]
        return apply(op, spec.dtype, *formulas)

    offset, mask = constant(0, spec), constant(-1, spec)
    for axis, (size, (low, _)) in enumerate(zip(sizes, padding, strict=True)):
        place = integer("sub", index_along(axis, spec), low)
        nearest = integer("min", integer("max", place, 0), size - 1)
        offset = integer("add", offset, integer("mul", nearest, view.strides[axis + 1]))
        mask = integer("select", apply("eq", dtypes.bool_, nearest, place), mask, 0)
    offsets, masks = (
        builder.copy(table).reindex(shape, along(None, 0, 1, None))
        for table in (offset, apply("convert", dtypes.int32, mask))
    )
    pixels = apply("load", image.dtype, offsets, view=view.reindex(shape, along(0, None, None, 3)))
    kept = apply("and", dtypes.int32, apply("bitcast", dtypes.int32, pixels), masks)
    return apply("bitcast", image.dtype, kept)


def _kernel(builder: BlockBuilder, out: Spec, kernel: Formula, *, groups: int) -> Formula:
    result, (_, panels, _, _, inputs, width) = builder.result(out), out.shape
    shape, axes = (groups, panels, inputs, width), [(3, panels * width), (3, width), *along(2, 3)]
    taps = _both_ways(_taps, _square(builder.in_memory(kernel), shape, axes, 3, 0))
    stores = _stores(taps, _square(result, shape, along(0, 1, 4, 5), POINTS, 2))
    builder.block.append(Kernel(shape, stores, None, (), builder.scope))
    return result


def _tiles(output: Shape, dilation: Shape) -> tuple[Shape, AxisMap]:
    """The four axes of an example's tiles. Those of a dilated kernel are interleaved."""
    (_, height, width, _), (down, across) = output, dilation
    shape = (height // (2 * down), down, width // (2 * across), across)
    return shape, [(1, 2 * down), (1, 1), (2, 2 * across), (2, 1)]


def _conv(
    builder: BlockBuilder,
    out: Spec,
    image: Formula,
    kernel: Formula,
    *,
    dilation: Shape,
    padding: _Padding = (),
) -> Formula:
    result, (groups, panels, _, _, inputs, width) = builder.result(out), kernel.shape
    tiles, tile_axes = _tiles(out.shape, dilation)
    shape = (out.shape[0], *tiles, groups, panels, width, inputs)
    image_axes = [(0, 1), *tile_axes, (3, inputs), *along(None, None, 3)]
    pixels = _square(_padded(builder, image, padding), shape, image_axes, POINTS, 1, dilation)
    taps = _square(builder.in_memory(kernel), shape, along(*[None] * 5, 0, 1, 5, 4), POINTS, 2)
    output_axes = [(0, 1), *tile_axes, (3, panels * width), (3, width), (3, 1)]
    targets = _square(result, shape[:-1], output_axes, 2, 1, dilation)
    _store_dots(builder, [_both_ways(_pixels, pixels), taps], _outputs, targets, _CHANNELS_CHAIN)
    return result


def _kernel_grad(
    builder: BlockBuilder,
    out: Spec,
    image: Formula,
    output: Formula,
    *,
    dilation: Shape,
    groups: int,
    part: Shape,
    padding: _Padding = (),
) -> Formula:
    result, inputs, outputs = builder.result(out), out.shape[-2], out.shape[-1] // groups
    tiles, tile_axes = _tiles(output.shape, dilation)
    kept = (*out.shape[:2], groups, inputs, outputs)
    shape = (*kept, *part, *tiles[1:])

    def square(x: Formula, channel_axes: AxisMap, side: int) -> _Square:
        axes = [(0, part[0]), (1, part[1] * 2 * dilation[0]), *channel_axes, (0, 1), *tile_axes]
        return _square(x, shape, axes, side, 1, dilation)

    pixels = square(_padded(builder, image, padding), [(3, inputs), *along(3, None)], POINTS)
    slopes = square(_channels_together(builder, output), [(3, outputs), *along(None, 3)], 2)
    factors = [_both_ways(_pixels, pixels), _both_ways(_outputs_transposed, slopes)]
    targets = _square(result, kept, [*along(0, 1), (5, outputs), *along(4, 5)], 3, 2)
    chain = _SHORT_TILES_CHAIN if inputs * outputs <= _FEW_PAIRS else _TILES_CHAIN
    _store_dots(builder, factors, _taps_transposed, targets, chain)
    return result


RULES: dict[str, Callable[..., Formula]] = {
    "winograd_kernel": _kernel,
    "winograd_conv": _conv,
    "winograd_kernel_grad": _kernel_grad,
}
