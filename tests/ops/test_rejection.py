"""The gamma, beta, Dirichlet and Poisson samplers, against SciPy's distributions."""

import hashlib

import numpy as np
import pytest
from scipy import special, stats

import ranvier as rv
from tests.backends.native.targets import TARGETS, compiled_for

KEY, COUNT = rv.random.key(3), 4000
SHAPES = np.array([0.02, 0.5, 1, 2.5, 40, 250, 260, 1e5, 1e12])
MEANS = np.array([0.05, 1, 9.9, 10, 37.5, 1e4, 1e15])


def test_gamma_and_beta_have_their_distributions():
    draws = np.asarray(rv.random.gamma(KEY, SHAPES, (COUNT, SHAPES.size), rv.float64))
    for a, column in zip(SHAPES, draws.T, strict=True):
        assert stats.kstest(column, stats.gamma(a).cdf).pvalue > 1e-3, a
    for a, b in [(0.3, 0.5), (2, 70)]:
        draws = rv.random.beta(KEY, a, b, COUNT, rv.float64)
        assert stats.kstest(np.asarray(draws), stats.beta(a, b).cdf).pvalue > 1e-3


def test_dirichlet_has_beta_margins_and_survives_tiny_concentrations():
    alpha = np.array([0.4, 2, 5])
    draws = np.asarray(rv.random.dirichlet(KEY, alpha, COUNT, rv.float64))
    for a, column in zip(alpha, draws.T, strict=True):
        assert stats.kstest(column, stats.beta(a, alpha.sum() - a).cdf).pvalue > 1e-3
    corners = rv.random.dirichlet(KEY, [1e-30] * 3, 50)
    assert corners.sum(1).tolist() == corners.max(1).tolist() == [1] * 50


def test_poisson_has_its_distribution():
    draws = np.asarray(rv.random.poisson(KEY, MEANS, (COUNT, MEANS.size)))
    jitter = np.random.default_rng(0).uniform(size=COUNT)
    for lam, counts in zip(MEANS, draws.T, strict=True):
        cdf = stats.poisson(lam).cdf if lam < 1e9 else stats.norm(lam, lam**0.5).cdf
        levels = jitter * cdf(counts) + (1 - jitter) * cdf(counts - 1)
        assert stats.kstest(levels, "uniform").pvalue > 1e-3, lam


def test_a_gamma_sample_moves_with_its_quantile(backend):
    a = np.tile(SHAPES[:-1], (20, 1))

    @rv.jit
    def draw(a):
        x, pull = rv.vjp(lambda a: rv.random.gamma(KEY, a, dtype=rv.float64), a)
        return x, pull(rv.ones_like(x))[0]

    x, slopes = map(np.asarray, draw(a))
    with rv.use_backend("numpy"):
        np.testing.assert_allclose(
            x, rv.random.gamma(KEY.to_device("numpy"), a, dtype=float), 1e-11
        )
    level, step = special.gammainc(a, x), 1e-6 * a
    moved = special.gammaincinv(a + step, level) - special.gammaincinv(a - step, level)
    np.testing.assert_allclose(slopes, moved / (2 * step), 1e-6)


def test_the_gradient_of_a_beta_mean_is_unbiased(backend):
    mean = lambda a, b: rv.random.beta(KEY, a, b, COUNT).mean()  # noqa: E731
    slopes = rv.jit(rv.grad(mean, (0, 1)))(2.0, 3.0)
    np.testing.assert_allclose(slopes, [3 / 25, -2 / 25], 0.03)


def draws(key):
    shapes = rv.random.gamma(key, SHAPES, dtype=rv.float64)
    return (
        shapes,
        rv.random.dirichlet(key, SHAPES[:5], 2, rv.float64),
        rv.random.poisson(key, MEANS),
    )


def test_the_bits_are_recorded_and_hold_compiled_and_batched():
    plain = [np.asarray(x) for x in draws(KEY)]
    digest = hashlib.sha256(b"".join(x.tobytes() for x in plain)).hexdigest()
    assert digest[:16] == "71c6ea37e9c70f41"
    keys = np.asarray(rv.stack([rv.random.key(9), KEY]))
    lanes = compiled_for(TARGETS[-1], rv.vmap(draws), keys)(keys)
    for ours, wanted in zip(lanes, plain, strict=True):
        np.testing.assert_array_equal(ours[1], wanted)
    *floats, counts = rv.jit(draws, backend="xla")(KEY)
    np.testing.assert_array_equal(counts, plain[-1])
    for ours, wanted in zip(floats, plain, strict=False):
        np.testing.assert_allclose(ours, wanted, 1e-11)


def test_edges():
    odd = rv.random.gamma(KEY, [0, -1, np.nan, np.inf, 1e-30], dtype=rv.bfloat16)
    np.testing.assert_array_equal(odd.astype(rv.float32), [np.nan] * 3 + [np.inf, 0])
    assert rv.random.poisson(KEY, 0, 3, rv.uint8).tolist() == [0, 0, 0]
    assert rv.random.poisson(KEY, 1, (0, 2)).shape == rv.random.beta(KEY, 1, 1, (0, 2)).shape
    assert rv.random.dirichlet(KEY, rv.ones((2, 0))).shape == (2, 0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: rv.random.gamma(KEY, 0), "above 0"),
        (lambda: rv.random.beta(KEY, 1, -1.0), "b must"),
        (lambda: rv.random.gamma(KEY, [1, 2], 3), "broadcast"),
        (lambda: rv.random.dirichlet(KEY, 1.0), "last axis"),
        (lambda: rv.random.poisson(KEY, [1, np.nan]), "0 or more"),
        (lambda: rv.random.poisson(KEY, 250, dtype=rv.uint8), "fit uint8"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(rv.Error, match=message):
        mistake()
