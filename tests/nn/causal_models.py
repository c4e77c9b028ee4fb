"""Random causal models, decoded and recomputed. To run more: python -m tests.nn.causal_models 99"""

import contextlib
import sys
from unittest import mock

import numpy as np

import ranvier as rv
from ranvier import nn
from ranvier.backends.native import target
from ranvier.core import compilation
from ranvier.core.cache import BoundedCache
from tests.backends.native.targets import TARGETS

WIDTH, IDS, LONGEST = 12, 30, 600


class Average(nn.Layer):
    """A user's layer with a state."""

    def apply(self, scope, x, *, mask=None):
        rate = rv.sigmoid(scope.param("rate", x.shape[-1:], "normal"))

        def update(mean, step):
            mean = rate * mean + (1 - rate) * step
            return mean, mean

        return scope.scan(update, rv.zeros_like(x[:, 0]), x, mask=mask)[1]


class Waves(nn.Layer):
    """A user's layer that reads the position."""

    def apply(self, scope, x):
        angles = scope.positions(x)[..., None] / rv.arange(1, x.shape[-1] + 1)
        return x + rv.astype(rv.sin(angles), x.dtype)


class OwnAttention(nn.Layer):
    """A user's attention, around a built-in layer with a state."""

    def apply(self, scope, x, *, mask=None):
        mixed = scope.apply("mix", nn.Conv(3 * WIDTH, 2, padding="causal"), x)
        q, k, v = rv.split(rv.reshape(mixed, (*x.shape[:2], 9, -1)), 3, axis=2)
        q, k = (nn.functional.rotary(each, scope.positions(x)) for each in (q, k))
        return rv.reshape(scope.attend(q, k, v, mask=mask), x.shape)


def attention(rng):
    kv_heads, rotary = [None, 1, 2][rng.integers(3)], [None, 10000][rng.integers(2)]
    width = [2, 6, 20][rng.integers(3)]
    return nn.MultiHeadAttention(4, kv_heads=kv_heads, rotary=rotary, head_width=width, causal=True)


def size(rng):
    return int(rng.integers(1, 5))


LAYERS = {
    "attention": attention,
    "lstm": lambda rng: nn.LSTM(WIDTH, return_sequences=True),
    "gru": lambda rng: nn.GRU(WIDTH, return_sequences=True),
    "conv": lambda rng: nn.Conv(WIDTH, size(rng), padding="causal", dilation=size(rng) ** 2),
    "depthwise": lambda rng: nn.DepthwiseConv(size(rng), padding="causal", activation="silu"),
    "separable": lambda rng: nn.SeparableConv(WIDTH, 3, padding=((2, 0),)),
    "max": lambda rng: nn.MaxPool(size(rng), strides=1, padding="causal"),
    "mean": lambda rng: nn.AvgPool(size(rng) + 1, strides=1, padding="causal"),
    "lp": lambda rng: nn.LpPool(3, strides=1, padding="causal"),
    "positions": lambda rng: nn.PositionEmbedding(LONGEST),
    "feed": lambda rng: nn.Dense(300, "gelu") >> nn.Dropout(0.5) >> nn.Dense(WIDTH),
    "norms": lambda rng: nn.BatchNorm() >> nn.RMSNorm(),
    "gate": lambda rng: nn.Lambda(lambda x: x * nn.activations.softmax(x[..., ::-1])),
    "average": lambda rng: Average(),
    "waves": lambda rng: Waves(),
    "own": lambda rng: OwnAttention(),
}


def language_model(layers, masked=False):
    ids = nn.Input("ids")
    body = nn.Block([nn.Embedding(IDS, WIDTH, kernel_initializer="he_normal"), *layers])
    mask = ids >> nn.Lambda(lambda ids: ids != 0) if masked else None
    return body(ids, mask=mask) >> nn.Dense(IDS)


def random_model(rng):
    others = [LAYERS[name](rng) for name in rng.choice(list(LAYERS), 3)]
    layers = [nn.Residual(nn.LayerNorm() >> layer) for layer in (attention(rng), *others)]
    return language_model([layers[i] for i in rng.permutation(4)], masked=rng.random() < 0.3)


def decoded(decoder, ids, lengths, steps):
    """The outputs after `lengths` of each row of `ids`, and after each of `steps` more."""
    output, state = decoder.prefill([row[:n] for row, n in zip(ids, lengths, strict=True)])
    outputs = [output]
    for step in range(steps):
        output, state = decoder.step(ids[np.arange(len(ids)), lengths + step], state)
        outputs.append(output)
    return np.stack(outputs, axis=1)


@contextlib.contextmanager
def compiling_for(chosen):
    with (
        mock.patch.object(target, "current_target", lambda: chosen),
        mock.patch.object(compilation, "_executables", BoundedCache(32)),
    ):
        yield


def check(seed):
    """Decode on one of the targets, and recompute on the host."""
    rng = np.random.default_rng(seed)
    model, steps = random_model(rng), 20
    ids = rng.integers(1, IDS, (3, LONGEST))
    lengths = np.array([1, *rng.integers(2, LONGEST - steps + 1, 2)])
    places = np.arange(3)[:, None], lengths[:, None] + np.arange(-1, steps)
    ids[1, rng.integers(0, lengths[1] - 1, 5)] = 0  # Gaps, if the model has a mask.
    weights = model.init(ids, seed)
    with rv.use_backend("native"):
        with compiling_for(TARGETS[seed % len(TARGETS)]):
            found = decoded(nn.Decoder(model, weights), ids, lengths, steps)
        assert np.isfinite(found).all()
        assert np.array_equal(found, model.predict(weights, ids)[places]), model
        alone = model.predict(weights, ids[2:, : lengths[2] + steps])
        assert np.array_equal(found[2, -1], alone[0, -1]), model


if __name__ == "__main__":
    for each in range(*map(int, sys.argv[1:])):
        check(each)
        print(each, end=" ", flush=True)
