"""`rv.random` against JAX's bits and SciPy's distributions."""

import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

import ranvier as rv
from ranvier.ops import random
from ranvier.ops.random import portable

N = 50_000
# A true distribution fails one of the 31 tests of fit below with a chance of 1%.
SIGNIFICANCE = 0.01 / 31
COV = [[4.0, 1.2, 0], [1.2, 1, -0.3], [0, -0.3, 2]]

DRAWS = {
    "bits": lambda key: random.bits(key, (3, 5)),
    "uniform": lambda key: random.uniform(key, 99, minval=-1, maxval=3),
    "normal": lambda key: random.normal(key, 99),
    "normal64": lambda key: random.normal(key, 99, rv.float64),
    "normal16": lambda key: random.normal(key, 99, rv.bfloat16),
    "truncated_normal": lambda key: random.truncated_normal(key, -2, rv.asarray(1.0), 99),
    "exponential": lambda key: random.exponential(key, 99),
    "gumbel": lambda key: random.gumbel(key, 99),
    "multivariate_normal": lambda key: random.multivariate_normal(key, [0, 1, 2], COV, 9),
    "randint": lambda key: random.randint(key, 99, -5, 2**40),
    "bernoulli": lambda key: random.bernoulli(key, 0.3, 99),
    "categorical": lambda key: random.categorical(key, [0.0, 1, 2], shape=99),
    "permutation": lambda key: random.permutation(key, 99),
    "choice": lambda key: random.choice(key, 3, 99, p=[0.2, 0.3, 0.5]),
    "choice-once": lambda key: random.choice(key, 3, 2, replace=False, p=[0.2, 0.3, 0.5]),
}


def draw_all(key):
    return {name: draw(key) for name, draw in DRAWS.items()}


def like_jax(module, key):
    return [
        key,
        module.split(key, 3),
        module.fold_in(key, 2**32 - 5),
        *[module.bits(key, (2, 3), dtype) for dtype in (rv.uint8, rv.uint16, rv.uint32, rv.uint64)],
        *[module.uniform(key, (7,), t) for t in (rv.bfloat16, rv.float16, rv.float32, rv.float64)],
        module.uniform(key, (), rv.float32),
        module.uniform(key, (7,), rv.float32, -2.0, 6.0),
    ]


def test_bits_equal_jax(backend):
    ours = rv.jit(lambda seed: like_jax(random, random.key(seed)))
    for seed in (0, 42, -1, 2**40 + 3):
        with jax.enable_x64():
            theirs = like_jax(jax.random, jax.random.PRNGKey(seed))
        for results in (ours(seed), like_jax(random, random.key(seed))):
            for found, wanted in zip(results, theirs, strict=True):
                np.testing.assert_array_equal(np.asarray(found), np.asarray(wanted), strict=True)


def test_only_exact_operations_are_used():
    exact = {
        *("add", "sub", "mul", "div", "sqrt", "neg", "abs", "round", "max", "min", "select"),
        *("and", "or", "xor", "not", "shift_left", "shift_right", "eq", "lt", "le", "threefry"),
        *("full", "iota", "broadcast", "reshape", "slice", "split", "concatenate", "permute"),
        *("convert", "bitcast", "gather", "check_index", "argsort", "reduce", "cumulative"),
        "scan",
    }
    for equation in rv.make_graph(draw_all)(random.key(0)).walk():
        assert equation.primitive.name in exact
        if equation.params.get("op") in ("add", "mul"):
            assert rv.isdtype(equation.outputs[0].spec.dtype, "integral")


def test_jit_and_vmap_change_no_bit(backend):
    keys = np.asarray(random.split(random.key(0)))
    with rv.use_backend("numpy"):
        wanted = draw_all(keys[1])
        batched = rv.vmap(draw_all)(keys)
    for name, found in rv.jit(draw_all)(keys[1]).items():
        assert batched[name][1].tolist() == wanted[name].tolist(), name
        if backend == "xla" and rv.isdtype(found.dtype, "real floating"):
            # XLA fuses multiplications with additions, so it is outside the promise.
            np.testing.assert_allclose(found.tolist(), wanted[name].tolist(), 1e-5, 1e-6)
        else:
            assert found.tolist() == wanted[name].tolist(), name


@pytest.mark.parametrize(("dtype", "least"), [(np.float32, 1e-10), (np.float64, 1e-300)])
def test_portable_log_and_quantile(dtype, least):
    rtol = 8 * np.finfo(dtype).eps
    x = np.concat([np.geomspace(least, 1e10, 999), np.linspace(0.5, 2, 999)]).astype(dtype)
    np.testing.assert_allclose(portable.log(rv.asarray(x)), np.log(x.astype(float)), rtol)
    tail = np.concat([np.geomspace(least, 0.4, 999), np.linspace(0.01, 0.5, 999)]).astype(dtype)
    found = portable.normal_quantile(rv.asarray(tail - 0.5), rv.asarray(tail))
    np.testing.assert_allclose(found, special.ndtri(tail.astype(float)), rtol)


def test_portable_cdf():
    z = np.linspace(-37, 9, 2001)
    np.testing.assert_allclose(portable.normal_cdf(rv.asarray(z)), special.ndtr(z), 1e-12)


@pytest.mark.parametrize("dtype", [rv.float32, rv.float64], ids=str)
@pytest.mark.parametrize(
    ("name", "arguments", "law"),
    [
        ("uniform", (), stats.uniform()),
        ("normal", (), stats.norm()),
        ("exponential", (), stats.expon()),
        ("gumbel", (), stats.gumbel_r()),
        *[
            ("truncated_normal", bounds, stats.truncnorm(*bounds))
            for bounds in ((-2, 2), (0.5, np.inf), (-np.inf, -1), (20, 21), (-np.inf, np.inf))
        ],
    ],
)
def test_continuous_distributions(name, arguments, law, dtype):
    sample = np.asarray(getattr(random, name)(random.key(1), *arguments, shape=N, dtype=dtype))
    assert sample.dtype == dtype and np.isfinite(sample).all()
    assert law.support()[0] <= sample.min() and sample.max() <= law.support()[1]
    assert stats.kstest(sample, law.cdf).pvalue > SIGNIFICANCE


def many(draw):
    return lambda key: rv.vmap(draw)(random.split(key, N))


ORDERS = list(itertools.permutations(range(3)))


def order_number(draw):
    return lambda key: [ORDERS.index(tuple(order)) for order in many(draw)(key).tolist()]


@pytest.mark.parametrize(
    ("draw", "chances"),
    [
        (lambda key: random.randint(key, N, -3, 4) + 3, [1] * 7),
        (lambda key: random.randint(key, N, 0, 256, rv.uint8), [1] * 256),
        (lambda key: random.randint(key, N, 0, 3 << 62, rv.uint64) >> 62, [1] * 3),
        (lambda key: random.randint(key, N, 0, 3 << 62, rv.uint64) % 3, [1] * 3),
        (lambda key: random.randint(key, N, -(2**63), 2**63) < 0, [1, 1]),
        (
            lambda key: random.randint(key, N, rv.arange(N), rv.arange(N) + 3) - rv.arange(N),
            [1] * 3,
        ),
        (lambda key: random.bernoulli(key, 0.2, N), [4, 1]),
        (lambda key: random.categorical(key, np.log([[1], [2], [5]]), 0, (N, 1))[:, 0], [1, 2, 5]),
        (lambda key: random.categorical(key, [1e30, 1e30], shape=N), [1, 1]),
        (lambda key: random.choice(key, 4, N), [1] * 4),
        (lambda key: random.choice(key, [0, 9, 1, 2], N, p=[1, 0, 2, 5]), [1, 2, 5]),
        (order_number(lambda key: random.permutation(key, 3)), [1] * 6),
        (
            order_number(lambda key: random.choice(key, 4, 3, replace=False, p=[1, 1, 2, 0])),
            [1 / 12, 2 / 12, 1 / 12, 2 / 12, 1 / 4, 1 / 4],
        ),
    ],
)
def test_discrete_distributions(draw, chances):
    counts = np.bincount(np.asarray(draw(random.key(2))).astype(int))
    assert stats.chisquare(counts, np.divide(chances, sum(chances)) * N).pvalue > SIGNIFICANCE


def test_multivariate_normal_is_a_cholesky_factor_times_noise():
    key, mean, cov = random.key(3), np.arange(6.0).reshape(2, 3), np.array(COV)
    noise = np.asarray(random.normal(key, (5, 2, 3), rv.float64))
    found = random.multivariate_normal(key, mean, np.tril(cov), (5, 2))
    np.testing.assert_allclose(found, mean + noise @ np.linalg.cholesky(cov).T, atol=1e-12)
    singular = random.multivariate_normal(key, [0, 0], [[0.1, 0.3], [0.3, 0.9]], 9)
    np.testing.assert_allclose(singular[:, 0] * 3, singular[:, 1], rtol=1e-5)
    assert rv.any(rv.isnan(random.multivariate_normal(key, [0, 0], [[1, 2], [2, 1]])))


@pytest.mark.parametrize(
    "draw",
    [
        lambda a: random.uniform(random.key(0), 50, rv.float64, a, 3),
        lambda a: random.truncated_normal(random.key(0), a - 0.5, 4 * a, 50, rv.float64),
        lambda a: random.multivariate_normal(random.key(0), [a, 0], [[2, a], [a, 1]], 25),
    ],
)
def test_samples_have_gradients_in_their_parameters(draw):
    cotangent = np.random.default_rng(0).normal(size=50)

    def loss(a):
        return draw(rv.asarray(a)).reshape(-1) @ cotangent

    wanted = (loss(np.float64(0.5 + 1e-6)) - loss(np.float64(0.5 - 1e-6))) / 2e-6
    assert rv.grad(loss)(np.float64(0.5)).item() == pytest.approx(wanted.item(), rel=1e-6)


def test_permutation_and_choice_take_an_axis():
    x = np.arange(12).reshape(3, 4)
    shuffled = np.asarray(random.permutation(random.key(0), x, axis=1))
    np.testing.assert_array_equal(shuffled, x[:, np.asarray(random.permutation(random.key(0), 4))])
    assert random.choice(random.key(0), x, (5, 2), axis=1).shape == (3, 5, 2)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda key: random.key(1.5), "one integer"),
        (lambda key: random.key(2**64), "64 bits"),
        (lambda key: random.normal(0), r"rv\.random\.key"),
        (lambda key: random.normal(random.split(key)), r"uint32\[2,2\]"),
        (lambda key: random.normal(key, 2, rv.int32), "floating"),
        (lambda key: random.uniform(key, 2, minval=2), "above"),
        (lambda key: random.uniform(key, 2, maxval=rv.ones((3, 2))), "do not broadcast"),
        (lambda key: random.truncated_normal(key, 2, -2), "above"),
        (lambda key: random.randint(key, 2, 3, 3), "empty"),
        (lambda key: random.randint(key, 2, 0, 300, rv.uint8), "uint8"),
        (lambda key: random.randint(key, 2, 0, 2.5), "integer"),
        (lambda key: rv.jit(lambda n: random.randint(key, 2, 3, n))(3), "maxval"),
        (lambda key: random.randint(key, 2, np.int64(2**63 - 1), np.int64(-(2**63))), "empty"),
        (lambda key: random.randint(key, 2, np.uint64(2**63), np.uint64(2**63 + 2)), "fit int64"),
        (lambda key: random.choice(key, 300, dtype=rv.uint8), "299 does not fit"),
        (lambda key: random.bernoulli(key, 1.5), "between 0 and 1"),
        (lambda key: random.choice(key, 2, 3, replace=False), "3 from 2"),
        (lambda key: random.choice(key, 2, p=[1.0]), "each of 2"),
        (lambda key: random.choice(key, 2, p=[1, -1]), "0 or more"),
        (lambda key: rv.jit(lambda p: random.choice(key, 2, p=p))(np.zeros(2)), "above 0"),
        (lambda key: random.multivariate_normal(key, [0, 0], COV), "do not fit"),
    ],
)
def test_bad_input(use, message):
    with pytest.raises(rv.Error, match=message):
        use(random.key(0))


@pytest.mark.parametrize(
    ("draw", "good", "bad", "message"),
    [
        (lambda key, n: random.randint(key, 4, 3, n), 9, 3, "^The range .* is empty"),
        (lambda key, n: random.randint(key, 4, 0, n, rv.uint8), 256, 257, "not fit uint8"),
        (lambda key, w: random.choice(key, 2, 4, p=[1, w]), 2.0, -1.0, "^p must hold finite"),
        (lambda key, p: random.bernoulli(key, p, 4), 0.5, 1.5, "between 0 and 1"),
        (lambda key, n: random.uniform(key, 4, minval=n), 0.5, 2.0, "^minval must not"),
        (lambda key, n: random.truncated_normal(key, n, 1, 4), 0.5, 2.0, "^lower must not"),
    ],
)
def test_a_traced_parameter_is_checked_like_a_plain_one(backend, draw, good, bad, message):
    key, compiled = random.key(0), rv.jit(draw)
    np.testing.assert_allclose(compiled(key, good), draw(key, good), rtol=1e-6)
    for function in (draw, compiled):
        with pytest.raises(ValueError, match=message):
            function(key, bad)


def test_randint_takes_tensor_bounds_of_any_width():
    key = random.key(0)
    for low, high, dtype in [(-(2**62) - 5, 2**62 + 5, np.int64), (2**63, 2**64 - 1, np.uint64)]:
        found = random.randint(key, 9, dtype(low), dtype(high), dtype)
        assert found.tolist() == random.randint(key, 9, low, high, dtype).tolist()


def test_choice_takes_a_dtype():
    found = random.choice(random.key(0), 5, 9, dtype=rv.int8)
    assert (found.dtype, found.tolist()) == (rv.int8, random.choice(random.key(0), 5, 9).tolist())


def test_the_graph_of_multivariate_normal_does_not_grow_with_the_dimension():
    def length(n):
        graph = rv.make_graph(random.multivariate_normal)(random.key(0), rv.zeros(n), rv.eye(n))
        return len(list(graph.walk()))

    assert length(3) == length(60)
