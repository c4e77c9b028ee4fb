"""`nn.quantize`: what it stores, how close it stays, and everything that a quantized model does."""

import functools
import pickle

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn
from ranvier.nn.paths import by_path

LOSS = functools.partial(nn.losses.categorical_cross_entropy, from_logits=True)
RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(0, 50, (3, 6))
IMAGES = RANDOM.normal(size=(2, 7, 7, 6)).astype(np.float32)


@pytest.fixture(autouse=True)
def _interpreted():
    with rv.use_backend("numpy"):
        yield


def language_model():
    table = nn.TiedEmbedding(50, 72, name="words")
    attend = nn.MultiHeadAttention(2, causal=True, name="attention")
    model = nn.Input("ids") >> table >> nn.RMSNorm() >> nn.Residual(attend) >> table
    return model, model.init(IDS)


def convolutions():
    model = (
        nn.Input("x")
        >> nn.Conv(8, 3, strides=(2, 1), padding="same", dilation=(1, 2))
        >> nn.Conv(8, 2, groups=2)
        >> nn.DepthwiseConv(2, multiplier=2)
        >> nn.SeparableConv(5, 2)
        >> nn.ConvTranspose(3, 2, strides=2)
    )
    return model, model.init(IMAGES)


def error_of(found, expected):
    return np.linalg.norm(np.asarray(found) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("build", "x"), [(language_model, IDS), (convolutions, IMAGES)])
def test_every_kernel_is_int8_and_each_backend_stays_close(build, x, backend):
    with rv.use_backend("numpy"):
        model, weights = build()
        expected = model.predict(weights, x)
    model, narrow = nn.quantize(model, weights, "int8")
    kernels = [x for path, x in by_path(narrow.params).items() if path.endswith("kernel")]
    assert {kernel.dtype for kernel in kernels} == {rv.int8}
    assert 1e-4 < error_of(model.predict(narrow, x), expected) < 0.03


def test_a_dense_layer_is_the_sum_that_the_manual_gives():
    x = RANDOM.normal(size=(5, 100)).astype(np.float32)
    model = nn.Input("x") >> nn.Dense(7, bias_initializer="ones")
    weights = model.init(x)
    kernel = np.asarray(weights.params["dense_0"]["kernel"])

    def rounded(values, axis):
        step = np.abs(values).max(axis, keepdims=True).astype(float) / 127
        return np.rint(values / step) * step

    expected = np.hstack([rounded(x[:, :64], 1), rounded(x[:, 64:], 1)]) @ rounded(kernel, 0) + 1
    with rv.use_backend("native"):
        found = model.predict(nn.quantize(model, weights)[1], x)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_ragged_rows_and_decoded_steps_have_the_bits_of_whole_sequences():
    model, weights = nn.quantize(*language_model())
    with rv.use_backend("native"):
        whole = model.predict(weights, IDS)
        short, full = model.predict(weights, [IDS[0, :2], IDS[1]])
        decoder = nn.Decoder(model, weights, capacity=16)
        stepped, _ = decoder.step(IDS[:, 5], decoder.prefill(IDS[:, :5])[1])
    for found, expected in ((short, whole[0, :2]), (full, whole[1]), (stepped, whole[:, 5])):
        np.testing.assert_array_equal(found, expected)


def test_a_ragged_convolution_reads_no_padding():
    rows = [RANDOM.normal(size=(n, 6)).astype(np.float32) for n in (4, 9)]
    model = nn.Input("x") >> nn.Conv(5, 3, padding="same") >> nn.Conv(2, 2, padding="causal")
    model, weights = nn.quantize(model, model.init(rows))
    for found, row in zip(model.predict(weights, rows), rows, strict=True):
        np.testing.assert_allclose(found, model.predict(weights, row[None])[0], atol=1e-6)


def test_layers_that_int8_would_hurt_stay_floating():
    price = RANDOM.normal(5e4, 2e4, (50, 1))
    table = np.hstack([price, RANDOM.normal(size=(50, 3))]).astype(np.float32)
    model = nn.Input("x") >> nn.Dropout(0.1) >> nn.Dense(16, "tanh") >> nn.Dense(8)
    even = model.init(table)
    fitted = np.asarray(even.params["dense_0"]["kernel"]) / [[5e4], [1], [1], [1]]
    _, narrow = nn.quantize(model, weights := even.merge(params={"dense_0/kernel": fitted}))
    assert narrow.frozen == ("dense_1/kernel", "dense_1/kernel_scale")
    assert error_of(model.predict(narrow, table), model.predict(weights, table)) < 0.02
    assert "dense_0/kernel" in nn.quantize(model, even)[1].frozen
    model = nn.Input("x") >> nn.Conv(8, 3) >> nn.Conv(8, 3)
    _, narrow = nn.quantize(model, model.init(IMAGES[..., :3]))
    assert narrow.frozen == ("conv_1/kernel", "conv_1/kernel_scale")


def test_sums_past_int32_and_rows_of_zeros_or_nan():
    x = np.ones((3, 140_000), np.float32) * [[1], [0], [1]]
    x[2, -1] = np.inf
    model = nn.Input("x") >> nn.Dense(1, kernel_initializer="ones")
    _, weights = nn.quantize(model, model.init(x))
    with rv.use_backend("native"):
        found = model.predict(weights, x)
    np.testing.assert_allclose(found[:, 0], [140_000, 0, np.nan], rtol=1e-4)


def test_it_saves_pickles_and_is_quantized_only_once(tmp_path):
    model, weights = nn.quantize(*language_model())
    nn.save(tmp_path / "model", model, weights)
    copies = nn.load(tmp_path / "model"), pickle.loads(pickle.dumps((model, weights)))
    for other, same in (*copies, nn.quantize(model, weights)):
        np.testing.assert_array_equal(other.predict(same, IDS), model.predict(weights, IDS))
        assert same.frozen == weights.frozen


@pytest.mark.parametrize("layer", [nn.Dense(4), nn.Conv(4, 2, padding=1)], ids=["dense", "conv"])
def test_gradients_pass_through_the_rounding(layer):
    model = nn.Input("x") >> layer
    weights = model.init(IMAGES)

    def slope(weights):
        return rv.grad(lambda x: rv.sum(model.build()[1](weights, x) ** 2))(rv.asarray(IMAGES))

    assert error_of(slope(nn.quantize(model, weights)[1]), np.asarray(slope(weights))) < 0.02


def test_adapters_train_on_a_quantized_base_and_merge_into_it():
    tuned, start = nn.lora(*nn.quantize(*language_model()), rank=4)
    with rv.use_backend("native"):
        loop = rv.train.trainer(tuned, LOSS, rv.optim.adam(0.02))
        state = loop.run(rv.data.batches((IDS, IDS[:, ::-1]), 3), start, epochs=20, progress=False)
    assert state.history[-1]["loss"] < 0.8 * state.history[0]["loss"]
    for path in start.frozen:
        assert rv.all(by_path(state.weights.params)[path] == by_path(start.params)[path])
    model, merged = nn.merge_lora(tuned, state.weights)
    assert error_of(model.predict(merged, IDS), tuned.predict(state.weights, IDS)) < 0.03
    layers = merged.params["attention"]
    assert (layers["query"]["kernel"].dtype, layers["key"]["kernel"].dtype) == (rv.float32, rv.int8)
    assert "attention/key/kernel" in merged.frozen


def test_a_layer_of_ones_own_gets_floats_and_other_kernels_stay():
    class Inner(nn.Layer):
        def apply(self, scope, ids):
            rows = scope.apply("table", table := nn.TiedEmbedding(50, 8), ids)
            return scope.apply("table", table, rows) @ scope.param("kernel", (50, 4), "ones")

    model = nn.Input("ids") >> Inner(name="own") >> nn.GRU(3) >> nn.Dense(2, name="head")
    _, narrow = nn.quantize(model, weights := model.init(IDS), keep="head")
    assert narrow.frozen == ("own/table/kernel", "own/table/kernel_scale")
    assert error_of(model.predict(narrow, IDS), model.predict(weights, IDS)) < 0.05


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_other_dtypes_and_columns_of_zeros(dtype):
    model = nn.Input("x") >> nn.Dense(2)
    weights = model.init(x := np.ones((1, 2)), dtype=dtype)
    _, weights = nn.quantize(model, weights.merge(params={"dense_0/kernel": [[0, 2], [0, 2]]}))
    y = model.predict(weights, x)
    assert y.dtype == dtype and np.allclose(y.astype(float), [[0, 4]])


def test_what_would_go_wrong_is_refused(tmp_path):
    model, weights = language_model()
    _, narrow = nn.quantize(model, weights)
    spoilt = weights.merge(params={"words/kernel": np.full((50, 72), np.nan)})
    misfit = rv.tree.map(lambda x: x[:3] if x.shape == (50, 1) else x, narrow)
    norm = nn.Input("x") >> nn.LayerNorm()
    for call, message in [
        (lambda: nn.quantize(model, weights, "int4"), "int8"),
        (lambda: nn.quantize(model, weights, rv.float16), "int8"),
        (lambda: nn.quantize(weights, model), r"takes \(model, weights\)"),
        (lambda: nn.quantize(model, weights, keep="heed"), "matches no kernel"),
        (lambda: nn.quantize(model, weights, keep=3), "keep is a pattern"),
        (lambda: nn.quantize(model, spoilt), "words/kernel holds NaN"),
        (lambda: nn.quantize(norm, norm.init(IMAGES)), "nothing to quantize"),
        (lambda: narrow.unfreeze("words"), "cannot be trained"),
        (lambda: narrow.merge(weights), "Only one side"),
        (lambda: weights.merge(narrow, partial=True), "Only one side"),
        (lambda: model.predict(misfit, IDS), "misshapen: params/words/kernel_scale"),
        (lambda: rv.export.to_onnx(tmp_path / "m.onnx", model, narrow, IDS), "quantized"),
    ]:
        with pytest.raises(rv.Error, match=message):
            call()
