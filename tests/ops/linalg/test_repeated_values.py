"""Derivatives through `eigh` and `svd` at repeated values are right or NaN."""

import numpy as np
import pytest

import ranvier as rv
from ranvier import linalg as la

RNG = np.random.default_rng(0)
TURN = np.linalg.qr(RNG.normal(size=(3, 3)))[0]
TWICE = np.diag([2.0, 2.0, 5.0])
TURNED = TURN @ TWICE @ TURN.T  # Its values differ by rounding alone.
ZEROS = np.diag([0.0, 0.0, 5.0])
TALL = np.diag([3.0, 2.0, 0.0, 0.0])[:, :3]


def rebuilt_by_svd(a):
    u, s, vh = la.svd(a, full_matrices=False)
    return (u * s) @ vh


def of_values(f):
    def matrix_function(a):
        w, v = la.eigh(a)
        return (v * f(w)) @ v.mT

    return matrix_function


def truncated(a):
    u, s, vh = la.svd(a)
    return (u[:, :1] * s[:1]) @ vh[:1]


def polar(a):
    u, _, vh = la.svd(a)
    return u @ vh


def projector(a):
    v = la.eigh(a).eigenvectors[:, :2]
    return v @ v.mT


def slopes(function, a):
    """One directional derivative by forward mode, reverse mode and central differences."""
    direction = RNG.normal(size=a.shape)
    direction = direction + direction.T if a.shape[0] == a.shape[1] else direction
    weights = RNG.normal(size=function(rv.asarray(a)).shape)

    def scalar(a):
        return rv.sum(function(a) * weights)

    ahead, behind = (float(scalar(rv.asarray(a + h * direction))) for h in (1e-6, -1e-6))
    forward = rv.jvp(scalar, (a,), (direction,))[1]
    return [float(forward), float(rv.sum(rv.grad(scalar)(a) * direction))], (ahead - behind) / 2e-6


@pytest.mark.parametrize(
    ("function", "a"),
    [
        *[(rebuilt_by_svd, a) for a in (TWICE, TURNED, ZEROS, TALL, TALL.T)],
        *[(of_values(rv.exp), a) for a in (TWICE, TURNED, np.ones((3, 3)))],
        (of_values(rv.log), np.eye(3)),
        (lambda a: la.svd(a).U * la.svdvals(a) @ la.svd(a).Vh, TWICE),
        (lambda a: la.svd(a).U * la.svdvals(2 * a.mT) @ la.svd(a).Vh, TWICE),
        (lambda a: rv.remat(rebuilt_by_svd)(a), TWICE),
        (lambda a: la.eigh(a).eigenvectors[:, 0] ** 2, TWICE),
        (rv.grad(lambda a: rv.sum(la.eigvalsh(a) ** 3)), TWICE),
    ],
)
def test_a_derivative_that_the_rules_would_miss_is_nan(function, a):
    assert np.isnan(slopes(function, a)[0]).all()


@pytest.mark.parametrize(
    ("function", "a"),
    [
        (lambda a: rv.sum(la.svd(a).S ** 3), TURNED),
        (lambda a: rv.sum(rv.exp(la.eigh(a).eigenvalues)), TWICE),
        (truncated, TURNED),
        (truncated, ZEROS),
        (polar, TURN),
        (projector, TURNED),
        (lambda a: la.svd(a).Vh[-1] ** 2 + la.svd(a).Vh[-1] * la.svd(a).Vh[-1, -1], TALL),
        (rebuilt_by_svd, np.diag([3.0, 2.0, 1.0])),
        (of_values(rv.exp), np.diag([1.0, 1.0001, 2.0])),
    ],
)
def test_a_derivative_that_is_well_defined_is_right(function, a):
    ours, wanted = slopes(function, a)
    np.testing.assert_allclose(ours, wanted, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: polar(a) * la.svdvals(b)[0],
        lambda a, b: polar(a) + rebuilt_by_svd(b),
        lambda a, b: projector(a @ TWICE @ a.mT) * rv.sum(rv.log(la.eigvalsh(b @ b.mT))),
        lambda a, b: (lambda x: polar(a @ x) * rv.sum(la.svdvals(b @ x)))(rv.asarray(TURN)),
    ],
)
def test_the_values_of_an_unrelated_matrix_bring_no_nan(function):
    other = np.diag([3.0, 2.0, 1.0])
    directions = tuple(RNG.normal(size=(2, 3, 3)))

    def scalar(a, b):
        return rv.sum(function(a, b) * np.arange(9.0).reshape(3, 3))

    ahead, behind = (
        float(scalar(*map(rv.asarray, np.stack([TURN, other]) + h * np.stack(directions))))
        for h in (1e-6, -1e-6)
    )
    forward = rv.jvp(scalar, (TURN, other), directions)[1]
    gradients = rv.grad(lambda pair: scalar(*pair))((TURN, other))
    ours = [float(forward), np.vdot(np.stack(gradients), directions)]
    np.testing.assert_allclose(ours, (ahead - behind) / 2e-6, rtol=1e-6)


def test_only_the_matrix_with_a_repeat_gets_nan(backend):
    stack = np.stack([TWICE, np.diag([1.0, 2.0, 5.0])]).astype(np.float32)
    values, gradients = rv.jit(rv.vmap(rv.value_and_grad(lambda a: rebuilt_by_svd(a)[0, 1])))(stack)
    assert np.isnan(gradients[0, 0, 1])
    np.testing.assert_allclose(values, 0, atol=1e-6)
    np.testing.assert_allclose(gradients[1], np.outer([1, 0, 0], [0, 1, 0]), atol=1e-6)
