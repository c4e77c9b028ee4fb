import sys

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn
from tests.export.runtime import check, floats, ids, open_session


def chain(*layers):
    model = nn.Input("x")
    for layer in layers:
        model = model >> layer
    return model


def encoder_block():
    attend = nn.Residual(nn.LayerNorm() >> nn.MultiHeadAttention(4))
    return attend >> nn.Residual(nn.LayerNorm() >> nn.Dense(512, "relu") >> nn.Dense(128))


def convolve(filters):
    return nn.Conv(filters, 3, activation="relu") >> nn.MaxPool(2)


def residual_network():
    def normed(filters, size, strides):
        return nn.Conv(filters, size, strides=strides, padding=size // 2) >> nn.BatchNorm()

    relu = nn.Activation("relu")
    stem = normed(8, 7, 2) >> relu >> nn.MaxPool(3, strides=2, padding=1)
    block = nn.Residual(normed(16, 3, 2) >> relu >> normed(16, 3, 1), shortcut=normed(16, 1, 2))
    return stem >> block >> relu >> nn.GlobalAvgPool()


MODELS = {
    "small mlp": (nn.Dense(100, "sigmoid") >> nn.Dense(30, "sigmoid"), (2,)),
    "wide mlp": (nn.Dense(128, "relu"), (784,)),
    "cnn": (convolve(32) >> convolve(64) >> nn.Flatten(), (28, 28, 1)),
    "lstm": (nn.LSTM(64), (50, 8)),
    "encoder": (encoder_block() >> encoder_block() >> nn.GlobalAvgPool(), (64, 128)),
    "residual": (residual_network(), (32, 32, 3)),
}


@pytest.mark.parametrize("name", MODELS)
def test_whole_models(path, name):
    body, shape = MODELS[name]
    check(path, chain(body, nn.Dense(10)), floats(*shape), tolerance=1e-4)


class Gate(nn.Layer):
    def apply(self, scope, x):
        return x * rv.sigmoid(scope.param("gate", x.shape[-1:], nn.initializers.ones))


SEQUENCE, IMAGE, VOLUME = (7, 4), (7, 6, 4), (5, 4, 6, 2)
LAYERS = [
    (Gate(), SEQUENCE),
    (nn.Dropout(0.5) >> nn.Bias() >> nn.PositionEmbedding(9), SEQUENCE),
    (nn.Conv(4, 3, padding="causal", dilation=2), SEQUENCE),
    (nn.Conv(6, (3, 2), strides=2, padding="same", groups=2), IMAGE),
    (nn.Conv(3, 2) >> nn.AvgPool(2), VOLUME),
    (nn.ConvTranspose(6, 3, strides=2, padding="same", groups=2), IMAGE),
    (nn.ConvTranspose(2, 2, strides=3, dilation=2), SEQUENCE),
    (nn.ConvTranspose(2, 3, strides=2, padding=1, output_padding=1), IMAGE),
    (nn.DepthwiseConv(3, multiplier=2) >> nn.SeparableConv(3, 2), IMAGE),
    (nn.MaxPool(3, strides=2, padding="same"), IMAGE),
    (nn.Pad(1) >> nn.MaxPool(2), IMAGE),
    (nn.Conv(4, 1) >> nn.Pad(1) >> nn.MaxPool(2) >> nn.Conv(4, 1), IMAGE),
    (nn.AvgPool(3, strides=2, padding="same"), IMAGE),
    (nn.LpPool(2) >> nn.GlobalLpPool(), SEQUENCE),
    (nn.BlurPool() >> nn.GlobalMaxPool(), IMAGE),
    (nn.AdaptiveAvgPool(4) >> nn.AdaptiveMaxPool(3), IMAGE),
    (nn.GroupNorm(2) >> nn.RMSNorm() >> nn.InstanceNorm() >> nn.BatchNorm(), IMAGE),
    (nn.Normalize(np.arange(4.0), np.full(4, 2.0)), SEQUENCE),
    (nn.Resize((9, 4)), IMAGE),
    (nn.Resize((9, 4), method="nearest"), IMAGE),
    (nn.Reshape((2, 14)) >> nn.Flatten(), SEQUENCE),
    (nn.GRU(3, return_sequences=True, reverse=True), SEQUENCE),
    (nn.Bidirectional(nn.LSTM(3, return_state=True)), SEQUENCE),
    (nn.ConvLSTM(2, 3), VOLUME),
    (nn.MultiHeadAttention(2, causal=True), SEQUENCE),
    *[(nn.Activation(name), (30,)) for name in nn.activations.__all__ if name != "get"],
]


@pytest.mark.parametrize(("layer", "shape"), LAYERS)
def test_layers(path, layer, shape):
    check(path, chain(layer), floats(*shape))


def test_several_inputs_and_outputs_keep_their_names(path):
    words = nn.Input("words") >> nn.Embedding(11, 4)
    mask = nn.Input("mask")
    summary = nn.LSTM(3)(nn.MultiHeadAttention(2)(words, mask=mask), mask=mask)
    model = nn.outputs({"score": nn.Bilinear(2)(summary, nn.Input("âge")), "mask": mask})
    makers = {
        "words": ids(11, 6),
        "mask": lambda n: floats(6)(n) > 0,
        "âge": floats(1, dtype=float),
    }
    graph = check(path, model, makers).graph
    session = open_session(path)
    assert {value.name: (value.type, value.shape) for value in session.get_inputs()} == {
        "words": ("tensor(int64)", ["batch", 6]),
        "mask": ("tensor(bool)", ["batch", 6]),
        "âge": ("tensor(double)", ["batch", 1]),
    }
    assert [value.name for value in session.get_outputs()] == ["mask_output", "score"]
    assert any(tensor.name.startswith("params/embedding_0/") for tensor in graph.initializer)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-5), (np.float16, 2e-2)])
def test_other_precisions(path, dtype, tolerance):
    model = chain(convolve(3), nn.Flatten(), nn.Dense(4, "gelu"))
    check(path, model, floats(6, 6, 2, dtype=dtype), dtype=dtype, tolerance=tolerance)


def test_a_cnn_is_made_of_the_operators_that_runtimes_tune(path):
    graph = check(path, chain(convolve(3), nn.Flatten(), nn.Dense(4)), floats(6, 6, 2)).graph
    kinds = {node.op_type for node in graph.node}
    assert {"Conv", "Relu", "MaxPool", "MatMul"} <= kinds
    assert not kinds & {"Expand", "Gather"}


def test_the_file_does_not_depend_on_the_backend_or_the_examples_batch(path, backend):
    model = chain(nn.LSTM(3), nn.Dense(2))
    with rv.use_backend("numpy"):
        weights = model.init(floats(4, 2)(1))
        rv.export.to_onnx(path, model, weights, floats(4, 2)(1))
    first = path.read_bytes()
    rv.export.to_onnx(
        path, model, rv.tree.map(lambda w: w + 0, weights), rv.Spec((9, 4, 2), rv.float32)
    )
    assert path.read_bytes() == first


def test_an_input_without_the_batch_axis(path):
    model = nn.Lambda(lambda x, table: x @ table)(nn.Input("x"), nn.Input("table"))
    example = {"x": floats(3)(2), "table": floats(4)(3)}
    weights = model.init(example)
    with pytest.raises(rv.Error, match="share no first axis"):
        rv.export.to_onnx(path, model, weights, example)
    with pytest.raises(rv.Error, match="Unknown input 'y'"):
        rv.export.to_onnx(path, model, weights, example, batched=["y"])
    rv.export.to_onnx(path, model, weights, example, batched=["x"])
    (got,) = open_session(path).run(None, {**example, "x": floats(3)(6)})
    np.testing.assert_allclose(got, floats(3)(6) @ example["table"], atol=1e-6)


BATCH_DEPENDENT = {
    "python loop": lambda x: rv.stack([row * 2 for row in x]),
    "halved": lambda x: x[: len(x) // 2],
    "clipped": lambda x: x[:32],
    "numpy array": lambda x: x + np.arange(len(x), dtype=np.float32)[:, None],
    "branch": lambda x: rv.sin(x) if len(x) > 100 else rv.cos(x),
    "clipped far out": lambda x: x[:2000],
    "the last rows": lambda x: x - rv.mean(x[-2:], axis=0),
    "at least one": lambda x: x / max(len(x) - 1, 1),
    "branch on one row": lambda x: x if len(x) == 1 else x - rv.mean(x, axis=0),
    "branch on the example's size": lambda x: -x if len(x) == 2 else x,
    "running max": lambda x: rv.cumulative_max(x, axis=0),
    "only one size": lambda x: rv.reshape(x, (2, 4)) * 2,
}


@pytest.mark.parametrize("name", BATCH_DEPENDENT)
def test_what_needs_a_fixed_batch_says_so_and_then_exports(path, name):
    model = chain(nn.Dense(4), nn.Lambda(BATCH_DEPENDENT[name], name="odd"), nn.Dense(2))
    example = floats(3)(2)
    with rv.use_backend("numpy"):
        weights = model.init(example)
        expected = model.predict(weights, example)
    with pytest.raises(rv.Error, match=r"(?s)layer 'odd'.*batched=\(\)"):
        rv.export.to_onnx(path, model, weights, example)
    assert not path.exists()
    rv.export.to_onnx(path, model, weights, example, batched=())
    np.testing.assert_allclose(open_session(path).run(None, {"x": example})[0], expected, atol=1e-5)


def printing(x):
    rv.debug.print("{}", x)
    return x


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (rv.erfinv, "erfinv"),
        (lambda x: abs(rv.fft.rfft(x)), "fft"),
        (lambda x: rv.scan(lambda c, row: (c, rv.erfinv(row)), rv.zeros(()), x)[1], "erfinv"),
        (lambda x: x.astype(rv.uint64), "uint64"),
        (printing, "calls back"),
    ],
)
def test_what_cannot_be_exported_names_its_layer(path, fn, message):
    model = chain(nn.Dense(4), nn.Lambda(fn, name="odd"))
    with pytest.raises(rv.Error, match=f"layer 'odd'.*{message}"):
        rv.export.to_onnx(path, model, model.init(floats(3)(2)), floats(3)(2))


def test_bad_arguments(path, monkeypatch):
    model, example = chain(nn.Dense(4)), floats(3)(2)
    weights = model.init(example)
    with pytest.raises(rv.Error, match=r"\(path, model, weights, example\)"):
        rv.export.to_onnx(model, weights, example, path)
    with pytest.raises(rv.Error, match="dense_0/kernel"):
        rv.export.to_onnx(path, model, weights, floats(5)(2))
    with pytest.raises(FileNotFoundError, match="does not exist"):
        rv.export.to_onnx(path / "inside", model, weights, example)
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "ranvier.export.writing.assembly")
    with pytest.raises(rv.Error, match="'onnx' extra"):
        rv.export.to_onnx(path, model, weights, example)


@pytest.mark.parametrize("dtype", [rv.bfloat16, rv.float16])
def test_mixed_precision(path, dtype):
    model = chain(convolve(3), nn.BatchNorm(), nn.Flatten(), nn.Dense(4, "softmax"))
    check(path, model.mixed_precision(dtype), floats(6, 6, 2), tolerance=2e-2)
