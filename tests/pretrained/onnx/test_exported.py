"""Models that PyTorch has exported: predicting, training and saving them."""

import functools
import pickle
import subprocess
import sys
import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn as tn

import ranvier as rv
from ranvier import data, nn, optim, train

RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(8, 3, 12, 12)).astype(np.float32)
LABELS = np.arange(8) % 3
LOSS = functools.partial(nn.losses.categorical_cross_entropy, from_logits=True)


class ResNet(tn.Module):
    def __init__(self):
        super().__init__()
        self.stem = tn.Sequential(*self.unit(3, 4, 5, 2), tn.ReLU(), tn.MaxPool2d(3, 2, 1))
        self.branch = tn.Sequential(*self.unit(4, 8, 3, 2), tn.ReLU(), *self.unit(8, 8, 3, 1))
        self.skip = tn.Sequential(*self.unit(4, 8, 1, 2))
        self.head = tn.Sequential(tn.AdaptiveAvgPool2d(1), tn.Flatten(), tn.Linear(8, 3))

    @staticmethod
    def unit(before, after, size, stride):
        return tn.Conv2d(before, after, size, stride, size // 2, bias=False), tn.BatchNorm2d(after)

    def forward(self, x):
        x = self.stem(x)
        return self.head((self.branch(x) + self.skip(x)).relu())


class Tagger(tn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm = tn.Embedding(9, 4), tn.LSTM(4, 3, bidirectional=True)
        self.gru, self.norm = tn.GRU(6, 4), tn.LayerNorm(4)

    def forward(self, ids):
        x = self.norm(self.gru(self.lstm(self.table(ids).transpose(0, 1))[0])[0]).transpose(0, 1)
        x = x.reshape(x.shape[0], x.shape[1], 2, 2).transpose(1, 2)
        return tn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)


def exported(kind, example, free, path, **options):
    torch.manual_seed(0)
    module = kind().eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # This exporter is the older one, which needs no package.
        axes, example = {"x": {axis: f"size{axis}" for axis in free}}, torch.tensor(example)
        options |= {"input_names": ["x"], "dynamic_axes": axes, "dynamo": False}
        torch.onnx.export(module, (example,), path, **options)
    return module


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """With its batch norms, whose equal tensors the exporter writes once."""
    path = tmp_path_factory.mktemp("resnet") / "model.onnx"
    return exported(ResNet, IMAGES, (0, 2, 3), path, do_constant_folding=False), path


def assert_matches_onnx_runtime(path, inputs):
    model, weights = rv.pretrained.from_onnx(path)
    session = onnxruntime.InferenceSession(path)
    for x in inputs:
        (expected,) = session.run(None, {"x": x})
        np.testing.assert_allclose(model.predict(weights, x), expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("backend_name", ["numpy", "native"])
def test_a_resnet_matches_onnx_runtime(resnet, backend_name):
    with rv.use_backend(backend_name):
        assert_matches_onnx_runtime(resnet[1], [IMAGES, IMAGES[:1, :, :7, :9]])


@pytest.mark.parametrize("opset", [14, 20])
def test_a_sequence_model_matches_onnx_runtime_at_every_size(opset, tmp_path):
    ids = RNG.integers(0, 9, (7, 9))
    exported(Tagger, ids, (0, 1), tmp_path / "model.onnx", opset_version=opset)
    assert_matches_onnx_runtime(tmp_path / "model.onnx", [ids[:n, : n + 2] for n in range(1, 8)])


def test_images_turn_channels_last_once(resnet):
    model, weights = rv.pretrained.from_onnx(resnet[1])
    graph = rv.make_graph(model.build()[1])(weights, IMAGES[:7])
    moved = [step.outputs[0] for step in graph.equations if step.primitive.name == "permute"]
    assert [x.spec.shape for x in moved if x.spec.shape[0] == 7 and x.spec.size > 7 * 8] == [
        (7, 12, 12, 3)
    ]


def test_a_step_of_training_is_pytorchs(resnet):
    module, (model, weights) = (
        pickle.loads(pickle.dumps(resnet[0])),
        rv.pretrained.from_onnx(resnet[1]),
    )
    assert set(weights.params["onnx"]) == set(dict(module.named_parameters()))
    loop = train.trainer(model, LOSS, optim.sgd(0.1))
    ours = loop.run([(IMAGES, LABELS)], weights, progress=False).weights
    tn.functional.cross_entropy(
        module.train()(torch.tensor(IMAGES)), torch.tensor(LABELS)
    ).backward()
    for name, tensor in module.named_parameters():
        expected = (tensor - 0.1 * tensor.grad).detach()
        np.testing.assert_allclose(ours.params["onnx"][name], expected, atol=1e-5)
    for name in [name for name in ours.buffers["onnx"] if name.endswith("mean")]:
        np.testing.assert_allclose(ours.buffers["onnx"][name], module.get_buffer(name), atol=1e-6)
    assert len(ours.buffers["onnx"]) == 8


def test_a_frozen_model_takes_a_new_head(resnet):
    base, weights = rv.pretrained.from_onnx(resnet[1])
    model = base >> nn.Dense(3, "softmax")
    start = model.init(IMAGES).merge(weights).freeze("onnx")
    loop = train.trainer(model, "categorical_cross_entropy", optim.adam(0.1))
    end = loop.run(data.batches((IMAGES, LABELS), 4), start, progress=False).weights
    kept = model.upto("onnx").predict(end, IMAGES)
    np.testing.assert_array_equal(kept, base.predict(weights, IMAGES))
    assert np.any(model.predict(end, IMAGES) != model.predict(start, IMAGES))


def test_it_pickles_and_loads_where_there_is_no_onnx(resnet, tmp_path):
    model, weights = rv.pretrained.from_onnx(resnet[1])
    nn.save(tmp_path / "saved", model, weights)
    (tmp_path / "pickled").write_bytes(pickle.dumps((model, weights, IMAGES)))
    program = """if True:
        import pickle, sys
        sys.modules.update(dict.fromkeys(["onnx", "huggingface_hub", "tokenizers", "jinja2"]))
        import ranvier as rv
        rv.set_backend("numpy")
        loaded, weights = rv.nn.load("saved")
        model, pickled, x = pickle.load(open("pickled", "rb"))
        rv.save("found", [loaded.predict(weights, x), model.predict(pickled, x)])
        try:
            rv.pretrained.from_onnx("model.onnx")
        except rv.Error as error:
            print(loaded.fingerprint, error)
    """
    run = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, text=True, capture_output=True
    )
    assert run.stdout.startswith(f"{model.fingerprint} pretrained.from_onnx needs"), run.stderr
    for found in rv.load(tmp_path / "found"):
        np.testing.assert_array_equal(found, model.predict(weights, IMAGES))
