"""The matrix exponential, against SciPy."""

import numpy as np
import pytest
import scipy.linalg

import ranvier as rv

RNG = np.random.default_rng(0)
STACK = RNG.normal(size=(5, 3, 3)) * np.array([0, 1e-9, 0.4, 3, 40])[:, None, None]


def assert_close(ours, theirs, tolerance):
    errors = abs(np.asarray(ours) - theirs).max((-2, -1))
    np.testing.assert_array_less(errors, tolerance * abs(theirs).max((-2, -1)))


def test_values_and_gradients_of_a_stack_of_any_norms(backend):
    seeds = RNG.normal(size=STACK.shape)

    @rv.jit
    def both(a):
        values, pull = rv.vjp(rv.linalg.expm, a)
        return values, pull(seeds)[0]

    values, slopes = both(STACK)
    assert_close(values, scipy.linalg.expm(STACK), 1e-12)
    wanted = [scipy.linalg.expm_frechet(a.T, seed)[1] for a, seed in zip(STACK, seeds, strict=True)]
    assert_close(slopes, np.stack(wanted), 1e-12)


def test_a_matrix_owes_nothing_to_its_company():
    together = rv.vmap(rv.linalg.expm)(STACK)
    np.testing.assert_array_equal(together[3], rv.linalg.expm(STACK)[3])


@pytest.mark.parametrize(
    "a", [[[1, 1e8], [0, -1]], [[-300, 0], [0, -200]], [[0, 9j], [9j, 1]], [[-1e3, 1e3], [1, -1]]]
)
def test_hard_matrices(a):
    a = np.array(a) * 1.0
    np.testing.assert_allclose(rv.linalg.expm(a), scipy.linalg.expm(a), 1e-11)


def test_edges():
    assert rv.linalg.expm(rv.zeros((2, 0, 0))).shape == (2, 0, 0)
    np.testing.assert_array_equal(rv.linalg.expm([[1]]), np.float32([[np.e]]), strict=True)
    bad = rv.linalg.expm(np.array([np.nan, np.inf, -1e13, 0]).reshape(4, 1, 1))
    np.testing.assert_array_equal(bad.flatten(), [np.nan, np.nan, np.nan, 1])
    assert rv.linalg.expm([[-1e13]], max_squarings=50).item() == 0
    with pytest.raises(rv.Error, match="square"):
        rv.linalg.expm(rv.ones((2, 3)))
