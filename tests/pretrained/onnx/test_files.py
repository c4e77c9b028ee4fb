"""What a file's inputs, outputs and initializers become, and the files that are refused."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import ranvier as rv
from ranvier import optim, train
from ranvier.pretrained.onnx.rules import RULES
from tests.systems import needs_links

X = np.array([[1, -2], [3, 4]], np.float32)


def parsed(body, signature="(float[N,2] x) => (y)", opset=13):
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    return onnx.parser.parse_model(f"{header} g {signature} {body}")


@pytest.fixture
def load(tmp_path):
    def load(model):
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        return rv.pretrained.from_onnx(tmp_path / "model.onnx")

    return load


def test_names_and_dtypes_are_the_files(load, tmp_path):
    signature = '(float[N,2] "gpu_0/x", int32[1] "n:0") => ("a/b", half)'
    body = '{"a/b" = Neg ("n:0") half = Cast <to = 10> ("gpu_0/x")}'
    rv.nn.save(tmp_path / "saved", *load(parsed(body, signature)))
    model, weights = rv.nn.load(tmp_path / "saved")
    found = model.predict(weights, {"gpu_0/x": X.astype(float), "n:0": np.array([3])})
    assert {name: y.dtype.name for name, y in found.items()} == {"a/b": "int32", "half": "float16"}
    for bad, message in [(np.array([0.5]), "is int32"), (np.array([2**40]), "int32"), (X, "shape")]:
        with pytest.raises(rv.Error, match=message):
            model.predict(weights, {"gpu_0/x": X, "n:0": bad})


def test_only_weights_are_trained(load):
    constants = """<float[2] "a/w" = {1, 2}, float[2] "a.w" = {3, 4}, float power = {2},
        float[2] scales = {1, 2}, float[2] mask = {0, -inf}, float[2] unused = {0, 0}>"""
    body = """{a = Sum (x, "a/w", "a.w") b = Pow (a, power) c = Max (b, mask)
        y = Resize (c, "", scales)}"""
    _, weights = load(parsed(constants + body))
    found = {name: x.tolist() for name, x in weights.params["onnx"].items()}
    assert found == {"a.w_": [1, 2], "a.w": [3, 4]}


@pytest.mark.parametrize("head", ["Softmax", "LogSoftmax"])
def test_a_loss_gets_the_logits_of_a_head(load, head):
    model, weights = load(parsed(f"<float[2] w = {{100, 100}}> {{a = Mul (x, w) y = {head} (a)}}"))
    loop = train.trainer(model, "categorical_cross_entropy", optim.sgd(0.1))
    state = loop.run([(X[:1], np.array([1]))], weights, progress=False)
    assert state.metrics["loss"] == pytest.approx(300)


def test_a_trainer_needs_the_weights_except_to_resume(load, tmp_path):
    model, weights = load(parsed("<float[2] w = {1, 2}> {y = Mul (x, w)}"))
    loop = train.trainer(model, "mean_squared_error", optim.sgd(0.01)).checkpoint(tmp_path / "run")
    with pytest.raises(rv.Error, match=r"run\(batches, weights\)"):
        loop.run([(X, X)], progress=False)
    loop.run([(X, X)], weights, progress=False)
    assert loop.run([(X, X)], epochs=2, resume=True, progress=False).step == 2


def test_dropout_drops_in_training_alone(load):
    model, weights = load(parsed("{y = Dropout <ratio = 0.75> (x)}", opset=10))
    ones = np.ones((50, 2), np.float32)
    assert set(np.ravel(model.build("train")[1](weights, ones, rv.random.key(0))[0])) == {0, 4}
    np.testing.assert_array_equal(model.predict(weights, ones), ones)


def test_rows_that_mix_are_never_cut_or_padded(load):
    model, weights = load(parsed("{y = Softmax <axis = 0> (x)}", "(float[N,T] x) => (y)"))
    for n in range(1, 12):
        found = model.predict(weights, np.zeros((n, n + 1)))
        np.testing.assert_allclose(found, np.full((n, n + 1), 1 / n), 1e-6)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (parsed("{a = Novel (x) y = com.microsoft.Gelu (a)}"), "'Novel', 'com.microsoft.Gelu'"),
        (parsed("{y = Add <broadcast = 1> (x, x)}", opset=6), "attribute 'broadcast' of the Add"),
        (parsed('{y = Gelu <approximate = "rough"> (x)}', opset=20), "approximate='rough'"),
        (parsed("{y = Relu (x)}", opset=99), "opset 99"),
        (parsed("{y = Dropout (x)}", opset=6), "Dropout from ONNX opset 7"),
        (parsed("{y = Relu (x, x)}"), "inputs of the Relu node 'y'"),
        (parsed("{y = Relu (z)}"), "damaged: the value 'z'"),
        (parsed("<float[3] w = {1, 2}> {y = Add (x, w)}"), "damaged"),
        (parsed("{s = NonZero (x) y = Neg (s)}"), "NonZero node 's' depend on .* input 'x'"),
        (parsed("{y = Identity (x)}", "(string[1] x) => (y)"), "STRING"),
        (parsed('{y = Flatten <axis = "one"> (x)}'), "the Flatten node 'y'"),
        (parsed("<int64[1] s = {5}> {y = Reshape (x, s)}"), "the Reshape node 'y'"),
    ],
)
def test_an_error_names_what_is_refused(load, model, message):
    with pytest.raises(rv.Error, match=message):
        model, weights = load(model)
        model.predict(weights, X)


def test_a_damaged_file_gives_a_result_or_an_error(tmp_path):
    body = "<float[2,2] w = {1,2,3,4}> {a = Gemm <transB = 1> (x, w) y = Softmax <axis = 1> (a)}"
    whole, path = parsed(body).SerializeToString(), tmp_path / "model.onnx"
    flipped = [whole[:i] + bytes([whole[i] ^ 0x85]) + whole[i + 1 :] for i in range(len(whole))]
    refused = 0
    for contents in [*flipped, *(whole[:end] for end in range(len(whole)))]:
        path.write_bytes(contents)
        try:
            model, weights = rv.pretrained.from_onnx(path)
            model.predict(weights, X)
        except rv.Error:
            refused += 1
    assert refused > 1.5 * len(whole)
    for missing in (tmp_path, tmp_path / "absent.onnx"):
        with pytest.raises(rv.Error, match="Cannot read"):
            rv.pretrained.from_onnx(missing)


@needs_links
def test_external_data_is_read_from_the_files_folder_alone(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (tmp_path / "blob").write_bytes(bytes(4) + X.tobytes())
    (folder / "data").symlink_to(tmp_path / "blob")  # As in Hugging Face's cache.

    def load(location, offset=4):
        model = parsed("{y = Add (x, w)}")
        tensor = model.graph.initializer.add(name="w", data_type=1, dims=[2, 2], data_location=1)
        tensor.external_data.add(key="location", value=location)
        tensor.external_data.add(key="offset", value=str(offset))
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        return rv.pretrained.from_onnx(folder / "model.onnx")

    np.testing.assert_array_equal(load("data")[1].params["onnx"]["w"], X)
    for location in ("../blob", "..\\blob", str(tmp_path / "blob")):
        with pytest.raises(rv.Error, match="outside its folder"):
            load(location)
    for arguments, message in [(("data", 8), "lacks the data of 'w'"), (("gone",), "no such file")]:
        with pytest.raises(rv.Error, match=message):
            load(*arguments)


def test_the_manual_lists_every_operator():
    page = (Path(__file__).parents[3] / "docs/from-onnx.md").read_text(encoding="utf-8")
    rows = page.split("| Family | Operators |")[1].split("\n\n")[0].splitlines()[2:]
    listed = {name for row in rows for name in row.split("|")[2].strip().split(", ")}
    assert listed == {*RULES, "Constant"}
