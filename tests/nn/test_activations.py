"""Activations beside PyTorch's: values, gradients and second derivatives."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ranvier as rv
from ranvier.nn import activations

REFERENCE = {
    "celu": F.celu,
    "elu": F.elu,
    "exp": torch.exp,
    "gelu": F.gelu,
    "hard_sigmoid": lambda x: F.relu6(x + 3) / 6,  # F.hardsigmoid's gradient is a float32 sixth.
    "hard_silu": F.hardswish,
    "hard_tanh": F.hardtanh,
    "leaky_relu": F.leaky_relu,
    "linear": lambda x: x,
    "log_sigmoid": F.logsigmoid,
    "log_softmax": partial(F.log_softmax, dim=-1),
    "mish": F.mish,
    "relu": F.relu,
    "relu6": F.relu6,
    "selu": F.selu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "softmax": partial(F.softmax, dim=-1),
    "softplus": partial(F.softplus, threshold=100),
    "softsign": F.softsign,
    "tanh": torch.tanh,
}
CASES = {name: (activations.get(name), theirs) for name, theirs in REFERENCE.items()} | {
    "tanh gelu": (partial(activations.gelu, approximate=True), partial(F.gelu, approximate="tanh")),
    # PyTorch rounds this alpha to float32 in the gradient, so it is one that float32 holds.
    "celu alpha": (partial(activations.celu, alpha=0.25), partial(F.celu, alpha=0.25)),
    "elu alpha": (partial(activations.elu, alpha=0.3), partial(F.elu, alpha=0.3)),
    "softmax axis": (partial(activations.softmax, axis=0), partial(F.softmax, dim=0)),
}

RNG = np.random.default_rng(0)
X, COTANGENT, DIRECTION = RNG.normal(size=(3, 5, 7)) * [[[4.0]], [[1.0]], [[1.0]]]
X[0, :3] = 0.0, 1.0, 6.0  # Kinks.


def derivatives(fn, x, order):
    slope = rv.grad(lambda x: rv.sum(fn(x) * rv.astype(rv.asarray(COTANGENT), x.dtype)))
    results = [fn(x), slope(x)]
    if order == 2:
        results.append(rv.grad(lambda x: rv.sum(slope(x) * DIRECTION))(x))
    return results


def reference(fn):
    x = torch.tensor(X, requires_grad=True)
    value = fn(x)
    (slope,) = torch.autograd.grad((value * torch.tensor(COTANGENT)).sum(), x, create_graph=True)
    (curve,) = torch.autograd.grad((slope * torch.tensor(DIRECTION) + 0 * x).sum(), x)
    return [part.detach().numpy() for part in (value, slope, curve)]


def test_every_activation_has_a_reference():
    assert REFERENCE.keys() == set(activations.__all__) - {"get"}


@pytest.mark.parametrize("name", CASES)
def test_float64_to_second_order(name):
    ours, theirs = CASES[name]
    results = zip(derivatives(ours, rv.asarray(X), 2), reference(theirs), strict=True)
    for order, (got, wanted) in enumerate(results):
        # The second derivative at a kink is nobody's promise.
        smooth = slice(1 if order == 2 else 0, None)
        np.testing.assert_allclose(got[smooth], wanted[smooth], rtol=1e-9, atol=1e-12)


def test_compiled_float32(backend):
    run = rv.jit(lambda x: {name: derivatives(case[0], x, 1) for name, case in CASES.items()})
    for name, results in run(X.astype(np.float32)).items():
        for got, wanted in zip(results, reference(CASES[name][1]), strict=False):
            assert got.dtype == rv.float32
            np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-6, err_msg=name)


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"exp"}))
def test_extremes_stay_finite_and_nan_passes_through(name):
    fn = CASES[name][0]
    x = rv.asarray([-1e30, -1e4, -100.0, -1e-30, 0.0, 1e-30, 100.0, 1e4, 1e30])
    assert np.isfinite(fn(x)).all()
    assert np.isfinite(rv.grad(lambda x: rv.sum(fn(x)))(x)).all()
    assert np.isnan(fn(rv.asarray([np.nan]))).all()


@pytest.mark.parametrize("name", ["softplus", "log_sigmoid", "silu", "mish", "gelu"])
def test_smooth_functions_have_no_kink_at_zero(name):
    curve = rv.grad(rv.grad(activations.get(name)))
    at_zero, beside = (curve(np.float64(x)).item() for x in (0.0, 1e-9))
    assert at_zero == pytest.approx(beside, rel=1e-6)


@pytest.mark.parametrize("dtype", [rv.bfloat16, rv.float16])
def test_half_types_are_kept(dtype):
    for name, (ours, theirs) in CASES.items():
        x = rv.asarray(X / 4, dtype=dtype)
        wanted = theirs(torch.tensor(np.asarray(x).astype(float)))
        assert ours(x).dtype == dtype
        np.testing.assert_allclose(np.asarray(ours(x), float), wanted, 0.03, 0.01, err_msg=name)


@pytest.mark.parametrize("dtype", [rv.bfloat16, rv.float16])
@pytest.mark.parametrize("name", CASES)
def test_half_types_are_rounded_once(name, dtype):
    def value_and_slope(x):
        value, pull_back = rv.vjp(CASES[name][0], x)
        return [np.asarray(each) for each in (value, *pull_back(rv.ones_like(x)))]

    x = rv.asarray(np.linspace(-6, 6, 101), dtype=dtype)
    (value, slope), (wide, wide_slope) = map(value_and_slope, (x, rv.astype(x, rv.float32)))
    np.testing.assert_array_equal(value.astype(float), wide.astype(dtype).astype(float))
    if name not in ("sigmoid", "tanh"):  # As in PyTorch, their slopes come from their values.
        np.testing.assert_array_equal(slope.astype(float), wide_slope.astype(dtype).astype(float))


def test_get():
    assert activations.get(None) is activations.linear
    assert activations.get(abs) is abs
    with pytest.raises(rv.Error, match="Did you mean 'sigmoid'"):
        activations.get("sigmod")
    with pytest.raises(TypeError, match="name such as"):
        activations.get(3)
