"""The mathematics of the layers, as functions of tensors. Channels come last."""

from typing import TYPE_CHECKING

from ranvier.core.lazy import on_first_use
from ranvier.nn.functional.attention import attention
from ranvier.nn.functional.dropout import alpha_dropout, dropout
from ranvier.nn.functional.linear import bilinear, dense, embedding

if TYPE_CHECKING:
    from ranvier.nn.functional.convolution import conv, conv_transpose, depthwise_conv
    from ranvier.nn.functional.normalization import (
        batch_norm,
        batch_statistics,
        group_norm,
        layer_norm,
        rms_norm,
    )
    from ranvier.nn.functional.pooling import (
        adaptive_avg_pool,
        adaptive_lp_pool,
        adaptive_max_pool,
        avg_pool,
        blur_pool,
        global_avg_pool,
        global_lp_pool,
        global_max_pool,
        lp_pool,
        max_pool,
    )
    from ranvier.nn.functional.recurrent import conv_lstm, gru, lstm
    from ranvier.nn.functional.resizing import resize

__all__ = [
    "adaptive_avg_pool",
    "adaptive_lp_pool",
    "adaptive_max_pool",
    "alpha_dropout",
    "attention",
    "avg_pool",
    "batch_norm",
    "batch_statistics",
    "bilinear",
    "blur_pool",
    "conv",
    "conv_lstm",
    "conv_transpose",
    "dense",
    "depthwise_conv",
    "dropout",
    "embedding",
    "global_avg_pool",
    "global_lp_pool",
    "global_max_pool",
    "group_norm",
    "gru",
    "layer_norm",
    "lp_pool",
    "lstm",
    "max_pool",
    "resize",
    "rms_norm",
]

_LAZY = {
    "convolution": ("conv", "conv_transpose", "depthwise_conv"),
    "normalization": ("batch_norm", "batch_statistics", "group_norm", "layer_norm", "rms_norm"),
    "pooling": (
        "adaptive_avg_pool",
        "adaptive_lp_pool",
        "adaptive_max_pool",
        "avg_pool",
        "blur_pool",
        "global_avg_pool",
        "global_lp_pool",
        "global_max_pool",
        "lp_pool",
        "max_pool",
    ),
    "recurrent": ("conv_lstm", "gru", "lstm"),
    "resizing": ("resize",),
}

if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.
    __getattr__, __dir__ = on_first_use(globals(), _LAZY)
