"""Attention and rotary positions, which have been operators since opset 23."""

import math
from typing import Literal

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.errors import UnsupportedError
from ranvier.core.tensor import Tensor
from ranvier.nn import functional
from ranvier.pretrained.onnx.rules import operator


def _by_head(x: Tensor, heads: int) -> Tensor:
    """`(batch, steps, heads, width)`, from either of ONNX's layouts."""
    if x.ndim == 4:
        return ops.moveaxis(x, 1, 2)
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads)


def _like(original: Tensor, x: Tensor) -> Tensor:
    """The reverse of `_by_head`."""
    if original.ndim == 4:
        return ops.moveaxis(x, 2, 1)
    return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])


@operator("Attention")
def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    lengths: Tensor | None = None,
    /,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: Literal[-1] = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: Literal[-1] = -1,
    scale: float | None = None,
    softcap: Literal[0] = 0,
    softmax_precision: Literal[1] = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """`qk_matmul_output_mode` concerns only the scores, which this does not give."""
    if lengths is not None:
        raise UnsupportedError("Ranvier does not have its input nonpad_kv_seqlen.")
    q = _by_head(queries, q_num_heads)
    k, v = _by_head(keys, kv_num_heads), _by_head(values, kv_num_heads)
    new = k.shape[1]
    if past_keys is not None and past_values is not None:
        k = ops.concat([_by_head(past_keys, 0), k], 1)
        v = ops.concat([_by_head(past_values, 0), v], 1)
    steps, total = q.shape[1], k.shape[1]
    allowed = bias = None
    if mask is not None:
        is_boolean = mask.dtype == dtypes.bool_
        mask = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
        # A mask that is too short hides the keys after it.
        widths = [(0, 0)] * 3 + [(0, total - mask.shape[3])]
        mask = ops.pad(mask, widths, constant_values=False if is_boolean else -math.inf)
        allowed, bias = (mask, None) if is_boolean else (None, mask)
    if is_causal:
        seen = (ops.arange(total) <= ops.arange(steps)[:, None] + (total - new))[None, None]
        allowed = seen if allowed is None else allowed & seen
    wide = ops.astype(q, ops.result_type(q, dtypes.float32))
    scaled = wide if scale is None else wide * (scale * math.sqrt(q.shape[3]))
    y = ops.astype(functional.attention(scaled, k, v, mask=allowed, bias=bias), q.dtype)
    return _like(queries, y), ops.moveaxis(k, 2, 1), ops.moveaxis(v, 2, 1)


@operator("RotaryEmbedding")
def rotary(
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    /,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _by_head(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    cos, sin = (
        (table if positions is None else table[positions])[:, :, None, : width // 2]
        for table in (cosines, sines)
    )
    turned = heads[..., :width]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else ops.split(turned, 2, -1)
    pairs = ops.stack([cos * a - sin * b, sin * a + cos * b], -1 if interleaved else -2)
    return _like(x, ops.concat([pairs.reshape(turned.shape), heads[..., width:]], -1))
