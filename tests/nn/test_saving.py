"""Models in files."""

import functools
import pathlib
import random

import numpy as np
import pytest
from safetensors.numpy import load_file

import ranvier as rv
from ranvier import nn, storage
from tests.nn.layers import test_against_keras, test_against_pytorch
from tests.nn.layers.harness import assert_close, normal

X = nn.Input("x")
ROWS = normal(2, 3)
FIXTURE = pathlib.Path(__file__).with_name("model-v1.safetensors")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def varied():
    """The model in the fixture. It has each kind of thing that a file can describe."""
    shared = nn.Dense(3, functools.partial(nn.activations.leaky_relu), name="shared")
    body = nn.Block([nn.Normalize([1, 2, 3], 2), shared, nn.BatchNorm(), shared], name="body")
    steps = nn.Input("x", (None, 3)) >> body >> nn.Reshape((3, 1))
    cell = nn.GRU(2, return_state=True, kernel_initializer=nn.initializers.normal(0.5))
    output, *_ = nn.Bidirectional(cell)(steps, mask=nn.Input("mask", optional=True))
    return nn.outputs({"a": output >> nn.Lambda(rv.tanh), "b": nn.Add()(steps, nn.Constant(1.5))})


@pytest.mark.parametrize(
    "model", [varied(), varied().upto("body"), varied().mixed_precision(rv.bfloat16)]
)
def test_a_model_comes_back_equal_and_saves_to_the_same_bytes(path, model):
    weights = varied().init(ROWS).freeze("body/shared")
    nn.save(path, model, weights)
    written = path.read_bytes()
    loaded, restored = nn.load(path)
    assert loaded == model and restored.frozen == weights.frozen
    rv.tree.map(
        np.testing.assert_array_equal, loaded.predict(restored, ROWS), model.predict(weights, ROWS)
    )
    nn.save(path, loaded, restored)
    assert path.read_bytes() == written
    assert load_file(path)["params/body/shared/kernel"].shape == (3, 3)


def test_every_built_in_layer_survives(path):
    layers = [case[0] for case in test_against_pytorch.UNARY + test_against_keras.CASES]
    layers += [cls(0.1) for cls in (nn.Dropout, nn.SpatialDropout, nn.AlphaDropout)]
    layers += [nn.FeatureAlphaDropout(0.1), nn.Lambda(nn.activations.relu)]
    layers += [nn.Lambda(rv.stop_gradient), nn.Unmask(), nn.TiedEmbedding(5, 4)]
    layers += [nn.SegmentEmbedding(2), nn.TokenPositions(1), nn.FirstStep(), nn.ClassToken()]
    layers += [nn.LSTMCell(2), nn.GRUCell(2), nn.ConvLSTMCell(2, 3)]
    models = [X >> layer for layer in layers] + [nn.Cond(rv.any)(X, X, X)]
    models += [case[0] for name, case in test_against_pytorch.GRAPHS.items() if name != "cond"]
    model = nn.outputs({str(index): model for index, model in enumerate(models)})
    kinds = {type(layer).__name__ for layer in model.layers.values()}
    assert set(nn.layers.__all__) - kinds == {"Features", "Gated", "Residual"}
    nn.save(path, model, X.init(ROWS))
    assert nn.load(path)[0] == model


def test_a_file_of_format_1_still_loads(backend):
    model, weights = nn.load(FIXTURE)
    assert model == varied() and weights.frozen == ("body/shared/bias", "body/shared/kernel")
    fresh = varied().init(ROWS)
    rv.tree.map(assert_close, model.predict(weights, ROWS), varied().predict(fresh, ROWS))


class Twice(nn.Layer):
    body: nn.Layer
    settings: dict

    def apply(self, scope, x):
        return scope.apply("body", self.body, scope.apply("body", self.body, x))


def halve(x):
    return x / 2


def test_a_users_layers_and_functions_must_be_listed(path):
    dense = nn.Dense(3, halve)
    model = X >> Twice(dense >> nn.Bias() >> dense, {"kind": [1, (2,)]}) >> nn.Lambda(halve)
    weights = model.init(ROWS)
    nn.save(path, model, weights)
    for custom, lacking in (([halve], "Twice"), ([Twice], "halve")):
        with pytest.raises(rv.Error, match=f"'{lacking}'.*custom="):
            nn.load(path, custom=custom)
    loaded, restored = nn.load(path, custom=[Twice, halve])
    assert loaded.fingerprint == model.fingerprint
    assert loaded.predict(restored, ROWS).tolist() == model.predict(weights, ROWS).tolist()


def adder(amount):
    def add(x):
        return x + amount

    return nn.Lambda(add)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Lambda(lambda x: x), "'lambda_0', which holds a lambda"),
        (nn.Dense(1, lambda x: x), "'dense_0', which holds a lambda"),
        (adder(1) >> adder(2), "second, different function called 'add'"),
        (Twice(nn.Bias(), {"a": object()}), "'twice_0', which holds a object"),
    ],
)
def test_what_cannot_be_saved_is_an_error_that_leaves_the_old_file(path, layer, message):
    path.write_bytes(b"old")
    with pytest.raises(rv.Error, match=message):
        nn.save(path, X >> layer, X.init(ROWS))
    assert path.read_bytes() == b"old"


def test_the_wrong_file_is_refused(path):
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        nn.load(path)
    rv.save(path, {"a": rv.ones(2)})
    with pytest.raises(rv.Error, match=r"model\.safetensors"):
        nn.load(path)


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def test_a_well_formed_file_with_a_wrong_graph_gives_only_our_errors(path):
    chooser = random.Random(0)
    junk = [None, -1, 99, 0.5, "", "os.system", "a//b", [], {}, [[0]], True, {"kind": "layer"}]
    refused = 0
    for _ in range(150):
        contents = storage.read(FIXTURE, "model")
        holder, key = chooser.choice(list(places(contents)))
        holder[key] = chooser.choice(junk)
        storage.write(path, "model", contents)
        try:
            repr(nn.load(path))
        except rv.Error:
            refused += 1
    assert refused > 75


class Doubling(nn.Layer):
    def __init__(self, factor, units):
        super().__init__(name="doubling")
        self.factor = 2 * factor
        self.inner = nn.Dense(units)

    def apply(self, scope, x):
        return scope.apply("inner", self.inner, x) * self.factor


@pytest.mark.parametrize(
    ("layer", "custom"),
    [
        (Doubling(3.0, 2), [Doubling]),
        (nn.Dense(2, kernel_initializer=nn.initializers.he_normal), []),
        (nn.Lambda(nn.functional.layer_norm), []),
        (nn.Lambda(functools.partial(rv.linalg.vector_norm, axis=-1)), []),
    ],
)
def test_own_constructors_and_all_built_in_functions_load_as_they_were(path, layer, custom):
    model = X >> layer
    nn.save(path, model, model.init(ROWS))
    loaded, weights = nn.load(path, custom)
    assert loaded.fingerprint == model.fingerprint
    np.testing.assert_array_equal(loaded.predict(weights, ROWS), model.predict(weights, ROWS))
