"""Every layer that PyTorch has, or that is a short formula in it: values and gradients."""

import numpy as np
import pytest
import torch
from torch.func import functional_call
from torch.nn import functional as F

from ranvier import nn
from tests.nn.layers.harness import assert_matches_torch, normal

ROWS, SIGNAL, IMAGE, VOLUME = (5, 6), (2, 9, 4), (2, 7, 6, 4), (2, 4, 5, 4, 2)
X, Y, Z, MASK = (nn.Input(name) for name in ("x", "y", "z", "mask"))


def first(function):
    """A PyTorch function of channels-first tensors, for channels-last ones."""
    return lambda w, x: function(w, x.movedim(-1, 1)).movedim(1, -1)


def oihw(kernel):
    return kernel.movedim((-1, -2), (0, 1))


def conv(function, pad=(), **options):
    def reference(w, x):
        return function(F.pad(x, pad), oihw(w["kernel"]), w.get("bias"), **options)

    return first(reference)


def transposed(function, groups=1, **options):
    def reference(w, x):
        kernel = torch.cat(w["kernel"].movedim((-2, -1), (0, 1)).chunk(groups, 1))
        return function(x, kernel, w["bias"], groups=groups, **options)

    return first(reference)


def plain(function, *args, **options):
    return first(lambda _, x: function(x, *args, **options))


def blur(_, x):
    taps = torch.tensor([1.0, 2.0, 1.0]).double() / 4
    kernel = torch.outer(taps, taps).expand(4, 1, 3, 3)
    return F.conv2d(F.pad(x, [1] * 4, mode="reflect"), kernel, stride=2, groups=4)


UNARY = [
    (nn.Dense(3), ROWS, lambda w, x: F.linear(x, w["kernel"].T, w["bias"])),
    (nn.Dense(3, "tanh", use_bias=False), SIGNAL, lambda w, x: (x @ w["kernel"]).tanh()),
    (nn.Dense(3, "softmax"), ROWS, lambda w, x: (x @ w["kernel"] + w["bias"]).softmax(-1)),
    (nn.Bias(), SIGNAL, lambda w, x: x + w["bias"]),
    (nn.Activation("gelu"), ROWS, lambda _, x: F.gelu(x)),
    (nn.PositionEmbedding(12), SIGNAL, lambda w, x: x + w["kernel"][:9]),
    (nn.Conv(3, 3, padding="causal", dilation=2), SIGNAL, conv(F.conv1d, (4, 0), dilation=2)),
    (nn.Conv(3, (3, 2), strides=2, padding=1), IMAGE, conv(F.conv2d, stride=2, padding=1)),
    (nn.Conv(6, 3, groups=2, padding="same"), IMAGE, conv(F.conv2d, groups=2, padding="same")),
    (nn.Conv(2, 2, padding=((0, 1), 2), use_bias=False), IMAGE, conv(F.conv2d, (2, 2, 0, 1))),
    (nn.Conv(3, 2, strides=(1, 2, 1)), VOLUME, conv(F.conv3d, stride=(1, 2, 1))),
    (nn.ConvTranspose(3, 3, dilation=2), SIGNAL, transposed(F.conv_transpose1d, dilation=2)),
    (
        nn.ConvTranspose(6, 3, strides=2, padding=1, output_padding=1, groups=2),
        IMAGE,
        transposed(F.conv_transpose2d, 2, stride=2, padding=1, output_padding=1),
    ),
    (nn.ConvTranspose(2, 2, strides=2), VOLUME, transposed(F.conv_transpose3d, stride=2)),
    (nn.MaxPool(3, strides=2, padding=1), SIGNAL, plain(F.max_pool1d, 3, 2, 1)),
    (nn.MaxPool(2), IMAGE, plain(F.max_pool2d, 2)),
    (nn.MaxPool((2, 1, 2)), VOLUME, plain(F.max_pool3d, (2, 1, 2))),
    (nn.AvgPool(2), VOLUME, plain(F.avg_pool3d, 2)),
    (nn.AvgPool(3, padding=1), IMAGE, plain(F.avg_pool2d, 3, 3, 1, count_include_pad=False)),
    (nn.AvgPool(3, padding=1, count_padding=True), SIGNAL, plain(F.avg_pool1d, 3, 3, 1)),
    (nn.LpPool(2), IMAGE, plain(F.lp_pool2d, 2, 2)),
    (nn.LpPool(3, p=3, strides=2), SIGNAL, first(lambda _, x: F.lp_pool1d(x.abs(), 3, 3, 2))),
    (nn.AdaptiveMaxPool((3, 2)), IMAGE, plain(F.adaptive_max_pool2d, (3, 2))),
    (nn.AdaptiveAvgPool((2, 3, 5)), VOLUME, plain(F.adaptive_avg_pool3d, (2, 3, 5))),
    (nn.AdaptiveLpPool(3), SIGNAL, plain(F.lp_pool1d, 2, 3)),
    (nn.GlobalMaxPool(), IMAGE, lambda _, x: x.amax((1, 2))),
    (nn.GlobalAvgPool(), VOLUME, lambda _, x: x.mean((1, 2, 3))),
    (nn.GlobalLpPool(p=1), SIGNAL, lambda _, x: torch.linalg.vector_norm(x, 1, 1)),
    (nn.BlurPool(), IMAGE, first(blur)),
    (
        nn.BatchNorm(),
        IMAGE,
        lambda w, x: (x - w["mean"]) / (w["variance"] + 1e-5).sqrt() * w["scale"] + w["bias"],
    ),
    (nn.LayerNorm(0.1), SIGNAL, lambda w, x: F.layer_norm(x, [4], w["scale"], w["bias"], 0.1)),
    (nn.LayerNorm(use_scale=False, use_bias=False), ROWS, lambda _, x: F.layer_norm(x, [6])),
    (nn.GroupNorm(2), IMAGE, first(lambda w, x: F.group_norm(x, 2, w["scale"], w["bias"]))),
    (
        nn.InstanceNorm(),
        SIGNAL,
        first(lambda w, x: F.instance_norm(x, weight=w["scale"], bias=w["bias"])),
    ),
    (nn.RMSNorm(), SIGNAL, lambda w, x: F.rms_norm(x, [4], w["scale"], 1e-5)),
    (nn.Normalize(range(6), 2), ROWS, lambda _, x: (x - torch.arange(6)) / 2),
    (nn.Flatten(), IMAGE, lambda _, x: x.flatten(1)),
    (nn.Reshape((-1, 3)), SIGNAL, lambda _, x: x.reshape(2, 12, 3)),
    (nn.Transpose((0, -1, 1)), SIGNAL, lambda _, x: x.permute(0, 2, 1)),
    (nn.Pad(((1, 2), 1), value=3), IMAGE, plain(F.pad, (1, 1, 1, 2), value=3)),
    (nn.Pad(2, mode="reflect"), SIGNAL, plain(F.pad, (2, 2), "reflect")),
    (nn.Pad(1, mode="edge"), VOLUME, plain(F.pad, [1] * 6, "replicate")),
    (nn.Resize((10, 4)), IMAGE, plain(F.interpolate, (10, 4), mode="bilinear")),
    (nn.Resize(3), VOLUME, plain(F.interpolate, 3, mode="trilinear")),
    (nn.Resize(14, method="nearest"), SIGNAL, plain(F.interpolate, 14, mode="nearest-exact")),
    (
        nn.Resize((3, 8), method="cubic", antialias=True),
        IMAGE,
        plain(F.interpolate, (3, 8), mode="bicubic", antialias=True),
    ),
    (nn.Split((1, 2, 3)), ROWS, lambda _, x: x.split([1, 2, 3], -1)),
    (nn.Split(3, axis=1), SIGNAL, lambda _, x: x.chunk(3, 1)),
    (nn.Residual(nn.Dense(6)), ROWS, lambda w, x: x + x @ w["kernel"] + w["bias"]),
]


@pytest.mark.parametrize(("layer", "shape", "reference"), UNARY, ids=[repr(c[0]) for c in UNARY])
def test_layer_of_one_input(backend, layer, shape, reference):
    assert_matches_torch(X >> layer, {"x": normal(*shape)}, reference)


def recurrent(kind):
    """PyTorch's own cell, given Keras-ordered weights."""

    def reference(w, x, y=None, z=None):
        def gates(array):
            parts = array.t().chunk(3)
            return torch.cat([parts[1], parts[0], parts[2]]) if kind is torch.nn.GRU else array.t()

        named = {
            "weight_ih_l0": gates(w["kernel"]),
            "weight_hh_l0": gates(w["recurrent_kernel"]),
            "bias_ih_l0": gates(w["bias"]),
            "bias_hh_l0": gates(w.get("recurrent_bias", w["bias"] * 0)),
        }
        start = None if y is None else y[None] if z is None else (y[None], z[None])
        output, state = functional_call(kind(4, 3, batch_first=True).double(), named, (x, start))
        return output, *(part[0] for part in (state if isinstance(state, tuple) else [state]))

    return reference


def attention(causal=False):
    def reference(w, x, y=None, z=None, mask=None):
        y = x if y is None else y
        sources = {"query": x, "key": y, "value": y if z is None else z}
        heads = [
            (source @ w[role]["kernel"] + w[role]["bias"]).unflatten(-1, (2, -1)).transpose(1, 2)
            for role, source in sources.items()
        ]
        allowed = torch.ones(x.shape[1], y.shape[1], dtype=bool)
        allowed = allowed.tril() if causal else allowed
        if mask is not None:
            allowed = allowed & mask.reshape(len(mask), *[1] * (4 - mask.ndim), *mask.shape[1:])
        mixed = F.scaled_dot_product_attention(*heads, allowed).transpose(1, 2).flatten(2)
        return mixed @ w["output"]["kernel"] + w["output"]["bias"]

    return reference


STEPS = normal(2, 9, seed=1) > -0.3
STATES = {"x": SIGNAL, "y": (2, 3), "z": (2, 3)}
GRAPHS = {
    "bilinear": (
        nn.Bilinear(3)(X, Y),
        {"x": SIGNAL, "y": (2, 9, 5)},
        lambda w, x, y: F.bilinear(x, y, w["kernel"].movedim(-1, 0), w["bias"]),
    ),
    "embedding with repeated ids": (
        X >> nn.Embedding(5, 3),
        {"x": np.array([[0, 4, 4], [2, 0, 4]])},
        lambda w, x: F.embedding(x, w["kernel"]),
    ),
    "add": (nn.Add()(X, Y, X), {"x": SIGNAL, "y": (2, 1, 4)}, lambda _, x, y: 2 * x + y),
    "subtract": (nn.Subtract()(X, Y), {"x": ROWS, "y": ROWS}, lambda _, x, y: x - y),
    "multiply": (nn.Multiply()(X, Y), {"x": ROWS, "y": (6,)}, lambda _, x, y: x * y),
    "concatenate": (
        nn.Concatenate(1)(X, Y),
        {"x": SIGNAL, "y": (2, 2, 4)},
        lambda _, x, y: torch.cat([x, y], 1),
    ),
    "constant": (nn.Add()(X, nn.Constant(2.5)), {"x": ROWS}, lambda _, x: x + 2.5),
    "cond": (
        nn.Cond(lambda x: x[:, 0] > 0)(X, X, Y),
        {"x": ROWS, "y": ROWS},
        lambda _, x, y: torch.where(x[:, :1] > 0, x, y),
    ),
    "masked mean": (
        nn.GlobalAvgPool()(X, mask=MASK),
        {"x": SIGNAL, "mask": STEPS},
        lambda _, x, mask: torch.stack(
            [row[kept].mean(0) for row, kept in zip(x, mask, strict=True)]
        ),
    ),
    "masked maximum": (
        nn.GlobalMaxPool()(X, mask=MASK),
        {"x": SIGNAL, "mask": STEPS},
        lambda _, x, mask: torch.stack(
            [row[kept].amax(0) for row, kept in zip(x, mask, strict=True)]
        ),
    ),
    "lstm": (
        nn.LSTM(3, True, return_state=True)(X, initial_state=(Y, Z)),
        STATES,
        recurrent(torch.nn.LSTM),
    ),
    "gru": (
        nn.GRU(3, True, return_state=True)(X, initial_state=Y),
        {"x": SIGNAL, "y": (2, 3)},
        recurrent(torch.nn.GRU),
    ),
    "last output, reversed": (
        X >> nn.LSTM(3, reverse=True),
        {"x": SIGNAL},
        lambda w, x: recurrent(torch.nn.LSTM)(w, x.flip(1))[1],
    ),
    "self-attention": (X >> nn.MultiHeadAttention(2), {"x": SIGNAL}, attention()),
    "causal attention with hidden keys": (
        nn.MultiHeadAttention(2, causal=True)(X, mask=MASK),
        {"x": SIGNAL, "mask": (STEPS & (np.arange(9) > 1))[:, None]},
        attention(causal=True),
    ),
    "cross-attention": (
        nn.MultiHeadAttention(2, head_width=3)(X, Y, Z, mask=MASK),
        {"x": SIGNAL, "y": (2, 5, 3), "z": (2, 5, 6), "mask": normal(2, 9, 5) > 0},
        attention(),
    ),
}


@pytest.mark.parametrize(("model", "inputs", "reference"), GRAPHS.values(), ids=GRAPHS)
def test_graph(backend, model, inputs, reference):
    arrays = {
        name: normal(*given, seed=ord(name[0])) if isinstance(given, tuple) else given
        for name, given in inputs.items()
    }
    assert_matches_torch(model, arrays, reference)


def test_batch_norm_in_training(backend):
    reference = first(lambda w, x: F.batch_norm(x, None, None, w["scale"], w["bias"], True))
    assert_matches_torch(X >> nn.BatchNorm(), {"x": normal(*IMAGE) + 3}, reference, "train")
