"""Exporting a model of sequences, and comparing ONNX Runtime with `predict` at many lengths."""

import numpy as np

import ranvier as rv
from ranvier import nn
from tests.export.runtime import open_session, trained

VOCABULARY = 11


def steps(*shape, dtype=np.float32):
    """A function from a generator and a length to one sequence."""
    return lambda rng, length: rng.normal(size=(length, *shape)).astype(dtype)


def tokens(rng, length):
    return rng.integers(0, VOCABULARY, length)


def padded(sequences, spare):
    """The values and the mask, with `spare` steps after the longest and rubbish under the mask."""
    lengths, first = np.array([len(each) for each in sequences]), sequences[0]
    mask = np.arange(lengths.max() + spare) < lengths[:, None]
    rubbish = np.nan if first.dtype.kind == "f" else -(10**6)
    values = np.full((*mask.shape, *first.shape[1:]), rubbish, first.dtype)
    values[mask] = np.concatenate(sequences)
    return values, mask


def feed(batch, spare=0):
    pairs = {name: padded(sequences, spare) for name, sequences in batch.items()}
    masks = {f"{name}_mask": mask for name, (_, mask) in pairs.items()}
    return {name: values for name, (values, _) in pairs.items()} | masks


def compare(session, model, weights, batch, spare=0, tolerance=2e-5):
    """Hold a file of one output to `predict`, for these lists of sequences."""
    output, *masks = session.run(None, feed(batch, spare))
    expected = model.predict(weights, batch)
    assert len(output) == len(expected)
    for row, wanted in enumerate(expected):
        got = output[row]
        if masks:
            assert np.array_equal(masks[0][row], np.arange(len(got)) < len(wanted))
            assert not got[len(wanted) :].any()
            got = got[: len(wanted)]
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)


def check(path, model, makers, batches, example=(9, 12), dtype=np.float32, **options):
    """Export, and compare for each of `batches`: the rows' lengths, or those by input."""
    rng = np.random.default_rng(0)

    def made(lengths):
        by_input = lengths if isinstance(lengths, dict) else dict.fromkeys(makers, lengths)
        return {name: [makers[name](rng, n) for n in own] for name, own in by_input.items()}

    with rv.use_backend("numpy"):
        weights = trained(model, made(example), dtype=dtype)
        rv.export.to_onnx(path, model, weights, made(example))
        session = open_session(path)
        for place, lengths in enumerate(batches):
            compare(session, model, weights, made(lengths), place % 2 * 3, **options)
    return session


def random_model(seed):
    """A model of `tokens` or `steps(4)`, and which. It takes any length from 1."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def sliding():
        return {"strides": pick(1, 1, 2, 3), "padding": pick("same", "same", "causal")}

    def attention():
        options = {"kv_heads": pick(None, 1), "rotary": pick(None, 100.0)}
        return nn.MultiHeadAttention(2, causal=pick(True, False), **options)

    def recurrent(units, **options):
        return pick(nn.GRU, nn.LSTM)(units, **options)

    layers = (
        lambda: nn.Dense(4, pick("relu", "gelu", "tanh")),
        lambda: nn.Conv(4, pick(1, 2, 3, 4), **sliding()),
        lambda: nn.Conv(4, 3, dilation=2, padding="same", groups=2),
        lambda: nn.DepthwiseConv(pick(2, 5), **sliding()),
        lambda: nn.ConvTranspose(4, pick(2, 3), strides=2, padding="same"),
        lambda: pick(nn.MaxPool, nn.AvgPool, nn.LpPool)(pick(2, 3), **sliding()),
        lambda: pick(nn.LayerNorm, nn.RMSNorm, nn.BatchNorm)(epsilon=0.1),
        lambda: nn.GroupNorm(2, epsilon=0.1),
        lambda: nn.PositionEmbedding(2000),
        lambda: nn.Pad([(pick(0, 2), 1)]),
        lambda: recurrent(4, return_sequences=True, reverse=pick(True, False)),
        lambda: nn.Bidirectional(recurrent(2, return_sequences=True)),
        lambda: nn.Residual(attention()),
        lambda: nn.Residual(
            nn.Conv(4, 3, strides=2, padding="same"), shortcut=nn.MaxPool(1, strides=2)
        ),
    )
    ends = (
        *[lambda: nn.Dense(2)] * 3,
        lambda: pick(nn.GlobalAvgPool, nn.GlobalMaxPool, nn.GlobalLpPool)(),
        lambda: pick(nn.AdaptiveAvgPool, nn.AdaptiveMaxPool)(3),
        lambda: nn.Bidirectional(recurrent(2)),
        lambda: nn.Lambda(pick(lambda x: x[:, 0], lambda x: x[:, -1])),
    )
    has_ids = pick(True, False)
    model = nn.Input("x") >> (nn.Embedding(VOCABULARY, 4) if has_ids else nn.Dense(4))
    for _ in range(pick(2, 3, 4)):
        model = model >> pick(*layers)()
    return model >> pick(*ends)(), tokens if has_ids else steps(4)
