"""`predict` on sequences of unequal length, and at any number of rows."""

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, nn
from ranvier.core.cache import BoundedCache
from ranvier.nn.graph import traces
from ranvier.nn.graph.prediction import pieces
from ranvier.nn.graph.prediction.independence import Independence
from tests.nn.graph import random_sequences

X, Y = nn.Input("x"), nn.Input("y")
LENGTHS = (5, 40, 3, 17, 16, 4)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


SEQUENCES = [normal(length, 2) for length in LENGTHS]


@pytest.fixture(autouse=True)
def _on_numpy_with_no_history(monkeypatch):
    monkeypatch.setattr(traces, "_shared", BoundedCache(8))
    with rv.use_backend("numpy"):
        yield


def alone(model, weights, example):
    return np.asarray(model.build()[1](weights, rv.tree.map(lambda x: x[None], example)))[0]


def compiles():
    return sum(rv.compile_stats()[1:])


@pytest.mark.parametrize("seed", range(2))
def test_no_bit_depends_on_padding_company_threads_or_cpu(seed):
    random_sequences.check(seed, count=2, on_xla=not seed)


class Positions(nn.Layer):
    def apply(self, scope, x):
        return x + scope.param("table", (41, 2), nn.initializers.normal())[: x.shape[1]]


def waves(x):
    return x + np.sin(np.arange(x.shape[1], dtype=np.float32))[:, None]


def masked_mean(x, mask=None):
    return rv.mean(x, axis=1) if mask is None else rv.sum(x, axis=1) / rv.sum(mask, axis=1)[:, None]


HONOURED = {
    "strides": nn.Conv(3, 3, strides=2) >> nn.GRU(2, return_sequences=True),
    "one number a step": nn.Dense(1) >> nn.Flatten(),
    "positions that end at the longest": nn.PositionEmbedding(40),
    "a user's positions": Positions(),
    "a constant of the length": nn.Lambda(waves),
    "arange": nn.Lambda(lambda x: x * rv.arange(x.shape[1])[:, None]),
    "first step": nn.Lambda(lambda x: x[:, 0]),
    "last step": nn.Lambda(lambda x: x[:, -1]),
    "later steps": nn.Lambda(lambda x: x[:, 1::2]),
    "first steps": nn.Lambda(lambda x: x[:, :10]),
    "a user's mask": nn.Lambda(masked_mean),
    "unmasked": nn.Unmask() >> nn.Lambda(lambda x: rv.sum(x, axis=1)),
    "split steps": nn.Reshape((-1, 1)),
}


@pytest.mark.parametrize("name", HONOURED)
def test_each_sequence_gets_its_result_alone(name):
    model = X >> HONOURED[name]
    weights = model.init(SEQUENCES)
    outputs = model.predict(weights, SEQUENCES)
    expected = [alone(model, weights, sequence) for sequence in SEQUENCES]
    assert isinstance(outputs, list) == (len({each.shape for each in expected}) > 1)
    for got, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)


REFUSED = {
    "mean": nn.Lambda(lambda x: rv.mean(x, axis=1), name="culprit"),
    "length": nn.Lambda(lambda x: x / x.shape[1], name="culprit"),
    "branch": nn.Lambda(lambda x: -x if x.shape[1] % 2 else x, name="culprit"),
    "linspace": nn.Lambda(lambda x: x + np.linspace(0, 1, x.shape[1])[:, None], name="culprit"),
    "count down": nn.Lambda(lambda x: x + rv.arange(x.shape[1])[::-1, None], name="culprit"),
    "last position": nn.Lambda(lambda x: waves(x)[:, -1], name="culprit"),
    "all but the last": nn.Lambda(lambda x: x[:, :-1], name="culprit"),
    "reversed": nn.Lambda(lambda x: x[:, ::-1], name="culprit"),
    "second last": nn.Lambda(lambda x: x[:, -2], name="culprit"),
    "halves": nn.Split(2, axis=1, name="culprit"),
    "flatten": nn.Flatten(name="culprit"),
    "reshape": nn.Reshape((4, -1), name="culprit"),
    "resize": nn.Resize(8, name="culprit"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_layer_that_would_see_the_padding_is_named(name):
    model = X >> REFUSED[name]
    with pytest.raises(rv.Error, match="'culprit'"):
        model.predict(model.init(normal(1, 16, 2)), [normal(16, 2), normal(8, 2)])


def test_several_inputs_and_outputs():
    joined = nn.Concatenate(1)(X, Y) >> nn.Conv(2, 3, padding="same")
    context = nn.MultiHeadAttention(1)(X, Y) >> nn.GlobalAvgPool()
    models = {"joined": joined, "whole": nn.Concatenate()(context, nn.Input("z"))}
    model = nn.outputs(models)
    inputs = {"x": SEQUENCES, "y": SEQUENCES[::-1], "z": normal(6, 3)}
    weights = model.init(inputs)
    outputs = model.predict(weights, inputs, batch_size=4)
    for number in range(6):
        example = {name: part[number][None] for name, part in inputs.items()}
        for name, wanted in model.build()[1](weights, example).items():
            np.testing.assert_allclose(outputs[name][number], wanted[0], atol=1e-5)


def test_causal_queries_are_the_last_of_their_own_keys():
    model = nn.MultiHeadAttention(1, causal=True, rotary=100)(X, Y)
    inputs = {"x": SEQUENCES[:2], "y": [normal(21, 2), normal(38, 2)]}
    weights = model.init(inputs)
    with rv.use_backend("native"):
        apply = rv.jit(model.build()[1])
        for number, output in enumerate(model.predict(weights, inputs)):
            example = {name: part[number][None] for name, part in inputs.items()}
            np.testing.assert_array_equal(output, apply(weights, example)[0])


def test_tensors_give_tensors_and_a_padded_batch_gives_one():
    model = X >> nn.Dense(3)
    weights = model.init(SEQUENCES)
    expected = model.predict(weights, SEQUENCES)
    tensors = model.predict(weights, [rv.asarray(each) for each in SEQUENCES])
    assert {type(each) for each in tensors} == {rv.Tensor}
    padded = model.predict(weights, data.Padded.of(SEQUENCES), batch_size=4)
    for outputs in (tensors, padded.unpadded(), model.build()[1](weights, SEQUENCES).unpadded()):
        for got, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-6)


BAD = {
    "empty sequence.*example 1 has the shape": (X >> nn.GRU(2), [normal(3, 2), normal(0, 2)]),
    "empty sequence.*example 0 has the shape": (X >> nn.GRU(2), [normal(0, 2)]),
    r"example 2 has \(4, 3\)": (X >> nn.GRU(2), [normal(3, 2), normal(4, 2), normal(4, 3)]),
    r"example 1 has \(4, 3\)": (X >> nn.GRU(2), [normal(4, 2), normal(4, 3)]),
    "Example 2 is too short.*'conv_0'": (X >> nn.Conv(2, 4) >> nn.GlobalMaxPool(), SEQUENCES),
    "Example 0 is too short": (X >> nn.MaxPool(4), SEQUENCES[2:]),
    "Example 1 has more steps than the 39": (X >> nn.PositionEmbedding(39), SEQUENCES),
    "'add_0' differ in length in example 1": (
        nn.Add()(X, Y),
        {"x": [normal(2, 2), normal(3, 2)], "y": [normal(2, 2), normal(4, 2)]},
    ),
    "no mask to cut it by": (X >> nn.Lambda(lambda x, mask: x[..., 0]), SEQUENCES),
    "equal first axes": (nn.Add()(X, Y), {"x": SEQUENCES, "y": SEQUENCES[1:]}),
    "mask of a Padded": (X >> nn.GRU(2), data.Padded(rv.ones((1, 3, 2)), rv.ones((1, 3)))),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    model, x = BAD[message]
    weights = model.init(dict.fromkeys(model.plan.inputs, normal(1, 8, 2)))
    with pytest.raises(rv.Error, match=message):
        model.predict(weights, x)


@pytest.mark.parametrize(
    ("lengths", "most", "batch_of"),
    [(range(1, 600, 4), 13, lambda x: [x]), (range(7, 257), 11, lambda x: x[None])],
    ids=["lists", "arrays"],
)
def test_sequences_one_at_a_time_take_few_compiles(lengths, most, batch_of):
    model = X >> nn.Conv(3, 3, strides=2, padding="same")
    weights = model.init(SEQUENCES)
    sequences = [normal(length, 2) for length in np.random.default_rng(0).permutation(lengths)]
    before = compiles()
    outputs = [model.predict(weights, batch_of(sequence)) for sequence in sequences]
    assert compiles() - before <= most  # On native, packing the weights may take one more.
    for output, sequence in zip(outputs, sequences, strict=True):
        np.testing.assert_allclose(output, alone(model, weights, sequence)[None], atol=1e-5)


def test_a_list_of_equal_lengths_gives_an_array_of_the_same_items():
    model = X >> nn.GRU(2, return_sequences=True)
    weights = model.init(SEQUENCES)
    for sequence, expected in zip(SEQUENCES, model.predict(weights, SEQUENCES), strict=True):
        twice = model.predict(weights, [sequence, sequence])
        np.testing.assert_allclose(twice, np.stack([expected] * 2), atol=1e-6, strict=True)


def test_lengths_that_a_model_cannot_pad_run_as_they_are():
    for layer in (nn.Resize(4), nn.Flatten(), nn.Unmask(), REFUSED["length"]):
        model = X >> layer
        weights = model.init(normal(1, 3, 2))
        for sequence in SEQUENCES[:3]:
            expected = alone(model, weights, sequence)[None]
            np.testing.assert_array_equal(model.predict(weights, [sequence]), expected, strict=True)


APART = {
    "layers": nn.Conv(4, 3, padding="same")
    >> nn.AvgPool(2)
    >> nn.BatchNorm()
    >> nn.MultiHeadAttention(2, causal=True)
    >> nn.Bidirectional(nn.LSTM(2))
    >> nn.Dense(3, "softmax"),
    "a function": nn.Lambda(lambda x: rv.reshape(x, (len(x), -1)) + rv.ones((len(x), 1))),
}
MIXED = {
    "mean": lambda x: x - rv.mean(x, axis=0),
    "len": lambda x: x / len(x),
    "branch": lambda x: x + 1 if len(x) == 7 else x,
    "number": lambda x: x + rv.arange(len(x))[:, None, None],
    "table": lambda x: x + np.arange(len(x), dtype=np.float32)[:, None, None],
    "count": lambda x: x * rv.sum(rv.ones(len(x))),
    "first": lambda x: x - x[0],
    "flip": lambda x: x[::-1],
    "pairs": lambda x: rv.sum(x[:, None] + rv.zeros((len(x), 1, 1)), axis=1),
    "scramble": lambda x: rv.reshape(rv.reshape(x, (8, -1)).T, x.shape),
    "scan": lambda x: rv.scan(lambda total, row: (total + row,) * 2, x[0] * 0, x)[1],
}


@pytest.mark.parametrize("name", APART)
def test_any_number_of_rows_takes_few_compiles(name):
    model, x = X >> APART[name], normal(70, 4, 2)
    weights = model.init(x)
    expected, before = np.asarray(model.build()[1](weights, x)), compiles()
    for rows in range(70, 0, -3):
        np.testing.assert_allclose(model.predict(weights, x[:rows]), expected[:rows], atol=1e-5)
    assert compiles() - before <= 10


@pytest.mark.parametrize("causal", [False, True])
def test_attention_in_blocks_keeps_rows_apart(causal):
    model = X >> nn.MultiHeadAttention(2, causal=causal, kv_heads=1, rotary=10000)
    independence = Independence(model.plan, is_known=True)
    for x in (normal(1, 1100, 4), data.Padded.of([normal(3, 4)], 1100)):
        assert independence.keeps_rows_apart({"x": x}, rv.float32, {2, 4})


@pytest.mark.parametrize("name", MIXED)
def test_rows_that_mix_are_never_padded(name):
    model, x = X >> nn.Lambda(MIXED[name]), normal(15, 4, 2)
    weights = model.init(x)
    for rows in (3, 5, 7, 15, 6):
        expected = MIXED[name](rv.asarray(x[:rows]))
        np.testing.assert_array_equal(model.predict(weights, x[:rows]), expected)


def test_sequences_whose_rows_mix_stay_one_batch():
    model = X >> nn.GlobalAvgPool() >> nn.Lambda(MIXED["mean"])
    means = np.stack([sequence.mean(axis=0) for sequence in SEQUENCES])
    output = model.predict(model.init(SEQUENCES), SEQUENCES)
    np.testing.assert_allclose(output, means - means.mean(axis=0), atol=1e-6)


def test_a_hook_sees_only_the_rows_that_were_given():
    seen = []
    model = (X >> nn.Dense(1)).hook("dense_0", lambda y: seen.append(len(y)))
    weights = model.init(normal(1, 2))
    for rows in (3, 5, 7, 15):
        model.predict(weights, normal(rows, 2))
    assert seen == [3, 5, 7, 15]


def test_pieces_waste_at_most_a_fifth():
    assert all(n <= sum(pieces.row_counts(n, 1, n * 4)) <= 1.25 * n for n in range(1, 1100))
    lengths = np.random.default_rng(0).integers(1, 600, 1000)
    groups = [lengths[group] for group in pieces.groups_by_length(lengths, 1, 1000)]
    shapes = [(len(group), pieces.round_length(int(group.max()))) for group in groups]
    assert len(set(shapes)) <= 12
    assert sum(map(np.prod, shapes)) <= 1.25 * lengths.sum()
