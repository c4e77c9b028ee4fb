"""Dynamic lengths: ragged examples, and arrays named in `sequences`."""

import json

import numpy as np
import onnx
import pandas as pd
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

import ranvier as rv
from ranvier import data, nn
from tests.export.runtime import floats, open_session, trained
from tests.export.sequences import VOCABULARY, check, feed, random_model, steps, tokens

REFUSALS = (runtime.Fail, runtime.InvalidArgument)
LENGTHS = [(1,), (2, 1), (7, 1, 3), (6, 5), (70, 33, 4)]
X = {"x": steps(4)}


def masked_mean(x, mask):
    mask = rv.ones(x.shape[:2], dtype=rv.bool) if mask is None else mask
    return rv.sum(rv.where(mask[..., None], x, 0), axis=1) / rv.sum(mask, axis=1, keepdims=True)


def thirds(x, mask):
    groups = rv.where(True if mask is None else mask, rv.arange(x.shape[1])[None] % 3, 3)
    groups = rv.broadcast_to(groups, x.shape[:2])
    sums = rv.vmap(lambda rows, ids: rv.segment_mean(rows, ids, 4))(x, groups)
    return rv.top_k(rv.reshape(sums[:, :3], (len(x), 12)), 2).values


class Learned(nn.Layer):
    """Positions whose table ends."""

    def apply(self, scope, x):
        return x + scope.param("table", (20, 4), nn.initializers.normal(1.0))[: x.shape[1]]


def u_net(x):
    inner = x >> nn.Conv(4, 2, strides=2) >> nn.ConvTranspose(4, 2, strides=2)
    return nn.Add()(x, inner)


LAYERS = {
    "dense": nn.Dense(3),
    "same stride": nn.Conv(3, 4, strides=3, padding="same"),
    "two strides": nn.SeparableConv(3, 3, strides=2, padding=1) >> nn.AvgPool(2, padding="same"),
    "up and down": nn.ConvTranspose(3, 3, strides=2) >> nn.MaxPool(3, padding="same"),
    "positions": nn.PositionEmbedding(70),
    "instance norm": nn.InstanceNorm(epsilon=0.1),
    "adaptive pool": nn.AdaptiveAvgPool(3),
    "bidirectional": nn.Bidirectional(nn.LSTM(2, return_sequences=True)),
    "attention": nn.MultiHeadAttention(4, kv_heads=2, head_width=2, causal=True, rotary=1e4),
    "last step": nn.Lambda(lambda x: x[:, -1]),
    "first steps": nn.Lambda(lambda x: x[:, :8]),
    "segments": nn.Lambda(thirds),
    "every other step": nn.Lambda(lambda x: x[:, ::2]),
    "user's mask": nn.Lambda(masked_mean),
    "one number a step": nn.Dense(1) >> nn.Flatten(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_take_any_length(path, name):
    check(path, nn.Input("x") >> LAYERS[name], X, LENGTHS)


@pytest.mark.parametrize("seed", range(5))
def test_random_models(path, seed):
    model, make = random_model(seed)
    check(path, model, {"x": make}, [(1,), (3, 2), (5, 41, 1)], tolerance=1e-4)


def test_float64_convolutions(path):
    model = nn.Input("x") >> nn.Conv(2, 3, strides=2, padding="same") >> nn.ConvTranspose(2, 3)
    check(path, model, {"x": steps(2, dtype=float)}, LENGTHS, dtype=np.float64, tolerance=1e-12)


def test_long_attention_is_one_short_graph(path):
    model = nn.Input("x") >> nn.MultiHeadAttention(1, causal=True)
    check(path, model, X, [(1700, 3)], example=(600, 5))
    assert len(onnx.load(path).graph.node) < 200


def shapes(values):
    return {value.name: value.shape for value in values}


def test_axes_and_masks_have_names(path):
    model = nn.Input("ids") >> nn.Embedding(VOCABULARY, 4) >> nn.Conv(3, 3, padding="same")
    session = check(path, model, {"ids": tokens}, LENGTHS)
    axes = ["batch", "length"]
    assert shapes(session.get_inputs()) == {"ids": axes, "ids_mask": axes}
    assert shapes(session.get_outputs()) == {"output": [*axes, 3], "output_mask": axes}
    assert session.run(None, feed({"ids": [np.zeros(2, int)]}, spare=5))[0].shape == (1, 7, 3)


def test_a_strided_output_is_as_long_as_its_longest_sequence(path):
    session = check(path, nn.Input("x") >> nn.Conv(3, 3, strides=2), X, [(3,), (4, 9, 30)])
    assert shapes(session.get_outputs())["output"] == ["batch", "output_length", 3]
    given = feed({"x": [np.ones((7, 4), np.float32)]}, spare=9)
    assert session.run(None, given)[0].shape == (1, 3, 3)
    assert session.run(None, {name: x[:0] for name, x in given.items()})[0].shape == (0, 0, 3)


def test_inputs_that_merge_share_a_length(path):
    a, b, c = (nn.Input(name) for name in "abc")
    model = nn.MultiHeadAttention(2, rotary=100.0)(
        nn.Add()(a, c), b >> nn.MaxPool(2, padding="same")
    )
    batches = [
        (1,),
        (4, 4),
        {"a": (2, 30), "b": (9, 1), "c": (2, 30)},
        {"a": [1], "b": [40], "c": [1]},
    ]
    session = check(path, model, dict.fromkeys("abc", steps(4)), batches)
    found = {name: shape[1] for name, shape in shapes(session.get_inputs()).items()}
    assert (found["a"], found["c_mask"], found["b"]) == ("a_length", "a_length", "b_length")


def test_sequences_that_shrink_and_meet_their_own(path):
    check(path, u_net(nn.Input("x")), X, [(2,), (4, 30, 2)], example=(6, 4))


UNFIT = {
    "past the positions": (nn.PositionEmbedding(20), 21),
    "past a user's table": (Learned(), 21),
    "shorter than a window": (nn.Conv(2, 3), 2),
}


@pytest.mark.parametrize("name", UNFIT)
def test_a_length_that_predict_refuses_is_an_error(path, name):
    layer, length = UNFIT[name]
    session = check(path, nn.Input("x") >> layer, X, [(3, 20), (16,)])
    with pytest.raises(REFUSALS):
        session.run(None, feed({"x": [np.ones((length, 4), np.float32)]}))


ODD = {
    "mixes steps": lambda x: rv.cumulative_sum(x, axis=1),
    "branches": lambda x, mask: -x if x.shape[1] == 64 else x,
    "branches when short": lambda x, mask: -x if x.shape[1] < 3 else x,
    "branches when long": lambda x, mask: -x if x.shape[1] > 5000 else x,
    "makes an array": lambda x: x + np.arange(x.shape[1], dtype=np.float32)[:, None],
    "loops": lambda x, mask: sum(x[:, step] for step in range(min(x.shape[1], 20))),
    "has no mask": lambda x, mask: rv.moveaxis(x, 1, 2),
    "counts the padding": lambda x, mask: rv.mean(x, axis=1),
    "reads the padding": lambda x, mask: x[:, ::-1],
}


@pytest.mark.parametrize("name", ODD)
def test_a_layer_that_cannot_take_any_length_is_named(path, name):
    model = nn.Input("x") >> nn.Dense(4) >> nn.Lambda(ODD[name], name="odd")
    with pytest.raises(rv.Error, match="layer 'odd'"):
        check(path, model, X, [])
    assert not path.exists()


def test_the_padding_that_unmask_shows_is_refused(path):
    model = nn.Input("x") >> nn.Unmask() >> nn.GlobalMaxPool(name="odd")
    example = [np.zeros((length, 4), np.float32) for length in (2, 3)]
    with rv.use_backend("numpy"), pytest.raises(rv.Error, match=r"'odd'.*how far"):
        rv.export.to_onnx(path, model, model.init(example), example)


def test_a_padded_example_beside_an_array_with_a_fixed_batch(path):
    model = nn.Concatenate()(nn.Input("x") >> nn.GRU(2), nn.Input("x_mask"))
    rows, extra = [floats(4)(3), floats(4)(8)], floats(1)(2)
    example = {"x": data.Padded.of(rows[:1] * 2), "x_mask": extra}
    with rv.use_backend("numpy"):
        weights = trained(model, example)
        expected = model.predict(weights, {"x": rows, "x_mask": extra})
    rv.export.to_onnx(path, model, weights, example, batched=())
    session = open_session(path)
    assert [each.shape for each in session.get_inputs()] == [
        [2, "length", 4],
        [2, "length"],
        [2, 1],
    ]
    values = [*feed({"x": rows}).values(), extra]
    given = dict(zip(shapes(session.get_inputs()), values, strict=True))
    np.testing.assert_allclose(session.run(None, given)[0], expected, atol=1e-5)


def test_named_columns_come_in_the_order_of_training(path):
    rows = [pd.DataFrame(floats(3)(length), columns=list("abc")) for length in (2, 5)]
    model, shuffled = nn.Input("x") >> nn.GRU(2), [frame[list("cab")] for frame in rows]
    with rv.use_backend("numpy"):
        weights = model.init(rows)
        expected = model.predict(weights, shuffled)
    rv.export.to_onnx(path, model, weights, shuffled)
    session = open_session(path)
    columns = json.loads(session.get_modelmeta().custom_metadata_map["x_columns"])
    assert columns == list("abc")
    given = feed({"x": [frame[columns].to_numpy() for frame in shuffled]})
    np.testing.assert_allclose(session.run(None, given)[0], expected, atol=1e-5)


def own_mask():
    x, mask = nn.Input("x") >> nn.PositionEmbedding(50), nn.Input("mask")
    return nn.MultiHeadAttention(2)(x, mask=mask) >> nn.GRU(3)


PLAIN = {
    "own mask": own_mask(),
    "no mask": nn.Input("x")
    >> nn.Conv(4, 3, padding="same")
    >> nn.MultiHeadAttention(2, causal=True, rotary=100.0)
    >> nn.LSTM(3, return_sequences=True),
    "mean": nn.Input("x") >> nn.Lambda(lambda x: rv.mean(x, axis=1) / x.shape[1] ** 0.5),
    "norm": nn.Input("x") >> nn.GroupNorm(2, epsilon=0.1) >> nn.GlobalAvgPool(),
}


@pytest.mark.parametrize("name", PLAIN)
def test_arrays_named_as_sequences(path, name):
    model = PLAIN[name]

    def inputs(batch, length):
        mask = np.arange(length) <= np.arange(batch)[:, None] * 3
        return {
            name: {"x": floats(length, 4)(batch), "mask": mask}[name] for name in model.plan.inputs
        }

    with rv.use_backend("numpy"):
        weights = trained(model, inputs(2, 6))
        rv.export.to_onnx(path, model, weights, inputs(2, 6), sequences=model.plan.inputs)
        session = open_session(path)
        assert session.get_inputs()[0].shape[:2] == ["batch", "length"]
        for given in (inputs(1, 1), inputs(3, 1), inputs(4, 4), inputs(2, 50)):
            expected = model.predict(weights, given)
            np.testing.assert_allclose(
                session.run(None, given)[0], expected, 2e-5, 2e-5, strict=True
            )


@pytest.mark.parametrize(
    "layer", [nn.MaxPool(7, name="odd"), nn.Flatten() >> nn.Dense(2, name="odd")]
)
def test_arrays_that_need_their_length_are_refused(path, layer):
    model, example = nn.Input("x") >> layer, floats(14, 2)(1)
    with (
        rv.use_backend("numpy"),
        pytest.raises(rv.Error, match=r"(?s)odd.*(ragged example|one length)"),
    ):
        rv.export.to_onnx(path, model, model.init(example), example, sequences="x")


def test_arrays_outside_the_lengths_of_the_model_are_an_error(path):
    model, example = nn.Input("x") >> nn.PositionEmbedding(9) >> nn.Conv(2, 3), floats(5, 2)(1)
    with rv.use_backend("numpy"):
        rv.export.to_onnx(path, model, model.init(example), example, sequences="x")
    session = open_session(path)
    assert [session.run(None, {"x": floats(n, 2)(1)})[0].shape[1] for n in (3, 9)] == [1, 7]
    for length in (2, 10):
        with pytest.raises(REFUSALS):
            session.run(None, {"x": floats(length, 2)(1)})
