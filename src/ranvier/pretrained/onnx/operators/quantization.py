"""Quantization to integers, and products of them."""

from collections.abc import Sequence
from typing import Literal

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.promotion import to_full_precision
from ranvier.core.tensor import Tensor
from ranvier.pretrained.onnx.graph import dtype_of
from ranvier.pretrained.onnx.operators.windows import AutoPad, Sizes, conv
from ranvier.pretrained.onnx.rules import Channels, from_start, operator


@operator("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: Literal[0] = 0,
    saturate: int = 1,
) -> Tensor:
    zero = ops.zeros((), dtype_of(output_dtype or 2)) if zero is None else zero
    steps = ops.astype(x, scale.dtype) / _spread(scale, x.shape, axis, block_size)
    steps = ops.round(to_full_precision(steps))
    steps = steps + ops.astype(_spread(zero, x.shape, axis, block_size), steps.dtype)
    limits = ops.iinfo(zero.dtype)
    return ops.astype(ops.clip(steps, limits.min, limits.max), zero.dtype)


@operator("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = _centred(x, None if zero is None else _spread(zero, x.shape, axis, block_size))
    y = ops.astype(steps, dtypes.float32) * _spread(scale, x.shape, axis, block_size)
    return ops.astype(y, dtype_of(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def quantize_by_range(x: Tensor, /) -> tuple[Tensor, Tensor, Tensor]:
    low, high = ops.minimum(ops.min(x), 0), ops.maximum(ops.max(x), 0)
    scale = ops.where(high == low, 1, (high - low) / 255)
    zero = ops.astype(ops.round(ops.clip(-low / scale, 0, 255)), dtypes.uint8)
    return quantize(x, scale, zero), scale, zero


@operator("MatMulInteger")
def matmul_integers(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None, /
) -> Tensor:
    by_row = a_zero[:, None] if a_zero is not None and a_zero.ndim == 1 < a.ndim else a_zero
    return _centred(a, by_row) @ _centred(b, b_zero)


@operator("ConvInteger", Channels.LAST)
def conv_integers(
    x: Tensor,
    kernel: Tensor,
    x_zero: Tensor | None = None,
    kernel_zero: Tensor | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    x = _centred(x, x_zero)
    kernel = _centred(kernel, None if kernel_zero is None else _spread(kernel_zero, kernel.shape))
    return conv(
        x, kernel, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    )


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    x = ops.astype(x, dtypes.int32)
    return x if zero is None else x - ops.astype(zero, dtypes.int32)


def _spread(values: Tensor, shape: Sequence[int], axis: int = 0, block_size: int = 0) -> Tensor:
    """Scales or zeros, for a whole tensor, an axis or blocks along it, made to fit `shape`."""
    if values.size == 1:
        return values.reshape(())
    axis = from_start(axis, len(shape))
    if block_size:
        return ops.take(values, ops.arange(shape[axis]) // block_size, axis)
    return values.reshape((-1,) + (1,) * (len(shape) - axis - 1))
