"""Constant weights, packed once into the narrow panels that a product's tiles read.

A weight `(*terms, columns)` becomes `(panels, *terms, width)`, so a product reads it from start to
end and packs nothing. Each result is still the same sum in the same order. The width follows from
the weight and the CPU alone, so one packed copy serves any number of rows.

A dot's weight of a half type or of int8 stays so, and is widened in registers, which is exact.
"""

import functools
from collections.abc import Sequence
from typing import Any

from ranvier.backends.native import pairs, winograd
from ranvier.backends.native.convolution import convolve, image_gradient
from ranvier.backends.native.quantized import in_integers
from ranvier.backends.native.target import Target
from ranvier.core import dtypes, tracing
from ranvier.core import primitives as p
from ranvier.core.graph import Equation, Graph
from ranvier.core.primitive import Primitive
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

# Of one panel: with fewer, a single row of results could not keep the multipliers busy.
_VECTORS = 4
# A weight of fewer columns is one panel as it lies, and a smaller one stays in the nearest cache.
_LEAST_PANELS = 2
_LEAST_BYTES = 32 << 10


class _PanelProduct(Primitive):
    """A `plain` product whose second operand is packed. Only this backend's graphs hold one."""

    def __init__(self, plain: Primitive) -> None:
        self.name = f"panel_{plain.name}"
        self._plain = plain

    def infer(self, x: Spec, panels: Spec, **params: Any) -> Spec | Sequence[Spec]:
        count, *terms, width = panels.shape
        return self._plain.infer(x, x.with_shape((*terms, count * width)), **params)


panel_dot, panel_conv = _PanelProduct(p.dot), _PanelProduct(p.conv)
panel_paired_dot = _PanelProduct(pairs.paired_dot)


def with_packing(equation: Equation, is_constant: Sequence[bool], target: Target) -> Graph | None:
    """`equation` as a product with panels, if it is one with a constant weight that gains by it."""
    primitive, inputs, outputs, params, _ = equation
    if primitive in (p.conv, p.conv_image_grad) and outputs[0].spec.size:
        kernel = inputs[1].spec
        wide = Spec(kernel.shape, dtypes.at_least_float32(kernel.dtype))
        is_tiled = winograd.applies(params["geometry"], wide)
        if is_tiled or primitive is p.conv_image_grad:
            is_worthwhile = is_tiled or kernel.nbytes >= _LEAST_BYTES
            return _spelt_out(equation, wide) if is_constant[1] and is_worthwhile else None
    if primitive is p.quantized_product:
        exact = functools.partial(in_integers, **params, target=target)
        specs = [var.spec for var in inputs]
        return tracing.trace(lambda *xs: [exact(*xs)], specs).graph if is_constant[1] else None
    if primitive is p.dot and inputs[1].spec.ndim == 2:
        product = panel_dot
    elif primitive is p.conv and params["geometry"].groups == 1:
        product = panel_conv
    else:
        return None
    weight, out = inputs[1].spec, outputs[0].spec
    if not (is_constant[1] and dtypes.is_floating(out.dtype) and out.size):
        return None
    dtype = dtypes.at_least_float32(out.dtype)
    stored = weight.dtype if product is panel_dot else dtype
    width = _VECTORS * target.vector_bytes // dtype.itemsize
    if weight.shape[-1] < _LEAST_PANELS * width or weight.size * dtype.itemsize < _LEAST_BYTES:
        return None
    multiply = functools.partial(product, **params)

    def packed_product(x: Tensor, weight: Tensor) -> list[Tensor]:
        if pairs.is_paired(equation):
            result = _paired_product(x, weight, width, target.sums_pairs)
        else:
            result = multiply(p.cast(x, dtype), _packed(p.cast(weight, stored), width))
        return [p.cast(p.slice_axis(result, result.ndim - 1, 0, weight.shape[-1]), x.dtype)]

    return tracing.trace(packed_product, [var.spec for var in inputs]).graph


def _paired_product(x: Tensor, weight: Tensor, width: int, in_words: bool) -> Tensor:
    """The weight stays bfloat16. `in_words`, the two terms of each pair lie side by side."""
    x, weight = pairs.evened(pairs.flushed(x, in_words), 1), pairs.flushed(weight, True)
    weight = pairs.evened(weight, 0)
    if not in_words:
        return panel_paired_dot(x, _packed(weight, width))
    depth, columns = weight.shape
    paired = p.matrix_transpose(p.reshape_to(weight, (depth // 2, 2, columns)))
    panels = _packed(p.reshape_to(paired, (depth // 2, 2 * columns)), 2 * width)
    return panel_paired_dot(x, p.reshape_to(panels, (panels.shape[0], depth, width)))


def _spelt_out(equation: Equation, wide: Spec) -> Graph | None:
    """A convolution as the compiler would write it, to flip or transform its kernel only once."""
    if not dtypes.is_floating(wide.dtype):
        return None
    rewrite = convolve if equation.primitive is p.conv else image_gradient

    def spelt_out(x: Tensor, kernel: Tensor) -> list[Tensor]:
        result = rewrite(p.cast(x, wide.dtype), p.cast(kernel, wide.dtype), **equation.params)
        return [p.cast(result, x.dtype)]

    return tracing.trace(spelt_out, [var.spec for var in equation.inputs]).graph


def _packed(weight: Tensor, width: int) -> Tensor:
    *terms, columns = weight.shape
    if short := -columns % width:
        weight = p.pad_axis(weight, len(terms), 0, short)
    cut = p.reshape_to(weight, (*terms, (columns + short) // width, width))
    return p.move_axis(cut, len(terms), 0)
