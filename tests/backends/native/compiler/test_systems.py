"""Compiled Cholesky, LU, solvers and determinants: against LAPACK, and bit for bit."""

import functools

import numpy as np
import pytest
import scipy.linalg

import ranvier as rv
from ranvier.backends.native.compiler import compile_graph
from tests.backends.native.targets import TARGETS, compiled_for

la = rv.linalg
HOST, OTHER = TARGETS[0], TARGETS[-1]


def everything(a, positive, b):
    return {
        "cholesky": la.cholesky(positive),
        "det": la.det(a),
        "lower": la.solve_triangular(a, b, lower=True, unit_diagonal=True),
        "lu": la.lu(a),
        "solve": la.solve(a, b),
        "upper": la.solve_triangular(positive, b),
    }


@functools.cache
def compiled(size, sides, dtype):
    """`everything` for one matrix, with a dict of arrays as its result."""
    jitted = rv.jit(everything, backend="native")
    assert "NumPy" not in jitted.explain(*problem("plain", size, sides, dtype))
    return lambda *operands: rv.tree.map(np.asarray, jitted(*operands))


def problem(kind, size, sides, dtype, seed=0):
    """A matrix, a positive definite one and right sides."""
    return [x.astype(dtype) for x in drawn(kind, size, sides, dtype, seed)]


@functools.cache
def drawn(kind, size, sides, dtype, seed):
    rng, digits = np.random.default_rng(seed), np.finfo(dtype).precision
    left, right = (np.linalg.qr(rng.normal(size=(size, size))).Q for _ in range(2))
    values = np.logspace(0, 2 - digits if kind == "ill-conditioned" else -1, size)
    a, positive = left * values @ right, left * values @ left.T
    if kind == "badly-scaled":
        scales = 10 ** rng.uniform(-digits, digits, (2, size))
        a, positive = a * scales[0] / 10**digits, positive * np.outer(scales[1], scales[1])
    return a, positive, rng.normal(size=(size, sides))


def backward_error(left, right, product):
    """The root mean square error of `left @ right`, in epsilons of each element's terms."""
    eps, wide = np.finfo(left.dtype).eps, float if left.dtype == np.float32 else np.longdouble
    left, right = left.astype(wide), right.astype(wide)
    sizes = np.abs(left).astype(float) @ np.abs(right).astype(float)
    return float(np.sqrt(np.mean(((left @ right - product) / sizes) ** 2)) / eps)


# One element; part of a square; one more than a square; slabs, of which the last is short or whole.
SIZES = [(1, 1, "float32"), (5, 19, "float64"), (17, 1, "float32"), (113, 3, "float64")]
SIZES += [(192, 100, "float32")]


@pytest.mark.parametrize("kind", ["plain", "ill-conditioned", "badly-scaled"])
@pytest.mark.parametrize("case", SIZES, ids=str)
def test_residuals_are_on_a_level_with_lapacks(case, kind):
    seeds = range(20 if case[0] < 100 else 1)  # One small matrix has too few roundings to judge by.
    pairs = [both_errors(compiled(*case), *problem(kind, *case, seed)) for seed in seeds]
    ours, theirs = np.mean(pairs, axis=0)
    np.testing.assert_array_less(ours, np.maximum(1.5 * theirs, 0.5))


def both_errors(run, a, positive, b):
    """The backward errors of our results, and those of LAPACK's."""
    unit = np.tril(a, -1) + np.eye(len(a), dtype=a.dtype)

    def errors(results):
        order, lower, upper = results["lu"]
        return [
            backward_error(results["cholesky"], results["cholesky"].T, positive),
            backward_error(order @ lower, upper, a),
            backward_error(a, results["solve"], b),
            backward_error(unit, results["lower"], b),
            backward_error(np.triu(positive), results["upper"], b),
        ]

    theirs = {
        "cholesky": scipy.linalg.cholesky(positive, lower=True),
        "lu": scipy.linalg.lu(a),
        "solve": scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b),
        "lower": scipy.linalg.solve_triangular(unit, b, lower=True),
        "upper": scipy.linalg.solve_triangular(positive, b),
    }
    ours = run(a, positive, b)
    assert np.abs(ours["lu"].L).max() == 1
    return errors(ours), errors(theirs)


@pytest.mark.parametrize("shape", [(5, 200), (200, 5), (100, 210), (210, 100)])
def test_lu_of_oblong_matrices(shape):
    a = np.random.default_rng(0).normal(size=shape)
    for ours, theirs in zip(compiled_for(OTHER, la.lu, a)(a), scipy.linalg.lu(a), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-11)


@pytest.mark.parametrize("case", [SIZES[1], SIZES[-1]], ids=str)
def test_a_matrix_has_the_same_bits_in_a_batch_on_other_threads_of_another_cpu(case):
    problems = [problem(kind, *case) for kind in ("plain", "ill-conditioned", "badly-scaled")]
    stacks = [np.stack(operands) for operands in zip(*problems, strict=True)]
    stacks[2] = stacks[2][..., -1:]  # Nor does one right side depend on the others.
    together = compiled_for(OTHER, everything, *stacks)(*stacks)
    for place, operands in enumerate(problems):
        alone = compiled(*case)(*operands)
        alone |= {name: alone[name][:, -1:] for name in ("lower", "solve", "upper")}
        for one, many in zip(rv.tree.leaves(alone), together, strict=True):
            assert one.tobytes() == many[place].tobytes()


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [(0, 0), (112, 0), (100, 97), (112, 112)])
def test_one_element_that_is_not_finite_makes_all_nan(poison, place):
    a, positive, b = problem("plain", *SIZES[3])
    a[place[::-1]] = positive[place] = poison
    results = compiled(*SIZES[3])(a, positive, b)
    assert np.isnan(results["solve"]).all()
    assert np.isnan(results["cholesky"]).all()
    assert not np.isfinite(results["det"])


@pytest.mark.parametrize("case", [SIZES[1], SIZES[3]], ids=str)
def test_singular_and_indefinite_matrices(case):
    a, positive, b = problem("plain", *case)
    a[:, 3], positive[-1, -1] = 0, -1
    results = compiled(*case)(a, positive, b)
    assert np.isnan(results["solve"]).all()
    assert np.isnan(results["cholesky"]).all()
    assert results["det"] == 0
    np.testing.assert_allclose(np.linalg.multi_dot(results["lu"]), a, atol=1e-14)


def test_rows_in_proportion_leave_no_residue():
    _, positive, b = problem("plain", *SIZES[1])
    a = scipy.linalg.block_diag([[1.0, 2], [3, 6]], np.eye(3))
    assert np.isnan(compiled(*SIZES[1])(a, positive, b)["solve"]).all()


@pytest.mark.parametrize("case", [SIZES[1], SIZES[3]], ids=str)
def test_the_other_triangle_is_not_read(case):
    a, positive, b = problem("plain", *case)
    run, above = compiled(*case), np.triu(np.full_like(a, np.nan), 1)
    clean, spoiled = run(a, positive, b), run(a + above + np.diag(above[0]), positive + above, b)
    for name in ("cholesky", "lower"):
        np.testing.assert_array_equal(spoiled[name], clean[name])
    np.testing.assert_array_equal(run(a, positive + above.T, b)["upper"], clean["upper"])


@pytest.mark.parametrize(
    "diagonal",
    [
        [2, 3, -1, 1, 1],
        [1e200, -1e200, 1e-200, 1e-200, 3],
        [1e-200, 1e-200, 1e200, 1e200, 3],
        [1e200, 1e200, 0, 1, 1],
        [1e200, -1e200, 1, 1, 1],
    ],
)
def test_a_determinant_overflows_only_if_it_is_too_large_itself(diagonal):
    _, positive, b = problem("plain", *SIZES[1])
    a = np.diag(np.array(diagonal, float))[[1, 0, 2, 3, 4]]
    with np.errstate(over="ignore"):
        expected = np.linalg.det(a)
    np.testing.assert_allclose(compiled(*SIZES[1])(a, positive, b)["det"], expected, rtol=1e-12)


@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2), (2, 0, 0)])
def test_empty_matrices(shape):
    a, b = np.zeros(shape), np.zeros((*shape[:-1], 3))
    with rv.use_backend("numpy"):
        expected = rv.tree.leaves(everything(a, a, b))
    for ours, theirs in zip(
        compiled_for(HOST, everything, a, a, b)(a, a, b), expected, strict=True
    ):
        np.testing.assert_array_equal(ours, np.asarray(theirs), strict=True)


def test_carries_and_rows_of_a_loop_can_be_factored_where_they_lie():
    def sweep(a, stack):
        def step(a, row):
            return la.solve_triangular(a, a.T + row, lower=True), la.solve_triangular(a, row)

        return rv.sum(rv.scan(step, a, stack)[1] ** 2) + la.slogdet(a).logabsdet

    rng = np.random.default_rng(0)
    operands = 3 * np.eye(4) + rng.uniform(0, 0.1, (4, 4)), rng.uniform(0, 0.1, (3, 4, 4))
    ours, theirs = (
        rv.jit(rv.value_and_grad(sweep), backend=name, donate=0)(*map(rv.asarray, operands))
        for name in ("native", "numpy")
    )
    for x, y in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-11)


def test_one_factorization_serves_every_use_of_a_matrix():
    def uses(a, b):
        return rv.sum(la.solve(a, b) * la.inv(a)) + la.det(a) + la.slogdet(a).logabsdet

    text = rv.jit(uses, backend="native").explain(rv.eye(20), rv.ones((20, 20)))
    assert text.count("float32[1, 20, 20] lu") == 1


def test_the_code_does_not_grow_with_the_matrix():
    small, large = (
        len(compile_graph(rv.make_graph(la.cholesky)(rv.Spec((n, n), rv.float32)), HOST).code)
        for n in (500, 20_000)
    )
    assert large < 1.5 * small
