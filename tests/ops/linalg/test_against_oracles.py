"""Values against NumPy and SciPy, and derivatives against JAX and finite differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ranvier as rv
from tests.ops.linalg.cases import CASES, draw

WIDE_DTYPES = [(name, np.float64) for name in CASES]
WIDE_DTYPES += [(name, np.complex128) for name, case in CASES.items() if case.takes_complex]
NARROW = {np.float64: np.float32, np.complex128: np.complex64}


def assert_close(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        scale = max(1, np.abs(theirs).max(initial=0))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=False)


def like(arrays, seed):
    rng = np.random.default_rng(seed)
    return [draw(rng, array.shape, array.dtype) for array in arrays]


def tensors(arrays):
    return tuple(rv.asarray(array) for array in arrays)


def pulled_back(case, operands, cotangents):
    results, pull = rv.vjp(lambda *args: case(rv, *args), *tensors(operands))
    return results, pull(list(tensors(cotangents)))


def differences(function, operands, tangents, step=1e-6):
    ahead, behind = (
        function(*[x + sign * step * t for x, t in zip(operands, tangents, strict=True)])
        for sign in (1, -1)
    )
    return [np.asarray(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]


@functools.cache
def reference(name):
    """Operands, results, cotangents and gradients."""
    case = CASES[name]
    operands = case.operands(np.float64)
    results = case(np, *operands)
    cotangents = like(results, 1)
    if not case.jax_has_gradient:
        # These are held to finite differences below, which leaves the backends to agree.
        with rv.use_backend("numpy"):
            gradients = pulled_back(case, operands, cotangents)[1]
    else:
        with jax.enable_x64():
            pull = jax.jit(lambda args, cts: jax.vjp(lambda *a: case(jnp, *a), *args)[1](cts))
            gradients = pull(operands, cotangents)
    return operands, results, cotangents, [np.asarray(gradient) for gradient in gradients]


@pytest.mark.parametrize("name", CASES)
def test_compiled_values_and_gradients(name, backend):
    operands, results, cotangents, gradients = reference(name)
    ours = rv.jit(functools.partial(pulled_back, CASES[name]))(operands, cotangents)
    assert_close(ours[0], results, 1e-12)
    assert_close(ours[1], gradients, 1e-10)


@pytest.mark.parametrize(("name", "dtype"), WIDE_DTYPES)
def test_values_and_dtypes_in_single_precision(name, dtype):
    case = CASES[name]
    operands = case.operands(NARROW[dtype])
    ours, theirs = case(rv, *tensors(operands)), case(np, *[x.astype(dtype) for x in operands])
    assert [x.dtype for x in ours] == [NARROW[x.dtype.type] for x in theirs]
    assert_close(ours, theirs, 1e-5)


@pytest.mark.parametrize(("name", "dtype"), WIDE_DTYPES)
def test_derivatives_to_second_order(name, dtype):
    case = CASES[name]
    operands = case.operands(dtype)
    tangents, cotangents = like(operands, 1), like(case(np, *operands), 2)

    def gradients(*args):
        return pulled_back(case, args, cotangents)[1]

    with rv.use_backend("numpy"):
        _, forward = rv.jvp(lambda *args: case(rv, *args), tensors(operands), tensors(tangents))
        assert_close(forward, differences(functools.partial(case, np), operands, tangents), 1e-6)

        pairings = [
            sum(np.sum(np.asarray(a) * b).real for a, b in zip(*sides, strict=True))
            for sides in ((forward, cotangents), (gradients(*operands), tangents))
        ]
        assert pairings[0] == pytest.approx(pairings[1], rel=1e-10)

        _, second = rv.jvp(gradients, tensors(operands), tensors(tangents))
        assert_close(second, differences(gradients, operands, tangents), 1e-6)


@pytest.mark.parametrize("name", CASES)
def test_vmap_over_each_operand_equals_a_loop(name):
    case = CASES[name]
    single, stacked = case.operands(np.float64), case.operands(np.float64, 1, batch=(3,))
    for index in range(len(single)):

        def call(xp, x, index=index):
            return case(xp, *map(xp.asarray, [*single[:index], x, *single[index + 1 :]]))

        looped = map(np.stack, zip(*[call(np, x) for x in stacked[index]], strict=True))
        assert_close(rv.vmap(functools.partial(call, rv))(stacked[index]), looped, 1e-11)
