"""A user's code that treats one length unlike the others is found out, however it gets there."""

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn
from ranvier.nn.graph.analysis.branches import turning_sizes

pytestmark = pytest.mark.usefixtures("on_numpy")

X = nn.Input("x")
A, B = 2, 7  # So that no code below names the length that it singles out.
FACTORS = {13: 2}
SEQUENCES = [np.ones((steps, 3), np.float32) for steps in (13, 16)]


def negated_if(test):
    return lambda x: -x if test(x) else x


AT_13 = {
    "equal": negated_if(lambda x: x.shape[1] == A * B - 1),
    "len": negated_if(lambda x: len(x[0]) + 1 == A * B),
    "size": negated_if(lambda x: x[0].size == 39),
    "window": negated_if(lambda x: 12 < x.shape[1] < 14),
    "nested": negated_if(lambda x: x.shape[1] < 15 and not x.shape[1] % 13),
    "a float": negated_if(lambda x: x.shape[1] / 2 == 6.5),
    "jitted": rv.jit(negated_if(lambda x: x.shape[1] in (13, 99))),
    "after a loop": lambda x: negated_if(lambda x: x.shape[1] == 13)(
        rv.scan(lambda y, _: (y * (x.shape[1] / x.shape[1]), None), x, None, length=1)[0]
    ),
    "a set": negated_if(lambda x: x.shape[1] in {13, 99}),
    "a key": lambda x: x * FACTORS.get(x.shape[1], 1),
    "int": negated_if(lambda x: int(x.shape[1]) == 13),
    "a factor": lambda x: x * (2 if x.shape[1] == 13 else 3),
}


@pytest.mark.parametrize("name", AT_13)
def test_a_decoder_and_padding_refuse_it(name):
    model = X >> nn.Lambda(AT_13[name], name="odd")
    weights = model.init(SEQUENCES[1][None])
    with pytest.raises(rv.Error, match=r"'odd'.*a step at a time"):
        nn.Decoder(model, weights).prefill(SEQUENCES[0][None])
    with pytest.raises(rv.Error, match=r"'odd'.*length that they are padded to"):
        model.predict(weights, SEQUENCES)


def test_code_that_only_checks_and_uses_sizes_runs():
    def heads(x):
        rows, steps, width = x.shape
        assert 0 < steps <= 4096 and len(x) == rows and len(x[0]) == steps
        return rv.reshape(rv.reshape(x, (rows * int(steps), width)) * 2, x.shape)

    model = X >> nn.Lambda(heads)
    weights = model.init(SEQUENCES[1][None])
    assert nn.Decoder(model, weights).prefill(SEQUENCES)[0].tolist() == [[2] * 3] * 2
    assert [y.sum() for y in model.predict(weights, SEQUENCES)] == [78, 96]


@pytest.mark.parametrize(
    ("test", "sizes"),
    [
        (lambda x: x.shape[1] == 50, []),
        (lambda x: x.shape[0] == x.shape[1] - 3, [47]),
        (lambda x: x.shape[0] > 100, [101]),
        (lambda x: x.shape[0] % 2, [1, 49]),
        (lambda x: x[1:].shape[0] ** 2 == 400, [21]),
        (lambda x: min(x.shape[0], 8) == 3, [1, 3, 8]),
    ],
)
def test_each_path_is_found(test, sizes):
    def trace(rows):
        rv.eval_shape(negated_if(test), rv.Spec((rows, 50), rv.float32))

    assert turning_sizes(trace, 50, range(1, 1000)) == sizes


def test_a_size_that_meets_its_own_len_has_no_path_for_each_value():
    def code(x):
        return -x if len(x) == x.shape[0] and x.shape[0] - 500 == 400 else x

    def trace(rows):
        rv.eval_shape(code, rv.Spec((rows,), rv.float32))

    found = turning_sizes(trace, 5, range(1, 1000), guesses=False)
    assert 900 in found
    assert len(found) < 5


def test_plain_sizes_cost_no_more_traces_to_search():
    traced = []

    def trace(rows):
        traced.append(rows)
        rv.eval_shape(lambda x: x[: len(x)] * 64 + int(x.size), rv.Spec((rows,), rv.float32))

    assert turning_sizes(trace, 5, range(1, 1000)) == [1, 63, 64, 65]
    assert len(traced) == 3


def test_a_len_is_tried_near_the_numbers_in_reach_and_their_products():
    sides, shadowed = (17, 23), set()

    def code(x):
        shadowed.add("len" in globals())
        return -x if len(x) == sides[0] * sides[1] else x

    def trace(rows):
        rv.eval_shape(code, rv.Spec((rows,), rv.float32))

    assert {17, 22, 24, 289, 390, 391, 392} <= set(turning_sizes(trace, 5, range(1, 1000)))
    assert shadowed == {False}


@pytest.mark.parametrize(
    "test",
    [
        lambda x: x.shape[1] == 13 * B * A,
        lambda x: len(x) * x.shape[1] == 13 * B,
        lambda x: x.shape[0] == A * B and x.shape[1] == B * B,
    ],
)
def test_an_export_with_a_dynamic_length_refuses_it(tmp_path, test):
    pytest.importorskip("onnx")
    model, x = X >> nn.Lambda(negated_if(test), name="odd"), SEQUENCES[1][None]
    with pytest.raises(rv.Error, match=r"layer 'odd'.*treats"):
        rv.export.to_onnx(tmp_path / "m.onnx", model, model.init(x), x, sequences=["x"])
