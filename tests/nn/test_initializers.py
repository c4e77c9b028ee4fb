"""Initializers: their distributions, and their bits."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import scipy.stats

import ranvier as rv
from ranvier.nn import initializers

FAMILIES = [f"{who}_{what}" for who in ("lecun", "glorot", "he") for what in ("uniform", "normal")]
EVERY = {
    name: initializers.full(0.3) if name == "full" else initializers.get(name)
    for name in initializers.BY_NAME
}


def draw(init, shape, dtype=rv.float32, seed=0):
    return np.asarray(init(rv.random.key(seed), shape, dtype))


@pytest.mark.parametrize("name", FAMILIES)
def test_variance_scaling_has_the_distribution_of_jax(name):
    shape = (3, 3, 16, 64)
    theirs = getattr(jax.nn.initializers, name)()(jax.random.key(1), shape)
    ours = draw(initializers.get(name), shape)
    assert scipy.stats.ks_2samp(ours.ravel(), np.ravel(theirs)).pvalue > 1e-3
    assert np.abs(ours).max() == pytest.approx(np.abs(theirs).max(), rel=0.01)


@pytest.mark.parametrize(
    ("init", "shape", "distribution"),
    [
        (initializers.uniform(0.5), (9000,), scipy.stats.uniform(-0.5, 1)),
        (initializers.normal(2.0, 1.0), (9000,), scipy.stats.norm(1, 2)),
        (
            initializers.variance_scaling(9, "fan_out", "normal"),
            (90, 100),
            scipy.stats.norm(0, 0.3),
        ),
        (
            initializers.variance_scaling(1, "fan_avg", "normal"),
            (10_000,),
            scipy.stats.norm(0, 0.01),
        ),
    ],
)
def test_distributions(init, shape, distribution):
    assert scipy.stats.kstest(draw(init, shape).ravel(), distribution.cdf).pvalue > 1e-3


@pytest.mark.parametrize("shape", [(1, 1), (7, 7), (33, 5), (5, 33), (3, 3, 4, 10), (64, 256)])
@pytest.mark.parametrize(("dtype", "error"), [(rv.float32, 3e-6), (rv.float64, 1e-14)])
def test_orthogonal_is_orthogonal(shape, dtype, error):
    matrix = draw(initializers.orthogonal(2.0), shape, dtype).reshape(-1, shape[-1])
    np.testing.assert_allclose(np.linalg.svd(matrix.astype(float))[1], 2.0, rtol=error)


def test_orthogonal_is_uniform_over_the_group():
    keys = rv.random.split(rv.random.key(0), 2000)
    ours = np.asarray(rv.vmap(lambda key: initializers.orthogonal()(key, (3, 3)))(keys))
    # In three dimensions every entry is uniform, and half of the matrices are reflections.
    for entry in ours.reshape(-1, 9).T:
        assert scipy.stats.kstest(entry, scipy.stats.uniform(-1, 2).cdf).pvalue > 1e-3
    assert abs(np.linalg.det(ours).mean()) < 0.08


@pytest.mark.parametrize("dtype", [rv.float32, rv.float64, rv.bfloat16])
def test_bits_are_equal_jitted_or_not(dtype):
    chosen = ["uniform", "normal", "glorot_uniform", "he_normal", "orthogonal"]

    def everything(key):
        return [EVERY[name](key, (19, 11), dtype) for name in chosen]

    with rv.use_backend("numpy"):
        eager = everything(rv.random.key(3))
    compiled = rv.jit(everything, backend="native")(rv.random.key(3))
    for name, first, second in zip(chosen, eager, compiled, strict=True):
        assert first.dtype == dtype
        assert np.asarray(first).tobytes() == np.asarray(second).tobytes(), name


def test_every_backend_draws_the_same_values(backend):
    run = rv.jit(lambda key: [EVERY[name](key, (4, 3)) for name in ("he_normal", "orthogonal")])
    got = run(rv.random.key(0))
    with rv.use_backend("numpy"):
        wanted = [draw(EVERY[name], (4, 3)) for name in ("he_normal", "orthogonal")]
    np.testing.assert_allclose([np.asarray(x) for x in got], wanted, atol=1e-6)


@pytest.mark.parametrize("name", EVERY)
def test_an_initializer_is_rebuilt_from_its_name_and_fields(name):
    init = EVERY[name]
    fields = json.loads(json.dumps(dataclasses.asdict(init)))
    assert initializers.BY_NAME[init.name](**fields) == init
    assert draw(init, (0, 3)).shape == (0, 3)


def test_constants():
    assert draw(initializers.get(initializers.ones), (2,)).tolist() == [1, 1]
    assert draw(initializers.zeros(), (), rv.int32).dtype == np.int32
    assert draw(initializers.identity(2.0), (3, 2)).tolist() == [[2, 0], [0, 2], [0, 0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: initializers.get("glorot_unifrom"), "Did you mean 'glorot_uniform'"),
        (lambda: initializers.get("full"), "needs a value"),
        (lambda: initializers.get(0.5), r"full\(value\)"),
        (lambda: initializers.normal(-1.0), "at least 0"),
        (lambda: initializers.full("one"), "must be a number"),
        (lambda: initializers.variance_scaling(mode="fanin"), "Did you mean 'fan_in'"),
        (lambda: initializers.variance_scaling(distribution="gauss"), "Unknown distribution"),
        (lambda: draw(initializers.orthogonal(), (3,)), r"two axes.*\(3,\)"),
        (lambda: draw(initializers.identity(), (2, 2, 2)), "makes a matrix"),
        (lambda: draw(initializers.normal(), (2,), rv.int32), "floating"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(rv.Error, match=message):
        call()
