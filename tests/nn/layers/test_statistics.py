"""What layers add up over time: nothing in a half type, and nothing from a single value."""

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train
from tests.nn.layers.harness import assert_close, normal

X = nn.Input("x")
KEY = np.array([0, 7], np.uint32)


class Counter(nn.Layer):
    def apply(self, scope, x):
        scope.update("steps", scope.buffer("steps", (), "zeros") + 1)
        return x


@pytest.mark.parametrize(
    ("dtype", "computed"), [(rv.bfloat16, None), (rv.float16, None), (rv.float32, rv.bfloat16)]
)
def test_buffers_follow_small_steps(dtype, computed):
    init, apply = (X >> nn.BatchNorm(0.99) >> Counter()).mixed_precision(computed).build("train")
    x = np.array([[9.0], [11.0]])
    weights, step = init(x, dtype=dtype), rv.jit(apply)
    for _ in range(1000):
        y, weights = step(weights, x, KEY)
    assert y.dtype == dtype
    assert weights.buffers["batch_norm_0"]["mean"].item() == pytest.approx(10, abs=1e-2)
    assert weights.buffers["counter_0"]["steps"].item() == 1000


def test_buffers_that_a_file_holds_in_a_half_type_are_widened():
    model, x = X >> nn.BatchNorm(), normal(4, 2)
    narrow = rv.tree.map(lambda each: each.astype(rv.bfloat16), model.init(x, dtype=rv.bfloat16))
    trainer = train.trainer(model, "mean_squared_error", optim.sgd(0.0))
    with rv.use_backend("numpy"):
        state = trainer.run([(x, x)], narrow, progress=False)
        again = trainer.from_state(state.replace(weights=narrow)).run(
            [(x, x)], epochs=2, progress=False
        )
        stepped = model.build("train")[1](narrow, x, KEY)[1]
    for weights in (state.weights, again.weights, stepped):
        assert {each.dtype for each in rv.tree.leaves(weights.buffers)} == {rv.float32}


def test_an_lstms_cell_follows_small_steps():
    # The gates are open, and each step adds tanh(1 / 64) to the cell.
    x, bias = (
        rv.zeros((1, 640, 1), dtype=rv.bfloat16),
        rv.asarray([30, 30, 1 / 64, 30], dtype=rv.bfloat16),
    )
    kernel = rv.zeros((1, 4), dtype=rv.bfloat16)
    outputs, (_, cell) = rv.jit(nn.functional.lstm)(x, kernel, kernel, bias)
    assert (outputs.dtype, cell.dtype, cell.item()) == (rv.bfloat16, rv.bfloat16, 10)


def test_a_grus_state_follows_small_steps():
    # The update gate keeps all but 1 / 404 of the state, and the candidate is 1.
    x, bias = rv.zeros((1, 400, 1), dtype=rv.bfloat16), rv.asarray([6, 0, 30], dtype=rv.bfloat16)
    kernel = rv.zeros((1, 3), dtype=rv.bfloat16)
    _, (hidden,) = rv.jit(nn.functional.gru)(x, kernel, kernel, bias)
    assert hidden.item() == pytest.approx(1 - (1 + np.exp(-6)) ** -400, abs=4e-3)


@pytest.mark.parametrize("layer", [nn.Embedding(2, 1), nn.Reshape((-1, 1)) >> nn.Bias()], ids=repr)
def test_the_gradient_of_a_weight_that_is_used_often_adds_up(backend, layer):
    model, ids = X >> layer, np.zeros((1, 1024), int)
    weights = model.init(ids, dtype=rv.bfloat16)
    total = rv.grad(lambda params: rv.sum(model.build()[1](weights.merge(params=params), ids)))
    assert rv.max(rv.tree.leaves(rv.jit(total)(weights.params))[0]).item() == 1024


def test_shrinking_adds_up_many_taps():
    with rv.use_backend("numpy"):
        x = rv.ones((1, 600, 1), dtype=rv.bfloat16)
        assert nn.functional.resize(x, 1, antialias=True).item() == 1


def trained(model, x, size):
    trainer = train.trainer(model, "mean_squared_error", optim.sgd(0.0))
    return trainer.run(data.batches((x, x), size), epochs=2, progress=False).weights


@pytest.mark.parametrize("shape", [(2,), (1, 1, 2)])
def test_batch_norm_refuses_to_learn_from_single_values(shape):
    with pytest.raises(rv.Error, match=r"batch_norm_0.*one value for each channel"):
        trained(X >> nn.BatchNorm(), normal(4, *shape), 1)


def test_a_last_batch_of_one_row_leaves_batch_norm_as_it_was():
    model, x = X >> nn.BatchNorm(), normal(5, 2)
    weights = trained(model, x, 4)
    rv.tree.map(assert_close, weights.buffers, trained(model, x[:4], 4).buffers)
    with rv.use_backend("numpy"):
        assert_close(
            model.build("train")[1](weights, x[4:], KEY)[0], model.build()[1](weights, x[4:])
        )


def test_one_row_is_enough_with_space_or_frozen_statistics():
    init, apply = (X >> nn.BatchNorm()).build("train")
    x = np.array([[[2.0], [6.0]]])
    with rv.use_backend("numpy"):
        assert_close(apply(init(x), x, KEY)[0], [[[-1], [1]]])
        assert_close(apply(init(x).freeze(), x[:, 0], KEY)[0], [[2]])
