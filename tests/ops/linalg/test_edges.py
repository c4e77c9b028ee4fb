"""Singular, empty, large and invalid operands of linalg and fft."""

import numpy as np
import pytest
import scipy.linalg

import ranvier as rv
from tests.ops.linalg.cases import draw

la = rv.linalg

FACTORING = [la.cholesky, la.eigh, la.qr, la.svd, la.svdvals, la.inv, la.pinv]


@pytest.mark.parametrize("order", [2, 1, 0, 3, 0.5, -1, np.inf, -np.inf])
def test_vector_norms_and_their_gradients_are_zero_at_zero(order, backend):
    value, gradient = rv.jit(rv.value_and_grad(lambda x: la.vector_norm(x, ord=order)))(rv.zeros(3))
    assert (float(value), gradient.tolist()) == (0, [0, 0, 0])


@pytest.mark.parametrize("order", ["fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf])
def test_matrix_norms_have_zero_gradient_at_zero(order, backend):
    gradient = rv.jit(rv.grad(lambda x: la.matrix_norm(x, ord=order)))(rv.zeros((2, 3)))
    np.testing.assert_array_equal(gradient, np.zeros((2, 3)))


def test_a_zero_element_leaves_a_fractional_norm_a_finite_gradient():
    gradient = rv.grad(lambda x: la.vector_norm(x, ord=0.5))(rv.asarray([0.0, 1.0, 4.0]))
    np.testing.assert_allclose(gradient, [0, 3, 1.5], rtol=1e-6)


@pytest.mark.parametrize(
    ("values", "dtype", "order", "expected"),
    [
        ([300, 400], "float16", 2, 500),
        ([3, 4], "int32", 2, 5),
        ([1e30, 1e30], "float32", 10, 1e30 * 2**0.1),
        ([1, np.inf], "float32", 3, np.inf),
        ([2, np.inf], "float32", -3, 2),
        ([1, np.nan], "float32", 3, np.nan),
        ([], "float32", np.inf, 0),
        ([], "float32", 3, 0),
    ],
)
def test_vector_norms_at_the_ends_of_the_range(values, dtype, order, expected):
    norm = la.vector_norm(rv.asarray(values, dtype=dtype), ord=order)
    assert norm.dtype == ("float16" if dtype == "float16" else "float32")
    np.testing.assert_allclose(norm, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "matrix",
    [
        [[1, 2, 3], [4, 5, 6], [7, 8, 9]],
        [[0, 1, 2], [0, 3, 4], [0, 5, 7]],
        [[0, 1, 0], [0, 0, 1], [0, 0, 0]],
        [[1e10, 0, 0], [0, 1, 0], [0, 0, 0]],
        [[1, 1, 1], [1, 1, 1], [1, 1, 1]],
        [[0, 0, 0], [0, 0, 0], [0, 0, 0]],
    ],
)
def test_the_gradient_of_a_singular_determinant_is_its_cofactors(matrix, backend):
    a = np.array(matrix, float)
    cofactors = np.cross(np.roll(a, -1, 0), np.roll(a, -2, 0))
    gradient = rv.jit(rv.grad(la.det))(a)
    np.testing.assert_allclose(gradient, cofactors, atol=1e-13 * max(1, abs(cofactors).max()))


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (la.pinv, lambda t: -t),
        (lambda a: la.svd(a).U @ la.svd(a).Vh, lambda t: (t - t.T) / 2),
        (lambda a: rv.sum(la.eigvalsh(a) ** 2), lambda t: 2 * np.trace(t)),
        (lambda a: la.matrix_norm(a, ord="nuc"), np.trace),
    ],
)
def test_derivatives_where_values_repeat(function, slope):
    tangent = draw(np.random.default_rng(0), (3, 3), float)
    _, ours = rv.jvp(function, (rv.asarray(np.eye(3)),), (rv.asarray(tangent),))
    np.testing.assert_allclose(ours, slope(tangent), atol=1e-14)


def test_a_simple_eigenvector_has_its_derivative_beside_a_repeated_value():
    gradient = rv.grad(lambda a: rv.prod(la.eigh(a).eigenvectors[1:, -1]))(np.diag([0.0, 0.0, 2.0]))
    np.testing.assert_allclose(gradient, [[0, 0, 0], [0, 0, 0.25], [0, 0.25, 0]])


@pytest.mark.parametrize("function", FACTORING)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_matrix_that_is_not_finite_spoils_only_its_own_results(function, poison, backend, capfd):
    good = np.array([[4.0, 1.0], [1.0, 3.0]])
    results = rv.tree.leaves(rv.jit(function)(np.stack([good * poison, good])))
    for result, alone in zip(results, rv.tree.leaves(function(good)), strict=True):
        assert np.isnan(result[0]).all()
        np.testing.assert_allclose(result[1], alone, atol=1e-14)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "function", [la.cholesky, la.inv, lambda a: la.solve_triangular(a, np.ones(2))]
)
def test_a_singular_matrix_spoils_only_its_own_result(function, backend):
    result = np.asarray(rv.jit(function)(np.stack([np.diag([1.0, 0.0]), np.eye(2)])))
    assert not np.isfinite(result[0]).all()
    np.testing.assert_array_equal(result[1], function(np.eye(2)))


def test_slogdet_of_singular_and_overflowing_matrices(backend):
    sign, size = la.slogdet(np.stack([np.ones((3, 3)), np.eye(3) * -1e200]))
    assert sign.tolist() == [0, -1]
    np.testing.assert_allclose(size, [-np.inf, 600 * np.log(10)])


def test_the_triangle_that_is_not_read_may_hold_anything(backend):
    a = np.array([[4.0, np.nan], [2.0, 10.0]])
    assert la.cholesky(a).tolist() == [[2, 0], [1, 3]]
    assert la.cholesky(a.T, upper=True).tolist() == [[2, 1], [0, 3]]
    assert la.solve_triangular(a, np.array([4.0, 12.0]), lower=True).tolist() == [1, 1]
    np.testing.assert_allclose(la.eigvalsh(a), np.linalg.eigvalsh(a))


@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2), (2, 0, 3), (2, 3, 0)])
def test_empty_matrices(shape, backend):
    names = ["qr", "svd", "svdvals", "pinv", "trace", "diagonal"]
    if shape[-1] == shape[-2]:
        names += ["cholesky", "eigh", "inv", "det", "slogdet"]
    a = np.zeros(shape)
    for name in names:
        ours, theirs = (rv.tree.leaves(getattr(xp.linalg, name)(a)) for xp in (rv, np))
        for x, y in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(np.asarray(x), y, strict=True, err_msg=name)
    permutation, lower, upper = la.lu(a)
    assert (permutation @ lower @ upper).shape == shape
    np.testing.assert_array_equal(la.matrix_rank(a), np.zeros(shape[:-2]))


@pytest.mark.parametrize("shape", [(150, 150), (200, 70), (70, 200), (5, 1), (1, 5)])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_lu_of_matrices_that_are_split_into_blocks(shape, dtype):
    a = draw(np.random.default_rng(0), (2, *shape), dtype)
    for ours, theirs in zip(la.lu(a), scipy.linalg.lu(a), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-10)


@pytest.mark.parametrize("lower", [False, True])
def test_triangular_systems_that_are_split_into_blocks(lower):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(201, 201)) + 20 * np.eye(201), rng.normal(size=(201, 3))
    expected = scipy.linalg.solve_triangular(a, b, lower=lower)
    np.testing.assert_allclose(la.solve_triangular(a, b, lower=lower), expected, atol=1e-14)


def test_lstsq_leaves_a_small_residual_when_badly_conditioned():
    a = np.vander(np.linspace(0, 1, 30), 7).astype(np.float32)
    b = a @ np.ones(7, np.float32)
    assert np.abs(a @ np.asarray(la.lstsq(a, b)) - b).max() < 5e-6


def test_each_matrix_may_have_its_own_tolerance(backend):
    a, rtol = np.diag([1.0, 0.1, 0.01]), np.array([0.5, 0.05, 0.005])
    assert la.matrix_rank(np.stack([a] * 3), rtol=rtol).tolist() == [1, 2, 3]
    np.testing.assert_allclose(la.trace(la.pinv(np.stack([a] * 3), rtol=rtol)), [1, 11, 111])


@pytest.mark.parametrize("dtype", ["bool", "int64", "float16", "bfloat16"])
def test_narrow_and_exact_dtypes_are_computed_in_single_precision(dtype):
    a = rv.astype(rv.eye(2), dtype)
    assert (la.inv(a).dtype, rv.fft.rfft(a).dtype) == (rv.float32, rv.complex64)
    assert la.inv(a).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("n", [1, 2, 7, 8])
@pytest.mark.parametrize("name", ["fftfreq", "rfftfreq"])
def test_frequencies(name, n):
    ours = getattr(rv.fft, name)(n, d=0.3, dtype=rv.float64)
    np.testing.assert_allclose(ours, getattr(np.fft, name)(n, 0.3), rtol=1e-15)


@pytest.mark.parametrize(
    ("call", "builtin", "words"),
    [
        (lambda: la.cholesky(rv.ones((2, 3))), ValueError, r"cholesky takes square.*\(2, 3\)"),
        (lambda: la.slogdet(rv.ones((2, 3))), ValueError, "slogdet takes square"),
        (lambda: la.svd(rv.ones(3)), ValueError, r"svd takes matrices.*\(3,\)"),
        (lambda: la.trace(rv.ones(3)), ValueError, "trace takes matrices"),
        (lambda: la.qr(rv.eye(2), mode="full"), ValueError, "complete, reduced"),
        (lambda: la.solve(rv.ones((4, 3, 3)), rv.ones((4, 3))), ValueError, r"b\[..., None\]"),
        (lambda: la.solve(rv.ones((4, 3, 3)), rv.ones((2, 3, 1))), ValueError, "broadcast"),
        (lambda: la.lstsq(rv.ones((4, 3)), 1.0), ValueError, r"\(4,\)"),
        (lambda: la.cross(rv.ones(2), rv.ones(2)), ValueError, "3 elements"),
        (lambda: la.outer(rv.eye(2), rv.ones(2)), ValueError, "two vectors"),
        (lambda: la.matrix_power(rv.eye(2), 0.5), TypeError, "integer"),
        (lambda: la.matrix_norm(rv.eye(2), ord=3), ValueError, "nuc"),
        (lambda: la.vector_norm(rv.ones(2), ord="fro"), ValueError, "number"),
        (lambda: rv.fft.fft(rv.ones(2), n=0), ValueError, "at least 1"),
        (lambda: rv.fft.fft(rv.ones(0)), ValueError, "at least one sample"),
        (lambda: rv.fft.irfft(rv.ones(1)), ValueError, "at least one sample"),
        (lambda: rv.fft.fft(rv.ones(2), axis=1), IndexError, "axis 1"),
        (lambda: rv.fft.hfft(rv.ones(2), norm="orto"), ValueError, "mean 'ortho'"),
        (lambda: rv.fft.rfft(rv.asarray([1j])), TypeError, "complex64"),
        (lambda: rv.fft.fftn(rv.eye(2), s=(2,), axes=(0, 1)), ValueError, "one length for each"),
        (lambda: rv.fft.fftfreq(4, dtype=rv.int32), TypeError, "floating"),
    ],
)
def test_bad_arguments_are_explained(call, builtin, words):
    with pytest.raises(rv.Error, match=words) as caught:
        call()
    assert isinstance(caught.value, builtin)
