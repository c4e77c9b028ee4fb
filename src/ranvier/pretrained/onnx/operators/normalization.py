"""Normalization. Statistics of half types are taken in float32."""

import math
from typing import Literal

from ranvier import ops
from ranvier.core.promotion import to_full_precision
from ranvier.core.tensor import Tensor
from ranvier.nn import functional
from ranvier.pretrained.onnx.rules import Channels, NodeCall, from_start, operator


@operator("BatchNormalization", Channels.LAST, since=7)
def batch_norm(
    call: NodeCall,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    /,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    """In training it follows the batch as `nn.BatchNorm` does, unless its buffers are frozen."""
    scope, old = call.scope, (mean, variance)
    names = [call.buffers.get(value, "") for value in call.node["inputs"][3:]]
    learns = call.training and all(name and not scope.is_frozen(name) for name in names)
    if not learns and not training_mode:
        return (functional.batch_norm(x, mean, variance, scale, bias, epsilon=epsilon),)
    kept = scope.counted(x) if learns else None
    scope.knows_masks = False  # That was asked for the rows of weight 0. No operator knows masks.
    found = functional.batch_statistics(x, mask=kept)
    places = math.prod(x.shape[1:-1])
    count = ops.asarray(x.shape[0] * places) if kept is None else ops.count_nonzero(kept) * places
    # One value a channel has no variance.
    used = [ops.where(count > 1, new, past) for new, past in zip(found, old, strict=True)]
    running = [momentum * past + (1 - momentum) * new for new, past in zip(used, old, strict=True)]
    for name, value in zip(names if learns else (), running, strict=False):
        scope.update(name, value)
    y = functional.batch_norm(x, used[0], used[1], scale, bias, epsilon=epsilon)
    return (y, *(ops.astype(value, mean.dtype) for value in running)) if training_mode else (y,)


@operator("InstanceNormalization", Channels.LAST)
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, /, *, epsilon: float = 1e-5) -> Tensor:
    return functional.group_norm(x, x.shape[-1], scale, bias, epsilon=epsilon)


# Before opset 21, the scale and bias were by group.
@operator("GroupNormalization", Channels.LAST, since=21)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    /,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Tensor:
    return functional.group_norm(x, num_groups, scale, bias, epsilon=epsilon)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    axes, wide = tuple(range(from_start(axis, x.ndim), x.ndim)), to_full_precision(x)
    mean = ops.mean(wide, axes, keepdims=True)
    centred = wide - mean
    factor = ops.rsqrt(ops.mean(ops.square(centred), axes, keepdims=True) + epsilon)
    y = ops.astype(centred * factor, x.dtype) * scale
    return y if bias is None else y + bias, mean.astype("float32"), factor.astype("float32")


@operator("RMSNormalization")
def rms_norm(
    x: Tensor,
    scale: Tensor,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Tensor:
    axes, wide = tuple(range(from_start(axis, x.ndim), x.ndim)), to_full_precision(x)
    unit = wide * ops.rsqrt(ops.mean(ops.square(wide), axes, keepdims=True) + epsilon)
    return ops.astype(unit, scale.dtype) * scale


@operator("LpNormalization")
def unit_norm(x: Tensor, /, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = ops.linalg.vector_norm(x, axis=axis, keepdims=True, ord=p)
    return x / ops.where(norm == 0, 1, norm)


@operator("MeanVarianceNormalization")
def standardize(
    x: Tensor, /, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    centred = x - ops.mean(x, tuple(axes), keepdims=True)
    return centred / (ops.std(x, tuple(axes), keepdims=True) + epsilon)


@operator("LRN", Channels.LAST)
def local_response(
    x: Tensor, /, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    wide = to_full_precision(x)
    power = ops.window_sum(wide * wide, (1,) * (x.ndim - 1) + (size,), padding="same")
    return ops.astype(wide / (bias + alpha / size * power) ** beta, x.dtype)
