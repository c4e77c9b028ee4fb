"""What layers do at the edges: bad options, bad shapes, masks, zeros and randomness."""

import numpy as np
import pytest
import torch

import ranvier as rv
from ranvier import nn
from ranvier.core.errors import ArgumentError
from tests.nn.layers.harness import assert_close, normal, random_weights, run

X, Y, MASK = nn.Input("x"), nn.Input("y"), nn.Input("mask")
KEY = np.array([0, 7], np.uint32)

BAD_OPTIONS = [
    (lambda: nn.Dense(0), "units must be a positive integer"),
    (lambda: nn.Dense(2.0), "units"),
    (lambda: nn.Dense(True), "units"),
    (lambda: nn.Dense(2, "rleu"), "Did you mean 'relu'"),
    (lambda: nn.Dense(2, use_bias="no"), "True or False"),
    (lambda: nn.Dense(2, kernel_initializer="he_nromal"), "he_normal"),
    (lambda: nn.Dense(2, name="a/b"), "without '/'"),
    (lambda: nn.Dense(2, name=""), "non-empty"),
    (lambda: nn.Dense(2, bias=False), "use_bias"),
    (lambda: nn.Dense(), "units"),
    (lambda: nn.Conv(4, 3, 2), "strides"),
    (lambda: nn.Dropout(1), r"\[0, 1\)"),
    (lambda: nn.Dropout(float("nan")), "rate"),
    (lambda: nn.Conv(4, (3, 0)), "kernel_size"),
    (lambda: nn.Conv(4, 3, padding="SAME"), "Did you mean 'same'"),
    (lambda: nn.Conv(4, 3, padding=-1), "padding"),
    (lambda: nn.Conv(4, (3, 3), strides=(1, 1, 1)), "disagree"),
    (lambda: nn.Conv(4, (3, 3), padding=(1, 1, 1)), "disagree"),
    (lambda: nn.Conv(4, 3, groups=3), "equal groups"),
    (lambda: nn.ConvTranspose(4, 3, strides=(3, 2), output_padding=2), "less than its strides"),
    (lambda: nn.MaxPool((3, 2), padding=((0, 0), (0, 2))), "less than its size"),
    (lambda: nn.Dense(2, nn.Activation("relu")), "chain a layer"),
    (lambda: nn.Dense(2, lambda a, b: a), "one tensor"),
    (lambda: nn.Dense(2, kernel_initializer=lambda shape, dtype: 0), "key, shape, dtype"),
    (lambda: nn.Lambda(nn.Dense(2)), "chain a layer"),
    (lambda: nn.Constant([[1], [1, 2]]), "rows of one length"),
    (lambda: nn.MaxPool(2, strides=0), "strides"),
    (lambda: nn.LpPool(2, p=0), "p must"),
    (lambda: nn.BatchNorm(momentum=1.5), "momentum"),
    (lambda: nn.LayerNorm(epsilon=-1), "epsilon"),
    (lambda: nn.LayerNorm(16), "number of features"),
    (lambda: nn.LayerNorm([4, 16]), "number of features"),
    (lambda: nn.RMSNorm(16), "number of features"),
    (lambda: nn.InstanceNorm(np.int64(16)), "number of features"),
    (lambda: nn.GroupNorm(4, 16), "number of features"),
    (lambda: nn.BatchNorm(1), "number of features"),
    (lambda: nn.Dense(4, 16), "activation"),
    (lambda: nn.MultiHeadAttention(16, 4), "too many positional"),
    (lambda: nn.Normalize([0, np.nan], 1), "finite"),
    (lambda: nn.Normalize(0, -1), "negative"),
    (lambda: nn.Embedding(5, 0), "width"),
    (lambda: nn.LSTM(4, "tanh"), "return_sequences"),
    (lambda: nn.Bidirectional(nn.Dense(2)), "LSTM, GRU"),
    (lambda: nn.Bidirectional(nn.GRU(2), merge="concatt"), "concat"),
    (lambda: nn.MultiHeadAttention(0), "heads"),
    (lambda: nn.Reshape((-1, -1)), "at most one"),
    (lambda: nn.Transpose((2, 1)), "all the axes"),
    (lambda: nn.Pad("same"), "padding"),
    (lambda: nn.Resize(4, method="neerest"), "nearest"),
    (lambda: nn.Lambda("relu"), "a function"),
    (lambda: nn.Residual(nn.Dense), r"Dense\(...\)"),
    (lambda: nn.Input("x", 4), "shape"),
    (lambda: nn.Input((None, 4)), "name"),
    (lambda: nn.Constant("text"), "numbers"),
]


@pytest.mark.parametrize(("make", "message"), BAD_OPTIONS)
def test_a_bad_option_fails_when_the_layer_is_made(make, message):
    with pytest.raises(rv.Error, match=message):
        make()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Dense(2, activaton="relu"), "Did you mean 'activation'"),
        (lambda: nn.Conv(2, 3, stride=2), "Use strides="),
        (lambda: nn.LayerNorm(eps=1e-6), "Use epsilon="),
        (lambda: nn.GRU(2)(X, state=Y), "initial_state"),
    ],
)
def test_an_unknown_keyword_is_a_bad_argument(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()


BAD_SHAPES = [
    (X >> nn.Conv(2, 3), {"x": (2, 8)}, "conv_0"),
    (X >> nn.Conv(2, (3, 3)), {"x": (2, 8, 8)}, "conv_0"),
    (X >> nn.Conv(2, 3), {"x": (2, 1, 8, 8)}, "conv_0"),
    (X >> nn.Conv(2, 3, groups=2), {"x": (2, 8, 3)}, "conv_0"),
    (X >> nn.MaxPool(4), {"x": (2, 3, 1)}, "max_pool_0"),
    (X >> nn.MaxPool(9), {"x": (2, 8, 1)}, "max_pool_0"),
    (X >> nn.GlobalAvgPool(), {"x": (2, 3)}, "global_avg_pool_0"),
    (X >> nn.GroupNorm(2), {"x": (2, 3)}, "group_norm_0"),
    (X >> nn.Normalize([0, 0], 1), {"x": (2, 1)}, "normalize_0"),
    (X >> nn.LSTM(2), {"x": (2, 3)}, "lstm_0"),
    (X >> nn.ConvLSTM(2, 1), {"x": (2, 3, 4)}, "conv_lstm_0"),
    (nn.GRU(2)(X, mask=MASK), {"x": (2, 3, 4), "mask": (3, 2)}, "gru_0"),
    (nn.LSTM(2)(X, initial_state=Y), {"x": (2, 3, 4), "y": (2, 2)}, "lstm_0"),
    (X >> nn.MultiHeadAttention(3), {"x": (2, 3, 4)}, "multi_head_attention_0"),
    (nn.MultiHeadAttention(2)(X, mask=MASK), {"x": (2, 3, 4), "mask": (3, 3)}, "attention_0"),
    (X >> nn.PositionEmbedding(2), {"x": (2, 3, 4)}, "position_embedding_0"),
    (X >> nn.Reshape((5, -1)), {"x": (5, 6)}, "reshape_0"),
    (X >> nn.Split(4), {"x": (2, 6)}, "split_0"),
    (nn.Add()(X, Y), {"x": (3, 1), "y": (3,)}, "add_0"),
    (nn.Concatenate()(X, Y), {"x": (3, 1), "y": (2, 1)}, "concatenate_0"),
    (nn.Bilinear(2)(X, Y), {"x": (3, 1), "y": (2, 1)}, "bilinear_0"),
]


@pytest.mark.parametrize(("model", "shapes", "name"), BAD_SHAPES)
def test_a_shape_fault_names_the_layer_and_the_shapes(model, shapes, name):
    with pytest.raises(ValueError, match=name) as caught:
        model.init({key: rv.Spec(shape, rv.float32) for key, shape in shapes.items()})
    assert isinstance(caught.value, rv.Error)
    assert all(str(shape) in str(caught.value) for shape in shapes.values())


@pytest.mark.parametrize("bad", [5, -1])
def test_an_id_out_of_range_is_an_index_error(backend, bad):
    model = X >> nn.Flatten() >> nn.Embedding(5, 2)
    ids = np.array([[0, bad]])
    weights = model.init(ids)
    for apply in (model.build()[1], model.predict):
        for x in (ids, rv.asarray(ids)):
            with pytest.raises(IndexError, match=f"id {bad} .* 0 to 4"):
                apply(weights, x)


def test_float_ids_are_refused():
    with pytest.raises(TypeError, match="integer ids"):
        (X >> nn.Embedding(5, 2)).init(np.zeros((1, 2)))


@pytest.mark.parametrize(
    "layer", [nn.MultiHeadAttention(2), nn.GlobalAvgPool(), nn.GlobalMaxPool(), nn.GRU(2)], ids=repr
)
def test_a_wholly_masked_row_gives_zeros_and_finite_gradients(backend, layer):
    model = layer(X, mask=MASK)
    inputs = {"x": normal(2, 3, 4), "mask": np.array([[0, 0, 0], [1, 1, 0]], bool)}
    (output,), _, gradients = run(model, model.init(inputs), inputs)
    assert not np.any(output[0]) and np.all(np.asarray(output[1]) != 0)
    assert all(np.isfinite(np.asarray(gradient)).all() for gradient in gradients.values())


def test_zeros_give_finite_values_and_gradients(backend):
    layers = [nn.LpPool(2), nn.LpPool(2, p=1.5), nn.GlobalLpPool(), nn.AdaptiveLpPool(3, p=3)]
    layers += [nn.LayerNorm(), nn.BatchNorm(), nn.RMSNorm(), nn.InstanceNorm(), nn.Normalize(0, 0)]
    model = nn.outputs({str(index): X >> layer for index, layer in enumerate(layers)})
    inputs = {"x": np.zeros((2, 4, 3), np.float32)}
    outputs, _, gradients = run(model, model.init(inputs), inputs, "train")
    assert all(np.isfinite(np.asarray(x)).all() for x in [*outputs, *gradients.values()])


@pytest.mark.parametrize(
    ("cell", "frame"),
    [
        (nn.LSTM(3, return_state=True), (1,)),
        (nn.GRU(3, return_state=True), (1,)),
        (nn.ConvLSTM(3, 1, return_state=True), (1, 1)),
    ],
)
def test_padding_does_not_change_a_bidirectional_state(backend, cell, frame):
    model = nn.Bidirectional(cell)(X, mask=nn.Input("mask", optional=True))
    short = np.reshape([1.0, 2.0], (1, 2, *frame))
    weights = random_weights(model, short)
    padded = {
        "x": np.array([[1, 2, 0], [0, 1, 2], [1, np.nan, 2]]).reshape(3, 3, *frame),
        "mask": np.array([[1, 1, 0], [0, 1, 1], [1, 0, 1]]),
    }
    for state, wanted in zip(*(model.predict(weights, x) for x in (padded, short)), strict=True):
        assert_close(state, np.repeat(wanted, 3, axis=0))


def test_norm_scales_start_at_one_and_only_the_forget_gate_has_a_bias():
    params = (X >> nn.LayerNorm() >> nn.LSTM(2)).init(np.zeros((1, 1, 2))).params
    assert params["layer_norm_0"]["scale"].tolist() == [1, 1]
    assert params["lstm_0"]["bias"].tolist() == [0, 0, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("compiled", [False, True])
def test_batch_norm_conventions(backend, compiled):
    init, apply = (X >> nn.BatchNorm()).build("train")
    apply = rv.jit(apply) if compiled else apply
    x = np.array([[2.0], [6.0]])
    output, weights = apply(init(x), x, KEY)
    assert_close(output, [[-1], [1]])
    assert_close(weights.buffers["batch_norm_0"]["mean"], [0.4])
    assert_close(weights.buffers["batch_norm_0"]["variance"], [1.3])

    output, after = apply(weights.freeze("batch_norm_0"), x, KEY)
    assert_close(output, (x - 0.4) / np.sqrt(1.3 + 1e-5))
    for name, buffer in weights.buffers["batch_norm_0"].items():
        assert after.buffers["batch_norm_0"][name].tolist() == buffer.tolist()


def test_a_shared_batch_norm_sees_both_batches_in_turn():
    norm = nn.BatchNorm(0.5)
    init, apply = nn.Add()(X >> norm, Y >> norm).build("train")
    batch = {"x": np.full((2, 1), 4.0), "y": np.full((2, 1), 8.0)}
    assert apply(init(batch), batch, KEY)[1].buffers["batch_norm_0"]["mean"].tolist() == [5]


def test_normalize_from_data_matches_numpy():
    rows = normal(50, 3, 2).astype(float) * [1, 0] + [1e3, 0.1]
    model = X >> nn.Normalize.from_data(rows)
    output = model.predict(model.init(rows, dtype=rv.float64), rows)
    assert_close(output[..., 0], (rows[..., 0] - rows[..., 0].mean()) / rows[..., 0].std())
    assert not output[..., 1].any()


def dropped(layer, x):
    init, apply = (X >> layer).build("train")
    return np.asarray(rv.jit(apply)(init(x), x, KEY)[0])


def test_dropout_keeps_its_rate_and_the_mean(backend):
    output = dropped(nn.Dropout(0.25), np.ones((100, 100)))
    assert_close(np.unique(output), [0, 4 / 3])
    assert (output == 0).mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("layer", [nn.SpatialDropout(0.3), nn.FeatureAlphaDropout(0.3)], ids=repr)
def test_whole_channels_are_dropped(backend, layer):
    output = dropped(layer, np.ones((40, 3, 2, 50)))
    assert (output == output[:, :1, :1]).all()
    is_dropped = output[:, 0, 0] == output.min()
    assert is_dropped.mean() == pytest.approx(0.3, abs=0.04)
    assert (is_dropped[0] != is_dropped[1]).any()


def test_alpha_dropout_has_pytorchs_values_and_keeps_the_moments(backend):
    expected = torch.nn.functional.alpha_dropout(torch.ones(999), 0.3, training=True).unique()
    assert_close(np.unique(dropped(nn.AlphaDropout(0.3), np.ones((1, 999)))), expected)
    output = dropped(nn.AlphaDropout(0.3), normal(200, 200))
    assert (output.mean(), output.std()) == pytest.approx((0, 1), abs=0.02)


def test_dropout_masks_differ_by_layer_use_and_step_and_repeat(backend):
    shared = nn.Dropout(0.5)
    model = nn.outputs({"a": X >> nn.Dropout(0.5), "b": X >> shared, "c": X >> shared})
    x = np.ones((1, 64))

    def masks():
        init, apply = model.build("train")
        keys = [rv.random.fold_in(rv.random.key(0), step) for step in range(3)]
        outputs = [apply(init(x), x, key)[0] for key in keys]
        return [np.asarray(mask).tobytes() for mask in rv.tree.leaves(outputs)]

    assert len(set(masks())) == 9
    assert masks() == masks()


def test_the_inference_graph_has_no_dropout():
    x = rv.ones((2, 3, 4))

    def graph(model):
        return rv.make_graph(model.build()[1])(model.init(x), x).fingerprint

    noisy = nn.Dropout(0.5) >> nn.AlphaDropout(0.1) >> nn.MultiHeadAttention(2, dropout=0.5)
    assert graph(X >> noisy) == graph(X >> nn.MultiHeadAttention(2))
    assert not np.allclose(*(dropped(nn.MultiHeadAttention(2, dropout=p), x) for p in (0, 0.5)))


def test_an_empty_batch_passes_through(backend):
    model = X >> nn.Conv(2, 2) >> nn.MaxPool(2) >> nn.LSTM(3, True) >> nn.MultiHeadAttention(1)
    model = model >> nn.Flatten() >> nn.Reshape((-1, 2)) >> nn.BatchNorm()
    weights = model.init(np.zeros((1, 5, 1)))
    assert model.predict(weights, np.zeros((0, 5, 1)), batch_size=4).shape == (0, 3, 2)


@pytest.mark.parametrize(("size", "p"), [(100.0, 30), (1e-5, 10), (1e15, 3)])
def test_lp_norms_neither_overflow_nor_vanish(size, p, backend):
    model, x = X >> nn.GlobalLpPool(p=p), np.full((1, 2, 1), size, np.float32)
    np.testing.assert_allclose(model.predict(model.init(x), x), [[size * 2 ** (1 / p)]], rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (X >> nn.Lambda(lambda x: None), "lambda_0.*gave None"),
        (X >> nn.Split(2) >> nn.Embedding(3, 2), "embedding_0.*one tensor"),
        (nn.Input("x", (None, 2)), r"give \(None, None, 2\)"),
    ],
)
def test_a_slip_that_would_pass_unseen_names_its_layer(model, message):
    with pytest.raises(rv.Error, match=message):
        model.init(np.ones((1, 4, 2), int))
