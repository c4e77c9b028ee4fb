"""Cells, unrolled, against the layers whose steps they are."""

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn

FRAMES = np.random.default_rng(0).normal(size=(2, 3, 4, 2)).astype(np.float32)
OPTIONS = {"name": "rnn", "bias_initializer": "ones", "activation": "softsign"}


def unrolled(cell):
    x, state = nn.Input("x"), None
    for step in range(3):
        output, state = cell(x >> nn.Lambda(lambda x, step=step: x[:, step]), state=state)
    return output


def assert_same(model, other, x):
    weights = model.init(x)
    rv.tree.map(np.testing.assert_array_equal, other.init(x).params, weights.params)
    results = [
        rv.value_and_grad(lambda p, m=m: m.build()[1](weights.merge(params=p), x).sum())(
            weights.params
        )
        for m in (model, other)
    ]
    rv.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-6), *results)


@pytest.mark.parametrize(
    ("cell", "layer", "sizes", "x"),
    [
        (nn.LSTMCell, nn.LSTM, [3], FRAMES[:, :, 0]),
        (nn.GRUCell, nn.GRU, [3], FRAMES[:, :, 0]),
        (nn.ConvLSTMCell, nn.ConvLSTM, [3, 2], FRAMES),
    ],
)
def test_an_unrolled_cell_has_the_layers_weights_values_and_gradients(cell, layer, sizes, x):
    assert_same(nn.Input("x") >> layer(*sizes, **OPTIONS), unrolled(cell(*sizes, **OPTIONS)), x)


class Looped(nn.Layer):
    def apply(self, scope, x):
        def step(state, row):
            return scope.apply("rnn", nn.LSTMCell(3), row, state)[::-1]

        state, _ = scope.scan(step, (rv.zeros((len(x), 3)),) * 2, x[:, :-1])
        return step(state, x[:, -1])[1]


def test_a_cell_is_shared_between_a_loop_and_what_follows_it(backend):
    x, model = FRAMES[:, :, 0], nn.Input("x") >> Looped(name="outer")
    whole = nn.Input("x") >> nn.Block([nn.LSTM(3, name="rnn")], name="outer")
    weights = model.init(x)
    np.testing.assert_allclose(model.predict(weights, x), whole.predict(weights, x), 1e-5)


def test_a_cell_refuses_a_sequence_or_a_state_of_another_shape():
    with pytest.raises(rv.Error, match="batch, features"):
        nn.GRUCell(2)(nn.Input("x")).init(FRAMES[:, :, 0])
    with pytest.raises(rv.Error, match="2 tensor"):
        nn.LSTMCell(2)(nn.Input("x"), nn.Input("x")).init(FRAMES[:, 0, 0])
