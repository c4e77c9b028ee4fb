"""The built-in layers, one family to a file. `ranvier.nn` exports them."""

from typing import TYPE_CHECKING

from ranvier.core.lazy import on_first_use

if TYPE_CHECKING:
    from ranvier.nn.layers.attention import MultiHeadAttention
    from ranvier.nn.layers.convolution import Conv, ConvTranspose, DepthwiseConv, SeparableConv
    from ranvier.nn.layers.dropout import AlphaDropout, Dropout, FeatureAlphaDropout, SpatialDropout
    from ranvier.nn.layers.embedding import Embedding, PositionEmbedding
    from ranvier.nn.layers.functions import Activation, Cond, Lambda
    from ranvier.nn.layers.linear import Bias, Bilinear, Dense
    from ranvier.nn.layers.merging import Add, Concatenate, Multiply, Residual, Subtract
    from ranvier.nn.layers.normalization import (
        BatchNorm,
        GroupNorm,
        InstanceNorm,
        LayerNorm,
        RMSNorm,
    )
    from ranvier.nn.layers.pooling import (
        AdaptiveAvgPool,
        AdaptiveLpPool,
        AdaptiveMaxPool,
        AvgPool,
        BlurPool,
        GlobalAvgPool,
        GlobalLpPool,
        GlobalMaxPool,
        LpPool,
        MaxPool,
    )
    from ranvier.nn.layers.preprocessing import Normalize
    from ranvier.nn.layers.recurrent import GRU, LSTM, Bidirectional, ConvLSTM
    from ranvier.nn.layers.shaping import Flatten, Pad, Reshape, Resize, Split, Transpose, Unmask

__all__ = [
    "GRU",
    "LSTM",
    "Activation",
    "AdaptiveAvgPool",
    "AdaptiveLpPool",
    "AdaptiveMaxPool",
    "Add",
    "AlphaDropout",
    "AvgPool",
    "BatchNorm",
    "Bias",
    "Bidirectional",
    "Bilinear",
    "BlurPool",
    "Concatenate",
    "Cond",
    "Conv",
    "ConvLSTM",
    "ConvTranspose",
    "Dense",
    "DepthwiseConv",
    "Dropout",
    "Embedding",
    "FeatureAlphaDropout",
    "Flatten",
    "GlobalAvgPool",
    "GlobalLpPool",
    "GlobalMaxPool",
    "GroupNorm",
    "InstanceNorm",
    "Lambda",
    "LayerNorm",
    "LpPool",
    "MaxPool",
    "MultiHeadAttention",
    "Multiply",
    "Normalize",
    "Pad",
    "PositionEmbedding",
    "RMSNorm",
    "Reshape",
    "Residual",
    "Resize",
    "SeparableConv",
    "SpatialDropout",
    "Split",
    "Subtract",
    "Transpose",
    "Unmask",
]

_LAZY = {
    "attention": ("MultiHeadAttention",),
    "convolution": ("Conv", "ConvTranspose", "DepthwiseConv", "SeparableConv"),
    "dropout": ("AlphaDropout", "Dropout", "FeatureAlphaDropout", "SpatialDropout"),
    "embedding": ("Embedding", "PositionEmbedding"),
    "functions": ("Activation", "Cond", "Lambda"),
    "linear": ("Bias", "Bilinear", "Dense"),
    "merging": ("Add", "Concatenate", "Multiply", "Residual", "Subtract"),
    "normalization": (
        "BatchNorm",
        "GroupNorm",
        "InstanceNorm",
        "LayerNorm",
        "RMSNorm",
    ),
    "pooling": (
        "AdaptiveAvgPool",
        "AdaptiveLpPool",
        "AdaptiveMaxPool",
        "AvgPool",
        "BlurPool",
        "GlobalAvgPool",
        "GlobalLpPool",
        "GlobalMaxPool",
        "LpPool",
        "MaxPool",
    ),
    "preprocessing": ("Normalize",),
    "recurrent": ("GRU", "LSTM", "Bidirectional", "ConvLSTM"),
    "shaping": ("Flatten", "Pad", "Reshape", "Resize", "Split", "Transpose", "Unmask"),
}

if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.
    __getattr__, __dir__ = on_first_use(globals(), _LAZY)
