"""Lowering a product of bytes, which kernels read in words of four."""

import math
from collections.abc import Callable

from ranvier.backends.native.compiler.schedule.builder import BlockBuilder
from ranvier.backends.native.compiler.schedule.formula import Formula, apply, loaded
from ranvier.backends.native.compiler.schedule.kernel import Reduction
from ranvier.backends.native.compiler.schedule.views import along, dense
from ranvier.core import dtypes
from ranvier.core.primitives import Geometry
from ranvier.core.spec import Spec

# A block of a panel with this many words stays in the nearest cache. It changes no bit.
_BLOCK_WORDS = 96


def _panel_quantized(
    builder: BlockBuilder,
    out: Spec,
    runs: Formula,
    panels: Formula,
    *scaling: Formula,
    geometry: Geometry,
) -> Formula:
    result, (count, *terms, width, _) = builder.result(out), panels.shape
    rank, kept = len(geometry.size), (*out.shape[:-1], count, width)
    shape = (*kept, *terms)
    positions, window = enumerate(geometry.strides, 1), enumerate(geometry.dilation, 1)
    pixels = [(0, 1), *positions, *along(None, None), *window, (rank + 1, 1)]
    columns = along(*[None] * (rank + 1), 0, rank + 3, *range(1, rank + 3))
    operands = [
        _words(builder, runs, (*runs.shape[:-1], terms[-1])).reindex(
            shape, pixels + along(rank + 2)
        ),
        _words(builder, panels, panels.shape[:-1]).reindex(shape, columns),
        *[builder.in_memory(each).reindex(shape, pixels + along(None)) for each in scaling],
    ]
    steps = apply("int8_dot", out.dtype, *operands).steps
    reduction = Reduction(
        "dot", tuple(terms), steps, block=_block(terms), streams=True, is_cached=builder.is_cached
    )
    builder.store_total(reduction, builder.reshaped(result, kept))
    return result


def _words(builder: BlockBuilder, x: Formula, shape: tuple[int, ...]) -> Formula:
    """Bytes as words of the same sign, in `shape`."""
    buffer, offset = builder.place(x)
    assert offset == 0
    dtype = dtypes.uint32 if x.dtype == dtypes.uint8 else dtypes.int32
    return loaded(dense(buffer, shape), Spec(shape, dtype))


def _block(terms: list[int]) -> tuple[int, int] | None:
    """The axis along which the terms are cut and the size of even pieces, if they are many."""
    for axis in reversed(range(len(terms) - 1)):
        if math.prod(terms[axis:]) > 3 * _BLOCK_WORDS // 2:
            most = max(1, _BLOCK_WORDS // math.prod(terms[axis + 1 :]))
            return axis, math.ceil(terms[axis] / math.ceil(terms[axis] / most))
    return None


RULES: dict[str, Callable[..., Formula]] = {"panel_quantized": _panel_quantized}
