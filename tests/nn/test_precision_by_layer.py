"""Mixed precision, layer by layer."""

import pickle

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn, optim, train

X = np.ones((2, 3), np.float32)
BODY = nn.Block([nn.Dense(3), nn.Dense(3)], name="body")
MODEL = nn.Input("x") >> BODY >> nn.Dense(1, name="head")


def product_dtypes(model):
    graph = rv.make_graph(model.build()[1])(model.init(X), X)
    products = [each for each in graph.equations if each.primitive.name == "dot"]
    return [each.inputs[0].spec.dtype.name for each in products]


def test_calls_add_up_and_one_without_layers_starts_again():
    model = MODEL.mixed_precision("bfloat16").mixed_precision(None, "head")
    assert product_dtypes(model) == ["bfloat16", "bfloat16", "float32"]
    model = model.mixed_precision("float16", ["*/dense_1"])
    assert product_dtypes(model) == ["bfloat16", "float16", "float32"]
    assert model.mixed_precision(None) == MODEL != MODEL.mixed_precision("float16", "body")
    with pytest.raises(rv.Error, match=r"'tail' matches no layer.*head"):
        MODEL.mixed_precision("float16", "tail")


def test_the_choice_follows_the_model(tmp_path):
    model = MODEL.mixed_precision("float16", "body").mixed_precision(None, "body/dense_0")
    assert product_dtypes(model.upto("body") >> nn.Dense(2)) == ["float32", "float16", "float32"]
    nn.save(tmp_path / "model.safetensors", model, model.init(X))
    assert nn.load(tmp_path / "model.safetensors")[0] == model == pickle.loads(pickle.dumps(model))


def test_one_layer_in_float16_makes_the_trainer_scale_its_loss():
    loop = train.trainer(MODEL.mixed_precision("float16", "head"), "huber", optim.sgd(0.1))
    with rv.use_backend("numpy"):
        assert "loss_scale" in loop.run([(X / 8, X[:, :1] / 8)], progress=False).carry
