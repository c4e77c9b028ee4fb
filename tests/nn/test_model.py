"""Building, naming, sharing, cutting and running models."""

import copy
import dataclasses
import inspect
import pickle

import numpy as np
import pandas
import pytest

import ranvier as rv
from ranvier import nn
from ranvier.nn.graph.execution import forward
from tests.nn.layers.harness import assert_close, normal, random_weights

X, Y = nn.Input("x"), nn.Input("y")
ROWS = normal(5, 3)
KEY = np.array([0, 1], np.uint32)


def mlp():
    return X >> nn.Dense(4, "tanh") >> nn.Dropout(0.5) >> nn.Dense(2, "softmax")


def affine(weights, name, x):
    return x @ np.asarray(weights.params[name]["kernel"]) + np.asarray(weights.params[name]["bias"])


@pytest.mark.parametrize(
    "convert", [np.asarray, np.float64, np.ndarray.tolist, np.asfortranarray, lambda x: {"x": x}]
)
def test_predict_takes_data_as_people_have_it(backend, convert):
    model = X >> nn.Dense(2)
    weights = random_weights(model, convert(ROWS))
    output = model.predict(weights, convert(ROWS))
    assert type(output) is np.ndarray and output.dtype == np.float32 and output.flags.writeable
    assert_close(output, affine(weights, "dense_0", ROWS))


def test_predict_gives_tensors_for_tensors_and_works_in_batches(backend):
    model = nn.outputs({"a": mlp(), "b": X})
    weights = model.init(ROWS)
    whole = model.predict(weights, rv.asarray(ROWS))
    assert isinstance(whole["a"], rv.Tensor)
    for x in (ROWS, rv.asarray(ROWS)):
        rv.tree.map(assert_close, model.predict(weights, x, batch_size=2), whole)


def test_integer_and_boolean_features_become_floats():
    model = X >> nn.Dense(2)
    weights = model.init(ROWS)
    frame = pandas.DataFrame({"a": [0.5, 2.0], "b": [True, False], "c": [1, 2]})
    for x in (ROWS > 0, np.full((2, 3), 200, np.uint8), frame):
        assert_close(model.predict(weights, x), affine(weights, "dense_0", np.asarray(x, float)))


@pytest.mark.parametrize("dtype", [rv.float64, rv.bfloat16, rv.float16])
def test_floating_inputs_take_the_dtype_of_the_weights(backend, dtype):
    model = mlp() >> nn.LayerNorm()
    weights = model.init(ROWS, dtype=dtype)
    assert {leaf.dtype for leaf in rv.tree.leaves(weights)} == {dtype}
    assert model.predict(weights, ROWS).dtype == dtype


def test_python_floats_reach_a_float64_model_unrounded():
    assert X.predict(X.init([[0.1]], dtype=rv.float64), [[0.1]]).tolist() == [[0.1]]


MISUSES = [
    (lambda: X >> nn.Dense, r"Dense\(...\)"),
    (lambda: X >> rv.tanh, "nn.Lambda"),
    (lambda: X >> mlp(), "only start a chain"),
    (lambda: nn.Dense(2) >> "relu", "Activation"),
    (lambda: nn.Dense(2)(ROWS), "applied to models"),
    (lambda: nn.Dense(2)(X, Y), "2 input"),
    (lambda: nn.Dense(2)(X, initial_state=Y), "initial_state"),
    (lambda: (nn.Dense(2) >> nn.Dense(2))(X, initial_state=Y), "takes initial_state="),
    (lambda: nn.outputs([X, Y]), "dict of models"),
    (lambda: list(mlp()), "unpacked"),
    (lambda: X[:, 0], "nn.Lambda"),
    (lambda: X[0].init(ROWS), "single tensor"),
    (lambda: (X >> nn.Split(3))[3].init(ROWS), "no output 3"),
    (lambda: (X >> nn.Split(3) >> nn.Dense(1)).init(ROWS), r"model\[index\]"),
    (lambda: mlp().build("training"), "Did you mean 'train'"),
    (lambda: mlp().build("train")[1](mlp().init(ROWS), ROWS, None), "rv.random.key"),
    (lambda: mlp().upto("dense_2"), "Did you mean 'dense_"),
    (lambda: mlp().replace("dense", nn.Dense(1)), "Unknown layer"),
    (lambda: mlp().hook("dense_0", print, on="back"), "backward"),
    (lambda: mlp().mixed_precision(rv.int8), "bfloat16 or float16"),
    (lambda: mlp().init(ROWS, dtype=rv.int32), "floating dtype"),
    (lambda: mlp().init(ROWS, seed=0.5), "seed"),
    (lambda: mlp().init(np.array([["a"]])), "numbers"),
    (lambda: mlp().init((ROWS, np.zeros(5))), "without the targets"),
    (lambda: mlp().init((None, 3)), "rv.Spec"),
    (lambda: mlp().init({"z": ROWS}), r"missing: \['x'\]; unknown: \['z'\]"),
    (lambda: nn.Add()(X, Y).init(ROWS), "takes a dict"),
    (lambda: nn.Input("x", (None, 4)).init(ROWS), r"\(None, 4\), but got \(5, 3\)"),
    (lambda: nn.Input("x", (4,)).init(ROWS), r"\(None, 4\), but got \(5, 3\)"),
    (lambda: mlp().predict(ROWS, ROWS), "Weights first"),
    (lambda: mlp().predict(ROWS, mlp().init(ROWS)), "Weights first"),
    (lambda: mlp().predict(mlp().init(ROWS), ROWS, batch_size=0), "batch_size"),
    (lambda: (X >> nn.Lambda(rv.sum)).predict(X.init(ROWS), ROWS, 2), "cannot be joined"),
    (lambda: (X >> nn.Dense(1, name="a") >> nn.Bias(name="a")).layers, "Two layers are named 'a'"),
    (lambda: (X >> nn.Block([nn.Bias()], name="x")).layers, "Two layers are named 'x'"),
    (lambda: nn.Add()(X, nn.Input("x", (3,))).layers, "Two layers are named 'x'"),
]


@pytest.mark.parametrize(("misuse", "message"), MISUSES)
def test_misuse_says_what_to_do(misuse, message):
    with pytest.raises(rv.Error, match=message):
        misuse()


def test_names_come_from_position_and_avoid_given_ones():
    model = X >> nn.Dense(2) >> nn.Dense(2, name="dense_0") >> nn.RMSNorm() >> nn.Dense(2)
    assert list(model.layers) == ["dense_1", "dense_0", "rms_norm_0", "dense_2"]


def test_one_object_shares_its_parameters_and_a_copy_does_not():
    block = nn.Dense(3) >> nn.Residual(nn.Dense(3))
    assert list((X >> block >> block).init(ROWS).params) == ["dense_0", "dense_1"]
    assert len((X >> block >> block.copy()).init(ROWS).params) == 4

    dense = nn.Dense(3)
    twice = dense >> dense
    model = X >> twice >> twice.copy()
    weights = random_weights(model, ROWS)
    expected = ROWS
    for name in ("dense_0", "dense_0", "dense_1", "dense_1"):
        expected = affine(weights, name, expected)
    assert_close(model.predict(weights, ROWS), expected)

    narrow = nn.Dense(2)
    with pytest.raises(rv.Error, match=r"shared.*\(3, 2\).*\(2, 2\)"):
        (X >> narrow >> narrow).init(ROWS)


def test_named_blocks_nest():
    inner = nn.Residual(nn.Dense(3, name="a"), shortcut=nn.Bias(), name="inner")
    outer = nn.Block([inner, nn.Dense(3)], name="outer")
    model = X >> outer >> outer.copy(name="twin") >> nn.Dense(1)
    weights = model.init(ROWS)
    assert set(weights.params) == {"outer", "twin", "dense_0"}
    assert weights.params["twin"]["inner"]["a"]["kernel"].shape == (3, 3)
    assert list(model.upto("outer/inner").layers)[-1] == "outer/inner/add_0"


def test_a_block_hands_a_mask_to_the_layers_that_take_it():
    block = nn.Dense(4) >> nn.Residual(nn.MultiHeadAttention(2)) >> nn.GlobalAvgPool()
    model = block(X, mask=nn.Input("mask", optional=True))
    x = normal(2, 5, 3)
    weights = model.init(x)
    masked = model.predict(weights, {"x": x, "mask": np.tile(np.arange(5) < 3, (2, 1))})
    assert_close(masked, model.predict(weights, x[:, :3]))


def test_layers_after_an_absent_optional_input_are_skipped():
    model = nn.Add()(X, nn.Input("y", optional=True) >> nn.Dense(3))
    weights = model.init({"x": ROWS, "y": ROWS})
    assert_close(model.predict(weights, ROWS), ROWS)
    both = model.predict(weights, {"x": ROWS, "y": ROWS})
    assert_close(both, ROWS + affine(weights, "dense_0", ROWS))


def test_a_cut_model_keeps_names_and_takes_the_whole_models_weights_and_inputs():
    model = nn.Add()(X >> nn.Dense(2), Y >> nn.Dense(2)) >> nn.Dense(1)
    inputs = {"x": ROWS, "y": -ROWS}
    weights = random_weights(model, inputs)
    branch = model.upto("dense_1")
    for x in (inputs, -ROWS):
        assert_close(branch.predict(weights, x), affine(weights, "dense_1", -ROWS))
    assert list((branch >> nn.Dense(7)).layers) == ["dense_1", "dense_0"]
    tapped = nn.outputs({"features": branch, "output": model})
    assert_close(tapped.predict(weights, inputs)["output"], model.predict(weights, inputs))


def test_replacing_and_mapping_keep_the_other_names():
    model = mlp()
    weights = model.init(ROWS)
    without = model.replace("dense_0", nn.Block([]))
    assert list(without.layers) == ["dropout_0", "dense_1"]
    widened = model.map_layers(lambda _, layer: nn.Activation("linear") >> layer)
    assert len(widened.layers) == 6
    assert_close(widened.predict(weights, ROWS), model.predict(weights, ROWS))


@pytest.mark.parametrize("compiled", [False, True])
def test_hooks_see_initial_forward_and_backward_values(backend, compiled):
    seen = {}
    model = X >> nn.Dense(2) >> nn.Lambda(rv.square)
    for on in ("initial", "forward", "backward"):
        model = model.hook("dense_0", lambda value, on=on: seen.update({on: value}), on)
    init, apply = model.build()
    weights = init(ROWS)
    gradient = rv.grad(lambda weights: rv.sum(apply(weights, ROWS)))
    rv.tree.map(np.asarray, (rv.jit(gradient) if compiled else gradient)(weights))
    rv.tree.map(assert_close, seen["initial"], weights.params["dense_0"])
    assert_close(seen["forward"], affine(weights, "dense_0", ROWS))
    assert_close(seen["backward"], 2 * affine(weights, "dense_0", ROWS))


@pytest.mark.parametrize("half", [rv.bfloat16, rv.float16])
def test_mixed_precision_computes_in_half_and_keeps_the_rest_wide(backend, half):
    seen = []
    spy = nn.Lambda(lambda x: seen.append(x.dtype) or x)
    full = X >> nn.Dense(8) >> spy >> nn.BatchNorm() >> nn.Dense(2, "softmax")
    model = full.mixed_precision(half)
    assert model.compute_dtype == half and model.fingerprint != full.fingerprint
    assert model.mixed_precision(None).fingerprint == full.fingerprint
    weights = model.init(ROWS)
    output = model.predict(weights, ROWS)
    assert set(seen) == {half}
    np.testing.assert_allclose(output, full.predict(weights, ROWS), atol=0.02)
    np.testing.assert_allclose(output.sum(1), 1, rtol=1e-6)

    def loss(weights):
        output, new = model.build("train")[1](weights, ROWS, KEY)
        return output[0, 0], new

    results = rv.jit(rv.grad(loss, has_aux=True))(weights)
    assert {x.dtype for x in [output, *rv.tree.leaves(results)]} == {rv.float32}


@pytest.mark.parametrize(
    ("head", "activation"),
    [
        (nn.Dense(1, "sigmoid"), "sigmoid"),
        (nn.Dense(1) >> nn.Activation("softmax"), "softmax"),
        (nn.Dense(1) >> nn.Lambda(rv.sigmoid) >> nn.Dropout(0.5), "sigmoid"),
        (nn.Dense(1, "sigmoid") >> nn.Reshape(()), "sigmoid"),
        (nn.Dense(1, "softmax") >> nn.Reshape(()), None),
        (nn.Dense(1, "sigmoid") >> nn.Lambda(rv.square), None),
        (nn.Dense(1, "tanh"), None),
    ],
)
def test_a_pass_gives_the_logits_of_a_softmax_or_sigmoid_output(head, activation):
    model = nn.outputs({"a": X >> head, "b": X})
    weights = model.init(ROWS)
    result = forward(model.plan, weights, ROWS)
    assert result.logits["b"] is None
    if activation is None:
        assert result.logits["a"] is None
    else:
        expected = affine(weights, "dense_0", ROWS).reshape(result.output["a"].shape)
        assert result.logits["a"].activation == activation
        assert_close(result.logits["a"].values, expected)


def test_an_error_names_the_layer_the_shapes_and_on_request_the_line():
    trunk = X >> nn.Dense(4)
    join, line = nn.Add(), inspect.currentframe().f_lineno
    model = join(trunk >> nn.Dense(3), trunk >> nn.Dense(5)) >> nn.Dense(1)
    for debug in (False, True):
        with pytest.raises(rv.Error, match=r"'add_0'.*\(5, 3\), \(5, 5\)") as caught:
            model.build(debug=debug)[0](ROWS)
        assert (f"test_model.py:{line}" in str(caught.value)) == debug


def test_a_users_own_error_keeps_its_type_and_gains_the_layer():
    with pytest.raises(ZeroDivisionError, match="lambda_0"):
        (X >> nn.Lambda(lambda x: 1 / 0)).init(ROWS)


def test_init_and_apply_compose_with_transforms(backend):
    init, apply = mlp().build()
    outputs = rv.jit(rv.vmap(lambda seed: apply(init(ROWS, seed), ROWS)))(rv.arange(3))
    assert_close(outputs[2], apply(init(ROWS, 2), ROWS))


def test_models_and_weights_pickle_and_copy():
    shared = nn.Dense(3)
    model = (X >> nn.Block([shared], name="b") >> shared >> mlp().layers["dense_1"]).upto("b")
    weights = model.init(ROWS).freeze("b/dense_0/bias")
    for twin, twins in (
        pickle.loads(pickle.dumps((model, weights))),
        copy.deepcopy((model, weights)),
    ):
        assert twin == model and twins.frozen == weights.frozen
        assert twin.predict(twins, ROWS).tolist() == model.predict(weights, ROWS).tolist()


class Gate(nn.Layer):
    start: float = 2.0

    def apply(self, scope, x):
        return x * scope.param("gain", x.shape[-1:], nn.initializers.full(self.start))


@dataclasses.dataclass(frozen=True)
class DecoratedGate(nn.Layer):
    start: float
    extras: list = dataclasses.field(default_factory=list)
    apply = Gate.apply


class HandMadeGate(nn.Layer):
    def __init__(self, start, name=None):
        super().__init__(name=name)
        self.start = start

    apply = Gate.apply


@pytest.mark.parametrize("cls", [Gate, DecoratedGate, HandMadeGate])
def test_a_users_layer_may_be_declared_in_any_usual_way(cls):
    layer = cls(3.0, name="gate")
    model = X >> layer >> layer.copy()
    assert_close(model.predict(model.init(ROWS), ROWS), ROWS * 9)
    assert (X >> cls(3.0)).fingerprint != (X >> cls(4.0)).fingerprint
    assert "start" in inspect.signature(cls).parameters
    with pytest.raises(AttributeError):
        layer.start = 1.0


class Noisy(nn.Layer):
    body: nn.Layer

    def apply(self, scope, x):
        calls = scope.buffer("calls", (), "zeros")
        scope.update("calls", calls + 1)
        if scope.training:
            x = x + rv.random.normal(scope.key(), x.shape) * scope.param("spread", (), "ones")
        return scope.apply("body", self.body, x)


def test_a_users_layer_has_buffers_randomness_and_inner_blocks(backend):
    model = X >> Noisy(nn.Dense(4) >> nn.Dense(2))
    init, apply = model.build("train")
    weights = init(ROWS)
    assert set(weights.params["noisy_0"]["body"]) == {"dense_0", "dense_1"}
    output, trained = rv.jit(apply)(weights, ROWS, KEY)
    assert trained.buffers["noisy_0"]["calls"].item() == 1
    assert weights.buffers["noisy_0"]["calls"].item() == 0
    assert not np.allclose(output, model.predict(trained, ROWS))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda scope, x: scope.update("mean", x), "scope.buffer"),
        (lambda scope, x: scope.param("w", (None, 2), "zeros"), "tuple of sizes"),
        (lambda scope, x: scope.param("a/b", (), "zeros"), "without '/'"),
        (
            lambda scope, x: scope.param("w", (2,), lambda *_: rv.zeros(3)),
            r"(?s)\(3,\).*faulty_0/w",
        ),
        (lambda scope, x: [scope.buffer("b", (), "zeros"), scope.update("b", x)], r"\(5, 3\)"),
        (lambda scope, x: x + scope.key()[0], "only if scope.training"),
        (lambda scope, x: nn.Dense(2)(x), "scope.apply"),
        (lambda scope, x: None, "return"),
    ],
)
def test_misuse_of_a_scope_says_what_to_do(body, message):
    class Faulty(nn.Layer):
        def apply(self, scope, x):
            return body(scope, x)

    model = X >> Faulty()
    with pytest.raises(rv.Error, match=message):
        model.predict(model.init(ROWS), ROWS)
