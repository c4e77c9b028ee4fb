"""Work on constants alone runs once for each set of them, and changes no bit."""

import copy
import gc
import sys
import weakref

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train
from ranvier.core import binding

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=rv.float32):
    return rv.asarray(RANDOM.normal(size=shape), dtype=dtype)


@pytest.fixture
def made(monkeypatch):
    """A weak reference to each value that is made from constants."""
    found, put = [], binding._derived.put

    def noting(key, tensors, value):
        found.append(weakref.ref(value))
        return put(key, tensors, value)

    monkeypatch.setattr(binding._derived, "put", noting)
    return found


def recurrent(x, w):
    return rv.scan(lambda h, row: (rv.tanh(h @ w.T + row), h), x[0], x)[1]


def repeated(x, w):
    return rv.while_loop(lambda s: s[0] < rv.max(rv.abs(w)), lambda s: (s[0] + 1, s[1] @ w), (0, x))


def convolved(x, w):
    return nn.functional.conv(x, w, strides=(2, 1), padding="same", dilation=(1, 2))


def image_gradient(strides):
    def fn(x, w):
        y, pullback = rv.vjp(lambda x: nn.functional.conv(x, w, strides=strides, padding="same"), x)
        return pullback(x[:, ::strides, ::strides, : y.shape[-1]])

    return fn


CASES = {
    "one row": (rv.matmul, (1, 64), (64, 256), rv.float32),
    "ragged columns, long sums": (lambda x, w: rv.tanh(x @ w), (70, 700), (700, 150), rv.float32),
    "transposed": (lambda x, w: x @ w.T, (2, 5, 96), (256, 96), rv.float64),
    "small and transposed": (lambda x, w: x @ w.T, (3, 5), (7, 5), rv.float32),
    "half": (rv.matmul, (9, 64), (64, 256), rv.bfloat16),
    "gradient": (rv.grad(lambda x, w: rv.sum(rv.sin(x @ w))), (9, 128), (128, 128), rv.float32),
    "recomputed": (rv.remat(lambda x, w: x @ w), (9, 64), (64, 256), rv.float32),
    "scan": (recurrent, (3, 2, 128), (128, 128), rv.float32),
    "while": (repeated, (2, 128), (128, 128), rv.float32),
    "convolution": (convolved, (2, 7, 6, 8), (3, 3, 8, 130), rv.float32),
    "flipped kernel": (image_gradient(1), (2, 4, 3, 130), (3, 3, 130, 16), rv.bfloat16),
    "strided kernel": (image_gradient(2), (2, 4, 3, 32), (3, 3, 32, 32), rv.float32),
    "statistics": (lambda x, v: x * (1 / rv.sqrt(v * v + 1e-3)), (4, 6), (6,), rv.float32),
}


@pytest.mark.parametrize(("fn", "shape", "constant", "dtype"), CASES.values(), ids=CASES)
def test_a_closure_gives_the_bits_of_an_argument(fn, shape, constant, dtype, made):
    x, w = normal(*shape, dtype=dtype), normal(*constant, dtype=dtype)
    closure = rv.jit(lambda x: fn(x, w))
    found, expected = closure(x), rv.jit(fn)(x, w)
    for one, other in zip(rv.tree.leaves(found), rv.tree.leaves(expected), strict=True):
        assert np.asarray(one).tobytes() == np.asarray(other).tobytes()
    count = len(made)
    closure(x + 1)
    assert 0 < count == len(made)


@pytest.mark.parametrize("name", ["numpy", "xla"])
@pytest.mark.parametrize("case", ["scan", "while", "statistics"])
def test_the_other_backends_agree(name, case):
    fn, shape, constant, _ = CASES[case]
    x, w = normal(*shape), normal(*constant) / 10
    found, expected = rv.jit(lambda x: fn(x, w), backend=name)(x), rv.jit(fn)(x, w)
    for one, other in zip(rv.tree.leaves(found), rv.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4)


def test_nothing_as_large_as_a_batch_is_kept_and_nothing_runs_unasked(made):
    bias, wrong = normal(6), rv.asarray([9, 9])

    def fn(x):
        chosen = rv.cond(x[0, 0] > 100, lambda: rv.sum(bias[wrong]), lambda: 0.0)
        return x + rv.exp(rv.broadcast_to(bias, x.shape)) + chosen

    rv.jit(fn)(normal(50, 6))
    assert not made


MODEL = nn.Input("x") >> nn.Dense(256) >> nn.BatchNorm() >> nn.Dense(256)


def test_one_packed_copy_serves_every_shape_and_goes_with_the_weights(made):
    x = np.asarray(normal(5, 64))
    weights = MODEL.init(x)
    first = MODEL.predict(weights, x)
    assert sorted(value().size for value in made) == [256, 64 * 256, 256 * 256]
    np.testing.assert_array_equal(MODEL.predict(weights, x[:2]), first[:2])
    MODEL.predict(weights.freeze(), x)
    assert len(made) == 3

    compiled = rv.compile_stats()
    other = MODEL.init(x, seed=1)
    assert not np.allclose(MODEL.predict(other, x), first)
    assert (len(made), rv.compile_stats()) == (6, compiled)
    gc.disable()
    try:
        del weights
        assert [value() is None for value in made] == [True] * 3 + [False] * 3
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_while_weights_are_freed_leaves_no_packed_copy_for_others_to_find(made):
    def interrupt(frame, event, argument):
        if event == "call":  # Where Python runs the handler of a signal that has come meanwhile.
            raise KeyboardInterrupt

    x = np.asarray(normal(5, 64))
    weights = MODEL.init(x)
    MODEL.predict(weights, x)
    leaves = rv.tree.leaves(weights)
    del weights
    while leaves:
        sys.setprofile(interrupt)
        leaves.pop()
        sys.setprofile(None)
    assert [value() for value in made] == [None] * 3


def test_predict_sees_weights_that_were_changed_in_place():
    x = np.asarray(normal(5, 64))
    weights = MODEL.init(x)
    first = MODEL.predict(weights, x)
    kernel = weights.params["dense_1"]["kernel"] = np.array(weights.params["dense_1"]["kernel"])
    np.testing.assert_array_equal(MODEL.predict(weights, x), first)
    kernel *= 2
    np.testing.assert_array_equal(MODEL.predict(weights, x), 2 * first)


def test_donated_weights_lose_their_packed_copies(made):
    x = np.asarray(normal(5, 64))
    weights = MODEL.init(x)
    kept, first = copy.deepcopy(weights), MODEL.predict(weights, x)
    rv.jit(lambda weights: rv.tree.map(rv.zeros_like, weights), donate=0)(weights)
    assert all(value() is None for value in made)
    with pytest.raises(rv.Error, match="donated"):
        MODEL.predict(weights, x)
    np.testing.assert_array_equal(MODEL.predict(kept, x), first)


def test_frozen_parameters_are_packed_once_for_a_run(made):
    x, y = np.asarray(normal(10, 64)), np.asarray(normal(10, 256))
    weights = MODEL.init(x).freeze("dense_0")
    loop = train.trainer(MODEL, "mean_squared_error", optim.sgd(0.1))
    state = loop.run(data.batches((x, y), 4), weights, epochs=3, progress=False)
    assert [value().size for value in made] == [64 * 256]
    assert state.history[-1]["loss"] < state.history[0]["loss"]
