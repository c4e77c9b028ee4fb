"""Saved models and ONNX files, by the Open Inference Protocol."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pandas as pd
import pytest

import ranvier as rv
from ranvier import nn
from ranvier.serving import limits
from tests.serving.servers import running

RNG = np.random.default_rng(0)
X = RNG.normal(size=(150, 3)).astype(np.float32)
DENSE = nn.Input("x") >> nn.Dense(4, "tanh") >> nn.Dense(2)
WEIGHTS = DENSE.init(X)


def with_classes(weights, *classes):
    return nn.Weights(
        weights.params, weights.buffers, names=weights.names.filled(classes={"": classes})
    )


def crowd(client, requests):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(client.infer, requests))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    nn.save(path := tmp_path_factory.mktemp("saved") / "dense.safetensors", DENSE, WEIGHTS)
    with running(path) as client:
        yield client


@pytest.fixture
def interpreted():
    with rv.use_backend("numpy"):
        yield


def test_any_rows_get_a_direct_calls_bits_and_compile_nothing(client):
    expected, traces = DENSE.predict(WEIGHTS, X), rv.compile_stats().traces
    counts = [*range(1, 20), 70, 150]
    answers = crowd(client, [{"x": X[:n].astype("f8" if n % 2 else "f4")} for n in counts])
    assert rv.compile_stats().traces == traces
    for count, answer in zip(counts, answers, strict=True):
        np.testing.assert_array_equal(answer["output"], expected[:count], strict=True)


def test_the_protocols_objects(client):
    nested = {"shape": [2, 3], "datatype": "FP32", "data": X[:2].tolist()}
    asked = [{"name": "output", "parameters": {"binary_data": False}}]
    data = DENSE.predict(WEIGHTS, X)[:2].ravel().tolist()
    assert client.send({"x": nested}, id="42", outputs=asked).body == {
        "model_name": "m",
        "id": "42",
        "outputs": [{"name": "output", "datatype": "FP32", "shape": [2, 2], "data": data}],
    }
    assert client.ports("inputs") == {"x": ("FP32", [-1, 3])}
    assert client.ports("outputs") == {"output": ("FP32", [-1, 2])}
    assert client.ask("/v2").body == {
        "name": "ranvier",
        "version": rv.__version__,
        "extensions": [],
    }
    assert client.ask("/v2/models/m/ready").body == {"name": "m", "ready": True}
    assert (
        client.ask("/v2/health/live").body["live"] and client.ask("/v2/health/ready").status == 200
    )
    assert client.ask("/v2/models/other").status == client.ask("/v3").status == 404
    assert client.ask("/v2/models/m/infer").headers["allow"] == "POST"
    assert "not 'y'" in client.send({"x": X}, outputs=[{"name": "y"}]).error
    assert "Missing: 'x'. Unknown: 'y'" in client.send({"y": X}).error


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"data": [1, 2]}, "3 elements"),
        ({"data": [[1], [2], [3]]}, "3 elements"),
        ({"data": [[[1], [2], [3]]]}, "no FP32"),
        ({"data": [1, "2", 3]}, "no FP32"),
        ({"data": [1, True, 3]}, "no FP32"),
        ({"data": [1, 1e39, 3]}, "no FP32"),
        ({"data": [1, 10**400, 3]}, "no FP32"),
        ({"data": [1, 1e39, 3], "datatype": "FP64"}, "no float32"),
        ({"data": [1, None, 3]}, "missing"),
        ({"data": [1, float("nan"), 3]}, "not JSON"),
        ({"data": [1, 256, 3], "datatype": "UINT8"}, "no UINT8"),
        ({"data": [1, 2.5, 3], "datatype": "INT32"}, "no INT32"),
        ({"data": ["a", "b", "c"], "datatype": "BYTES"}, "takes numbers"),
        ({"datatype": "FP8"}, "datatypes"),
        ({"shape": [-1, 3]}, "shape"),
        ({"shape": [0, 3], "data": []}, "not empty"),
        ({"shape": [1] * 8 + [3]}, "at most 8"),
        ({"shape": [1 << 24] * 8}, "elements"),
        ({"shape": [3, 1]}, "takes the shapes {'x': [-1, 3]}"),
        ({"shape": [2049, 3], "data": [0] * 6147}, "2048 items"),
        ({"parameters": {"shared_memory_region": "a"}}, "does not support"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_is_refused(client, fields, words):
    answer = client.send({"x": {"shape": [1, 3], "datatype": "FP32", "data": [1, 2, 3]} | fields})
    assert answer.status == 400
    assert words in answer.body["error"]


def test_an_errors_form_follows_its_route_and_not_the_models_name(interpreted):
    with running((DENSE, WEIGHTS), name="v1") as client:
        assert "Unknown: 'y'" in client.send({"y": X[:1]}).body["error"]
        assert client.ask("/v1/models/other").body["error"]["code"] == "model_not_found"
        assert "no such route" in client.ask("/v1/other").body["error"]["message"]
        assert "no such route" in client.ask("/v3").body["error"]


def test_rows_that_mix_meet_no_strangers_and_have_a_limit(interpreted):
    model = nn.Input("x", (3,)) >> nn.Lambda(lambda x: x - rv.mean(x, axis=0))
    weights, parts = model.init(X), [X[i : i + 1 + i % 8] for i in range(20)]
    with running((model, weights)) as client:
        traces = rv.compile_stats().traces
        assert client.ports("outputs") == {"output": ("FP32", [-1, 3])}
        assert "rows among [1, 2, 3, 4, 5, 6, 7, 8]" in client.send({"x": X[:9]}).error
        answers = crowd(client, [{"x": x} for x in parts])
        assert rv.compile_stats().traces == traces
    for part, answer in zip(parts, answers, strict=True):
        np.testing.assert_array_equal(answer["output"], model.predict(weights, part))
    with running((model, weights), shapes={"x": (100, 3)}) as client:
        assert client.infer({"x": X[:100]})["output"].shape == (100, 3)


def test_no_request_changes_what_a_later_one_gets(interpreted, tmp_path):
    """A file with its own mask is not padded by the server, so it has a few lengths."""
    graph = """<ir_version: 8, opset_import: ["": 17]>
    masked (float[n, t] x, int64[n, t] mask) => (float[n] total) <int64[1] axes = {1}> {
        kept = Cast<to = 1>(mask)
        terms = Mul(x, kept)
        total = ReduceSum<keepdims = 0>(terms, axes)
    }"""
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "masked.onnx")
    with running(tmp_path / "masked.onnx", context=40) as client:
        traces = rv.compile_stats().traces
        answers = {
            steps: client.send({"x": np.ones((3, steps), "u1"), "mask": np.ones((3, steps), bool)})
            for steps in range(1, 42)
        }
        assert rv.compile_stats().traces == traces
    served = {
        n: each.body["outputs"][0]["data"] for n, each in answers.items() if each.status < 400
    }
    assert served == {n: [n] * 3 for n in (16, 32, 40)}
    assert "steps among [16, 32, 40]" in answers[17].error


def test_optional_inputs_and_masks_are_compiled_beforehand(interpreted):
    def kept(x, mask):
        return x if mask is None else x * (mask ^ True)[:, None]

    model = nn.Lambda(kept)(nn.Input("x", (3,)), nn.Input("mask", (None,), optional=True))
    with running((model, model.init({"x": X}))) as client:
        traces = rv.compile_stats().traces
        np.testing.assert_array_equal(client.infer({"x": X[:2]})["output"], X[:2])
        masked = client.infer({"x": X[:2], "mask": [True, False]})["output"]
        np.testing.assert_array_equal(masked, [[0, 0, 0], X[1]])
        assert rv.compile_stats().traces == traces


def test_sequences_of_any_lengths_and_one_that_fails_alone(interpreted):
    model = nn.Input("ids") >> nn.Embedding(10, 4) >> nn.GRU(3, return_sequences=True)
    weights, ids = model.init([[1]]), RNG.integers(0, 10, (3, 30))
    with running((model, weights), context=30) as client:
        traces = rv.compile_stats().traces
        answers = crowd(client, [{"ids": ids[:, :steps].astype("i4")} for steps in range(1, 31, 4)])
        uneven = client.infer({"ids": ids, "ids.lengths": [30, 1, 7]})
        with ThreadPoolExecutor(8) as pool:
            mixed = list(pool.map(client.send, [{"ids": [[1, last]]} for last in range(6, 14)]))
        assert rv.compile_stats().traces == traces
        assert "at most 30 steps" in client.send({"ids": [[1] * 31]}).error
        assert "from 1 to 30" in client.send({"ids": ids, "ids.lengths": [31, 1, 7]}).error
        assert client.ports("outputs")["output"] == ("FP32", [-1, -1, 3])
    assert [each.status for each in mixed] == [200] * 4 + [400] * 4
    expected = model.predict(weights, ids)
    for steps, answer in zip(range(1, 31, 4), answers, strict=True):
        np.testing.assert_allclose(answer["output"], expected[:, :steps], atol=1e-6)
    assert uneven["output.lengths"].tolist() == [30, 1, 7]
    np.testing.assert_allclose(uneven["output"][2, :7], expected[2, :7], atol=1e-6)
    assert not uneven["output"][2, 7:].any()


def test_shapes_that_the_model_does_not_tell(interpreted, monkeypatch):
    model = nn.Input("x") >> nn.Conv(2, 3) >> nn.GlobalAvgPool()
    weights = model.init(images := RNG.normal(size=(2, 5, 6, 1)).astype("f4"))
    expected = model.predict(weights, images)
    with running((model, weights), shapes={"x": (None, 5, 6, 1)}) as client:
        traces = rv.compile_stats().traces
        np.testing.assert_allclose(client.infer({"x": images})["output"], expected, atol=1e-6)
        assert "takes shape" in client.send({"x": images[:, :4]}).error
        assert rv.compile_stats().traces == traces
        monkeypatch.setattr(limits, "VALUES", 3)
        assert "at most 3 values" in client.send({"x": images}).error
    monkeypatch.setattr(limits, "WORKING_BYTES", 1000)
    for shape, words in [
        (None, "--shape x="),
        ((None, None, None, 1), "Only the rows"),
        ((None, 5, 6, 2), "conv_0"),
        ((None, 30, 30, 1), "limit is 1,000"),
    ]:
        with pytest.raises(rv.Error, match=words):
            rv.serving.app((model, weights), shapes=shape and {"x": shape})


def test_a_users_layer_may_raise_anything_at_a_wrong_shape(interpreted):
    def first_step(x):
        _, _, _ = x.shape
        return x[:, 0]

    model = nn.Input("x") >> nn.Lambda(first_step) >> nn.Dense(2)
    with running((model, model.init(X[None])), context=16) as client:
        assert client.infer({"x": X[None, :4]})["output"].shape == (1, 2)
        assert client.send({"x": X[:4]}).status == 400


def test_quantizing(interpreted):
    model, weights = nn.quantize(DENSE, WEIGHTS, "int8")
    with running((DENSE, WEIGHTS), quantize="int8") as client:
        answer = client.infer({"x": X[:4]})["output"]
    np.testing.assert_array_equal(answer, model.predict(weights, X[:4]))
    assert not np.array_equal(answer, DENSE.predict(WEIGHTS, X[:4]))


def test_an_onnx_file_with_several_inputs_and_outputs(interpreted, tmp_path):
    both = nn.Concatenate()(nn.Input("x"), nn.Input("id") >> nn.Embedding(5, 2))
    model = nn.outputs({"a": both >> nn.Dense(1), "b": both})
    weights = model.init(x := {"x": X[:3], "id": np.array([4, 0, 2])})
    rv.export.to_onnx(tmp_path / "two.onnx", model, weights, x)
    for served, shapes in [(tmp_path / "two.onnx", None), ((model, weights), {"x": (None, 3)})]:
        with running(served, shapes=shapes) as client:
            assert client.ports("inputs")["id"] == ("INT64", [-1])
            answer = client.infer(x)
            assert list(client.infer(x, outputs=[{"name": "b"}])) == ["b"]
            assert client.send(x | {"id": [0.5, 1, 2]}).status == 400
            assert client.send(x | {"id": [1, 2]}).status == 400
        for name, expected in model.predict(weights, x).items():
            np.testing.assert_allclose(answer[name], expected, atol=1e-6)


def test_weights_with_columns_and_classes(interpreted):
    frame = pd.DataFrame(X[:9], columns=["age", "pay", "x"])
    weights = with_classes(DENSE.init(frame), "no", "yes")
    scores = DENSE.predict(weights, frame)
    with running((DENSE, weights)) as client:
        assert list(client.ports("inputs")) == ["age", "pay", "x"]
        answer = client.infer({name: frame[name] for name in ("x", "pay", "age")})
        assert "Missing: 'pay'" in client.send({"age": [1], "x": [1]}).error
        assert "same rows" in client.send({"age": [1], "pay": [1, 2], "x": [1]}).error
        assert "'pay' takes a number" in client.send({"age": [1], "pay": ["a"], "x": [1]}).error
    np.testing.assert_allclose(answer["output"], scores, atol=1e-6)
    assert answer["label"].tolist() == [("no", "yes")[i] for i in scores.argmax(axis=1)]
    assert answer["classes"].tolist() == ["no", "yes"]


@pytest.mark.parametrize(("activation", "middle"), [("sigmoid", 0.5), (None, 0)])
def test_a_raw_table_with_gaps(interpreted, tmp_path, activation, middle):
    table = {
        "age": [30.5, None, 50, 41],
        "town": ["Ayr", "Bath", None, "Ayr"],
        "since": ["2020-01-31", "2021-06-01", "2024-02-29", None],
        "paid": [True, False, True, True],
    }
    model = nn.Input("x") >> nn.Features.from_frame(table) >> nn.Dense(1, activation)
    nn.save(tmp_path / "t.safetensors", model, weights := with_classes(model.init(table), "a", "b"))
    scores = model.predict(weights, table)
    ages = {"shape": [4, 1], "datatype": "FP64", "data": table["age"]}
    with running(tmp_path / "t.safetensors") as client:
        kinds = [kind for kind, _ in client.ports("inputs").values()]
        assert kinds == ["FP64", "BYTES", "BYTES", "BOOL"]
        traces = rv.compile_stats().traces
        answer = client.infer(table | {"age": ages})
        assert rv.compile_stats().traces == traces
        assert "'since'" in client.send(table | {"age": ages, "since": ["soon"] * 4}).error
        assert "Missing: 'age'" in client.send({"x": np.zeros((1, 1, 12))}).error
    np.testing.assert_allclose(answer["output"], scores, atol=1e-6)
    assert answer["label"].tolist() == ["ab"[int(x > middle)] for x in scores[:, 0]]
