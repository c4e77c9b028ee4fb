"""Random models on sequences, whose bits must not depend on padding, company, threads or CPU.

`python -m tests.nn.graph.random_sequences 0 200` checks the seeds in that range.
"""

import contextlib
import random
import sys
import traceback
from unittest import mock

import numpy as np

import ranvier as rv
from ranvier import data, nn
from ranvier.backends.native import target
from ranvier.core import compilation
from ranvier.core.cache import BoundedCache
from ranvier.nn.graph import traces
from tests.backends.native.random_graphs import other_cpu

LONGEST = 600


class Builder:
    """Adds layers that take a sequence of any length to `model`, which is `width` wide."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.choose = self.random.choice
        self.has_ids = self.random.random() < 0.4
        self.features = self.width = self.choose([1, 3, 4, 20])
        self.model = nn.Input("x")
        if self.has_ids:
            self.model >>= nn.Embedding(50, self.width)
        if self.random.random() < 0.2:
            self.model >>= nn.PositionEmbedding(LONGEST)

    def sliding(self, size):
        strides = self.choose([1, 1, 2, 3])
        return {"strides": strides, "padding": self.choose(["same", "causal", size // 2])}

    def add(self, layer, width=None):
        self.model, self.width = self.model >> layer, width or self.width

    def do_convolution(self):
        width, size = self.choose([2, 8, 17]), self.choose([1, 2, 3, 5])
        kind = self.choose([nn.Conv, nn.Conv, nn.SeparableConv])
        self.add(kind(width, size, activation="tanh", **self.sliding(size)), width)

    def do_other_convolution(self):
        dilated = nn.DepthwiseConv(3, dilation=2, padding="same")
        enlarging = nn.ConvTranspose(self.width, 3, strides=2, padding="same")
        self.add(self.choose([dilated, enlarging, nn.Pad([(1, 2)], value=0.5)]))

    def do_pool(self):
        kind = self.choose([nn.MaxPool, nn.AvgPool, nn.LpPool])
        size = self.choose([3, 4, 9])
        self.add(kind(size, **self.sliding(size)))

    def do_norm(self):
        kinds = [nn.LayerNorm(), nn.RMSNorm(), nn.BatchNorm(), nn.InstanceNorm(), nn.GroupNorm(1)]
        self.add(self.choose(kinds))

    def do_dense(self):
        width = self.choose([2, 6, 40])
        self.add(nn.Dense(width, self.choose(["gelu", "softmax", None])), width)

    def recurrent(self, return_sequences):
        kind, units = self.choose([nn.LSTM, nn.GRU]), self.choose([2, 5, 16])
        if self.random.random() < 0.4:
            self.add(nn.Bidirectional(kind(units, return_sequences)), 2 * units)
        else:
            self.add(kind(units, return_sequences, reverse=self.choose([False, True])), units)

    def do_recurrent(self):
        self.recurrent(True)

    def do_attention(self):
        options = {"head_width": self.choose([2, 16]), "causal": self.choose([False, True])}
        options |= self.choose([{}, {"kv_heads": 1, "rotary": 10000}])
        self.add(nn.Residual(nn.MultiHeadAttention(self.choose([1, 2]), **options)))

    def do_merge(self):
        branch = self.model >> nn.Conv(self.width, 3, padding="same")
        merge = self.choose([nn.Add(), nn.Multiply(), nn.Concatenate(), nn.Concatenate(1)])
        self.model = merge(self.model, branch)
        self.width *= 2 if getattr(merge, "axis", None) == -1 else 1

    def build(self):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        for _ in range(self.random.randint(1, 4)):
            self.choose(steps)()
        pools = [nn.GlobalAvgPool(), nn.GlobalMaxPool(), nn.GlobalLpPool()]
        pools += [nn.AdaptiveAvgPool(3), nn.AdaptiveMaxPool(2), nn.AdaptiveLpPool(4)]
        sequences = self.model
        if self.random.random() < 0.25:
            self.recurrent(False)
        else:
            self.add(self.choose(pools))
        model = nn.outputs({"steps": sequences, "whole": self.model >> nn.Dense(3)})
        return model.mixed_precision(rv.bfloat16) if self.random.random() < 0.15 else model


@contextlib.contextmanager
def compiling_for(cpu, threads):
    with (
        mock.patch.object(target, "current_target", lambda: target.make_target(cpu, threads)),
        mock.patch.object(compilation, "_executables", BoundedCache(32)),
        mock.patch.object(traces, "_shared", BoundedCache(8)),
        rv.use_backend("native"),
    ):
        yield


def by_example(outputs):
    steps = outputs["steps"]
    steps = steps.unpadded() if isinstance(steps, data.Padded) else steps
    pairs = zip(steps, np.asarray(outputs["whole"]), strict=True)
    return [(np.asarray(steps), whole) for steps, whole in pairs]


def assert_same_bits(actual, expected, what):
    for number, pair in enumerate(zip(actual, expected, strict=True)):
        for got, wanted in zip(*pair, strict=True):
            assert got.shape == wanted.shape, f"{what}: example {number}"
            assert got.tobytes() == wanted.tobytes(), f"{what}: example {number}"


def check(seed, count=4, on_xla=True):
    def model():
        return Builder(seed).build()

    builder, rng = Builder(seed), np.random.default_rng(seed)
    # A length of any size, then short ones, where most of the edges are.
    lengths = [rng.integers(1, LONGEST + 1), *np.exp(rng.uniform(0, np.log(LONGEST), count - 1))]
    sequences = [
        rng.integers(0, 50, int(length))
        if builder.has_ids
        else rng.normal(size=(int(length), builder.features)).astype(np.float32)
        for length in lengths
    ]
    weights = model().init(sequences, seed)
    weights = weights.merge(params=rv.tree.map(lambda w: w + 0.05, weights.params))

    with compiling_for(None, 1):
        apply = rv.jit(model().build()[1])
        alone = [by_example(apply(weights, sequence[None]))[0] for sequence in sequences]
        batch = data.Padded.of(sequences, max(map(len, sequences)) + int(rng.integers(0, 200)))
        kept = np.asarray(batch.mask).reshape(batch.mask.shape + (1,) * (not builder.has_ids))
        junk = np.where(kept, batch.values, 10**6 if builder.has_ids else np.nan)
        padded = apply(weights, data.Padded(junk, batch.mask))
        assert_same_bits(by_example(padded), alone, "padded")
    with compiling_for(other_cpu(), 3):
        company = rng.permutation(np.repeat(np.arange(count), 4))
        together = by_example(model().predict(weights, [sequences[i] for i in company]))
        assert_same_bits(together, [alone[i] for i in company], "in company, on another CPU")
    if on_xla:
        share = 1e-3 if model().compute_dtype is None else 0.1
        with rv.use_backend("xla"):
            on_device = by_example(rv.jit(model().build()[1])(weights, batch))
        for got, wanted in zip(rv.tree.leaves(on_device), rv.tree.leaves(alone), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=0, atol=share * (1 + abs(wanted).max()))


if __name__ == "__main__":
    seeds, failed = range(*map(int, sys.argv[1:])), 0
    for seed in seeds:
        try:
            check(seed)
        except Exception:
            failed += 1
            print(f"Seed {seed}:", *Builder(seed).build().layers.values(), sep="\n  ")
            print(traceback.format_exc(limit=-2))
    print(f"{failed} of {len(seeds)} models failed.")
    sys.exit(bool(failed))
