"""What some release of ONNX Runtime gets wrong if it is written the obvious way."""

import numpy as np
import onnx
import onnxruntime
import pytest

import ranvier as rv
from ranvier import nn
from tests.export.runtime import applying, check, floats, open_session, rows_of

LARGE = [3_000_000_000, 0, -3_000_000_000, 2**31, 2**62 + 2**31, 2**62 + 1, -5, 2**32 - 1]


def kinds(model):
    return {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("pool", [nn.MaxPool(2), nn.MaxPool(3, strides=1), nn.AvgPool(2)], ids=repr)
@pytest.mark.parametrize("width", [1, 3])
def test_zeros_around_an_image_are_pooled(path, pool, width):
    model = nn.Input("x") >> nn.Conv(4, 1) >> nn.Pad(width) >> pool >> nn.Conv(4, 1)
    graph = check(path, model, floats(6, 6, 2)).graph
    assert [len(node.input) for node in graph.node if node.op_type == "Pad"] == [4]


def test_one_axis_is_padded_after_a_transpose(path):
    def totals(x):
        moved = rv.moveaxis(x, 1, 2)
        return rv.cumulative_prod(moved, axis=1), rv.sum(rv.moveaxis(x.astype(int), 1, 2), axis=1)

    check(path, applying(totals), floats(3, 5))


EXTREMES = {
    "maximum": lambda x: (rv.maximum(x, 0), rv.minimum(x[:, None], x[..., None])),
    "clip": lambda x: rv.clip(x, 1, 2**40),
    "max": lambda x: (rv.max(x[:, :4], axis=1), rv.min(x[:, 4:6]), rv.argmax(x[:, :4], axis=1)),
    "running": lambda x: (rv.cumulative_max(x, axis=1), rv.cumulative_min(x, axis=1)),
    "windows": lambda x: rv.window_max(x, (1, 2)),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_extremes_of_large_integers(path, name):
    model = check(path, applying(EXTREMES[name]), rows_of(LARGE, np.int64))
    assert not kinds(model) & {"Max", "Min", "ReduceMax", "ReduceMin"}


KERNEL = np.arange(-11, 13).reshape(3, 2, 4) * 1001
EXACT = {
    "prod": lambda x: (rv.prod(x, axis=1, dtype=x.dtype), rv.prod(x, axis=0), rv.prod(x[1:])),
    "pow": lambda x: (x**39, x[:, None] ** x[..., None], 3 ** (x % 64), (x % 3 - 1) ** -x),
    "conv": lambda x: rv.conv(
        rv.reshape(x, (-1, 2, 4)), KERNEL.astype(x.dtype), padding=2, dilation=2, groups=2
    ),
    "conv_transpose": lambda x: rv.conv_transpose(
        rv.reshape(x, (-1, 4, 2)), KERNEL[..., :2].astype(x.dtype), strides=2
    ),
}


@pytest.mark.parametrize("dtype", [np.int64, np.int32])
@pytest.mark.parametrize("name", EXACT)
def test_integers_stay_exact(path, name, dtype):
    check(path, applying(EXACT[name]), rows_of([3**19, 3**17, 7, -1, 39, 5, 1, -3], dtype))


DOUBLES = {
    "silu": nn.Activation("silu"),
    "gelu": nn.Activation("gelu"),
    "attention": nn.MultiHeadAttention(2),
    "transposed product": nn.Lambda(
        lambda x: (x @ x.mT, x[0].T @ rv.ones((1, 7, 5), dtype=x.dtype))
    ),
    "norms": nn.LayerNorm() >> nn.RMSNorm(),
    "convolutions": nn.Conv(6, 3, strides=2, groups=2) >> nn.ConvTranspose(4, 2, groups=2),
    "lstm": nn.LSTM(3),
}


@pytest.mark.parametrize("name", DOUBLES)
def test_float64_keeps_its_digits(path, name):
    make = floats(7, 4, dtype=np.float64)
    model = check(path, nn.Input("x") >> DOUBLES[name], make, dtype=np.float64, tolerance=1e-12)
    assert "Sigmoid" not in kinds(model)


FUNCTIONS = "sigmoid erf erfc cos tan asin acos atan sinh cosh asinh acosh atanh"


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_functions_are_accurate_relative_to_their_results(path, name, dtype, tolerance):
    info = np.finfo(dtype)
    sizes = [*np.linspace(0, 9, 73), 1e-30, 1e-5, 1 - 1e-6, 1 + 1e-6, 1.57, 20, 80, 1e6]
    sizes += [info.max, np.inf, np.nan]
    x = np.array([sizes, np.negative(sizes)], dtype)
    model = applying(getattr(rv, name))
    with rv.use_backend("numpy"):
        weights = model.init(x, dtype=dtype)
        rv.export.to_onnx(path, model, weights, x)
        expected = model.predict(weights, x)
    (got,) = open_session(path).run(None, {"x": x})
    np.testing.assert_allclose(got, expected, tolerance, info.tiny, strict=True)


def test_gelu_is_written_as_runtimes_fuse_it(path):
    model = check(path, nn.Input("x") >> nn.Activation("gelu"), floats(30))
    assert kinds(model) == {"Div", "Erf", "Add", "Mul", "Identity"}


def with_holes(batch):
    rng = np.random.default_rng(batch)
    choices = [np.nan, np.inf, -np.inf, np.finfo(np.float32).min, -1, 2]
    x = rng.choice(choices, (batch, 6, 6, 8), p=[0.03, 0.07, 0.6, 0.1, 0.1, 0.1])
    return x.astype(np.float32)


HOLES = {
    "max": nn.Lambda(lambda x: [f(x, axis=a) for f in (rv.max, rv.min) for a in (0, 1, 3, (1, 2))]),
    "argmax": nn.Lambda(lambda x: (rv.argmax(x, axis=3), rv.argmin(x, axis=1))),
    "running": nn.Lambda(lambda x: rv.cumulative_max(x, axis=1)),
    "windows": nn.Lambda(lambda x: rv.window_min(x, (1, 2, 2, 1))),
    "pool": nn.MaxPool(2),
    "pool after relu": nn.Activation("relu") >> nn.MaxPool(2),
    "padded pool": nn.MaxPool(3, strides=2, padding="same"),
    "global pool": nn.GlobalMaxPool(),
    "cnn": nn.Lambda(lambda x: rv.clip(x, -1, 1))
    >> nn.Conv(16, 1, activation="relu")
    >> nn.MaxPool(2),
}


@pytest.mark.parametrize("name", HOLES)
def test_nan_and_infinity_come_through(path, name):
    check(path, nn.Input("x") >> HOLES[name], with_holes)


def test_the_last_write_to_a_repeated_index_wins_in_any_order(path):
    model = applying(lambda x: x.at[:, [0, 2, 0, 0]].set(x[:, :4] * 2))
    exported, x = check(path, model, floats(5)), floats(5)(3)
    (expected,) = open_session(path).run(None, {"x": x})
    # ONNX promises no order. So every write to a place must be of the value that wins.
    scatter = [node for node in exported.graph.node if node.op_type == "ScatterElements"][-1]
    exported.graph.output.extend(onnx.ValueInfoProto(name=name) for name in scatter.input[1:])
    _, places, updates = onnxruntime.InferenceSession(exported.SerializeToString()).run(
        None, {"x": x}
    )
    np.testing.assert_array_equal(updates, expected.ravel()[places])


def test_a_long_sum_at_one_index_does_not_drift(path):
    model = applying(lambda x: rv.zeros(2).at[(x > 9).astype(int)].add(x))
    check(path, model, rows_of([0.1] * 100, np.float32), batches=[1, 2000])


EMPTY = {
    "sums": lambda x: (rv.sum(x[:, :0], axis=1), rv.prod(x[:, :0]), rv.all(x[:, :0] > 0, axis=1)),
    "product": lambda x: x[:, :0] @ rv.ones((0, 3)),
    "padding": lambda x: rv.pad(x[:, :0], ((0, 0), (1, 2))),
    "sorting": lambda x: rv.sort(x[:, :0]),
    "all but a row": lambda x: (x[1:].T @ x[1:], rv.all(x[1:] > 0, axis=0), rv.sum(x[1:], axis=0)),
    "no rows to sort": lambda x: (rv.sort(x[1:]), rv.argmax(x[1:], axis=1)),
    "a lag of three rows": lambda x: (x[:-3], x[3:] - x[:-3], rv.reshape(x[3:], (-1,))),
}


@pytest.mark.parametrize("name", EMPTY)
def test_empty_tensors(path, name):
    check(path, applying(EMPTY[name]), floats(6), batches=(1, 2, 3, 6))
